"""The guarantees of docs/shutdown.md, by number and name."""

import contextvars
import dataclasses
import logging
import signal
import threading
from math import inf

import pytest
import trio
from trio.lowlevel import currently_ki_protected

import trio_lifecycle as tl
from trio_lifecycle import Ending, ServiceState, State, Trigger
from trio_lifecycle._observe._broadcast import Broadcast
from trio_lifecycle.testing import explore, fake

from ..helpers import StepCounter, all_tasks, explored, hang, logged, read_all, run_for, steady


class Test01Idempotent:
    @explored()
    async def test_concurrent_and_later_runs_join_the_first(self):
        a = fake("a", start_time=1)
        app = tl.lifecycle(a)
        reports = []

        async def run(task_status=trio.TASK_STATUS_IGNORED):
            reports.append(await app.run(task_status=task_status))

        async with trio.open_nursery() as nursery:
            nursery.start_soon(run)
            nursery.start_soon(run)
            await trio.sleep(0.5)
            assert await nursery.start(run) is app
            assert (trio.current_time(), app.state) == (1, State.RUNNING)
            app.stop()
        await run()
        assert a.times("launched") == [0]
        assert reports == [app.report] * 4

    @explored()
    async def test_racing_triggers_make_one_shutdown(self):
        calls = []
        app = tl.lifecycle(fake("a", stop_time=1, stop=lambda: calls.append(1)))
        events = app.events()
        async with app:
            for reason in "first", "second":
                app.stop(reason)
            await trio.sleep(0.5)
            app.stop("third")
        assert calls == [1]
        assert app.report.cause == tl.Shutdown(Trigger.STOP, "first")
        assert [e.state for e in read_all(events) if e.service is None] == list(State)[1:]

    @explored()
    async def test_a_stop_before_the_start_is_remembered(self):
        a = fake("a")
        app = tl.lifecycle(a)
        app.stop("early")
        app.stop("later")
        report = await app.run()
        assert a.history == []
        assert (report.cause.reason, report.ending) == ("early", Ending.TERMINATED)
        assert report.services["a"].state is ServiceState.SKIPPED

    @explored(1)
    async def test_a_second_block_is_refused(self):
        async with tl.lifecycle() as app:
            pass
        with pytest.raises(RuntimeError, match="runs once"):
            await app.__aenter__()


class Test02Severed:
    @pytest.mark.parametrize("how", ["cancel", "deadline"])
    @explored()
    async def test_outer_cancellation_gives_an_orderly_shutdown(self, how):
        a, b = fake("a", stop_time=2), fake("b", stop_time=3)
        with trio.move_on_after(1 if how == "deadline" else inf) as outer:
            async with tl.lifecycle(a, b) as app:
                if how == "cancel":
                    await trio.sleep(1)
                    outer.cancel()
                await trio.sleep_forever()
        assert outer.cancelled_caught
        assert b.history[2:] == [(1, "asked"), (4, "returned")]
        assert a.history[2:] == [(4, "asked"), (6, "returned")]
        assert app.report.clean
        assert app.report.cause.trigger is Trigger.PARENT

    @explored()
    async def test_it_is_noticed_while_the_body_is_shielded(self):
        a = fake("a")
        with trio.move_on_after(1) as outer:
            async with tl.lifecycle(a) as app:
                with trio.CancelScope(shield=True):
                    await app.wait()
        assert outer.cancelled_caught
        assert a.times("asked") == [1]

    @explored()
    async def test_no_outer_deadline_is_visible_to_a_service(self):
        async def look():
            return trio.current_effective_deadline()

        job = tl.job(look)
        with trio.move_on_after(5):
            async with tl.lifecycle(job) as app:
                pass
        assert app.value(job) == inf

    def test_it_works_after_the_main_task_has_ended(self):
        a = fake("a")

        async def straggler():
            with trio.CancelScope(shield=True):
                await trio.sleep(1)
                await run_for(1, tl.lifecycle(a))

        async def main():
            trio.lowlevel.spawn_system_task(straggler)

        explore(main, schedules=10)
        assert a.times("returned") == [2] * 10


