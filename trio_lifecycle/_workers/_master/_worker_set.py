"""A set of workers that run the same code. A deploy replaces one set with another."""

from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager
from functools import partial
from math import inf

import trio

from ... import Backoff, Restart, Service, StopToken, lifecycle
from ..._base._text import one_line
from ._child import Child
from ._counts import Counts
from ._settings import Settings, WorkerFailed, WorkerLost, logger
from ._shared import Shared

_REPLACE = Restart(on=WorkerLost, backoff=Backoff(0.25, maximum=15))


class WorkerSet:
    """Until it is put in service, a worker that fails makes the whole set fail."""

    def __init__(
        self, settings: Settings, shared: Shared, is_ending: Callable[[], bool], *, is_first: bool
    ) -> None:
        self.settings = settings
        self.shared = shared
        self._is_ending = is_ending
        self._is_first = is_first
        self.is_in_service = False
        self.children: dict[int, Child] = {}

    @property
    def is_last(self) -> bool:
        return self._is_ending() and (self.is_in_service or self._is_first)

    def should_accept(self, child: Child) -> bool:
        if not (self.is_in_service or self._is_first):
            return False
        # With no peer that could do better, a worker that is starting answers its own probes.
        return child.is_running or not any(each.is_running for each in self.children.values())

    async def review(self) -> None:
        for child in list(self.children.values()):
            await child.update_service()

    @asynccontextmanager
    async def running(self) -> AsyncIterator[None]:
        numbers = range(self.settings.workers)
        self.counts = Counts(len(numbers))
        # Each child keeps the start timeout that the command was given.
        workers = [
            Service(
                partial(self._run_worker, n),
                name=f"worker {n}",
                after=(),
                restart=_REPLACE,
                start_timeout=inf,
            )
            for n in numbers
        ]
        try:
            async with lifecycle(*workers, shutdown_timeout=inf):
                yield
        finally:
            self.counts.close()
            for number in numbers:
                await self.shared.take_back((self, number))

    async def _run_worker(
        self, number: int, task_status: trio.TaskStatus[None], stop_token: StopToken
    ) -> None:
        child = self.children[number] = Child(self, number)
        try:
            await child.run(stop_token, task_status)
        except (WorkerFailed, OSError) as error:
            if stop_token.cancelled or self._is_ending():
                return
            if not self.is_in_service:
                raise WorkerFailed(str(error)) from None
            logger.warning("%s; it is replaced", one_line(str(error)))
            raise WorkerLost(str(error)) from None
        if child.farewell and child.process is not None and child.process.returncode:
            logger.warning("worker %d stopped with status %d", number, child.process.returncode)
