"""`Group.sync`."""

import pytest
import trio

import trio_lifecycle as tl

from ...helpers import explored, logged
from .parts import calls, now, numbered, outcome, reader, states


class Maker(list):
    """A `make` whose settings are the options of `numbered`. It keeps what it makes."""

    def __call__(self, name, settings):
        self.append(numbered("unnamed", **settings))
        return self[-1]


@explored(5)
async def test_it_adds_removes_and_replaces_and_leaves_the_rest_alone():
    make = Maker()
    async with tl.lifecycle(g := tl.group()) as app:
        group = app.value(g)
        await group.sync({"same": {}, "gone": {}, "other": {"stop_time": 2}}, make)
        await group.sync({"same": {}, "other": {"start": 1}, "new": {"start": 1}}, make)
        seen = now(), states(app).keys(), set(group.members), app.value(group.members["new"])
        await trio.sleep(1)
    same, gone, old, other, new = make
    names = {"group", "group/same", "group/other", "group/new"}
    assert seen == (3, names, {"same", "other", "new"}, 1)
    assert (same.times("asked"), gone.times("asked"), old.times("ended")) == (
        {1: 4},
        {1: 0},
        {1: 2},
    )
    assert (other.times("launched"), new.times("launched")) == ({1: 2}, {1: 0})


@explored(5)
async def test_it_starts_again_the_failed():
    make, wanted = Maker(), {"a": {"dies": {1: 1}}}
    async with tl.lifecycle(g := tl.group()) as app:
        await app.value(g).sync(wanted, make)
        await trio.sleep(2)
        seen = [states(app)["group/a"]]
        await app.value(g).sync(wanted, make)
        seen.append(states(app)["group/a"])
    assert seen == ["failed", "running"]


@explored(5)
async def test_a_member_from_add_counts_as_differing():
    a, make = numbered("a"), Maker()
    async with tl.lifecycle(g := tl.group()) as app:
        await app.value(g).add(a)
        await app.value(g).sync({"a": {}}, make)
        seen = a.open, make[0].open
    assert seen == (set(), {1})


@explored(10)
async def test_a_reloadable_member_is_replaced_new_before_old():
    make = Maker()
    async with tl.lifecycle(g := tl.group()) as app:
        group = app.value(g)
        await group.sync({"a": {"reloadable": True}}, make)
        await group.sync({"a": {"reloadable": True, "start": 2}}, make)
        seen = states(app), app.value(group.members["a"])
        await trio.sleep(1)
    old, new = make
    assert (new.times("launched"), old.times("asked"), new.times("asked")) == (
        {1: 0},
        {1: 2},
        {1: 3},
    )
    assert seen == ({"group": "running", "group/a": "running"}, 1) and app.report.clean


@explored(5)
async def test_the_old_stays_if_the_new_fails():
    make, good = Maker(), {"a": {"reloadable": True}}
    async with tl.lifecycle(g := tl.group()) as app:
        group = app.value(g)
        await group.sync(good, make)
        for _ in range(2):
            with pytest.RaisesGroup(OSError):
                await group.sync({"a": {"reloadable": True, "bad": {1}}}, make)
        await group.sync(good, make)
        await trio.sleep(1)
    assert (len(make), make[0].times("asked"), app.report.errors) == (3, {1: 1}, ())


@explored(5)
async def test_if_make_raises_nothing_changes():
    make = Maker()
    async with tl.lifecycle(g := tl.group()) as app:
        group = app.value(g)
        await group.sync({"a": {}}, make)
        with pytest.raises(TypeError):
            await group.sync({"b": {}, "c": {"nonsense": 1}}, make)
        await trio.sleep(1)
        members = list(group.members)
    assert (members, make[0].times("asked"), make[1].given) == (["a"], {1: 1}, [])


@explored(5)
async def test_errors_come_in_one_group_once_all_is_done():
    async with tl.lifecycle(g := tl.group()) as app:
        group = app.value(g)
        await group.sync({"old": {"stop": lambda: 1 / 0}}, Maker())
        with pytest.RaisesGroup(OSError, OSError, ZeroDivisionError):
            await group.sync({"a": {"bad": {1}}, "b": {"bad": {1}}, "c": {"start": 3}}, Maker())
        seen = now(), list(group.members)
    assert seen == (3, ["c"])