class Test03OneCause:
    @explored()
    async def test_every_token_carries_the_first_trigger(self):
        causes = []

        async def note(stop_token):
            await stop_token.wait()
            causes.append(stop_token.cause)
            outer.cancel()
            raise ValueError

        app = tl.lifecycle(tl.Service(note, name="a"), tl.Service(note, name="b"))
        with pytest.RaisesGroup(ValueError, ValueError), trio.CancelScope() as outer:
            async with app:
                assert app.token.cause is None
                app.stop("why")
        assert causes[0] is causes[1] is app.token.cause is app.report.cause
        assert causes[0] == tl.Shutdown(Trigger.STOP, "why")
        with pytest.raises(dataclasses.FrozenInstanceError):
            causes[0].reason = "another"

    @explored()
    async def test_a_signal_wins_although_the_loop_has_yet_to_hear_of_it(self):
        async with tl.lifecycle(fake("a"), signals=True) as app:
            signal.raise_signal(signal.SIGTERM)
        assert app.report.cause.trigger is Trigger.SIGNAL


class Test04ATrueEnding:
    @explored(50)
    async def test_a_cancellation_just_before_the_body_leaves_wins(self):
        with trio.CancelScope() as outer:
            async with tl.lifecycle(fake("a")) as app:
                outer.cancel()
        assert outer.cancelled_caught
        assert (app.report.cause.trigger, app.report.ending) == (Trigger.PARENT, Ending.TERMINATED)

    @explored(50)
    async def test_a_cancellation_just_after_main_returns_wins(self):
        async def cancel_when_main_has_ended(task_status):
            task_status.started()
            await trio.sleep(1)

        class CancelAtOnce(trio.abc.Instrument):
            def task_exited(self, task):
                if task.name == "main":
                    outer.cancel()

        trio.lowlevel.add_instrument(CancelAtOnce())
        app = tl.lifecycle(tl.Service(cancel_when_main_has_ended, name="main", main=True))
        with trio.CancelScope() as outer:
            async with app:
                with trio.CancelScope(shield=True):  # so that the body cannot be the one to notice
                    await app.wait()
        assert (app.report.cause.trigger, app.report.ending) == (Trigger.PARENT, Ending.TERMINATED)

    @explored()
    async def test_a_deadline_that_trio_has_not_noticed_yet_wins(self):
        with trio.move_on_after(5) as outer:
            async with tl.lifecycle(fake("a")) as app:
                trio.lowlevel.current_clock().jump(5)
        assert outer.cancelled_caught
        assert app.report.cause.trigger is Trigger.PARENT

    @explored()
    async def test_a_later_cancellation_leaves_completed(self):
        with trio.move_on_after(1) as outer:
            async with tl.lifecycle(fake("a", stop_time=2)) as app:
                pass
        assert outer.cancelled_caught
        assert app.report.ending is Ending.COMPLETED
        assert app.report.clean

    @explored()
    async def test_nothing_starts_in_a_cancelled_scope(self):
        a = fake("a")
        app = tl.lifecycle(a)
        with trio.CancelScope() as outer:
            outer.cancel()
            await app.run()
        assert outer.cancelled_caught
        assert a.history == []
        assert app.report.cause.trigger is Trigger.PARENT

    @pytest.mark.parametrize("culprit", ["service", "callback", "body"])
    @explored()
    async def test_an_error_makes_it_failed_whatever_the_cause(self, culprit):
        a = fake(
            "a",
            stop_time=2,
            fail_after=1 if culprit == "service" else inf,
            stop=lambda: 1 / (culprit != "callback"),
        )
        with pytest.raises((ExceptionGroup, ZeroDivisionError)):
            async with tl.lifecycle(a) as app:
                app.stop()
                await app.wait()
                _ = 1 / (culprit != "body")
        assert (app.report.cause.trigger, app.report.ending) == (Trigger.STOP, Ending.FAILED)
        assert len(app.report.errors) == 1
        assert not app.report.clean


