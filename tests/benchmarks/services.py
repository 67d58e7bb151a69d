"""Starting, holding and stopping services, and draining a channel."""

import gc
import subprocess
import sys
import tracemalloc
from functools import partial
from itertools import pairwise
from statistics import median

import trio

import trio_lifecycle as tl

from .contenders import CONTENDERS
from .measuring import ratio, ratio_row, ratio_table, row, sample, seconds, table

ROUNDS = {100: 101, 1_000: 31, 10_000: 5}  # for each number of services
STACK, PARALLEL, BY_HAND = "ours, as a stack", "ours, after=()", "by hand, in order"


def bytes_each(contender, n):
    sizes = []

    def measure():
        gc.collect()
        sizes.append(tracemalloc.get_traced_memory()[0])

    gc.collect()
    tracemalloc.start()
    contender(n, measure)
    tracemalloc.stop()
    return sizes[0] / n


async def pass_items(iterate, n=20_000):
    send, receive = trio.open_memory_channel(100)

    async def produce():
        with send:
            for item in range(n):
                await send.send(item)

    async def consume(stop_token):
        async for _ in iterate(stop_token, receive):
            pass

    await tl.lifecycle(tl.Service(consume, main=True), tl.job(produce, main=True)).run()


def import_ratio():
    """In a fresh process, time Trio's import and then ours, which adds to it."""
    code = (
        "from time import perf_counter as now; a = now(); import trio; b = now();"
        "import trio_lifecycle; print((now() - a) / (b - a))"
    )
    return float(subprocess.check_output([sys.executable, "-c", code], timeout=60))


def main():
    times = {
        n: sample({k: partial(seconds, c, n, list) for k, c in CONTENDERS.items()}, rounds)
        for n, rounds in ROUNDS.items()
    }
    memory = {name: bytes_each(contender, max(ROUNDS)) for name, contender in CONTENDERS.items()}
    loops = {"plain": lambda token, channel: channel, "drain": tl.StopToken.drain}
    items = sample({k: partial(seconds, trio.run, pass_items, f) for k, f in loops.items()}, 9)

    def typical(name):
        return [median(times[n][name]) for n in ROUNDS]

    def against(ours, theirs):
        return [ratio(times[n][ours], times[n][theirs]) for n in ROUNDS]

    def growth(name):
        return [larger / smaller for smaller, larger in pairwise(typical(name))]

    table("to start and stop", *(f"{n:,}, ms" for n in ROUNDS), "bytes a service")
    for name in CONTENDERS:
        row(name, *(f"{time * 1000:,.1f}" for time in typical(name)), f"{memory[name]:,.0f}")
    ratio_table()
    ratio_row("stack, against by hand", against(STACK, BY_HAND), "1.08, 1.02, 0.89", 0.6)
    ratio_row("parallel, against a bare nursery", against(PARALLEL, "bare nursery"), 2.5, 1.8)
    ratio_row("memory, against by hand", [memory[STACK] / memory[BY_HAND]], 0.9, 0.7)
    ratio_row("ten times the services, stack", growth(STACK), 14, 11)
    ratio_row("ten times the services, parallel", growth(PARALLEL), 14, 11)
    ratio_row("drain, against async for", [ratio(items["drain"], items["plain"])], 1.2, 1.05)
    ratio_row(
        "import, against that of trio", [median(import_ratio() for _ in range(21))], 1.25, 1.1
    )
