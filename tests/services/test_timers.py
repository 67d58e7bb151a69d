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
    assert [time for _, time in wakes] == [0, 11, 23, 40]
    assert wakes.timers.nearest() == 51  # a success forgets the failures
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
async def test_nothing_fires_once_the_token_has():
    wakes, token = Wakes(), ManualToken()
    wakes.timers.hold("k", 0)
    token.fire()
    await wakes.timers.run(stop_token=token)
    assert wakes == []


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


class TestPeriodic:
    @explored()
    async def test_no_drift_no_overlap_and_no_burst(self, caplog):
        calls, takes = [], iter([1, 10, 25, 3, 4])

        async def tick(db):
            calls.append((db, trio.current_time()))
            await trio.sleep(next(takes))

        db = fake("db", value="pool")
        report = await run_for(61, tl.lifecycle(db, tl.periodic(tick, every=10, needs={"db": db})))
        assert calls == [("pool", time) for time in (0, 10, 20, 50, 60)]
        assert (report.duration, report.clean) == (3, True)  # the last call could finish
        assert [r.message for r in logged(caplog, "beats_skipped")] == [
            "'tick' fell behind, and skips 2 of its beats"
        ]

    @explored(1)
    async def test_rounding_costs_no_beat(self):
        calls = []

        async def tick(stop_token):
            calls.append(stop_token.cancelled)
            await trio.sleep_until(len(calls) * 0.1)

        await run_for(99.95, tl.lifecycle(tl.periodic(tick, every=0.1)))
        assert calls == [False] * 1000

    @explored()
    async def test_an_error_is_the_services_failure(self):
        async def tick():
            raise OSError

        with pytest.RaisesGroup(OSError):
            await tl.lifecycle(tl.periodic(tick, every=10, restart=steady(limit=2))).run()
        assert trio.current_time() == 2


@pytest.mark.parametrize(("seconds", "expected"), [(2, []), (25, [3, 13, 23])])
async def test_the_beat_counts_from_the_delay(autojump_clock, seconds, expected):
    calls = []
    beat = tl.periodic(lambda: calls.append(trio.current_time()), every=10, delay=3)
    async with tl.lifecycle(beat) as app:
        await trio.sleep(seconds)
    assert (calls, trio.current_time(), app.report.clean) == (expected, seconds, True)


@pytest.mark.parametrize("delay", [-1, inf, "3"])
def test_a_bad_delay_is_named(delay):
    with pytest.raises((TypeError, ValueError), match="delay"):
        tl.periodic(print, every=1, delay=delay)
