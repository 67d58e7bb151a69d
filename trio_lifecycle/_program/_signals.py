"""Turning signals into a shutdown.

`trio.open_signal_receiver` would not do. It redelivers unread signals on exit, which turns
a clean stop into death by SIGTERM, and it cannot act while the loop is blocked.
"""

import os
import signal
import threading
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from types import FrameType
from typing import Any

import trio

from .._data._states import Shutdown, Trigger
from .._data._unavailable import Unavailable
from .._engine._changes._reload import TIMEOUT, request_reload
from .._engine._lifecycle import Lifecycle

# A terminal signals a whole process group, and wrappers forward what they get.
_SAME_SIGNAL_WITHIN = 0.5

_UNCATCHABLE = ("SIGKILL", "SIGSTOP")
_HANG_UP = getattr(signal, "SIGHUP", None)

# The handlers that are in place, oldest first, so that a forked child can be rid of them.
_installed: list["Signals"] = []
_mask_before_fork = threading.local()


class Signals:
    """The handler for a `signals=` argument.

    Python may run it between any two instructions, its own included, and at any rate. So it does
    a fixed amount of work, and passes on at most a first signal and a second.
    """

    def __init__(self, wanted: bool | Iterable[int], clock: Callable[[], float] | None) -> None:
        """With no `clock`, it uses that of the Trio run in which it is installed."""
        self._numbers = _chosen(wanted)
        # Unlike those that were asked for, SIGHUP is taken only if nobody else has a use for it.
        self._optional = _HANG_UP if wanted is True else None
        self._own_clock = clock
        self._previous: dict[int, Any] = {}
        self._received: set[int] = set()
        self._first_at: float | None = None
        self._has_forced = self._is_reload_due = False
        self._handling: set[int] = set()
        self._is_retired = False
        #: A master sends its own SIGTERM, though the worker may have had a signal already.
        self.has_master = False

    def check(self) -> None:
        for number in self._numbers:
            if threading.current_thread() is not threading.main_thread():
                raise RuntimeError(
                    "only the main thread can handle signals: pass signals=False, "
                    "and have the main thread call app.stop()"
                )
            other = signal.getsignal(number)
            if isinstance(other, Signals) and not other._is_retired and number != other._optional:
                raise RuntimeError(
                    f"another lifecycle already handles {number.name}: "
                    "pass signals= to the outermost one only"
                )

    def install(self, lifecycle: Lifecycle) -> None:
        self._lifecycle = lifecycle
        if not self._numbers:
            return
        for other in _installed[::-1]:
            if other._is_retired and other is not self:
                other.restore()
        self._clock = self._own_clock or trio.lowlevel.current_clock().current_time
        self._is_retired = False
        if self not in _installed:
            _installed.append(self)
        numbers: list[int] = [*self._numbers]
        # Under nohup it must not stop the program, but it may still ask for a reload.
        free = (signal.SIG_DFL, signal.SIG_IGN) if lifecycle.has_reloadable else (signal.SIG_DFL,)
        if self._optional is not None and signal.getsignal(self._optional) in free:
            numbers.append(self._optional)
        for number in numbers:
            if signal.getsignal(number) is not self:
                self._previous[number] = signal.signal(number, self)

    def restore(self) -> None:
        self._give_back(self._previous)
        if self in _installed:
            _installed.remove(self)

    def retire(self) -> None:
        """Restore the handlers, but go on swallowing copies of a signal that has just come.

        An idle program stops faster than a wrapper forwards its copy, and that copy would turn
        a clean exit into death by SIGTERM.
        """
        self._is_retired = True
        self._give_back(self._previous.keys() - self._received)
        if not self._is_copy():
            self.restore()

    def ignore(self) -> None:
        """Ignore the signals from here on, since Python drops its handlers before it exits."""
        ours = [number for number in self._previous if signal.getsignal(number) is self]
        with blocked(ours):  # or Python would complain of one that arrives during the change
            for number in ours:
                signal.signal(number, signal.SIG_IGN)

    def __call__(self, number: int, frame: FrameType | None) -> None:
        # Only a copy of the very signal in hand may be dropped: a stop can cut into a reload.
        if number in self._handling:
            return
        self._handling.add(number)
        try:
            self._handle(number)
        finally:
            self._handling.discard(number)

    def _handle(self, number: int) -> None:
        if number == self._optional and self._may_reload and not self._is_retired:
            self._reload_soon()
            return
        self._received.add(number)
        if self._first_at is None:
            self._first_at = self._clock()
            self._lifecycle.shutdown.request(Shutdown(Trigger.SIGNAL, signal.Signals(number).name))
        elif self._is_copy():
            pass
        elif number == signal.SIGTERM and self.has_master:
            self.has_master, self._first_at = False, self._clock()
        elif self._is_retired:
            self.restore()
            signal.raise_signal(number)
        # A terminal that is closed during the shutdown is no request to hurry.
        elif number != self._optional:
            self.force(number)

    def force(self, number: int) -> None:
        """End the budget, as a second signal does."""
        if not self._has_forced:
            self._has_forced = True
            name = signal.Signals(number).name
            shutdown = self._lifecycle.shutdown
            if shutdown.on_deadline is not None:
                shutdown.on_deadline(0, False)
            shutdown.call_soon(shutdown.force, f"a second signal ({name}) ended the budget")

    @property
    def _may_reload(self) -> bool:
        return self._lifecycle.has_reloadable or bool(self._lifecycle.may_hide_reloadable)

    def _reload_soon(self) -> None:
        if self._lifecycle.nursery is not None and not self._is_reload_due:
            self._is_reload_due = True
            self._lifecycle.shutdown.call_soon(self._reload)

    def _reload(self) -> None:
        self._is_reload_due = False
        with suppress(Unavailable):  # in a shutdown there is no point
            request_reload(self._lifecycle, TIMEOUT)
            self._lifecycle.agenda.settle()

    def _is_copy(self) -> bool:
        first_at = self._first_at
        return first_at is not None and self._clock() - first_at <= _SAME_SIGNAL_WITHIN

    def _give_back(self, numbers: Iterable[int]) -> None:
        for number in numbers:
            # A handler that the program has set since then is the program's to take away.
            previous = self._previous[number]
            if signal.getsignal(number) is self:
                # None stands for a handler set outside Python, which we cannot put back.
                signal.signal(number, signal.SIG_DFL if previous is None else previous)


