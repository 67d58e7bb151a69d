"""A reload works alike on services that are listed, or are in a subtree, a group or a leader."""

import signal
from contextlib import asynccontextmanager, suppress

import pytest
import trio

import trio_lifecycle as tl
from trio_lifecycle.adapters import leader
from trio_lifecycle.testing import fake

from ...helpers import StepCounter, explored, read_all
from ...losses.places import everywhere, in_group, in_leader, in_subtree, listed
from .parts import calls, now, numbered, outcome, subtree

RELOADING, RELOADED, FAILED = (tl.ReloadState[n] for n in ("RELOADING", "RELOADED", "FAILED"))


class TestWholeSubtrees:
    @everywhere
    @pytest.mark.parametrize("depth", [1, 2])
    @explored(2)
    async def test_a_new_subtree_that_is_on_its_way_down_fails_the_reload(self, place, depth):
        sibling, doomed = numbered("sibling", stop_time=3), numbered("doomed", dies={2: 1})
        inner = [sibling, doomed] if depth == 1 else [subtree(sibling, doomed, name="deeper")]
        host = subtree(*inner, name="site", reloadable=True)
        _, services = place(host, numbered("slow", start=2, reloadable=True))
        async with tl.lifecycle(*services) as app:
            await trio.sleep(10)
            error = await outcome(app.reload)
            await trio.sleep(10)
            still_open = doomed.open, sibling.open
        assert pytest.RaisesGroup(OSError, flatten_subgroups=True).matches(error)
        assert still_open == ({1}, {1})
        assert app.report.clean

    @everywhere
    @explored(2)
    async def test_the_switch_waits_for_a_restart_inside_a_new_subtree(self, place):
        restart = tl.Restart(backoff=tl.Backoff(5, jitter=0))
        shaky = numbered("shaky", dies={2: 1}, restart=restart)
        host = subtree(shaky, name="site", reloadable=True)
        _, services = place(host, numbered("slow", start=2, reloadable=True))
        async with tl.lifecycle(*services) as app:
            await trio.sleep(10)
            began = now()
            await app.reload()
        assert shaky.times("asked")[1] == shaky.times("ready")[3] == began + 6

    @explored(2)
    async def test_a_host_that_makes_its_subtree_anew_is_whole_again(self):
        inner = numbered("inner", dies={2: 1})

        async def site(stop_token):
            while not stop_token.cancelled:
                with suppress(ExceptionGroup):
                    async with tl.lifecycle(inner):
                        await stop_token.wait()

        slow = numbered("slow", start=2, reloadable=True)
        async with tl.lifecycle(tl.Service(site, reloadable=True), slow) as app:
            await app.reload()
            running = inner.open
        assert running == {3}

    @explored(2)
    async def test_sync_keeps_a_member_whose_new_subtree_never_gets_whole(self):
        sibling, doomed = numbered("sibling", stop_time=3), numbered("doomed", dies={2: 1})

        async def site(task_status, stop_token):
            async with tl.lifecycle(sibling, doomed):
                await trio.sleep(0.5)
                with trio.CancelScope(shield=True):
                    await trio.sleep(1)
                task_status.started()
                await stop_token.wait()

        group = tl.group()
        async with tl.lifecycle(group) as app:
            sync = app.value(group).sync
            await sync({"a": 1}, lambda *_: tl.Service(site, reloadable=True))
            error = await outcome(sync, {"a": 2}, lambda *_: tl.Service(site, reloadable=True))
            still_open = doomed.open
        assert pytest.RaisesGroup(OSError, flatten_subgroups=True).matches(error)
        assert still_open == {1}


class TestEverySubtreeIsReached:
    @everywhere
    @explored(2)
    async def test_a_leader_whose_services_are_starting(self, place):
        first, slow = numbered("first", reloadable=True), numbered("slow", start=5, reloadable=True)
        prefix, services = place(*in_leader(first, slow)[1])
        async with tl.lifecycle(*services) as app:
            await trio.sleep(1)
            await app.reload()
            await trio.sleep(20)
            after_reload = first.open, slow.open
            await app.restart(f"{prefix}leader/first")
        assert after_reload == ({2}, {2})
        assert len(first.given) == 3

    @everywhere
    @explored(2)
    async def test_a_subtree_that_a_ready_service_has_begun(self, place):
        inner = numbered("inner", reloadable=True)

        async def late(stop_token):
            async with trio.open_nursery() as nursery:
                subtree = await nursery.start(tl.lifecycle(inner).run)
                await stop_token.wait()
                subtree.stop()

        prefix, services = place(tl.Service(late))
        async with tl.lifecycle(*services) as app:
            await trio.sleep(1)
            await app.reload()
            after_reload = inner.open
            await app.restart(f"{prefix}late/inner")
            await app.restart(inner)
            shown = app.statistics(deep=True).services[f"{prefix}late/inner"]
        assert (after_reload, shown.restarts) == ({2}, 3)


