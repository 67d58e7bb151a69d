"""One run of a leader: stand by, lead, and stand by again, until its turn to stop."""

import logging
from collections.abc import Callable, Sequence
from contextlib import AsyncExitStack
from dataclasses import replace
from math import inf
from typing import Any

import outcome
import trio

from .. import (
    Backoff,
    Controller,
    Fact,
    Interrupted,
    Service,
    State,
    StopToken,
    current_controller,
    current_service,
    current_worker,
)
from .._base._errors import describe, leaves
from .._base._log import log
from .._base._text import one_line
from ._common import until_worker_is_taken_out
from ._lock_support import OwnLock, is_incurable, listener

_BACKOFF = Backoff(0.25, maximum=2)
# A lock need not say that it has reached its store. One that has not failed for this long has.
_REACHED_AFTER = 10.0
# How long the start waits for a store's verdict, before it goes on without one.
_CHECK_WITHIN = 2.0
# In a deploy, how long our locks may need: to be taken when free, and to pass to one who waits.
_TIME_TO_TRY = 1.0
_TIME_TO_PASS = 0.5


class LeaderRun:
    def __init__(
        self,
        turn: StopToken,
        lock: Service[Any],
        services: Sequence[Service[Any]],
    ) -> None:
        self._context, self._turn, self._shutdown = (
            current_service(),
            turn,
            current_controller().token,
        )
        self._lock, self._services = lock, services
        self._actual_lock, *self._actual_services = self._context.contents
        restart = self._actual_lock.options["restart"]
        self._backoff = restart.backoff if restart else _BACKOFF
        self._failures = 0
        self._trouble: str | None = None
        #: Whether the lock has worked in this run. From then on, any error may be a passing one.
        self._has_worked = False
        self._fatal: BaseException | None = None
        #: Set when a lock says that it is lost, and stays until the services have ended.
        self._lost = trio.Event()
        #: Its worker is out of service, or has yet to be put in.
        self._is_taken_out = True
        self._leading: Controller | None = None

    @property
    def _is_over(self) -> bool:
        return self._turn.cancelled or self._context.shutting_down

    async def check(self, start_timeout: float) -> None:
        """Try the store of one of our own locks, and raise an error that waiting cannot cure."""
        if not isinstance(self._actual_lock, OwnLock):
            return
        with trio.move_on_after(min(_CHECK_WITHIN, start_timeout / 2)):
            try:
                await self._actual_lock.check()
            except Exception as error:
                if is_incurable(error):
                    raise
                self._note_failure(error, was_taken=False)

    async def run(self) -> None:
        while not self._is_over:
            with self._turn.scope():
                await self._context.until_in_service()
            if self._is_taken_out:
                self._is_taken_out = False
                self._delay_probation("is trying for its lock", _TIME_TO_TRY)
            if not self._is_over and await self._term():
                return
            if self._fatal is not None:
                raise self._fatal
            with self._turn.scope():
                await trio.sleep(self._backoff.delay(max(self._failures - 1, 0)))
        await self._turn.wait()

    async def _term(self) -> bool:
        """Try for the lock once, and lead if it comes. Tell whether the services ended it."""
        lock_app, taken = self._lifecycle_of_the_lock(), trio.Event()
        self._lost = trio.Event()
        result: outcome.Outcome[bool] = outcome.Value(False)
        trying, watching = trio.CancelScope(), trio.CancelScope()
        async with AsyncExitStack() as afterwards, trio.open_nursery() as nursery:
            nursery.start_soon(self._hold, lock_app, taken)
            nursery.start_soon(self._give_way, watching, trying, afterwards)
            try:
                with self._turn.scope(), self._shutdown.scope(), lock_app.token.scope(), trying:
                    with trio.move_on_after(_REACHED_AFTER):
                        await taken.wait()
                    self.note_reached()
                    await taken.wait()
                is_called_off = self._is_over or self._is_taken_out or lock_app.token.cancelled
                if taken.is_set() and not is_called_off:
                    # Raised below, so that the nursery adds no group around the services' own.
                    result = await outcome.acapture(self._lead, lock_app)
            finally:
                watching.cancel()
                lock_app.stop()
        return result.unwrap() and not self._is_taken_out

    async def _give_way(
        self, watching: trio.CancelScope, trying: trio.CancelScope, afterwards: AsyncExitStack
    ) -> None:
        """Leave the lock to the workers that are in service, once this one is taken out."""
        with watching:
            await until_worker_is_taken_out(self._context)
            self._is_taken_out = True
            trying.cancel()
            if self._leading is not None:
                self._leading.stop("its worker is out of service")
                afterwards.callback(self._delay_probation("is giving up its lock"))
                afterwards.callback(self._delay_probation, "has given up its lock", _TIME_TO_PASS)

    def _delay_probation(self, why: str, seconds: float = inf) -> Callable[[], None]:
        if (worker := current_worker()) is None:
            return lambda: None
        return worker.delay_probation(f"{self._context.name!r} {why}", seconds)

    async def _hold(self, lock_app: Controller, taken: trio.Event) -> None:
        listener.set(self)
        # Shielded, since only the end of the services may release the lock.
        with trio.CancelScope(shield=True):
            try:
                async with lock_app:
                    taken.set()
                    await lock_app.token.wait()
            except Interrupted:
                pass
            except Exception as errors:
                self._note_failure(next(leaves(errors)), was_taken=taken.is_set())
            await lock_app.wait_unwound()

    def _lifecycle_of_the_lock(self) -> Controller:
        # A lock that restarted by itself would be lost and taken again behind the leader's back.
        restart = self._actual_lock.options["restart"]
        restart = restart and replace(restart, limit=0)
        lock = self._actual_lock.replace(restart=restart, critical=True, main=False)
        return self._context.subtree(self._lock, overrides={self._lock: lock}, hidden=True)

    def _subtree(self, value: object) -> Controller:
        """Make a lifecycle of the services, with one in the lock's place that only has its value.

        That one stops last and at once, so its share of the budget is left for the release.
        """

        async def offer(task_status: trio.TaskStatus[object]) -> None:
            task_status.started(value)
            await trio.sleep_forever()

        overrides: dict[Service[Any], Service[Any]] = {self._lock: Service(offer)}
        for service, actual in zip(self._services, self._actual_services, strict=True):
            if (after := actual.options["after"]) is not None:
                overrides[service] = actual.replace(after=(self._lock, *after))
        return self._context.subtree(self._lock, *self._services, overrides=overrides)

    async def _lead(self, lock_app: Controller) -> bool:
        subtree, is_lost = self._subtree(lock_app.value(self._lock)), False
        self._leading = subtree

        async def heed_loss() -> None:
            nonlocal is_lost
            with watching, lock_app.token.scope():
                await self._lost.wait()
            if not watching.cancel_called:
                is_lost = True
                subtree.abort("the lock was lost")

        self._log(logging.INFO, "leading", "has the lock, and leads")
        # Shielded, since services that are slow to stop must not outlast the lock either.
        watching = trio.CancelScope(shield=True)
        async with trio.open_nursery() as nursery:
            nursery.start_soon(heed_loss)
            result = await outcome.acapture(self._run_services, subtree)
            # Work that ignores cancellation keeps the lock, and keeps a second copy from starting.
            with trio.CancelScope(shield=True):
                await subtree.wait_unwound()
            watching.cancel()
        self._leading = None
        result.unwrap()
        return not is_lost

    async def _run_services(self, subtree: Controller) -> None:
        end_delay = self._delay_probation("is starting its services")

        def note(fact: Fact) -> None:
            if fact.state is State.RUNNING and not fact.depth:
                end_delay()

        try:
            with subtree.watch(note):
                await subtree.run()
        finally:
            end_delay()

    def note_lost(self, error: Exception) -> None:
        self._note_failure(error, was_taken=True)
        self._lost.set()

    def note_reached(self) -> None:
        self._has_worked = True
        if self._trouble is not None:
            self._log(logging.INFO, "lock_reached", "can reach its lock again")
        self._failures, self._trouble = 0, None
        self._context.degrade(None)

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
        self._context.degrade(self._trouble)

    def _log(self, level: int, event: str, text: str, error: BaseException | None = None) -> None:
        log(level, self._context.name, event, "%r %s", self._context.name, text, error=error)
