"""`group`, with `add`, `remove` and `members`."""

import contextvars
import gc
import weakref

import pytest
import trio

import trio_lifecycle as tl
from trio_lifecycle import CheckStatus, Trigger

from ...helpers import all_tasks, explored, logged, read_all, steady
from .parts import calls, handle, now, numbered, outcome, states, subtree, use_for


@explored(5)
async def test_a_member_comes_and_goes(caplog):
    caplog.set_level("INFO")
    a = numbered("a", start=1, stop_time=2)
    async with tl.lifecycle(g := tl.group()) as app:
        events, group = app.events(), app.value(g)
        await group.add(a)
        added = now(), dict(group.members), app.value(a), states(app)
        report = await group.remove("a")
        removed = now(), dict(group.members), states(app)
        with pytest.raises(LookupError):
            app.value(a)
    assert isinstance(group, tl.Group) and "group" in repr(group)
    assert added == (1, {"a": a}, 1, {"group": "running", "group/a": "running"})
    assert removed == (3, {}, {"group": "running"})
    assert (report.clean, report.duration, list(report.services)) == (True, 2, ["group/a"])
    assert report.cause.trigger is Trigger.STOP and "group/a" in str(report)
    assert a.triggers == [Trigger.STOP] and len(logged(caplog, "removed")) == 1
    assert "group/a" in {event.service for event in read_all(events)}


@explored(10)
async def test_members_start_and_stop_side_by_side_at_the_groups_place():
    before, after = numbered("before"), numbered("after", stop_time=1)
    members = [numbered(name, start=1, stop_time=2) for name in "abc"]
    async with tl.lifecycle(before, g := tl.group(), after) as app, calls() as call:
        for member in members:
            call(app.value(g).add, member)
    assert [member.times("asked") for member in members] == [{1: 2}] * 3
    assert before.times("asked") == {1: 4}
    assert app.report.clean and "group/b" in app.report.services


@explored(5)
async def test_a_service_may_add_members_as_it_starts():
    a = numbered("a", start=1)

    async def fill(group):
        await group.add(a)

    g = tl.group()
    async with tl.lifecycle(g, tl.job(fill, needs={"group": g})) as app:
        value = app.value(a)
    assert value == 1


@explored(5)
async def test_a_member_is_a_holder_like_any_other():
    db = numbered("db")
    a, b = numbered("a", stop_time=1, needs={"db": db}), numbered("b", after=[db])
    async with tl.lifecycle(db, g := tl.group()) as app:
        await app.value(g).add(a)
        await app.value(g).add(b)
        await app.restart(db)
        await trio.sleep(1)
        await app.value(g).remove("a")
        await app.restart(db)
    assert (a.given, len(b.given)) == ([{"db": 1}, {"db": 2}], 1)
    assert db.times("asked")[1] == 1


@explored(5)
async def test_a_provider_waits_for_a_holder_that_is_being_removed():
    db = numbered("db")
    a = numbered("a", stop_time=3, needs={"db": db})
    async with tl.lifecycle(db, g := tl.group()) as app:
        await app.value(g).add(a)
        async with calls() as call:
            call(app.value(g).remove, "a")
            call(app.restart, db, after=1)
    assert (db.times("asked")[1], len(a.given)) == (3, 1)


@explored(5)
async def test_a_holder_may_be_removed_during_its_providers_restart():
    db = numbered("db")
    a = numbered("a", stop_time=3, needs={"db": db})
    async with tl.lifecycle(db, g := tl.group()) as app:
        await app.value(g).add(a)
        async with calls() as call:
            restart = call(app.restart, db)
            removal = call(app.value(g).remove, "a", after=1)
    assert (restart.time, removal.time, len(a.given)) == (3, 3, 1)


@explored(5)
async def test_add_waits_for_a_provider_that_is_down():
    db = numbered("db", dies={1: 1}, restart=steady(5))
    a = numbered("a", needs={"db": db})
    async with tl.lifecycle(db, g := tl.group()) as app:
        await trio.sleep(2)
        await app.value(g).add(a)
    assert (a.times("ready"), a.given) == ({1: 6}, [{"db": 2}])