class Test05Bounded:
    @pytest.mark.parametrize("cancelled", [False, True])
    @explored()
    async def test_shields_in_services_callbacks_and_checks(self, cancelled):
        app = tl.lifecycle(
            tl.Service(hang, name="run"),
            fake("callback", stop=hang),
            checks=[tl.Check(lambda: hang(), name="check", interval=1)],
            shutdown_timeout=5,
        )
        with trio.move_on_after(1 if cancelled else inf):
            async with app:
                await trio.sleep(1)
        assert trio.current_time() == 6
        assert app.state is State.STOPPED
        assert set(app.report.abandoned) == {"run", "callback", "check"}

    @explored()
    async def test_a_task_that_spins_behind_a_shield(self):
        async def spin(stop_token):
            await stop_token.wait()
            with trio.CancelScope(shield=True):
                while app.state is not State.STOPPED:
                    await trio.lowlevel.checkpoint()
                    trio.lowlevel.current_clock().jump(0.01)

        async with tl.lifecycle(tl.Service(spin), shutdown_timeout=1) as app:
            pass
        assert app.report.abandoned == ("spin",)
        assert app.report.duration < 1.2

    @explored()
    async def test_the_services_go_on_without_a_stuck_body(self):
        a = fake("a")
        app = tl.lifecycle(a, shutdown_timeout=10)
        with trio.move_on_after(1):
            async with app:
                await hang(100)
        assert trio.current_time() == 100
        assert 9 <= a.times("asked")[0] < 11
        assert app.report.duration <= 10
        assert app.report.cut_short == ("<body>",)


class Test06NobodyStarves:
    @explored()
    async def test_nothing_is_cut_short_in_the_first_four_fifths(self):
        others = [fake(f"s{i}") for i in range(30)]
        async with tl.lifecycle(*others, fake("slow", stop_time=8), shutdown_timeout=10) as app:
            pass
        assert app.report.clean

    @pytest.mark.parametrize("n", [1, 2, 7, 40])
    @explored(3)
    async def test_each_gets_its_share_although_all_hang(self, n):
        stack = [fake(f"s{i}", stop_time=100, hang_time=100) for i in range(n)]
        async with tl.lifecycle(*stack, shutdown_timeout=10):
            pass
        next_turn = 10
        for service in stack:
            (asked,), (cancelled,) = service.times("asked"), service.times("cancelled")
            assert cancelled - asked >= 10 / (20 * n)
            assert 8 <= cancelled <= next_turn - 10 / (21 * n)
            next_turn = asked

    @explored()
    async def test_what_a_blocked_loop_leaves_is_shared_too(self):
        stack = [fake(f"s{i}", stop_time=0.01) for i in range(3)]
        blocker = fake("blocker", stop=lambda: trio.lowlevel.current_clock().jump(9.8))
        async with tl.lifecycle(*stack, blocker, shutdown_timeout=10) as app:
            pass
        assert set(app.report.cut_short) <= {"blocker"}
        assert all(service.times("returned") for service in stack)


class Test07Named:
    @explored()
    async def test_abandoned_work_is_listed_logged_and_stays_cancelled(self, caplog):
        steps = []

        async def deep_in_a_child():
            await hang(20)
            try:
                await trio.sleep(1)
            except trio.Cancelled:
                steps.append("still cancelled")
                raise ValueError("late") from None

        async def stubborn():
            async with trio.open_nursery() as nursery:
                nursery.start_soon(deep_in_a_child)

        async with tl.lifecycle(tl.Service(stubborn), shutdown_timeout=5) as app:
            await trio.sleep(1)
        report = app.report
        assert report.abandoned == ("stubborn",)
        (record,) = logged(caplog, "abandoned", logging.WARNING)
        assert "'stubborn'" in record.message
        assert "in deep_in_a_child" in record.message

        assert await app.wait_unwound() is report is app.report
        assert (trio.current_time(), steps) == (20, ["still cancelled"])
        assert "late" in logged(caplog, "error")[0].message
        assert report.errors == ()
        assert app.statistics().services["stubborn"].state is ServiceState.ABANDONED

    @explored()
    async def test_a_late_error_is_not_raised_by_a_block_that_is_still_open(self):
        async def late():
            await hang(20)
            raise ValueError

        async with tl.lifecycle(tl.Service(late)) as app:
            app.stop()
            await app.wait_unwound()
        assert (trio.current_time(), app.report.errors) == (20, ())

    @explored()
    async def test_a_late_exit_is_only_logged(self, caplog):
        async def late():
            await hang(20)
            raise SystemExit(3)

        async with tl.lifecycle(tl.Service(late)) as app:
            pass
        await app.wait_unwound()
        assert "too late" in logged(caplog, "error")[0].message

    @explored()
    async def test_until_then_a_service_is_a_descendant_of_the_block(self):
        async def ancestors():
            task, found = trio.lowlevel.current_task(), []
            while task.parent_nursery:
                task = task.parent_nursery.parent_task
                found.append(task)
            return found

        job = tl.job(ancestors)
        async with tl.lifecycle(job) as app:
            pass
        assert trio.lowlevel.current_task() in app.value(job)

    @explored()
    async def test_work_that_ends_at_the_deadline_is_not_abandoned(self):
        async with tl.lifecycle(tl.Service(lambda: hang(8), name="a"), shutdown_timeout=8) as app:
            pass
        assert app.report.abandoned == ()


