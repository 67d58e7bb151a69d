"""Keyed deadlines, each of which wakes a function."""

import logging
import math
from collections.abc import Callable, Hashable
from contextlib import AbstractContextManager, nullcontext
from typing import Generic, TypeVar

import trio

from .._base import _arguments
from .._base._call_back import call_back
from .._base._errors import describe
from .._base._log import log
from .._base._text import one_line
from .._data._backoff import Backoff, delay
from .._data._token import StopToken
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
        # A hold is in one of two queues, so that the firer never sees a key that is waking.
        self._idle: Deadlines[K] = Deadlines()
        self._waking: Deadlines[K] = Deadlines()
        # The keys that are waking, and whether hold() or release() has overruled each wake.
        self._overruled: dict[K, bool] = {}
        self._failures: dict[K, int] = {}
        self._sleep: trio.CancelScope | None = None
        self._live = False
        self._by_hand = 0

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
            self._idle.set(key, deadline)
            self._aim()

    def release(self, key: K) -> None:
        """Drop the hold on ``key``, if there is one. A wake that has begun runs to its end."""
        self._failures.pop(key, None)
        if key in self._overruled:
            self._overruled[key] = True
            self._waking.discard(key)
        elif self._idle.discard(key):
            self._aim()

    def nearest(self) -> float | None:
        """Return the earliest deadline held, or ``None``."""
        if not self._idle and not self._waking:
            return None
        return min(self._idle.nearest(), self._waking.nearest())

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

        When asked to stop it waits for the wakes in progress. The other holds are kept.

        Raises:
            RuntimeError: While another :meth:`run` or a :meth:`fire_due` is live.
        """
        if self._live or self._by_hand:
            raise RuntimeError("these timers have a firer already: run() or fire_due() is live")
        self._live = True
        until: AbstractContextManager[object] = stop_token.scope() if stop_token else nullcontext()
        try:
            task_status.started()
            async with trio.open_nursery() as nursery:
                with until:
                    while True:
                        with trio.move_on_at(self._idle.nearest()) as self._sleep:
                            await trio.sleep_forever()
                        await trio.lowlevel.checkpoint_if_cancelled()
                        self._fire(nursery)
        finally:
            self._live = False
            self._sleep = None
            if self._idle:
                text = "timers stopped with %d holds not fired"
                log(logging.INFO, None, "holds_left", text, len(self._idle))

    def _aim(self) -> None:
        if self._sleep is not None and self._sleep.deadline != (nearest := self._idle.nearest()):
            self._sleep.deadline = nearest

    def _fire(self, nursery: trio.Nursery) -> None:
        now = trio.current_time()
        while (deadline := self._idle.nearest()) <= now:
            key = self._idle.pop()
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
            log(logging.WARNING, None, "wake_failed", text, key, why, error=error)
            if not self._overruled[key]:
                failures = self._failures.get(key, 0)
                self._failures[key] = failures + 1
                self._waking.set(key, trio.current_time() + delay(self._backoff, failures))
        finally:
            del self._overruled[key]
            if (deadline := self._waking.get(key)) is not None:
                self._waking.discard(key)
                self._idle.set(key, deadline)
                self._aim()
