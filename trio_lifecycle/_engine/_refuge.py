"""A nursery that can be left while its children still run.

A task launched by `await refuge.start(fn)` stays a child of its *caller* until someone
calls its `task_status.started()`, which moves it and all below it into `refuge`. So all
user code runs under one such task, `_keep`, and `refuge` belongs to a system task.
Until `move_tasks_out()`, every service is an ordinary descendant of the block.
"""

import logging
from collections.abc import Awaitable, Callable

import trio
from trio.lowlevel import enable_ki_protection

from .._base._log import log


class Refuge:
    #: Where to spawn user code. No enclosing cancel scope reaches it.
    nursery: trio.Nursery

    def __init__(self, work: Callable[[], Awaitable[None]], on_empty: Callable[[], None]) -> None:
        """The nursery stays open at least until `work` returns."""
        self._work = work
        self._on_empty = on_empty
        self._status: trio.TaskStatus[None] | None = None
        self._opened = trio.Event()
        #: Set once none of its tasks is left.
        self.empty = trio.Event()

    async def open(self, parent: trio.Nursery) -> None:
        trio.lowlevel.spawn_system_task(self._shelter, parent, name="trio_lifecycle refuge")
        with trio.CancelScope(shield=True):
            await self._opened.wait()

    def move_tasks_out(self) -> None:
        """Move whatever still runs out from under the block."""
        if self._status is not None:
            self._status.started()
            self._status = None

    async def _shelter(self, parent: trio.Nursery) -> None:
        try:
            with trio.CancelScope(shield=True):
                async with trio.open_nursery() as refuge:
                    parent.start_soon(self._shield, refuge, name="trio_lifecycle shield")
                    await self._opened.wait()  # from here, the pending start keeps it open
        except BaseException as error:  # or it would crash Trio, from a system task
            log(logging.ERROR, None, "late_error", "abandoned work broke Trio's rules", error=error)
        self.empty.set()
        self._on_empty()

    @enable_ki_protection
    async def _shield(self, refuge: trio.Nursery) -> None:
        # This shield severs the services from the caller's cancellation. It is needed
        # for move_tasks_out() too: under cancellation, started() moves nothing.
        with trio.CancelScope(shield=True):
            await refuge.start(self._keep, name="trio_lifecycle services")

    @enable_ki_protection
    async def _keep(self, task_status: trio.TaskStatus[None]) -> None:
        self._status = task_status
        try:
            async with trio.open_nursery() as self.nursery:
                self._opened.set()
                # A service that breaks Trio's nesting rules cancels this nursery. It must
                # stay open all the same, for the stop callbacks.
                with trio.CancelScope(shield=True):
                    await self._work()
        except BaseException:
            self._status = None  # the error comes out of start(), and so out of the block
            raise
        self.move_tasks_out()
