"""Ways to start and stop n trivial services.

Each builds its services, starts them, calls `while_running()` once all are up, and stops them.
"""

import asyncio
import logging

import trio

import trio_lifecycle as tl


async def service(task_status=trio.TASK_STATUS_IGNORED):
    task_status.started()
    await trio.sleep_forever()


async def bare_nursery(n, while_running):
    async with trio.open_nursery() as nursery:
        for _ in range(n):
            nursery.start_soon(service)
        await trio.lowlevel.checkpoint()
        await trio.lowlevel.checkpoint()
        while_running()
        nursery.cancel_scope.cancel()


async def by_hand(n, while_running):
    async def run(scope, done, task_status):
        with scope:
            await service(task_status)
        done.set()

    started = []
    async with trio.open_nursery() as nursery:
        for _ in range(n):
            scope, done = trio.CancelScope(), trio.Event()
            await nursery.start(run, scope, done)
            started.append((scope, done))
        while_running()
        for scope, done in reversed(started):
            scope.cancel()
            await done.wait()


async def ours(after, n, while_running):
    async with tl.lifecycle(*(tl.Service(service, name=str(i), after=after) for i in range(n))):
        while_running()


def aiomisc_services(n, while_running):
    import aiomisc

    class Trivial(aiomisc.Service):
        async def start(self):
            self.start_event.set()
            # Kept, since asyncio holds tasks only weakly.
            self.forever = asyncio.get_running_loop().create_future()
            await self.forever

    with aiomisc.entrypoint(*(Trivial() for _ in range(n)), log_config=False):
        while_running()


def mode_services(n, while_running):
    import mode

    logging.getLogger("mode").setLevel(logging.WARNING)

    class Trivial(mode.Service):
        @mode.Service.task
        async def wait(self):
            await asyncio.get_running_loop().create_future()

    async def main():
        root = mode.Service()
        for _ in range(n):
            root.add_dependency(Trivial())
        await root.start()
        while_running()
        await root.stop()

    asyncio.run(main())


# Those that are compared run one right after the other.
CONTENDERS = {
    "bare nursery": lambda *args: trio.run(bare_nursery, *args),
    "ours, after=()": lambda *args: trio.run(ours, (), *args),
    "by hand, in order": lambda *args: trio.run(by_hand, *args),
    "ours, as a stack": lambda *args: trio.run(ours, None, *args),
    "aiomisc": aiomisc_services,
    "mode-streaming": mode_services,
}