class Test08NoLostError:
    @explored()
    async def test_all_errors_come_out_in_one_group_even_under_cancellation(self):
        one, two, three = ValueError(1), ExceptionGroup("two", [OSError(2)]), KeyError(3)

        def callback():
            raise three

        app = tl.lifecycle(
            fake("a", stop=callback),
            fake("b", stop_time=5, fail_after=3, error=two),
            fake("c", stop_time=5, fail_after=2, error=one),
        )
        with trio.move_on_after(1), pytest.raises(ExceptionGroup) as caught:
            await app.run()
        assert caught.value.exceptions == app.report.errors == (one, two, three)
        assert [e.__notes__ for e in (one, two, three)] == [[f"in service {n!r}"] for n in "cba"]

    @explored()
    async def test_the_bodys_error_alone_is_bare(self):
        error, a = ValueError(), fake("a", stop_time=1)
        with pytest.raises(ValueError) as caught:
            async with tl.lifecycle(a, drain_delay=3) as app:
                raise error
        assert caught.value is error
        assert a.times("returned") == [1]
        assert app.report.cause.trigger is Trigger.FAILURE

    @explored()
    async def test_the_bodys_error_joins_the_others(self):
        with pytest.RaisesGroup(pytest.RaisesExc(KeyError, match="in the body"), RuntimeError):
            async with tl.lifecycle(fake("a", stop_time=2, fail_after=1)):
                raise KeyError

    @pytest.mark.parametrize("critical", [True, False])
    @pytest.mark.parametrize("kind", [KeyboardInterrupt, SystemExit])
    @explored(5)
    async def test_a_lone_exit_is_bare_from_any_depth_and_never_restarted(self, kind, critical):
        leaf = kind()
        deep = BaseExceptionGroup("", [BaseExceptionGroup("", [leaf])])
        a = fake("a", stop_time=1)
        b = fake("b", fail_after=1, error=deep, critical=critical, restart=steady(on=BaseException))
        app = tl.lifecycle(a, b)
        with pytest.raises(kind) as caught:
            await app.run()
        assert caught.value is leaf
        assert (b.times("launched"), a.times("returned")) == ([0], [2])
        assert (app.report.ending, app.report.errors) == (Ending.TERMINATED, ())

    @explored()
    async def test_an_exit_hides_no_error(self):
        a = fake("a", stop_time=5, fail_after=2)
        app = tl.lifecycle(a, fake("b", fail_after=1, error=SystemExit(0)))
        with pytest.RaisesGroup(SystemExit, RuntimeError):
            await app.run()
        assert app.report.ending is Ending.FAILED

    @explored()
    async def test_an_error_beside_a_cancellation_comes_out(self):
        async def child():
            try:
                await trio.sleep_forever()
            finally:
                raise ValueError

        async def parent():
            async with trio.open_nursery() as nursery:
                nursery.start_soon(child)
                await trio.sleep_forever()

        with pytest.RaisesGroup(pytest.RaisesGroup(ValueError)):
            await run_for(1, tl.lifecycle(tl.Service(parent)))

    @explored()
    async def test_a_displaced_error_is_only_logged(self, caplog):
        lock = trio.Lock()

        async def retrying():
            try:
                raise ValueError("handled")
            except ValueError:
                await trio.sleep(100)

        async with lock:
            report = await run_for(1, tl.lifecycle(tl.Service(retrying), tl.Service(lock.acquire)))
        assert report.clean
        (record,) = logged(caplog, "displaced_error")  # and not the lock's own WouldBlock
        assert record.exc_info[1].args == ("handled",)

    @explored(1)
    async def test_awkward_exceptions(self):
        @dataclasses.dataclass(frozen=True)
        class Frozen(Exception):
            def __str__(self):
                raise TypeError

        async def fail():
            raise Frozen

        with pytest.RaisesGroup(Frozen):
            await tl.lifecycle(tl.Service(fail)).run()