class TestSideBySide:
    @staticmethod
    def hosts(count):
        inner = [numbered("inner", start=1, reloadable=True) for _ in range(count)]
        return inner, [subtree(each, name=f"h{n}", after=()) for n, each in enumerate(inner)]

    @everywhere
    async def test_unrelated_subtrees_reload_at_once(self, place, autojump_clock):
        inner, hosts = self.hosts(20)
        async with tl.lifecycle(*place(*hosts)[1]) as app:
            await trio.sleep(5)
            began = now()
            await app.reload(timeout=2)
            took, running = now() - began, [each.open for each in inner]
        assert (took, running) == (1, [{2}] * 20)

    async def test_so_do_the_members_of_a_group(self, autojump_clock):
        group, (_, hosts) = tl.group(), self.hosts(100)
        async with tl.lifecycle(group) as app:
            await app.value(group).sync({h.name: h for h in hosts}, lambda _, host: host)
            await app.reload()
        assert now() == 2

    @explored(2)
    async def test_subtrees_in_a_stack_keep_their_order(self):
        first, second = (numbered("inner", start=1, reloadable=True) for _ in range(2))
        async with tl.lifecycle(subtree(first, name="a"), subtree(second, name="b")) as app:
            await app.reload()
        assert second.times("launched")[2] == first.times("ready")[2] == 3

    async def test_ten_times_the_subtrees_take_ten_times_the_steps(
        self, autojump_clock, monkeypatch
    ):
        from trio_lifecycle._engine._changes._change import Change

        counter, advance = StepCounter(), Change.advance

        def counted(change):
            counter.steps += 1
            advance(change)

        async def steps(count):
            async with tl.lifecycle(*self.hosts(count)[1]) as app:
                counter.steps = 0
                await app.reload()
                return counter.steps

        monkeypatch.setattr(Change, "advance", counted)
        trio.lowlevel.add_instrument(counter)
        few, many = await steps(10), await steps(100)
        assert few < many <= 11 * few


class TestSeveralCallers:
    @everywhere
    @pytest.mark.parametrize("timeouts", [(1, 100), (100, 1)])
    @explored(2)
    async def test_a_shared_reload_has_the_longest_timeout(self, place, timeouts):
        slow = numbered("slow", start=5, reloadable=True)
        async with tl.lifecycle(*place(slow)[1]) as app:
            await trio.sleep(10)
            async with calls() as call:
                made = [call(app.reload)] + [
                    call(lambda timeout=timeout: app.reload(timeout=timeout), after=1 + n)
                    for n, timeout in enumerate(timeouts)
                ]
        assert [each.result for each in made] == [None] * 3
        assert len(slow.given) == 3

    @pytest.mark.parametrize("place", [in_subtree, in_group, in_leader])
    @pytest.mark.parametrize("inner_is_after", [-0.5, 0, 0.5, 1.5])
    @explored(2)
    async def test_an_inner_and_an_outer_reload_take_turns(self, place, inner_is_after):
        apps = []

        async def note():
            apps.append(tl.current_controller())

        a, b = (numbered(name, start=1, reloadable=True) for name in "ab")
        before = numbered("before", start=0.25, reloadable=True)
        async with tl.lifecycle(before, *place(tl.job(note), a, b)[1]) as app:
            await trio.sleep(10)
            async with calls() as call:
                made = call(app.reload, after=1), call(apps[0].reload, after=1 + inner_is_after)
            running = a.open, b.open
        assert [each.result for each in made] == [None, None]
        assert running == ({3}, {3})
        # The second reload begins only once the first has switched.
        assert a.times("launched")[3] >= b.times("ready")[2]

    @pytest.mark.parametrize("inner_is_first", [False, True])
    @explored(2)
    async def test_the_second_waits_even_for_what_the_first_has_passed_over(self, inner_is_first):
        restart = tl.Restart(backoff=tl.Backoff(1, jitter=0))
        down = numbered("down", dies={1: 9.5}, restart=restart, critical=False, reloadable=True)
        host = subtree(down, numbered("slow", start=5, reloadable=True))
        async with tl.lifecycle(host) as app:
            first, second = (app.value(host), app) if inner_is_first else (app, app.value(host))
            async with calls() as call:
                made = call(first.reload, after=5), call(second.reload, after=6)
        assert [each.result for each in made] == [None, None]
        assert list(down.times("launched").values())[:3] == [0, 10.5, 15]

    @explored(2)
    async def test_an_outer_reload_that_times_out_in_the_queue_leaves_the_inner_one_alone(self):
        slow = numbered("slow", start=5, reloadable=True)
        host = subtree(slow)
        async with tl.lifecycle(host) as app:
            async with calls() as call:
                inner = call(app.value(host).reload)
                outer = call(lambda: app.reload(timeout=1), after=1)
            running = slow.open
        assert (inner.result, running) == (None, {2})
        assert "'host/slow' was waiting at" in str(outer.result)


