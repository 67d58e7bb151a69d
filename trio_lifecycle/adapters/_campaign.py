"""One run of a leader: stand by, lead, and stand by again, until its turn to stop."""

import logging
from collections.abc import Callable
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
from ._lock_support import checks, is_incurable, listener

_BACKOFF = Backoff(0.25, maximum=2)
# A lock need not say that it has reached its store. One that has not failed for this long has.
_REACHED_AFTER = 10.0
# How long the start waits for a store's verdict, before it goes on without one.
_CHECK_WITHIN = 2.0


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
        #: Whether the lock has worked in this run. From then on, any error may be a passing one.
        self._has_worked = False
        self._fatal: BaseException | None = None
        #: Set when a lock says that it is lost, and stays until the services have ended.
        self._lost = trio.Event()

    @property
    def _is_over(self) -> bool:
        return self._turn.cancelled or self._inside.shutting_down

    async def check(self, start_timeout: float) -> None:
        """Try the store of one of our own locks, and raise an error that waiting cannot cure."""
        # Searched and not looked up, since a user's function may not be hashable.
        check = next((each for fn, each in checks.items() if fn is self._lock._spec.fn), None)
        if check is None:
            return
        with trio.move_on_after(min(_CHECK_WITHIN, start_timeout / 2)):
            try:
                await check()
            except Exception as error:
                if is_incurable(error):
                    raise
                self._note_failure(error, was_taken=False)

    async def run(self) -> None:
        with self._turn.scope():
            await self._inside.until_trial_is_over()
        while not self._is_over:
            if await self._term():
                return
            if self._fatal is not None:
                raise self._fatal
            with self._turn.scope():
                await trio.sleep(delay(self._backoff, max(self._failures - 1, 0)))
        await self._turn.wait()

    async def _term(self) -> bool:
        """Try for the lock once, and lead if it comes. Tell whether the services ended it."""
        holder, taken = self._make_holder(), trio.Event()
        self._lost = trio.Event()
        keep_private(holder)
        result: outcome.Outcome[bool] = outcome.Value(False)
        async with trio.open_nursery() as nursery:
            nursery.start_soon(self._hold, holder, taken)
            try:
                with self._turn.scope(), self._shutdown.scope(), holder.token.scope():
                    with trio.move_on_after(_REACHED_AFTER):
                        await taken.wait()
                    self.note_reached()
                    await taken.wait()
                if taken.is_set() and not (self._is_over or holder.token.cancelled):
                    # Raised below, so that the nursery adds no group around the services' own.
                    result = await outcome.acapture(self._lead, holder)
            finally:
                holder.stop()
        return result.unwrap()

    async def _hold(self, holder: Controller, taken: trio.Event) -> None:
        listener.set(self)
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

        async def heed_loss() -> None:
            await self._lost.wait()
            tenant.evict("the lock was lost")

        subtree = self._make_subtree(Service(gate))
        tenant = Tenant(subtree)
        async with trio.open_nursery() as nursery:
            nursery.start_soon(watch)
            nursery.start_soon(heed_loss)
            result = await outcome.acapture(subtree.run)
            # Work that ignores cancellation keeps the lock, and keeps a second copy from starting.
            with trio.CancelScope(shield=True):
                await subtree.wait_unwound()
            nursery.cancel_scope.cancel()
        result.unwrap()
        return not tenant.is_evicted

    def note_lost(self, error: Exception) -> None:
        self._note_failure(error, was_taken=True)
        self._lost.set()

    def note_reached(self) -> None:
        self._has_worked = True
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
        if is_incurable(error) and not self._has_worked:
            self._fatal = error  # the store was out of reach at the start, or this would have shown
            return
        self._failures += 1
        if self._trouble is None:  # one line for each outage, however long
            self._log(logging.WARNING, "lock_unreachable", f"cannot reach its lock: {why}", error)
        self._trouble = f"its lock cannot be reached: {why}"
        self._inside.set_trouble(self._trouble)

    def _log(self, level: int, event: str, text: str, error: BaseException | None = None) -> None:
        log(level, self._inside.name, event, "%r %s", self._inside.name, text, error=error)