class Test09ForwardingNeverBlocks:
    @explored(1)
    async def test_a_full_channel_loses_its_oldest_and_counts_it(self):
        crashes = iter(range(1000))

        async def flaky(task_status):
            for number in crashes:
                raise ValueError(number)
            task_status.started()
            await trio.sleep_forever()

        app = tl.lifecycle(tl.Service(flaky, restart=steady()))
        unread, closed = app.errors(), app.errors()
        closed.close()
        async with app:
            pass
        kept = [failure.error.args[0] for failure in read_all(unread)]
        assert 0 < len(kept) < 1000
        assert kept == list(range(1000 - len(kept), 1000))
        assert app.statistics().dropped == 1000 - len(kept)

    @explored()
    async def test_channels_close_at_the_end_and_a_later_send_is_dropped(self):
        async def late():
            await hang(20)
            raise ValueError

        app = tl.lifecycle(tl.Service(late))
        errors, events = app.errors(), app.events()
        async with app:
            pass
        await app.wait_unwound()
        assert read_all(errors) == read_all(app.events()) == []
        assert read_all(events)[-1] == tl.Event(8, None, State.STOPPED, None)

    def test_a_send_after_the_close_raises_nothing(self):
        broadcast = Broadcast(1)
        channel = broadcast.subscribe()
        clone = channel.clone()
        broadcast.close()
        broadcast.send("late")
        assert clone.statistics().current_buffer_used == 0


class Test10NoLeakNoSpin:
    @explored()
    async def test_no_task_remains(self):
        before = all_tasks()
        check = tl.Check(lambda: trio.sleep(3), name="check", interval=1)
        async with tl.lifecycle(fake("a", stop=trio.lowlevel.checkpoint, checks=[check])):
            await trio.sleep(1)
        assert all_tasks() == before

    @explored()
    async def test_an_idle_lifecycle_takes_no_steps(self, caplog):
        caplog.set_level(logging.DEBUG, "trio_lifecycle")
        counter = StepCounter()
        a = fake("a", start_time=1, start_timeout=30, restart=steady(), checks=[tl.Check(list)])
        async with tl.lifecycle(a, tl.Service(tl.Timers(trio.sleep).run)) as app:
            await app.health()
            await trio.sleep(0.001)
            trio.lowlevel.add_instrument(counter)
            await trio.sleep(1e6)
            trio.lowlevel.remove_instrument(counter)
        assert counter.steps == 1  # our own waking


