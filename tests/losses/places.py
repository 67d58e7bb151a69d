"""The places in which a service can run. Each rule about losses must hold in all of them."""

from contextlib import asynccontextmanager, suppress

import pytest
import trio

import trio_lifecycle as tl
from trio_lifecycle.adapters import leader


def listed(*services):
    return "", services


def in_subtree(*services):
    return "host/", [tl.resource(lambda: tl.lifecycle(*services), name="host")]


def in_group(*services):
    async def add(group):
        await group.add(in_subtree(*services)[1][0])

    group = tl.group()
    return "group/host/", [group, tl.job(add, needs={"group": group})]


def in_leader(*services):
    @asynccontextmanager
    async def lock():
        yield 1

    return "leader/", [leader(tl.resource(lock), *services)]


everywhere = pytest.mark.parametrize("place", [listed, in_subtree, in_group, in_leader])


class Queue:
    """A channel, and a worker that takes `pace` seconds an item and raises for `bad` ones."""

    def __init__(self, backlog=0, pace=0.1, bad=(), size=1000):
        self.send, self.receive = trio.open_memory_channel(size)
        self.pace, self.bad = pace, bad
        self.accepted, self.saved = [], []
        self.fill(backlog)

    def fill(self, count):
        for _ in range(count):
            self.send.send_nowait(len(self.accepted))
            self.accepted.append(len(self.accepted))

    async def worker(self, stop_token):
        async for item in stop_token.drain(self.receive):
            await trio.sleep(self.pace)
            if item in self.bad:
                raise OSError(f"item {item}")
            self.saved.append(item)

    async def producer(self, every=0.1):
        while True:
            await self.send.send(len(self.accepted))
            self.accepted.append(len(self.accepted))
            await trio.sleep(every)

    @property
    def missing(self):
        return len(self.accepted) - len(self.saved)


def said(report):
    """Return the timeline as one line, so that a test need not know where it wraps."""
    return " ".join(str(report).split())


async def ends(app, after=None):
    """Run `app`, stop it `after` some seconds, and return its report, whatever it raises."""
    async with trio.open_nursery() as nursery:

        async def stop():
            await trio.sleep(after)
            app.stop()

        if after is not None:
            nursery.start_soon(stop)
        with suppress(ExceptionGroup, KeyboardInterrupt, SystemExit):
            await app.run()
        nursery.cancel_scope.cancel()
    return app.report
