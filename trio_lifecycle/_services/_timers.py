"""Keyed deadlines, each of which wakes a function."""

import logging
import math
from collections.abc import Callable, Hashable
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from typing import Generic, TypeVar

import trio

from .._base import _arguments
from .._base._call_back import call_back
from .._base._errors import describe
from .._base._log import log
from .._base._text import one_line
from .._data._backoff import Backoff
from .._data._states import Trigger
from .._data._token import StopToken
from .._engine._context import ServiceContext, current_service
from .._rules._deadlines import Deadlines

K = TypeVar("K", bound=Hashable)


class Timers(Generic[K]):
    """Calls ``await wake(key)`` when the deadline held for ``key`` comes.

    A hold stays until its wake succeeds. A failed wake is logged, and is due again one
    ``backoff`` after it ended. A key is never woken twice at once. Use it from the Trio
    thread only.
    """

    def __init__(
        self,
        wake: Callable[[K], object],
        *,
        backoff: Backoff = Backoff(),  # noqa: B008  (it is frozen)
    ) -> None:
        _arguments.function("wake", wake)
        _arguments.instance("backoff", backoff, Backoff)
        self._wake = wake
        self._backoff = backoff
        # A hold is in one of three queues, so that the firer never sees a key that is waking.
        self._idle: Deadlines[K] = Deadlines()
        self._retries: Deadlines[K] = Deadlines()
        self._waking: Deadlines[K] = Deadlines()
        # The keys that are waking, and whether hold() or release() has overruled each wake.
        self._overruled: dict[K, bool] = {}
        self._failures: dict[K, int] = {}
        self._sleep: trio.CancelScope | None = None
        self._live = False
        self._by_hand = 0
        # During its last turn to stop, when that came.
        self._stopped_at: float | None = None
        # The service that has run it last, and the moment up to which it owed the holds.
        self._context: ServiceContext | None = None
        self._owed_until: float | None = None

    def hold(self, key: K, deadline: float) -> None:
        """Wake ``key`` at ``deadline``, on Trio's clock, in place of any earlier hold on it."""
        if not isinstance(deadline, (int, float)):
            raise TypeError(f"deadline must be like trio.current_time() + 5, not {deadline!r}")
        if math.isnan(deadline):
            raise ValueError("deadline must not be NaN")
        self._failures.pop(key, None)
        if key in self._overruled:
            self._overruled[key] = True
            self._waking.set(key, deadline)
        else:
            self._retries.discard(key)
            self._idle.set(key, deadline)
            self._aim()

    def release(self, key: K) -> None:
        """Drop the hold on ``key``, if there is one. A wake that has begun runs to its end."""
        self._failures.pop(key, None)
        if key in self._overruled:
            self._overruled[key] = True
            self._waking.discard(key)
        elif self._idle.discard(key) or self._retries.discard(key):
            self._aim()

    def nearest(self) -> float | None:
        """Return the earliest deadline held, or ``None``."""
        if not (self._idle or self._retries or self._waking):
            return None
        return min(self._next_wake(), self._waking.nearest())

    async def fire_due(self) -> None:
        """Wake all that is due, side by side, and wait for those wakes. This is for tests.

        Raises:
            RuntimeError: While :meth:`run` is live.
        """
        if self._live:
            raise RuntimeError("fire_due() would race with run(), which is live: use one of them")
        self._by_hand += 1
        try:
            await trio.lowlevel.checkpoint_if_cancelled()
            async with trio.open_nursery() as nursery:
                self._fire(nursery)
        finally:
            self._by_hand -= 1

    async def run(
        self,
        *,
        stop_token: StopToken | None = None,
        task_status: trio.TaskStatus[None] = trio.TASK_STATUS_IGNORED,
    ) -> None:
        """Fire holds as they fall due: ``Service(timers.run)``.

        At its last turn to stop it wakes the holds that are due or await a retry, and waits for
        the wakes. Those that it cannot wake count as cut short. The other holds are kept, and so
        are all at a restart.

        Raises:
            RuntimeError: While another :meth:`run` or a :meth:`fire_due` is live.
        """
        if self._live or self._by_hand:
            raise RuntimeError("these timers have a firer already: run() or fire_due() is live")
        self._live = True
        context = _own_service()
        if context is not None and context is not self._context:
            self._context = context
            context.on_end(partial(self._count_at_end, context))
        until: AbstractContextManager[object] = stop_token.scope() if stop_token else nullcontext()
        try:
            task_status.started()
            async with trio.open_nursery() as nursery:
                with until:
                    while True:
                        with trio.move_on_at(self._next_wake()) as self._sleep:
                            await trio.sleep_forever()
                        await trio.lowlevel.checkpoint_if_cancelled()
                        self._fire(nursery)
                if stop_token is not None and _is_for_good(stop_token, context):
                    await self._finish(nursery, stop_token)
        finally:
            stopped_at, self._stopped_at = self._stopped_at, None
            self._live = False
            self._sleep = None
            self._give_account(stop_token, context, stopped_at)

    async def _finish(self, nursery: trio.Nursery, token: StopToken) -> None:
        """Wake what is overdue. Holds that fall due later are left, or this might never end."""
        self._stopped_at = stopped_at = trio.current_time()
        for key in self._failures:
            if self._retries.get(key) is not None:
                self._retries.set(key, stopped_at)  # a backoff ends when the turn comes
        while True:
            await trio.lowlevel.checkpoint_if_cancelled()
            self._fire(nursery)
            retry_at = self._retries.nearest()
            # Without a deadline, a wake that always fails would hold up the stop for good.
            if not retry_at < token.deadline < math.inf:
                if not self._overruled:
                    return
                retry_at = math.inf
            with trio.move_on_at(retry_at) as self._sleep:
                await trio.sleep_forever()

    def _give_account(
        self, token: StopToken | None, context: ServiceContext | None, stopped_at: float | None
    ) -> None:
        if left := len(self._idle) + len(self._retries):
            name = None if context is None else context.name
            log(logging.INFO, name, "holds_left", "timers stopped with %d holds not fired", left)
        self._owed_until = stopped_at
        is_by_hand = context is None and token is not None and _is_for_good(token, None)
        if token is not None and is_by_hand and (why := self._overdue()):
            token.note_cut_short(why)

    def _count_at_end(self, context: ServiceContext, host_is_back: bool) -> str | None:
        if context is not self._context:  # another service has run it since
            return None
        self._context = None
        return None if self._live or host_is_back else self._overdue()

    def _overdue(self) -> str | None:
        moment = trio.current_time() if self._owed_until is None else self._owed_until
        due = []
        while (deadline := self._idle.nearest()) <= moment:
            due.append((self._idle.pop(), deadline))
        for key, deadline in due:
            self._idle.set(key, deadline)
        if count := len(due) + len(self._retries):
            advice = (
                "mend what makes their wakes fail, which is logged as wake_failed"
                if self._retries
                else "give it time for their wakes, with a longer shutdown_timeout"
            )
            return f"it left {count} of its timers' holds overdue: {advice}"
        return None

    def _next_wake(self) -> float:
        return min(self._idle.nearest(), self._retries.nearest())

    def _aim(self) -> None:
        if self._sleep is None:
            return
        if self._stopped_at is not None:
            self._sleep.cancel()
        elif self._sleep.deadline != (nearest := self._next_wake()):
            self._sleep.deadline = nearest

    def _fire(self, nursery: trio.Nursery) -> None:
        now = trio.current_time()
        latest = now if self._stopped_at is None else self._stopped_at
        for queue, limit in (self._idle, latest), (self._retries, now):
            while (deadline := queue.nearest()) <= limit:
                key = queue.pop()
                self._waking.set(key, deadline)
                self._overruled[key] = False
                nursery.start_soon(self._wake_one, key, name="timer wake")

    async def _wake_one(self, key: K) -> None:
        try:
            if not self._overruled[key]:  # it may have been, since we were spawned
                await call_back(self._wake, key)
                if not self._overruled[key]:
                    self.release(key)
        except Exception as error:
            text = "the wake of timer %r failed: %s"
            why = one_line(describe(error))
            name = context.name if (context := _own_service()) else None
            log(logging.WARNING, name, "wake_failed", text, key, why, error=error)
            if not self._overruled[key]:
                failures = self._failures.get(key, 0)
                self._failures[key] = failures + 1
                self._waking.set(key, trio.current_time() + self._backoff.delay(failures))
        finally:
            del self._overruled[key]
            if (deadline := self._waking.get(key)) is not None:
                self._waking.discard(key)
                (self._retries if key in self._failures else self._idle).set(key, deadline)
            self._aim()


def _own_service() -> ServiceContext | None:
    try:
        return current_service()
    except RuntimeError:  # it may be run by hand, in any task
        return None


def _is_for_good(token: StopToken, context: ServiceContext | None) -> bool:
    """Tell whether the token has fired, and no further run is to be expected."""
    if token.cause is None:
        return False
    if context is not None and not context.will_run_again:
        return True
    # A host's restart can reach a subtree under any trigger.
    is_hosts_restart = context is not None and context.shutting_down
    return token.cause.trigger is not Trigger.RESTART and not is_hosts_restart
