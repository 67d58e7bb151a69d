"""Turning signals into a shutdown.

`trio.open_signal_receiver` would not do. It redelivers unread signals on exit, which turns
a clean stop into death by SIGTERM, and it cannot act while the loop is blocked.
"""

import signal
import threading
from collections.abc import Callable, Iterable
from types import FrameType
from typing import Any

import trio

# A terminal signals a whole process group, and wrappers forward what they get.
_SAME_SIGNAL_WITHIN = 0.5

_UNCATCHABLE = ("SIGKILL", "SIGSTOP")

Signals = tuple[signal.Signals, ...]


def chosen(signals: bool | Iterable[int]) -> Signals:
    """Return the signals that a `signals=` argument stands for."""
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


class SignalHandler:
    """Calls `on_signal(name, is_second)`, from a Python signal handler."""

    def __init__(self, signals: Signals, on_signal: Callable[[str, bool], None]) -> None:
        self.signals = signals
        self._on_signal = on_signal
        self._previous: dict[signal.Signals, Any] = {}
        self._first_at: float | None = None

    def check(self) -> None:
        for number in self.signals:
            if threading.current_thread() is not threading.main_thread():
                raise RuntimeError(
                    "only the main thread can handle signals: pass signals=False, "
                    "and have the main thread call app.stop()"
                )
            if isinstance(signal.getsignal(number), SignalHandler):
                raise RuntimeError(
                    f"another lifecycle already handles {number.name}: "
                    "pass signals= to the outermost one only"
                )

    def install(self) -> None:
        self._clock = trio.lowlevel.current_clock()
        for number in self.signals:
            self._previous[number] = signal.signal(number, self)

    def restore(self) -> None:
        for number, previous in self._previous.items():
            # None stands for a handler set outside Python, which we cannot put back.
            signal.signal(number, signal.SIG_DFL if previous is None else previous)

    def __call__(self, number: int, frame: FrameType | None) -> None:
        now = self._clock.current_time()
        if self._first_at is None:
            self._first_at = now
        self._on_signal(signal.Signals(number).name, now - self._first_at > _SAME_SIGNAL_WITHIN)
