"""Whether memory grows with the changes that a program has been through. Linux only."""

import gc
import re
from contextlib import asynccontextmanager
from functools import partial
from pathlib import Path

import trio

import trio_lifecycle as tl

from .contenders import service
from .measuring import row, table

STEPS = 5


def measure(done):
    gc.collect()
    resident = int(re.search(r"VmRSS:\s*(\d+)", Path("/proc/self/status").read_text())[1])
    # Freed memory that an earlier topic has left could hide a leak from the resident size.
    row(f"{done:,}", f"{resident:,}", f"{len(gc.get_objects()):,}")


async def adds_and_removes(total):
    provider, members = tl.Service(service), tl.group()

    async def holder(value, task_status):
        await service(task_status)

    async with tl.lifecycle(provider, members) as app:
        group = app.value(members)
        for done in range(1, total + 1):
            # Each name is new, so that anything kept by name shows.
            await group.add(tl.Service(holder, name=str(done), needs={"value": provider}))
            await group.remove(str(done))
            if done % (total // STEPS) == 0:
                measure(done)


async def drains(total):
    async def consume(receive, stop_token):
        async for _ in stop_token.drain(receive):
            pass

    async with tl.lifecycle(members := tl.group()) as app:
        group = app.value(members)
        for done in range(1, total + 1):
            send, receive = trio.open_memory_channel(1)
            send.send_nowait(done)
            await group.add(tl.Service(partial(consume, receive), name=str(done)))
            await group.remove(str(done))
            if done % (total // STEPS) == 0:
                measure(done)
    assert app.report.clean


async def reloads(total):
    async def read_settings():
        return object()

    @asynccontextmanager
    async def open_pool(settings):
        yield [settings]

    async def hold(pool):
        await trio.sleep_forever()

    settings = tl.job(read_settings, reloadable=True)
    pool = tl.resource(open_pool, needs={"settings": settings}, reloadable=True)
    holder = tl.Service(hold, name="holder", needs={"pool": pool})
    user = tl.Service(hold, name="user", needs={"pool": tl.live(pool)})
    async with tl.lifecycle(settings, pool, holder, user) as app:
        for done in range(1, total + 1):
            await app.reload()
            if done % (total // STEPS) == 0:
                measure(done)


def main():
    table("members added and removed", "resident kB", "objects")
    trio.run(adds_and_removes, 1_000_000)
    table("members that each drain a channel", "resident kB", "objects")
    trio.run(drains, 1_000_000)
    table("reloads", "resident kB", "objects")
    trio.run(reloads, 100_000)
