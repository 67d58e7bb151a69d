"""The test kit itself."""

import random
import sys
import threading
import time

import pytest
import trio
import trio._core._run

import trio_lifecycle as tl
from trio_lifecycle import adapters
from trio_lifecycle.testing import ManualToken, explore, fake, hold_clock_for_threads, sweep


async def race():
    order = []

    async def arrive(name):
        order.append(name)

    async with trio.open_nursery() as nursery:
        for name in "abcd":
            nursery.start_soon(arrive, name)
    return "".join(order)


class TestExplore:
    def test_orders_are_fully_shuffled_and_a_seed_replays_them(self):
        def orders(**options):
            seen = []

            async def test():
                seen.append((await race(), random.random()))

            explore(test, **options)
            return seen

        many = orders(schedules=300)
        assert len({order for order, _ in many}) == 24
        assert orders(schedules=1, seed=57) == [many[57]]

    def test_a_failure_is_raised_with_the_call_that_replays_it(self):
        async def unlucky():
            assert await race() != "cadb"

        with pytest.raises(AssertionError) as caught:
            explore(unlucky, schedules=1000)
        replay = caught.value.__notes__[0].split("to replay it: ")[1]
        with pytest.raises(AssertionError, match="cadb"):
            eval(replay, {"explore": explore, "unlucky": unlucky})

    def test_the_scheduler_is_left_as_it_was(self):
        def state():
            run = trio._core._run
            return run._ALLOW_DETERMINISTIC_SCHEDULING, run._r.getstate(), random.getstate()

        before = state()
        explore(race, schedules=2)
        with pytest.raises(ValueError, match="non-negative"):
            explore(lambda: trio.sleep(-1))
        assert state() == before

    @pytest.mark.parametrize("shield", [False, True])
    def test_a_deadlock_fails_with_its_task_tree(self, shield):
        async def waits_for_nobody():
            with trio.CancelScope(shield=shield):
                await trio.Event().wait()

        async def test():
            await trio.sleep(5)
            await tl.lifecycle(tl.job(waits_for_nobody)).run()

        with pytest.raises(AssertionError, match=r"(?s)deadlock.*time 5:.*in waits_for_nobody"):
            explore(test)
        assert not trio.lowlevel.in_trio_run()
        explore(race, schedules=1)

    def test_a_run_that_never_ends_fails_too(self):
        app = tl.lifecycle(checks=[tl.Check(list, interval=1)])
        with pytest.raises(AssertionError, match=r"not over after 0\.3s"):
            explore(app.run, timeout=0.3)

    def test_a_slow_thread_is_no_deadlock(self):
        ended = []

        async def test():
            await trio.to_thread.run_sync(time.sleep, 0.4)
            ended.append(trio.current_time())

        explore(test, schedules=1)
        assert ended == [0]

    async def test_inside_trio_it_says_what_to_do(self):
        with pytest.raises(RuntimeError, match="from a plain def"):
            explore(race)


class TestSweep:
    @staticmethod
    def make():
        async def careless(stop_token):
            await trio.sleep(0.5)
            await trio.lowlevel.checkpoint()
            asked_before = stop_token.cancelled
            await trio.lowlevel.checkpoint()
            await trio.lowlevel.checkpoint()
            if stop_token.cancelled and not asked_before:
                raise ValueError("caught in the window")
            await stop_token.wait()

        return tl.lifecycle(fake("db"), tl.Service(careless))

    def test_it_finds_a_narrow_window_and_says_how_to_replay_it(self):
        with pytest.raises(AssertionError) as caught:
            sweep(self.make)
        message = str(caught.value)
        assert "trigger 'stop', seed 0" in message
        assert "ValueError: caught in the window" in message
        assert "'careless' was running at careless (" in message
        with pytest.raises(AssertionError) as again:
            eval(message.split("To replay it: ")[1], {"sweep": sweep, "make": self.make})
        assert str(again.value) == message

    def test_it_tries_every_step_with_both_triggers(self):
        reports = []
        sweep(lambda: tl.lifecycle(fake("a", start_time=0.5), fake("b")), check=reports.append)
        for trigger in tl.Trigger.STOP, tl.Trigger.PARENT:
            mine = [report for report in reports if report.cause.trigger is trigger]
            assert len(mine) == len(reports) / 2
            ready = {tuple(s.ready_at is not None for s in r.services.values()) for r in mine}
            assert ready == {(False, False), (True, False), (True, True)}

    def test_one_step_can_be_replayed(self):
        reports = []
        sweep(lambda: tl.lifecycle(fake("a")), check=reports.append, step=3, trigger="cancel")
        assert [report.cause.trigger for report in reports] == [tl.Trigger.PARENT]

    def test_it_ends_with_a_lifecycle_that_ends_by_itself(self):
        reports = []
        job = tl.job(trio.lowlevel.checkpoint, main=True)
        sweep(lambda: tl.lifecycle(job), run_for=1e9, check=reports.append)
        assert reports[-1].ending is tl.Ending.COMPLETED

    @pytest.mark.parametrize(
        ("service", "check", "message"),
        [
            (fake("a", stop_time=99), None, "the report is not clean"),
            (fake("a", hang_time=99, graceful=False), id, "check returned"),
            (fake("a", hang_time=99, graceful=False), print, "it abandoned a"),
            (fake("a"), lambda report: False, "check returned False"),
            (fake("a"), lambda report: 1 / 0, "ZeroDivisionError"),
        ],
    )
    def test_what_fails_a_run(self, service, check, message):
        with pytest.raises(AssertionError, match=message):
            sweep(lambda: tl.lifecycle(service), check=check)

    def test_a_leaked_task_fails_a_run(self):
        async def leaky():
            trio.lowlevel.spawn_system_task(trio.sleep_forever, name="stray")

        with pytest.raises(AssertionError, match=r"leaked tasks:\s+task 'stray'"):
            sweep(lambda: tl.lifecycle(tl.job(leaky)))

    def test_work_that_is_abandoned_for_good_does_not_hang_it(self):
        async def stuck():
            with trio.CancelScope(shield=True):
                await trio.sleep_forever()

        with pytest.raises(AssertionError, match="it abandoned stuck"):
            sweep(lambda: tl.lifecycle(tl.Service(stuck)))

    def test_make_must_make_a_new_controller(self):
        app = tl.lifecycle()
        with pytest.raises(AssertionError, match="must return a new lifecycle"):
            sweep(lambda: app)


