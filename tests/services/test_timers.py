import gc
import logging
import random
import tracemalloc
from math import inf

import pytest
import trio
import trio.lowlevel

import trio_lifecycle as tl
from trio_lifecycle._rules._deadlines import Deadlines
from trio_lifecycle.testing import ManualToken, fake

from ..helpers import explored, logged, run_for, steady
from ..places import PLACES, placed


class Wakes(list):
    """Timers whose wakes are recorded as (key, time), and then do what `then` says."""

    def __init__(self, then=lambda key: trio.lowlevel.checkpoint()):
        self.then = then
        self.timers = tl.Timers(self.wake, backoff=tl.Backoff(1, jitter=0))

    async def wake(self, key):
        self.append((key, trio.current_time()))
        await self.then(key)

    def app(self):
        return tl.lifecycle(tl.Service(self.timers.run))


@explored()
async def test_holds_fire_at_their_deadlines():
    wakes = Wakes()
    timers = wakes.timers
    assert timers.nearest() is None
    timers.hold("late", 9)
    timers.hold("never", inf)
    async with wakes.app():
        await trio.sleep(1)
        for key, deadline in ("moved", 2), ("moved", 5), (3, 3), (("released",), 2), ("past", 0):
            timers.hold(key, deadline)
        timers.release(("released",))
        timers.release("unknown")
        assert timers.nearest() == 0
        await trio.sleep(20)
    assert wakes == [("past", 1), (3, 3), ("moved", 5), ("late", 9)]
    assert timers.nearest() == inf


@explored()
async def test_fire_due_awaits_its_wakes_and_the_hold_stays_until_then():
    during = []

    async def then(key):
        await trio.sleep(2)
        during.append(wakes.timers.nearest())

    wakes = Wakes(then)
    wakes.timers.hold("due", 0)
    wakes.timers.hold("not due", 1)
    await wakes.timers.fire_due()
    assert (wakes, during, trio.current_time()) == ([("due", 0)], [0], 2)
    assert wakes.timers.nearest() == 1


@explored()
async def test_a_failed_wake_is_due_again_one_backoff_after_it_ended(caplog):
    async def then(key):
        await trio.sleep(10)
        if len(wakes) != 3:
            raise OSError("down")

    wakes = Wakes(then)
    wakes.timers.hold("k", 0)
    async with wakes.app():
        await trio.sleep(40)
        assert wakes.timers.nearest() is None
        wakes.timers.hold("k", 40)
        await trio.sleep(10.5)
        retry_at = wakes.timers.nearest()
        wakes.timers.release("k")
    assert [time for _, time in wakes] == [0, 11, 23, 40]
    assert retry_at == 51  # a success forgets the failures
    assert len(logged(caplog, "wake_failed")) == 3


@pytest.mark.parametrize("fails", [True, False])
@pytest.mark.parametrize("deadline", [None, 0, 7])
@explored()
async def test_a_hold_or_release_during_the_wake_wins_and_never_overlaps(deadline, fails):
    async def then(key):
        if len(wakes) == 1:
            wakes.timers.release(key) if deadline is None else wakes.timers.hold(key, deadline)
            await trio.sleep(3)
            _ = 1 / (not fails)

    wakes = Wakes(then)
    wakes.timers.hold("k", 0)
    await run_for(20, wakes.app())
    assert [time for _, time in wakes] == {None: [0], 0: [0, 3], 7: [0, 7]}[deadline]


@explored(40)
async def test_a_hold_released_just_before_its_wake_begins_never_fires():
    async def then(key):
        wakes.timers.release(not key)

    wakes = Wakes(then)
    wakes.timers.hold(True, 0)
    wakes.timers.hold(False, 0)
    await wakes.timers.fire_due()
    assert len(wakes) == 1


@explored()
async def test_a_slow_wake_delays_no_other_key_and_finishes_at_the_stop(caplog):
    caplog.set_level(logging.INFO, "trio_lifecycle")
    wakes = Wakes(lambda key: trio.sleep(5 if key == "slow" else 0))
    for key, deadline in ("slow", 0), ("quick", 1), ("left", 3):
        wakes.timers.hold(key, deadline)
    report = await run_for(2, wakes.app())
    assert (wakes, report.duration, report.clean) == ([("slow", 0), ("quick", 1)], 3, True)
    assert wakes.timers.nearest() == 3
    assert "1 holds not fired" in logged(caplog, "holds_left")[0].message