def _chosen(signals: bool | Iterable[int]) -> tuple[signal.Signals, ...]:
    if isinstance(signals, bool):
        return (signal.SIGINT, signal.SIGTERM) if signals else ()
    try:
        result = tuple(dict.fromkeys(map(signal.Signals, signals)))
    except (TypeError, ValueError):
        raise TypeError(
            "signals must be True, False or a collection such as {signal.SIGTERM}, "
            f"not {signals!r}"
        ) from None
    for number in result:
        if number.name in _UNCATCHABLE:
            raise ValueError(f"{number.name} cannot be caught: take it out of signals=")
    return result


@contextmanager
def blocked(numbers: Iterable[int]) -> Iterator[None]:
    """Hold these signals back from this thread, and from any thread that it starts."""
    if not hasattr(signal, "pthread_sigmask"):  # pragma: no cover  (Windows)
        yield
        return
    before = signal.pthread_sigmask(signal.SIG_BLOCK, numbers)
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, before)


def _before_fork() -> None:
    # A terminate() can reach the child before it has run any Python, and would then be lost.
    ours = {number for handler in _installed for number in handler._previous}
    _mask_before_fork.mask = signal.pthread_sigmask(signal.SIG_BLOCK, ours)


def _after_fork() -> None:
    signal.pthread_sigmask(signal.SIG_SETMASK, _mask_before_fork.mask)


def _in_child() -> None:
    if _installed:
        signal.set_wakeup_fd(-1)
    while _installed:
        _installed[-1].restore()
    _after_fork()


if hasattr(os, "register_at_fork"):  # pragma: no branch
    os.register_at_fork(before=_before_fork, after_in_parent=_after_fork, after_in_child=_in_child)
