"""How costs grow with the size of a program, and how far a crowd overruns its budget."""

import gc
import logging
import time
from functools import partial
from statistics import median

import trio
from trio.testing import MockClock

import trio_lifecycle as tl

from .contenders import service
from .measuring import ratio, ratio_row, ratio_table, sample

AT_ONCE = tl.Restart(backoff=tl.Backoff(0))
CROWD, BUDGET = 50_000, 2


def on_mock_clock(fn, *args):
    """Return the processor time that `fn` measures."""
    return trio.run(fn, *args, clock=MockClock(autojump_threshold=0))


async def restarts_beside(n, restarts=500):
    async def flaky(task_status):
        task_status.started()
        await trio.sleep(1)
        raise OSError

    first = tl.Service(flaky, restart=AT_ONCE)
    # Half of them wait for it by their place in the list, and half by name.
    others = [tl.Service(service, name=str(i), after=[first] if i % 2 else None) for i in range(n)]
    async with tl.lifecycle(first, *others):
        began = time.process_time()
        await trio.sleep(restarts + 0.5)
        return time.process_time() - began


async def each_restarts_once(n):
    async def flaky(i, task_status):
        task_status.started()
        await trio.sleep_until(i + 1 if trio.current_time() == 0 else float("inf"))
        raise OSError

    services = [tl.Service(partial(flaky, i), name=str(i), restart=AT_ONCE) for i in range(n)]
    async with tl.lifecycle(*services):
        began = time.process_time()
        await trio.sleep(n + 1)
        return time.process_time() - began


async def checks_with_restart(n):
    checks = [tl.Check(list, name=str(i), interval=1) for i in range(n)]
    began = time.process_time()
    async with tl.lifecycle(tl.Service(service, checks=checks, restart=tl.Restart())):
        await trio.sleep(2.5)
    return time.process_time() - began


async def subscribers(n):
    app = tl.lifecycle(tl.Service(service))
    began = time.process_time()
    channels = [app.events() for _ in range(n)]
    async with app:
        pass
    del channels
    return time.process_time() - began


async def lifecycles_in_one_service(n):
    async def host(task_status):
        async with trio.open_nursery() as nursery:
            for _ in range(n):
                await nursery.start(tl.lifecycle().run)
            task_status.started()

    began = time.process_time()
    async with tl.lifecycle(tl.Service(host), shutdown_timeout=100):
        pass
    return time.process_time() - began


async def overrun(after):
    async def hang():
        with trio.CancelScope(shield=True):
            await release.wait()

    release = trio.Event()
    services = [tl.Service(hang, name=str(i), after=after) for i in range(CROWD)]
    async with tl.lifecycle(*services, shutdown_timeout=BUDGET):
        began = time.perf_counter()
    took = time.perf_counter() - began
    release.set()
    return (took - BUDGET) / BUDGET


GROWTH = {
    "each restarts once, in turn": (each_restarts_once, 500),
    "checks with restart=": (checks_with_restart, 500),
    "subscribers": (subscribers, 1_000),
    "lifecycles in one service": (lifecycles_in_one_service, 200),
}


def main():
    # The lines are made, as they would be for a user, but not written.
    logging.getLogger("trio_lifecycle").addHandler(logging.NullHandler())
    ratio_table()
    times = sample({n: partial(on_mock_clock, restarts_beside, n) for n in (10, 10_000)}, 5)
    ratio_row(
        "one restart beside 10,000, against beside 10", [ratio(times[10_000], times[10])], 2, 1.2
    )
    for label, (fn, n) in GROWTH.items():
        times = sample({size: partial(on_mock_clock, fn, size) for size in (n, 10 * n)}, 5)
        ratio_row(f"ten times as many: {label}", [ratio(times[10 * n], times[n])], 14, 11)
    fn, n = GROWTH["lifecycles in one service"]
    gc.disable()
    times = sample({size: partial(on_mock_clock, fn, size) for size in (n, 10 * n)}, 1)
    gc.enable()
    ratio_row("the same, with no garbage collector", [ratio(times[10 * n], times[n])])
    overruns = sample({after: partial(trio.run, overrun, after) for after in (None, ())}, 1)
    ratio_row("overrun by 50,000: a stack, after=()", map(median, overruns.values()), 0.5, 0.1)