@explored(1)
async def test_a_wake_may_be_a_plain_function():
    woken = []
    timers = tl.Timers(woken.append)
    timers.hold("k", 0)
    await timers.fire_due()
    assert (woken, timers.nearest()) == (["k"], None)


@explored()
async def test_a_cancelled_wake_keeps_its_hold():
    wakes = Wakes(lambda key: trio.sleep(5))
    wakes.timers.hold("k", 0)
    with trio.move_on_after(1):
        await wakes.timers.run()
    await wakes.timers.fire_due()
    assert wakes == [("k", 0), ("k", 1)]


@explored()
async def test_there_is_one_firer():
    wakes = Wakes(lambda key: trio.sleep(1))
    timers = wakes.timers
    refusals = 0
    async with wakes.app():
        for second in timers.fire_due, timers.run:
            with trio.move_on_after(1), pytest.raises(RuntimeError, match="is live"):
                await second()
            refusals += trio.current_time() == 0
    timers.hold("k", 0)
    async with trio.open_nursery() as nursery:
        nursery.start_soon(timers.fire_due)
        nursery.start_soon(timers.fire_due)
        await trio.sleep(0.5)
        with pytest.raises(RuntimeError, match="is live"):
            await timers.run()
    assert (refusals, wakes) == (2, [("k", 0)])


@explored()
async def test_only_what_is_due_fires_once_the_token_has():
    wakes, token = Wakes(lambda key: trio.sleep(2)), ManualToken()
    wakes.timers.hold("k", 0)
    wakes.timers.hold("later", 1)
    token.fire()
    await wakes.timers.run(stop_token=token)
    assert (wakes, token.cut_short) == ([("k", 0)], [])


def test_holds_cost_a_logarithmic_number_of_comparisons():
    class Counted(float):
        comparisons = 0

        def __lt__(self, other):
            Counted.comparisons += 1
            return float(self) < float(other)

    queue, n = Deadlines(), 100_000
    deadlines = random.Random(0).sample(range(n), n)
    for key in deadlines:
        queue.set(key, Counted(key))
    assert [queue.pop() for _ in range(n)] == list(range(n))
    assert n < Counted.comparisons < 20 * n  # log2(n) is about 17


def test_holding_one_key_a_million_times_leaves_memory_flat():
    timers = tl.Timers(trio.sleep)
    timers.hold("first", 0)  # so that replaced entries never reach the top of the heap
    for i in range(990_000):
        timers.hold("k", i)
    tracemalloc.start()
    for i in range(10_000):
        timers.hold("k", i)
    gc.collect()
    size, _ = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert size < 10_000


