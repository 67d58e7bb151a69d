"""The seam between a lifecycle and the code that owns the process."""

import inspect
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from types import FrameType
from typing import Protocol

import trio
from trio.lowlevel import Task

from .._data._states import Shutdown
from .._data._unavailable import Unavailable
from ._reload import TIMEOUT, Reloader
from ._supervisor import Supervisor


class SignalHandler(Protocol):
    """What holds a lifecycle's signals, from its start until it has stopped."""

    def check(self) -> None: ...
    def install(self, remote: "Remote") -> None: ...
    def restore(self) -> None: ...


class Remote:
    """What may be done to a lifecycle from a signal handler or another thread.

    Either may cut in between any two instructions, and the loop may be blocked. So these methods
    only leave a note, and ask the loop to act on it.
    """

    def __init__(self, supervisor: Supervisor, reloader: Reloader) -> None:
        self._reloader = reloader
        self._reload_is_on_its_way = False
        self._supervisor = supervisor
        self._stopper = supervisor.stopper
        self._loop: trio.lowlevel.TrioToken | None = None
        self._early: Shutdown | None = None
        #: Called on the loop with the seconds that the budget has left, whenever that shrinks.
        self.on_deadline: Callable[[float], None] = lambda seconds: None
        #: Called at once with the same, when a stop is asked for that the loop has yet to see.
        self.on_request: Callable[[float], None] = lambda seconds: None

    def connect(self) -> None:
        """The lifecycle is starting, in the current task."""
        self._loop = trio.lowlevel.current_trio_token()
        if self._early is not None:
            self._stopper.trigger(self._early)

    def is_on_the_loop(self) -> bool:
        return trio.lowlevel.in_trio_task() and trio.lowlevel.current_trio_token() is self._loop

    def stop_soon(self, cause: Shutdown) -> None:
        # Written before `_loop` is read; `connect` does the reverse, so one sees the other.
        self._early = self._early or cause
        countdown, stopper = self._supervisor.countdown, self._stopper
        is_too_late = countdown.cause is not None and stopper.patience is None
        if self._loop is None or is_too_late or stopper.pending is not None:
            return
        stopper.pending = cause, self._supervisor.runtime.now()
        self.on_request(countdown.timeout)
        self._soon(stopper.trigger, cause)

    @property
    def has_reloadable(self) -> bool:
        return self._supervisor.runtime.has_reloadable

    def reload_soon(self) -> None:
        if self._loop is not None and not self._reload_is_on_its_way:
            self._reload_is_on_its_way = True
            self._soon(self._reload)

    def _reload(self) -> None:
        self._reload_is_on_its_way = False
        # Before the launch there is nothing to reload, and in a shutdown there is no point.
        with suppress(Unavailable):
            self._reloader.request(TIMEOUT)
            self._supervisor.runtime.settle()

    def force_soon(self, why: str) -> None:
        """End the budget."""
        self.on_request(0)
        self._soon(self._stopper.force, why)

    def still_running(self) -> Iterator[tuple[str, Sequence[Task]]]:
        """Yield the services and checks that have tasks."""
        return self._stopper.still_running()

    def _soon(self, fn: Callable[..., None], *args: object) -> None:
        if self._loop is not None:
            with suppress(trio.RunFinishedError):
                self._loop.run_sync_soon(fn, *args)


def in_signal_handler() -> bool:
    """Tell whether the caller was called from a Python signal handler.

    Python has no flag for that, but it passes a handler the very frame that it has interrupted.
    A handler is not async, so the search ends at the first coroutine.
    """
    frame: FrameType | None = sys._getframe(2)
    while frame is not None and not frame.f_code.co_flags & inspect.CO_COROUTINE:
        names, rest, _, values = inspect.getargvalues(frame)
        given = [values.get(name) for name in names]
        if rest is not None and type(values.get(rest)) is tuple:
            given += values[rest]
        frame = frame.f_back
        if frame is not None and any(value is frame for value in given):
            return True
    return False