class TestWhatIsSeen:
    @everywhere
    @explored(2)
    async def test_reloads_show_in_events_and_errors(self, place):
        prefix, services = place(numbered("db", bad=[2], slow=[3], reloadable=True))
        async with tl.lifecycle(*services) as app:
            await trio.sleep(1)
            events, errors = app.events(), app.errors(deep=True)
            refused, late = await outcome(app.reload), await outcome(app.reload)
            await app.reload()
        seen = [(e.service, e.state, e.error) for e in read_all(events)]
        assert [each for each in seen if isinstance(each[1], tl.ReloadState)] == [
            (None, RELOADING, None), (None, FAILED, refused),
            (None, RELOADING, None), (None, FAILED, late),
            (None, RELOADING, None), (None, RELOADED, None),
        ]  # fmt: skip
        assert read_all(errors) == [
            tl.Failure(f"{prefix}db", refused, will_restart=False, in_reload=True),
            tl.Failure(None, late, will_restart=False, in_reload=True),
        ]
        assert app.report.errors == ()

    @everywhere
    @explored(2)
    async def test_what_fails_inside_a_new_subtree_has_only_failed_the_reload(self, place):
        host = subtree(numbered("db", bad=[2]), name="site", reloadable=True)
        prefix, services = place(host)
        async with tl.lifecycle(*services) as app:
            await trio.sleep(1)
            events, errors = app.events(deep=True), app.errors(deep=True)
            await outcome(app.reload)
            seen = [events.receive_nowait() for _ in range(events.statistics().current_buffer_used)]
        failures = [(each.service, each.in_reload) for each in read_all(errors)]
        assert failures == [(f"{prefix}site/db", True), (f"{prefix}site", True)]
        # The services that are in service have not changed their state.
        assert [each.state for each in seen] == [RELOADING, FAILED]


@everywhere
@explored(2)
async def test_restarting_a_lock_during_a_reload_hides_no_loss(place):
    @asynccontextmanager
    async def hold():
        yield 1

    lock, worker = tl.resource(hold), numbered("worker", start=2, stop_time=1, reloadable=True)
    prefix, services = place(leader(lock, worker, name="chief"))
    async with tl.lifecycle(*services) as app:
        await trio.sleep(10)
        async with calls() as call:
            call(app.reload)
            restart = call(app.restart, f"{prefix}chief/hold", after=1)
        await trio.sleep(20)
        running = len(worker.open)
    assert restart.result is None
    assert running == 1
    ended, asked = worker.times("ended"), worker.times("asked")
    assert all(ended[run] == asked[run] + 1 for run in worker.times("ready"))
    assert app.report.clean


@pytest.mark.skipif(not hasattr(signal, "SIGHUP"), reason="there is no SIGHUP")
class TestHangUp:
    @staticmethod
    async def survives(*services, after=1):
        async with tl.lifecycle(*services, signals=True) as app:
            await trio.sleep(after)
            assert signal.getsignal(signal.SIGHUP) not in (signal.SIG_DFL, signal.SIG_IGN)
            signal.raise_signal(signal.SIGHUP)
            with trio.move_on_after(1):
                await app.wait()
        return app.report.cause.trigger is not tl.Trigger.SIGNAL

    @everywhere
    @pytest.mark.parametrize("inner_place", [listed, in_subtree, in_group, in_leader])
    async def test_it_does_not_stop_a_standby_that_has_something_to_reload(
        self, place, inner_place, autojump_clock
    ):
        inner = inner_place(fake("db", reloadable=True))[1]
        standby = leader(fake("lock", start_time=1000), *inner, name="standby")
        assert await self.survives(*place(standby)[1])

    @everywhere
    async def test_it_stops_a_standby_that_has_nothing(self, place, autojump_clock):
        standby = leader(fake("lock", start_time=1000), fake("db"), name="standby")
        # The lock of `in_leader` is a resource, but that leader has led.
        assert not await self.survives(*place(standby)[1])

    @pytest.mark.parametrize("reloadable", [False, True])
    async def test_once_it_has_led_it_knows_what_a_resource_hides(self, reloadable, autojump_clock):
        db = numbered("db", reloadable=reloadable)
        chief = leader(fake("lock", start_time=5), subtree(db))
        assert await self.survives(chief, after=10) is reloadable
        assert len(db.given) == 1 + reloadable

    async def test_a_standby_that_has_been_removed_counts_no_more(self, autojump_clock):
        group = tl.group()

        async def come_and_go(group):
            await group.add(leader(fake("lock", start_time=1000), subtree(fake("db"))))
            await group.remove("leader")

        assert not await self.survives(group, tl.job(come_and_go, needs={"group": group}))