class TestTheClock:
    @pytest.mark.parametrize("held", [True, False])
    async def test_real_thread_work_causes_no_false_timeout(self, autojump_clock, held):
        if held:
            hold_clock_for_threads(patience=10)
        job = tl.job(lambda: trio.to_thread.run_sync(time.sleep, 0.05), start_timeout=30, main=True)
        app = tl.lifecycle(job)
        if held:
            await app.run()
            await trio.sleep(1e6)
            assert trio.current_time() == 1e6
        else:
            with pytest.RaisesGroup(TimeoutError):
                await app.run()
            await app.wait_unwound()

    async def test_nor_does_a_process(self, autojump_clock):
        hold_clock_for_threads(patience=20)
        with trio.fail_after(30):
            await trio.run_process([sys.executable, "-S", "-c", "pass"])
        assert trio.current_time() == 0

    async def test_time_still_passes_beside_a_thread_that_lives_on(self, autojump_clock):
        hold_clock_for_threads(patience=0.5)
        async with tl.lifecycle(adapters.thread(threading.Event.wait)) as app:
            await trio.sleep(1e6)
        assert (app.report.clean, trio.current_time()) == (True, 1e6)

    async def test_it_needs_a_mock_clock(self):
        with pytest.raises(RuntimeError, match="autojump_clock"):
            hold_clock_for_threads()


async def test_a_manual_token_collects_notes():
    token = ManualToken()
    token.note_cut_short("dropped 3")
    assert (token.cut_short, isinstance(token, tl.StopToken)) == (["dropped 3"], True)


def test_the_fixture(pytester):
    pytester.makeini("[pytest]\ntrio_mode = true")
    pytester.makeconftest('pytest_plugins = ["trio_lifecycle.testing.plugin"]')
    pytester.makepyfile("""
        import pytest, trio
        import trio_lifecycle as tl
        from trio_lifecycle.testing import fake

        async def leaky():
            trio.lowlevel.spawn_system_task(trio.sleep_forever)

        async def test_pass_stopped_afterwards(run_lifecycle, autojump_clock, nursery):
            app = await run_lifecycle(tl.lifecycle(fake("a", start_time=1, stop_time=1)))
            nursery.start_soon(trio.sleep_forever)
            assert app.state is tl.State.RUNNING

        async def test_pass_stop_and_wait(run_lifecycle, autojump_clock):
            app = await run_lifecycle(tl.lifecycle(fake("a")))
            app.stop()
            assert (await app.wait()).clean
            await trio.sleep(100)

        @pytest.mark.parametrize("start_time", [0, 5])
        async def test_pass_expected_error(run_lifecycle, autojump_clock, start_time):
            a = fake("a", start_time=start_time, fail_after=1)
            app = await run_lifecycle(tl.lifecycle(a), expect_unclean=True)
            assert (await app.wait()).ending is tl.Ending.FAILED

        async def test_pass_expected_abandonment(run_lifecycle, autojump_clock):
            a = fake("a", graceful=False, hang_time=99)
            await run_lifecycle(tl.lifecycle(a), expect_unclean=True)

        async def test_pass_expected_leak(run_lifecycle):
            await run_lifecycle(tl.lifecycle(tl.job(leaky)), expect_leak=True)

        async def test_fail_unclean(run_lifecycle, autojump_clock):
            await run_lifecycle(tl.lifecycle(fake("a", stop_time=99)))

        async def test_fail_error(run_lifecycle, autojump_clock):
            await run_lifecycle(tl.lifecycle(fake("a", fail_after=1)))
            await trio.sleep_forever()

        async def test_fail_leak(run_lifecycle):
            await run_lifecycle(tl.lifecycle(tl.job(leaky)))

        async def test_fail_own_assertion(run_lifecycle):
            await run_lifecycle(tl.lifecycle(fake("a")))
            assert "mine" == "wrong"

        async def test_fail_not_a_controller(run_lifecycle):
            await run_lifecycle(fake("a"))
    """)
    result = pytester.runpytest_subprocess("-rA", timeout=50)
    result.assert_outcomes(passed=6, failed=5)
    result.stdout.no_fnmatch_line("FAILED*test_pass*")
    text = result.stdout.str()
    for message in "is not clean", "a failed, as scripted", "leaked tasks", "'mine'", "write run_":
        assert message in text
