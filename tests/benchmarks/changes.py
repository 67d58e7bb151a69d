"""What it costs to change a running program, in processor time."""

import gc
import time
from functools import partial
from statistics import median

import trio

import trio_lifecycle as tl

from .contenders import service
from .measuring import ratio, ratio_row, ratio_table, row, sample, table

CROWD = 10_000
CHANGES = 1_000
USES = 20_000


def member(name, settings=None):
    return tl.Service(service, name=name)


def crowd(n):
    return dict.fromkeys(map(str, range(n)), 0)


def in_a_group(measure, *args):
    async def run():
        group = tl.group()
        async with tl.lifecycle(group, shutdown_timeout=100) as app:
            return await measure(app.value(group), *args)

    return trio.run(run)


async def add_and_remove(group, beside):
    await group.sync(crowd(beside), member)
    gc.collect()  # what the set-up has made due is not the cost of a change
    began = time.process_time()
    for _ in range(CHANGES):
        await group.add(member("guest"))
        await group.remove("guest")
    return (time.process_time() - began) / CHANGES


async def by_hand():
    async def run(scope, done, task_status):
        with scope:
            await service(task_status)
        done.set()

    async with trio.open_nursery() as nursery:
        began = time.process_time()
        for _ in range(CHANGES):
            scope, done = trio.CancelScope(), trio.Event()
            await nursery.start(run, scope, done)
            scope.cancel()
            await done.wait()
        return (time.process_time() - began) / CHANGES


async def sync_all_and_then_one(group, changes=10):
    wanted = crowd(CROWD)
    began = time.process_time()
    await group.sync(wanted, member)
    for_all = time.process_time() - began
    gc.collect()
    began = time.process_time()
    for name in map(str, range(changes)):
        wanted[name] = 1
        await group.sync(wanted, member)
    return for_all, (time.process_time() - began) / changes


async def reload_subtrees(count):
    def host(name, settings):
        return tl.resource(lambda: tl.lifecycle(tl.Service(service, reloadable=True)))

    async with tl.lifecycle(group := tl.group(), shutdown_timeout=100) as app:
        await app.value(group).sync(crowd(count), host)
        gc.collect()
        began = time.process_time()
        await app.reload()
        return time.process_time() - began


async def use():
    async def user(live):
        began = time.process_time()
        for _ in range(USES):
            with live.use():
                pass
        return (time.process_time() - began) / USES

    provider = tl.Service(service)
    job = tl.job(user, needs={"live": tl.live(provider)})
    async with tl.lifecycle(provider, job) as app:
        return app.value(job)


async def checkpoint():
    began = time.process_time()
    for _ in range(USES):
        await trio.lowlevel.checkpoint()
    return (time.process_time() - began) / USES


def main():
    few, many = (partial(in_a_group, add_and_remove, n) for n in (10, CROWD))
    adds = sample({"ours": few, "by hand": partial(trio.run, by_hand)}, 11)
    beside = sample({"few": few, "many": many}, 3)
    syncs = sample({"both": partial(in_a_group, sync_all_and_then_one)}, 3)
    sync_all, sync_one = zip(*syncs["both"], strict=True)
    uses = sample({fn: partial(trio.run, fn) for fn in (use, checkpoint)}, 9)
    reloads = sample({n: partial(trio.run, reload_subtrees, n) for n in (10, 100, 1000)}, 5)

    table("processor time", "µs")
    for label, times in {
        "add and remove a member": adds["ours"],
        "the same by hand": adds["by hand"],
        "the same beside 10,000 members": beside["many"],
        "sync that starts 10,000 members": sync_all,
        "sync of 10,000 with one changed": sync_one,
        "with live.use()": uses[use],
        "one checkpoint": uses[checkpoint],
    }.items():
        row(label, f"{median(times) * 1e6:,.1f}")
    ratio_table()
    ratio_row("add and remove, against by hand", [ratio(adds["ours"], adds["by hand"])], 2.0, 1.2)
    ratio_row("beside 10,000, against beside 10", [ratio(beside["many"], beside["few"])], 1.5, 1.1)
    growth = [ratio(reloads[10 * n], reloads[n]) for n in (10, 100)]
    ratio_row("a reload of ten times the subtrees", growth, 14, 11)
    # Two decimals would hide whether this one meets its aim.
    row(
        "sync with one changed, against starting all",
        f"{ratio(sync_one, sync_all):.4f}",
        0.05,
        0.01,
    )
    ratio_row("live.use(), against a checkpoint", [ratio(uses[use], uses[checkpoint])], 0.25, 0.1)
