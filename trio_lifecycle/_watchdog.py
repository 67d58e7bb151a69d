"""Ending a process that will not end by itself."""

import faulthandler
import os
import queue
import sys
import threading
import time
import traceback
from collections.abc import Callable
from contextlib import suppress
from math import inf
from types import FrameType

# Seconds past the budget. The thread can say more; faulthandler works without the GIL.
_THREAD_ACTS = 0.4
_FAULTHANDLER_ACTS = 0.8
_TIME_TO_PRINT = 0.25
_POLL = 0.01
_STDERR = 2
_LONGEST_WAIT = 1e6  # longer timeouts overflow on some platforms


class Watchdog:
    def __init__(self, describe_tasks: Callable[[], str]) -> None:
        self._describe_tasks = describe_tasks
        self._deadline = inf
        # One of the few things that a signal handler may touch while its thread is using it.
        self._news: queue.SimpleQueue[None] = queue.SimpleQueue()
        self._program: FrameType | None = None
        self._backstop = False
        threading.Thread(target=self._watch, name="trio_lifecycle watchdog", daemon=True).start()

    def arm(self, seconds: float) -> None:
        """End the process soon after `seconds` from now, at the latest."""
        deadline = time.monotonic() + seconds
        if seconds < _LONGEST_WAIT and deadline < self._deadline - 0.01 and self._program is None:
            self._deadline = deadline
            self._set_backstop()
            self._news.put(None)

    def hand_back(self) -> None:
        """Trio has finished: from here on, act only if the interpreter is stuck in its exit.

        A caller that catches our SystemExit, as a test does, has taken the process back.
        """
        self._program = _outermost(sys._getframe())
        # Now, not later from the thread, which such a caller may keep from the GIL for too long.
        if self._backstop:
            faulthandler.cancel_dump_traceback_later()
            self._backstop = False
        self._news.put(None)

    def _set_backstop(self) -> None:
        self._backstop = True
        timeout = max(self._deadline - time.monotonic(), 0) + _FAULTHANDLER_ACTS
        faulthandler.dump_traceback_later(timeout, exit=True, file=_STDERR)

    def _watch(self) -> None:
        while (left := self._deadline + _THREAD_ACTS - time.monotonic()) > 0:
            if self._program is not None and not self._backstop:
                if left == inf:
                    return
                if _is_executing(self._program):
                    left = _POLL  # exit handlers would tell us too late: threads are joined first
                else:
                    self._set_backstop()
            with suppress(queue.Empty):
                self._news.get(timeout=min(left, _LONGEST_WAIT))
        if self._program is not None and _is_executing(self._program):
            return
        # Printing can block too, on a pipe that nobody reads.
        printer = threading.Thread(target=self._print_stacks, daemon=True)
        try:
            printer.start()
        except RuntimeError:  # pragma: no cover  (only some Pythons refuse threads as they exit)
            self._print_stacks()
        else:
            printer.join(_TIME_TO_PRINT)
        os._exit(1)

    def _print_stacks(self) -> None:
        lines = ["trio_lifecycle: hard exit, since the shutdown budget is over\n"]
        lines.append(self._describe_tasks())
        frames = sys._current_frames()
        for thread in threading.enumerate():
            frame = frames.get(thread.ident or 0)
            if frame is not None and not self._is_ours(frame):
                lines.append(f"thread {thread.name!r}{' (daemon)' if thread.daemon else ''}:\n")
                lines += traceback.format_stack(frame)
        # Straight to the descriptor: the thread at fault may hold the lock of sys.stderr.
        os.write(_STDERR, "".join(lines).encode(errors="backslashreplace"))
        sys.stdout.flush()

    @staticmethod
    def _is_ours(frame: FrameType) -> bool:
        return any(f.f_code.co_filename == __file__ for f, _ in traceback.walk_stack(frame))


def _outermost(frame: FrameType) -> FrameType:
    while frame.f_back is not None:
        frame = frame.f_back
    return frame


def _is_executing(frame: FrameType) -> bool:
    # One atomic step. Walking another thread's stack goes wrong if a coroutine on it suspends.
    try:
        frame.clear()
    except RuntimeError:
        return True
    return False