@explored(5)
async def test_its_losses_are_logged_and_reported(caplog):
    async with tl.lifecycle(g := tl.group()) as app:
        await app.value(g).sync({"a": {"stop_time": 50}}, Maker())
        await app.value(g).sync({}, Maker())
    assert logged(caplog, "cut_short") and app.report.cut_short == ("group/a",)


@pytest.mark.parametrize("reloadable", [False, True])
@pytest.mark.parametrize("last", ["none", "first", "second", "third"])
@pytest.mark.parametrize("delay", [0.5, 1, 1.5])
@explored(2)
async def test_the_last_of_overlapping_syncs_wins(reloadable, last, delay):
    made = []

    def make(name, settings):
        made.append((settings, numbered(name, start=1, stop_time=1, reloadable=reloadable)))
        return made[-1][1]

    async with tl.lifecycle(g := tl.group()) as app:
        group = app.value(g)
        await group.sync({"a": "first"}, make)
        async with calls() as call:
            call(group.sync, {"a": "second"}, make)
            final = call(group.sync, {} if last == "none" else {"a": last}, make, after=delay)
        await trio.sleep(10)
        running = [settings for settings, service in made if service.open]
    assert (final.result, running) == (None, [] if last == "none" else [last])
    assert app.report.clean


@pytest.mark.parametrize("change", ["remove", "restart", "reload", "provider"])
@pytest.mark.parametrize("delay", [0.5, 1.5])
@explored(2)
async def test_another_change_during_a_replacement_leaves_at_most_one_run(change, delay):
    db, make = numbered("db"), Maker()
    options = {"reloadable": True, "stop_time": 1, "needs": {"db": db}}
    async with tl.lifecycle(db, g := tl.group()) as app:
        group = app.value(g)
        await group.sync({"a": options}, make)
        changes = {
            "remove": (group.remove, "a"),
            "restart": (app.restart, "group/a"),
            "reload": (app.reload,),
            "provider": (app.restart, db),
        }
        async with calls() as call:
            call(group.sync, {"a": options | {"start": 1}}, make)
            call(*changes[change], after=delay)
        await trio.sleep(10)
        held = [each.given[run - 1]["db"] for each in make for run in each.open]
        expected = [] if change == "remove" else [app.value(db)]
    assert held == expected and app.report.clean


@explored(5)
async def test_a_job_that_holds_the_settings_keeps_the_group_in_step():
    async def follow(group, settings):
        await group.sync(settings, make)

    make, g = Maker(), tl.group()
    settings = reader({"a": {}, "b": {}}, ValueError("broken"), {"a": {}, "c": {}})
    follower = tl.job(follow, needs={"group": g, "settings": settings}, critical=False)
    seen = []
    async with tl.lifecycle(settings, g, follower) as app:
        for _ in range(2):
            seen.append((type(await outcome(app.reload)), sorted(app.value(g).members)))
    assert seen == [(ValueError, ["a", "b"]), (type(None), ["a", "c"])]
    assert [len(each.given) for each in make] == [1, 1, 1] and app.report.clean


@explored(3)
async def test_one_service_may_serve_under_several_names():
    shared = numbered("shared")
    async with tl.lifecycle(g := tl.group()) as app:
        await app.value(g).sync(dict.fromkeys("ab"), lambda *_: shared)
        await app.value(g).sync(dict.fromkeys("b"), lambda *_: shared)
        left = len(shared.open)
        await app.value(g).remove("b")
    assert left == 1 and app.report.clean


@explored(5)
async def test_two_syncs_start_a_failed_member_once():
    make, wanted = Maker(), {"a": {"dies": {1: 1}, "start": 1}}
    async with tl.lifecycle(g := tl.group()) as app, calls() as call:
        await app.value(g).sync(wanted, make)
        for _ in range(2):
            call(app.value(g).sync, wanted, make, after=2)
    assert len(make[0].given) == 2


@explored(5)
async def test_a_failed_replacement_does_not_undo_a_later_one():
    make = Maker()
    first, bad, last = ({"reloadable": True, "start": 1, "bad": runs} for runs in ([], [1], [9]))
    async with tl.lifecycle(g := tl.group()) as app:
        await app.value(g).sync({"a": first}, make)
        async with calls() as call:
            call(app.value(g).sync, {"a": bad}, make)
            call(app.value(g).sync, {"a": last}, make, after=0.5)
        await app.value(g).sync({"a": last}, make)
        running = [bool(each.open) for each in make]
    assert running == [False, False, True]