@explored(5)
async def test_add_fails_if_a_provider_has_given_up():
    db = numbered("db", dies={1: 1}, critical=False)
    async with tl.lifecycle(db, g := tl.group()) as app:
        await trio.sleep(2)
        error = await outcome(app.value(g).add, numbered("a", needs={"db": db}))
        members = dict(app.value(g).members)
    assert isinstance(error, RuntimeError) and members == {}


@explored(5)
async def test_add_returns_at_a_failure_that_is_to_be_retried():
    a = numbered("a", bad={1}, restart=steady(5))
    async with tl.lifecycle(g := tl.group()) as app:
        await app.value(g).add(a)
        seen = now(), states(app)["group/a"]
        await trio.sleep(6)
    assert (seen, a.times("ready")) == ((0, "restarting"), {2: 5})


@explored(5)
async def test_one_that_fails_for_good_first_is_no_member():
    a = numbered("a", bad={1})
    async with tl.lifecycle(g := tl.group()) as app:
        group = app.value(g)
        error = await outcome(group.add, a)
        members = dict(group.members)
        await group.add(a)
    assert (error.args, members, app.report.clean) == (("a 1",), {}, True)


@explored(10)
async def test_a_name_is_not_reused_while_its_old_owner_drains():
    old, new = numbered("a", stop_time=3), numbered("a")
    async with tl.lifecycle(g := tl.group()) as app:
        group = app.value(g)
        await group.add(old)
        async with calls() as call:
            call(group.remove, "a")
            adds = [call(group.add, new, after=1), call(group.add, numbered("a"), after=2)]
        members = dict(group.members)
    assert (new.times("launched"), members) == ({1: 3}, {"a": new})
    assert isinstance(adds[1].result, ValueError)


@explored(5)
async def test_a_name_is_not_reused_while_its_old_owner_hangs():
    old, new = numbered("a", stuck={1}), numbered("a")
    async with tl.lifecycle(g := tl.group()) as app:
        await app.value(g).add(old)
        report = await app.value(g).remove("a")
        removed = now()
        await app.value(g).add(new)
    assert removed <= 8 and report.abandoned == ("group/a",)
    assert new.times("launched") == {1: 100} and app.report.clean


@explored(5)
async def test_remove_lets_drain_empty_the_queue():
    send, receive = trio.open_memory_channel(5)
    done = []

    async def consume(stop_token):
        async for item in stop_token.drain(receive):
            await trio.sleep(1)
            done.append(item)

    async with tl.lifecycle(g := tl.group()) as app:
        await app.value(g).add(tl.Service(consume))
        for item in range(5):
            send.send_nowait(item)
        report = await app.value(g).remove("consume")
    assert (done, report.clean) == ([0, 1, 2, 3, 4], True)


@explored(5)
async def test_the_losses_of_a_removal_are_in_its_own_report(caplog):
    async with tl.lifecycle(g := tl.group()) as app:
        await app.value(g).add(numbered("a", stop_time=50))
        report = await app.value(g).remove("a")
    assert report.cut_short == ("group/a",) and report.duration <= 8
    assert app.report.clean and logged(caplog, "cut_short")


@explored(5)
async def test_the_errors_of_a_removal_are_in_its_own_report():
    async with tl.lifecycle(g := tl.group()) as app:
        await app.value(g).add(numbered("a", stop=lambda: 1 / 0))
        report = await app.value(g).remove("a")
    assert [type(error) for error in report.errors] == [ZeroDivisionError]
    assert app.report.errors == () and not report.clean


@explored(5)
async def test_a_removed_member_that_still_runs_at_the_end_is_abandoned():
    async with tl.lifecycle(g := tl.group()) as app:
        await app.value(g).add(numbered("a", stuck={1}))
        await app.value(g).remove("a")
    assert app.report.abandoned == ("group/a",)