class TestAtTheStop:
    @staticmethod
    def failing(until):
        """Timers with one hold that is due at once, and whose wakes fail before `until`."""

        async def then(key):
            if trio.current_time() < until:
                raise OSError("down")

        wakes = Wakes(then)
        wakes.timers.hold("k", 0)
        return wakes

    @pytest.mark.parametrize("where", PLACES)
    @explored(5)
    async def test_a_hold_that_cannot_be_woken_is_cut_short(self, where, caplog):
        wakes = self.failing(inf)
        wakes.timers.hold("not due", 1000)
        async with placed(where, tl.Service(wakes.timers.run, name="t")) as (app, path):
            await trio.sleep(0.5)
        assert list(app.report.cut_short) == [path]
        [line] = logged(caplog, "cut_short")
        assert "left 1 of its timers' holds overdue" in line.message
        assert {record.service for record in logged(caplog, "wake_failed")} == {path}
        assert [time for _, time in wakes] == [0, 0.5, 2.5, 6.5]
        assert wakes.timers.nearest() == 14.5

    @pytest.mark.parametrize(("until", "times"), [(0.5, [0, 0.5]), (2, [0, 0.5, 2.5])])
    @pytest.mark.parametrize("where", PLACES)
    @explored(5)
    async def test_a_retry_in_the_turn_saves_it(self, where, until, times):
        wakes = self.failing(until)
        async with placed(where, tl.Service(wakes.timers.run)) as (app, _):
            await trio.sleep(0.5)
        assert ([time for _, time in wakes], app.report.clean) == (times, True)
        assert trio.current_time() == times[-1]

    @explored()
    async def test_a_hold_made_on_the_way_out_is_woken(self):
        async def then(key):
            if key < 3:
                wakes.timers.hold(key + 1, 0)

        wakes = Wakes(then)
        last = fake("last", stop=lambda: wakes.timers.hold(1, trio.current_time()))
        report = await run_for(1, tl.lifecycle(tl.Service(wakes.timers.run), last))
        assert (wakes, report.clean) == ([(1, 1), (2, 1), (3, 1)], True)

    @explored()
    async def test_keys_that_hold_themselves_again_do_not_keep_it_from_stopping(self):
        async def then(key):
            wakes.timers.hold(key, trio.current_time() + 1)
            await trio.sleep(2)

        wakes = Wakes(then)
        wakes.timers.hold("k", 0)
        report = await run_for(2.5, tl.lifecycle(tl.Service(wakes.timers.run)))
        assert (trio.current_time(), report.clean) == (4, True)

    @pytest.mark.parametrize("graceful", [True, False])
    @explored()
    async def test_wakes_that_run_out_of_time_are_counted(self, graceful, caplog):
        wakes = Wakes(lambda key: trio.sleep_forever())
        for key in "abc":
            wakes.timers.hold(key, 0)
        report = await run_for(1, tl.lifecycle(tl.Service(wakes.timers.run, graceful=graceful)))
        assert (report.clean, len(wakes)) == (False, 3)
        assert "left 3 of" in logged(caplog, "cut_short")[-1].message

    @explored()
    async def test_a_service_that_passes_no_token_is_counted_too(self):
        wakes = self.failing(inf)
        report = await run_for(2, tl.lifecycle(tl.Service(lambda: wakes.timers.run(), name="t")))
        assert list(report.cut_short) == ["t"]

    @pytest.mark.parametrize("where", PLACES)
    @pytest.mark.parametrize("of_host", [False, True])
    @explored(5)
    async def test_a_restart_leaves_them_to_the_next_run(self, where, of_host):
        wakes = self.failing(1)
        async with placed(where, tl.Service(wakes.timers.run, name="t")) as (app, path):
            await trio.sleep(0.5)
            await app.restart(path.split("/")[0] if of_host else path)
            await trio.sleep(5)
        assert (wakes, app.report.clean) == ([("k", 0), ("k", 1)], True)

    @explored()
    async def test_a_subtree_that_fails_and_comes_back_is_no_loss(self):
        wakes = self.failing(20)
        inner = tl.Service(wakes.timers.run), fake("crash", fail_after=0.5, failures=1)
        host = tl.resource(lambda: tl.lifecycle(*inner), name="host", restart=steady())
        report = await run_for(60, tl.lifecycle(host))
        assert (wakes.timers.nearest(), report.clean) == (None, True)

    @pytest.mark.parametrize(("due", "lost"), [(3, ["t"]), (30, [])])
    @explored()
    async def test_a_restart_that_the_shutdown_overtakes(self, due, lost):
        wakes = Wakes()
        wakes.timers.hold("k", due)
        db = fake("db", fail_after=1, restart=steady(20), critical=False)
        service = tl.Service(
            lambda db, stop_token: wakes.timers.run(stop_token=stop_token),
            name="t",
            needs={"db": db},
            critical=False,
        )
        report = await run_for(5, tl.lifecycle(db, service))
        assert (wakes, list(report.cut_short)) == ([], lost)

    @explored()
    async def test_the_removal_of_a_member_tells_of_it(self):
        wakes = self.failing(inf)
        async with tl.lifecycle(group := tl.group()) as app:
            await app.value(group).add(tl.Service(wakes.timers.run, name="t"))
            report = await app.value(group).remove("t")
        assert list(report.cut_short) == ["group/t"]

    @pytest.mark.parametrize("trigger", [tl.Trigger.STOP, tl.Trigger.RESTART])
    @explored(3)
    async def test_with_no_lifecycle_and_no_deadline_a_hold_gets_one_try(self, trigger):
        wakes, token = self.failing(inf), ManualToken()
        token.fire(trigger)
        await wakes.timers.run(stop_token=token)
        assert len(wakes) == len(token.cut_short) == (trigger is tl.Trigger.STOP)
