"""One run of a leader: stand by, lead, and stand by again, until its turn to stop."""

import logging
from collections.abc import Callable
from contextvars import ContextVar
from typing import Any

import outcome
import trio

from .._base._errors import describe, leaves
from .._base._log import log
from .._base._text import one_line
from .._core._controller import Controller
from .._core._inside import Inside
from .._core._tenant import Tenant, keep_private
from .._data._backoff import Backoff, delay
from .._data._report import Interrupted
from .._data._service import Service
from .._data._token import StopToken

_BACKOFF = Backoff(0.25, maximum=2)
# A lock need not say that it has reached its store. One that has not failed for this long has.
_REACHED_AFTER = 10.0

_on_reached: ContextVar[Callable[[], None]] = ContextVar("on_reached")


def note_reached() -> None:
    """Tell the leader, if this lock has one, that the store answers and another holds the lock."""
    _on_reached.get(lambda: None)()


class Campaign:
    def __init__(
        self,
        inside: Inside,
        turn: StopToken,
        shutdown: StopToken,
        make_holder: Callable[[], Controller],
        make_subtree: Callable[[Service[Any]], Controller],
        lock: Service[Any],
    ) -> None:
        self._inside, self._turn, self._shutdown = inside, turn, shutdown
        self._make_holder, self._make_subtree = make_holder, make_subtree
        self._lock = lock
        self._backoff = lock._spec.restart.backoff if lock._spec.restart else _BACKOFF
        self._failures = 0
        self._trouble: str | None = None

    @property
    def _is_over(self) -> bool:
        return self._turn.cancelled or self._inside.shutting_down

    async def run(self) -> None:
        _on_reached.set(self._reached)
        with self._turn.scope():
            await self._inside.until_trial_is_over()
        while not self._is_over:
            if await self._term():
                return
            with self._turn.scope():
                await trio.sleep(delay(self._backoff, max(self._failures - 1, 0)))
        await self._turn.wait()

    async def _term(self) -> bool:
        """Try for the lock once, and lead if it comes. Tell whether the services ended it."""
        holder, taken = self._make_holder(), trio.Event()
        keep_private(holder)
        result: outcome.Outcome[bool] = outcome.Value(False)
        async with trio.open_nursery() as nursery:
            nursery.start_soon(self._hold, holder, taken)
            try:
                with self._turn.scope(), self._shutdown.scope(), holder.token.scope():
                    with trio.move_on_after(_REACHED_AFTER):
                        await taken.wait()
                    self._reached()
                    await taken.wait()
                if taken.is_set() and not (self._is_over or holder.token.cancelled):
                    # Raised below, so that the nursery adds no group around the services' own.
                    result = await outcome.acapture(self._lead, holder)
            finally:
                holder.stop()
        return result.unwrap()

    async def _hold(self, holder: Controller, taken: trio.Event) -> None:
        # Shielded, since only the end of the services may release the lock.
        with trio.CancelScope(shield=True):
            try:
                async with holder:
                    taken.set()
                    await holder.token.wait()
            except Interrupted:
                pass
            except Exception as group:
                self._note_failure(next(leaves(group)), was_taken=taken.is_set())
            await holder.wait_unwound()

    async def _lead(self, holder: Controller) -> bool:
        value = holder.value(self._lock)

        async def gate(task_status: trio.TaskStatus[object]) -> None:
            # The trigger may fall in the few steps between taking the lock and this.
            if self._is_over:
                tenant.evict("the shutdown came first")
            else:
                self._log(logging.INFO, "leading", "has the lock, and leads")
                task_status.started(value)
            await trio.sleep_forever()

        async def watch() -> None:
            with holder.token.scope():
                await self._turn.wait()
                assert self._turn.cause is not None
                tenant.stop(self._turn.cause)
                await trio.sleep_forever()
            tenant.evict("the lock was lost")

        subtree = self._make_subtree(Service(gate))
        tenant = Tenant(subtree)
        async with trio.open_nursery() as nursery:
            nursery.start_soon(watch)
            result = await outcome.acapture(subtree.run)
            # Work that ignores cancellation keeps the lock, and keeps a second copy from starting.
            with trio.CancelScope(shield=True):
                await subtree.wait_unwound()
            nursery.cancel_scope.cancel()
        result.unwrap()
        if tenant.is_evicted:
            return False
        # An interrupted start is no loss elsewhere, since it shows. Here the program was ready.
        for name in tenant.unfinished_jobs():
            self._turn.note_cut_short(f"it was stopped before its job {name!r} had finished")
        return True

    def _reached(self) -> None:
        if self._trouble is not None:
            self._log(logging.INFO, "lock_reached", "can reach its lock again")
        self._failures, self._trouble = 0, None
        self._inside.set_trouble(None)

    def _note_failure(self, error: BaseException, *, was_taken: bool) -> None:
        why = one_line(describe(error))
        if was_taken:
            what = "or could not release it" if self._is_over else "and stands by"
            self._log(logging.WARNING, "lock_lost", f"has lost its lock, {what}: {why}")
            return
        self._failures += 1
        if self._trouble is None:  # one line for each outage, however long
            self._log(logging.WARNING, "lock_unreachable", f"cannot reach its lock: {why}", error)
        self._trouble = f"its lock cannot be reached: {why}"
        self._inside.set_trouble(self._trouble)

    def _log(self, level: int, event: str, text: str, error: BaseException | None = None) -> None:
        log(level, self._inside.name, event, "%r %s", self._inside.name, text, error=error)