class Test11Signals:
    @explored(1)
    async def test_no_handler_is_touched_unless_asked(self):
        before = signal.getsignal(signal.SIGINT), signal.getsignal(signal.SIGTERM)
        async with tl.lifecycle(fake("a")):
            during = signal.getsignal(signal.SIGINT), signal.getsignal(signal.SIGTERM)
        assert during == before

    @explored()
    async def test_only_from_start_to_stopped_with_none_redelivered(self):
        got = []
        original = signal.signal(signal.SIGUSR1, lambda *_: got.append("outside"))
        try:
            app = tl.lifecycle(fake("a", stop_time=1), signals={signal.SIGUSR1})
            signal.raise_signal(signal.SIGUSR1)
            async with app:
                signal.raise_signal(signal.SIGUSR1)
                signal.raise_signal(signal.SIGUSR1)
                await app.wait()
                assert got == ["outside"]
                signal.raise_signal(signal.SIGUSR1)
        finally:
            signal.signal(signal.SIGUSR1, original)
        assert got == ["outside"] * 2
        assert app.report.cause == tl.Shutdown(Trigger.SIGNAL, "SIGUSR1")

    @pytest.mark.parametrize("drain_delay", [0, 4])
    @pytest.mark.parametrize(("gap", "forced"), [(0.5, False), (0.6, True)])
    @explored(5)
    async def test_a_second_signal_ends_the_budget(self, gap, forced, drain_delay, caplog):
        async def signal_twice():
            signal.raise_signal(signal.SIGTERM)
            await trio.sleep(gap)
            signal.raise_signal(signal.SIGTERM)

        services = tl.Service(trio.sleep_forever), fake("b", stop_time=2)
        app = tl.lifecycle(*services, signals=True, drain_delay=drain_delay)
        async with trio.open_nursery() as nursery:
            await nursery.start(app.run)
            nursery.start_soon(signal_twice)
        assert app.report.duration == (gap if forced else drain_delay + 2)
        assert app.report.cut_short == (("sleep_forever", "b") if forced else ())
        assert app.report.abandoned == ()
        assert len(logged(caplog, "cut_short")) == len(app.report.cut_short)

    @pytest.mark.parametrize("steps", range(8))
    @explored(10)
    async def test_a_second_signal_at_the_very_end_changes_no_report(self, steps):
        async def signal_twice():
            signal.raise_signal(signal.SIGTERM)
            await trio.sleep(1)
            for _ in range(steps):
                await trio.lowlevel.checkpoint()
            if app.state is not State.STOPPED:
                signal.raise_signal(signal.SIGTERM)

        app = tl.lifecycle(fake("a", stop_time=1), signals=True)
        async with trio.open_nursery() as nursery:
            await nursery.start(app.run)
            nursery.start_soon(signal_twice)
        await trio.sleep(1)
        assert (app.report.duration, app.report.abandoned) == (1, ())

    @explored(5)
    async def test_a_first_signal_does_not_force_a_shutdown_with_another_cause(self):
        async with tl.lifecycle(fake("a", stop_time=3), signals=True) as app:
            app.stop()
            await trio.sleep(1)
            signal.raise_signal(signal.SIGTERM)
        assert app.report.clean
        assert app.report.cause.trigger is Trigger.STOP

    @explored(1)
    async def test_an_inner_lifecycle_may_not_take_them(self):
        inner = tl.resource(lambda: tl.lifecycle(signals=True), name="inner")
        with pytest.RaisesGroup(pytest.RaisesExc(RuntimeError, match="outermost")):
            await tl.lifecycle(inner, signals=True).run()

    def test_off_the_main_thread_it_says_so(self):
        errors = []

        def in_thread():
            with pytest.raises(RuntimeError, match="only the main thread") as caught:
                trio.run(tl.lifecycle(signals=True).run)
            errors.append(caught.value)

        thread = threading.Thread(target=in_thread)
        thread.start()
        thread.join()
        assert errors


class Test12TriosClockOnly:
    async def test_a_day_passes_on_the_mock_clock(self, autojump_clock):
        a = fake("a", start_time=3600, stop_time=1e6)
        async with tl.lifecycle(a, shutdown_timeout=86400) as app:
            pass
        assert 0.8 * 86400 < app.report.duration < 86400

    @explored()
    async def test_services_inherit_the_callers_context_and_not_each_others(self):
        variable = contextvars.ContextVar("variable")
        seen = []

        async def look():
            seen.append(variable.get())
            variable.set("a service's")

        first = tl.job(look, name="a", stop=look)
        app = tl.lifecycle(first, tl.job(look, name="b"), checks=[tl.Check(look)])
        variable.set("the caller's")
        async with app:
            await app.health()
        assert seen == ["the caller's"] * 4

    @explored(1)
    async def test_user_code_is_interruptible_and_bookkeeping_is_not(self, caplog):
        user, bookkeeping = [], []

        async def look():
            user.append(currently_ki_protected())

        class Spy(logging.Handler):
            def emit(self, record):
                bookkeeping.append(currently_ki_protected())

        caplog.set_level(logging.DEBUG, "trio_lifecycle")
        logging.getLogger("trio_lifecycle").addHandler(spy := Spy())
        try:
            job = tl.job(look, stop=look, checks=[tl.Check(look, name="check")])
            async with tl.lifecycle(job, fake("a")) as app:
                await look()
                await app.health()
                app.stop()
        finally:
            logging.getLogger("trio_lifecycle").removeHandler(spy)
        assert user == [False] * 4
        assert set(bookkeeping) == {True}
