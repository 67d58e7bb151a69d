"""Services that contain others: what they hand on, and what `overrides` reaches."""

import logging
from functools import partial

import pytest
import trio

import trio_lifecycle as tl
from trio_lifecycle.adapters import leader, process
from trio_lifecycle.testing import fake

from ..helpers import explored, logged
from ..losses.places import everywhere
from .change.parts import numbered, outcome


def adding(*members, name="group"):
    async def add(group):
        for member in members:
            await group.add(member)

    group = tl.group(name=name)
    return group, tl.job(add, needs={"group": group})


def container(*services, **options):
    async def run(task_status, **needs):
        context = tl.current_service()
        async with context.subtree(*services) as subtree:
            task_status.started(context)
            await subtree.wait()

    return tl.Service(run, name="box", contains=services, **options)


class TestOverrides:
    @pytest.mark.parametrize(
        "put",
        [
            lambda chief: [chief],
            lambda chief: [leader(fake("outer lock"), chief, name="outer")],
            lambda chief: [container(chief)],
        ],
        ids=["listed", "in a leader", "in a container"],
    )
    @explored(2)
    async def test_they_reach_the_lock_and_the_services_of_a_leader(self, put):
        lock, db = fake("lock", start_time=1000), fake("db")
        user = numbered("user", needs={"db": db, "number": lock})
        overrides = {lock: fake("other", value=7), db: fake("other", value="rows")}
        async with tl.lifecycle(*put(leader(lock, db, user)), overrides=overrides) as app:
            await trio.sleep(1)
            names = [name.rpartition("leader/")[2] for name in app.statistics(deep=True).services]
        assert user.given == [{"db": "rows", "number": 7}]
        assert lock.history == db.history == []
        assert names[-3:] == ["lock", "db", "user"]

    @explored(2)
    async def test_they_reach_a_leader_that_is_a_member(self):
        lock, db = fake("lock", start_time=1000), fake("db")
        user = numbered("user", needs={"db": db, "number": lock})
        overrides = {lock: fake("other", value=7), db: fake("other", value="rows")}
        async with tl.lifecycle(*adding(leader(lock, db, user)), overrides=overrides):
            await trio.sleep(1)
        assert user.given == [{"db": "rows", "number": 7}]

    @explored(2)
    async def test_a_replacement_may_need_something_else_from_outside(self):
        settings, db = fake("settings", value=5), fake("db")
        other = numbered("other", needs={"settings": settings})
        box = container(db)
        async with tl.lifecycle(settings, box, overrides={db: other}) as app:
            contents = app.value(box).contents
        assert (contents, other.given) == ((other,), [{"settings": 5}])

    @explored(2)
    async def test_they_reach_a_member_and_one_that_never_came_is_warned_of(self, caplog):
        member, other = fake("member"), fake("other")
        overrides = {member: other, fake("stray"): fake("unused")}
        async with tl.lifecycle(leader(fake("lock"), *adding(member)), overrides=overrides):
            await trio.sleep(1)
        (record,) = logged(caplog, "override_unused", logging.WARNING)
        assert (member.history, other.times("ready")) == ([], [0])
        assert "'stray'" in record.getMessage()

    def test_one_that_reaches_nothing_is_refused(self):
        with pytest.raises(ValueError, match="overrides names 'stray', which is not listed"):
            tl.lifecycle(container(fake("db")), overrides={fake("stray"): fake("other")})


class TestWhatIsHandedOn:
    @explored(2)
    async def test_a_container_holds_what_its_contents_need(self):
        db, cache, first = numbered("db"), numbered("cache"), fake("first", start_time=3, after=())
        user = numbered("user", needs={"db": db, "cache": tl.live(cache)}, after=[first])
        async with tl.lifecycle(db, cache, first, container(user, after=())) as app:
            await app.restart(cache)
            await app.restart(db)
            await trio.sleep(1)
            seen = [(each["db"], each["cache"].get()) for each in user.given]
        assert seen == [(1, 2), (2, 2)]
        assert user.times("launched")[1] == 3
        assert app.report.clean

    @explored(2)
    async def test_a_member_inside_a_leader_may_name_what_the_leader_holds(self):
        db, lock = fake("db", value="rows"), fake("lock", value=7)
        member = numbered("member", needs={"db": db, "number": lock})
        async with tl.lifecycle(db, leader(lock, *adding(member), needs={"db": db})):
            await trio.sleep(1)
        assert member.given == [{"db": "rows", "number": 7}]

    @pytest.mark.parametrize("is_live", [False, True])
    @explored(2)
    async def test_a_value_that_the_host_lacks_is_named(self, is_live):
        db = fake("db")
        user = numbered("user", needs={"db": tl.live(db) if is_live else db})

        async def host():
            with pytest.raises(ValueError, match=r"'host' has no (live\()?db\)? to hand on: add"):
                tl.current_service().subtree(user)

        async with tl.lifecycle(db, tl.job(host, after=[db])):
            pass

    @explored(2)
    async def test_a_member_that_is_refused_leaves_nothing_behind(self):
        db, group = fake("db"), tl.group()

        async def add(group):
            return await outcome(group.add, numbered("member", needs={"db": db}))

        adder = tl.job(add, needs={"group": group})

        async def host():
            async with tl.current_service().subtree(group, adder) as subtree:
                return subtree.value(adder), list(subtree.statistics().services)

        job = tl.job(host, after=[db])
        async with tl.lifecycle(db, job) as app:
            error, names = app.value(job)
        assert "add it to its needs" in str(error)
        assert names == ["group", "add"]


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda a: a, r"write contains=\[\.\.\.\]"),
        (lambda a: [trio.sleep_forever], r"each item of contains must be a Service\(\.\.\.\)"),
        (lambda a: [tl.live(a)], "pass the service itself"),
        (lambda a: [a, fake("a")], "duplicate name 'a'"),
        (lambda a: [a, fake("b", checks=[tl.Check(bool, name="a")])], "duplicate name 'a'"),
        (lambda a: [fake("b", after=[a]), a], "put 'a' among the services, ahead of 'b'"),
    ],
)
def test_wrong_contents_are_refused_at_once(make, message):
    with pytest.raises((TypeError, ValueError), match=message):
        tl.Service(trio.sleep_forever, contains=make(fake("a")))


@everywhere
async def test_a_periodic_member_logs_under_its_path(place, autojump_clock, caplog):
    group = tl.group(name="tenants")

    async def add(group):
        await group.sync({"acme": 1}, lambda *_: tl.periodic(partial(trio.sleep, 5), every=2))

    prefix, services = place(group, tl.job(add, needs={"group": group}))
    async with tl.lifecycle(*services):
        await trio.sleep(6)
    records = logged(caplog, "call_overdue", logging.WARNING) + logged(caplog, "beats_skipped")
    assert {record.service for record in records} == {f"{prefix}tenants/acme"}


@everywhere
async def test_a_child_that_gets_the_sigterm_of_its_program_too_is_forgiven(place):
    children, up = [], trio.Event()

    async def note(child):
        children.append(child)
        up.set()

    async def last(stop_token):
        await stop_token.wait()
        children[0].terminate()
        await children[0].wait()
        await trio.sleep(0.05)

    child = process(["sleep", "60"])
    _, services = place(child, tl.job(note, needs={"child": child}))
    with trio.fail_after(60):
        async with tl.lifecycle(*services, tl.Service(last), shutdown_timeout=50) as app:
            await up.wait()
    assert app.report.clean
    assert app.report.errors == ()