@explored(5)
async def test_a_member_removed_in_its_backoff_is_cut_short():
    a = numbered("a", dies={1: 1}, restart=steady(5))
    async with tl.lifecycle(g := tl.group()) as app:
        await app.value(g).add(a)
        await trio.sleep(2)
        report = await app.value(g).remove("a")
        await trio.sleep(10)
    assert (report.cut_short, len(a.given), app.report.clean) == (("group/a",), 1, True)


@explored(10)
async def test_remove_overtakes_an_add_and_a_restart():
    async with tl.lifecycle(g := tl.group()) as app:
        group = app.value(g)
        await group.add(numbered("b", slow={2}))
        async with calls() as call:
            overtaken = call(group.add, numbered("a", slow={1})), call(app.restart, "group/b")
            removals = [call(group.remove, name, after=1) for name in "ab"]
    assert [type(each.result) for each in overtaken] == [tl.Unavailable] * 2
    assert [each.time for each in removals] == [1, 1] and not group.members


@explored(10)
async def test_two_removals_stop_it_once():
    closed = []
    async with tl.lifecycle(g := tl.group()) as app:
        group = app.value(g)
        await group.add(numbered("a", stop_time=2, stop=closed.append))
        async with calls() as call:
            first, second = call(group.remove, "a"), call(group.remove, "a", after=1)
    assert closed == [1] and first.result.clean
    assert isinstance(second.result, tl.Report | LookupError)


@pytest.mark.parametrize("kind", ["job", "main"])
@explored(5)
async def test_a_member_that_is_done_leaves(kind):
    async def work():
        await trio.sleep(1)

    member = tl.job(work) if kind == "job" else tl.Service(work, main=True)
    async with tl.lifecycle(g := tl.group()) as app:
        await app.value(g).add(member)
        await trio.sleep(2)
        seen = dict(app.value(g).members), states(app), app.state
    assert seen == ({}, {"group": "running"}, tl.State.RUNNING) and app.report.clean


@explored(5)
async def test_a_member_gets_the_lifecycles_context_not_the_callers():
    trace, seen = contextvars.ContextVar("trace"), []

    async def member():
        seen.append((trace.get(), tl.current_controller()))

    trace.set("program")
    async with tl.lifecycle(g := tl.group()) as app:
        trace.set("request")
        await app.value(g).add(tl.job(member))
    assert seen == [("program", app)]


@explored(5)
async def test_a_member_may_be_a_subtree():
    inner = numbered("inner", stop_time=1)
    async with tl.lifecycle(g := tl.group(name="tenants")) as app:
        await app.value(g).add(subtree(inner, name="acme"))
        await app.restart("tenants/acme/inner")
        report = await app.value(g).remove("acme")
    assert inner.triggers == [Trigger.RESTART, Trigger.STOP] and report.clean


@explored(5)
async def test_the_losses_of_a_removed_subtree_are_in_its_report():
    async with tl.lifecycle(g := tl.group()) as app:
        await app.value(g).add(subtree(numbered("inner", stop_time=50)))
        report = await app.value(g).remove("host")
    assert not report.clean and app.report.clean


@explored(5)
async def test_restarting_a_group_restarts_its_members():
    a, b = numbered("a", stop_time=1), numbered("b", stop_time=1)
    async with tl.lifecycle(g := tl.group()) as app:
        await app.restart(g)
        await app.value(g).add(a)
        await app.value(g).add(b)
        await app.restart(g)
        seen = now(), app.value(a), app.value(b)
        await app.restart(a)
    assert seen == (1, 2, 2) and (len(a.given), len(b.given)) == (3, 2)


@explored(5)
async def test_its_checks_come_and_go_with_it():
    checks = [tl.Check(lambda: False, name="now"), tl.Check(lambda: True, name="bg", interval=1)]
    async with tl.lifecycle(g := tl.group()) as app:
        tasks = len(all_tasks())
        for name in "ab":
            await app.value(g).add(numbered(name, checks=checks))
        await trio.sleep(1.5)
        results = (await app.health()).results
        for name in "ab":
            await app.value(g).remove(name)
        await trio.sleep(1)
        left = list((await app.health()).results), len(all_tasks())
    assert results["group/a/now"].status is CheckStatus.DEGRADED
    assert results["group/b/bg"].status is CheckStatus.OK
    assert left == (["group"], tasks)


