"""Replacing workers that are worn, new before old, and one at a time."""

from collections.abc import Callable
from math import inf
from weakref import WeakSet

import trio

from ..._base._text import one_line
from ._child import Child
from ._phases import SetPhase
from ._settings import Settings, WorkerFailed, logger
from ._worker_set import WorkerSet

MB = 2**20
_MEASURE_EVERY = 0.5
_RETRY_AFTER = 15.0
# If a worker is too large from its start, so will the next be.
_SHORTEST_LIFE = 60.0


class Recycler:
    def __init__(
        self, settings: Settings, current: Callable[[], WorkerSet | None], changing: trio.Semaphore
    ) -> None:
        self._limit = settings.max_memory
        self._current = current
        self._changing = changing
        self._measured: WeakSet[Child] = WeakSet()
        self._nap = trio.CancelScope()

    def wake(self) -> None:
        self._nap.cancel()

    async def run(self) -> None:
        while True:
            self._measure()
            now = trio.current_time()
            due_at = min((child.recycle_at for child in self._worn()), default=inf)
            if due_at <= now:
                async with self._changing:
                    await self._recycle_one()
                continue
            measure_at = inf if self._limit == inf else now + _MEASURE_EVERY
            with trio.move_on_at(min(due_at, measure_at)) as self._nap:
                await trio.sleep_forever()

    def _running(self) -> list[Child]:
        current = self._current()
        if current is None or current.phase is not SetPhase.CURRENT:
            return []
        return [child for child in current.workers.values() if child.is_running]

    def _worn(self) -> list[Child]:
        return [child for child in self._running() if child.wear is not None]

    def _measure(self) -> None:
        for child in self._running() if self._limit < inf else ():
            size = (child.process and child.process.memory()) or 0
            if size > self._limit and child.wear is None:
                child.wear = f"it has {size / MB:,.0f} MB, which is over --max-memory"
                if child not in self._measured:
                    child.recycle_at = child.launched_at + _SHORTEST_LIFE
                    text = "worker %d has %.0f MB from its start: raise --max-memory"
                    logger.warning(text, child.number, size / MB)
            self._measured.add(child)

    async def _recycle_one(self) -> None:
        current, now = self._current(), trio.current_time()
        due = [child for child in self._worn() if child.recycle_at <= now]
        if current is None or not due:
            return
        child = min(due, key=lambda child: child.launched_at)
        logger.info("worker %d is recycled: %s", child.number, one_line(str(child.wear)))
        try:
            await current.add([child.number])
        except WorkerFailed as error:
            child.recycle_at = trio.current_time() + _RETRY_AFTER
            if current.phase is SetPhase.CURRENT:
                logger.warning("the old worker goes on, since the new %s", one_line(str(error)))