@explored(5)
async def test_a_member_may_use_a_live_value():
    db = numbered("db")
    async with tl.lifecycle(db, g := tl.group()) as app:
        await app.value(g).add(a := numbered("a", needs={"db": tl.live(db)}))
        await app.restart(db)
        value = await use_for(a.given[0]["db"], 0)
    assert (value, len(a.given)) == (2, 1)


@explored(1)
async def test_nothing_keeps_a_removed_member():
    db = numbered("db")
    async with tl.lifecycle(db, g := tl.group(), handle(db)) as app:
        member = numbered("a", needs={"db": db})
        await app.value(g).add(member)
        await app.value(g).remove("a")
        reference = weakref.ref(member)
        del member
        await trio.sleep(1)
        gc.collect()
        kept = reference()
    assert kept is None


@explored(5)
async def test_a_group_may_be_a_member_and_takes_its_own_members_along():
    a, inner = numbered("a", stop_time=1), tl.group(name="inner")
    async with tl.lifecycle(g := tl.group()) as app:
        await app.value(g).add(inner)
        nested = app.value(inner)
        await nested.add(a)
        report = await app.value(g).remove("inner")
        refused = await outcome(nested.add, numbered("b"))
    assert set(report.services) == {"group/inner", "group/inner/a"} and report.duration == 1
    assert isinstance(refused, tl.Unavailable)


@explored(5)
async def test_one_that_waits_for_its_name_may_be_removed():
    new = numbered("a")
    async with tl.lifecycle(g := tl.group()) as app, calls() as call:
        group = app.value(g)
        await group.add(numbered("a", stop_time=3))
        call(group.remove, "a")
        add, removal = call(group.add, new, after=1), call(group.remove, "a", after=2)
    assert isinstance(add.result, tl.Unavailable) and removal.result.clean and new.given == []


@explored(3)
async def test_a_member_cannot_take_the_name_of_a_listed_service():
    async with tl.lifecycle(g := tl.group(), numbered("group/a")) as app:
        error = await outcome(app.value(g).add, numbered("a"))
    assert isinstance(error, ValueError)


@explored(3)
async def test_a_main_member_that_is_restarted_does_not_hold_up_the_completion():
    async def main():
        await app.value(g).add(numbered("a", main=True))
        await app.restart("group/a")

    app = tl.lifecycle(g := tl.group(), tl.Service(main, main=True))
    assert (await app.run()).ending is tl.Ending.COMPLETED


@explored(3)
async def test_what_a_removed_subtree_abandoned_is_reported_if_it_still_runs_at_the_end():
    async with tl.lifecycle(g := tl.group()) as app:
        await app.value(g).add(subtree(numbered("inner", stuck={1})))
        await app.value(g).remove("host")
    assert "group/host/inner" in app.report.abandoned


@explored(3)
async def test_a_subtree_removed_with_a_service_in_its_backoff_is_not_clean():
    inner = numbered("inner", dies={1: 1}, restart=steady(30))
    late = numbered("late", stop_time=2)
    async with tl.lifecycle(g := tl.group()) as app, calls() as call:
        await app.value(g).add(subtree(inner, late))
        call(app.restart, "group/host", after=2)
        removal = call(app.value(g).remove, "host", after=3)
    assert "group/host/inner" in removal.result.cut_short and app.report.clean


@explored(5)
async def test_restarting_a_group_raises_a_members_error_and_allows_for_a_removal():
    async with tl.lifecycle(g := tl.group()) as app, calls() as call:
        await app.value(g).add(numbered("a", slow={2}))
        await app.value(g).add(numbered("b", bad={2}))
        restart = call(app.restart, g)
        call(app.value(g).remove, "a", after=1)
    assert restart.result.args == ("b 2",)
