"""Saying who keeps the process from ending."""

import sys
import threading
import traceback
from itertools import islice

from .._base._stacks import stacks
from .._engine._lifecycle import Lifecycle

_NAMED = 5


def describe(lifecycle: Lifecycle) -> str:
    """Return the stacks of the first few services and threads. The loop may still be running."""
    lines = ["trio_lifecycle: hard exit, since the shutdown budget is over\n"]
    running = iter(lifecycle.shutdown.still_running())
    for name, tasks in islice(running, _NAMED):
        try:
            lines.append(f"{name!r} is still running:\n{stacks(tasks)}\n")
        except Exception:  # pragma: no cover  (its tasks changed while we looked)
            lines.append(f"{name!r} is still running\n")
    if more := sum(1 for _ in running):
        lines.append(f"... and {more:,} more services\n")
    frames = sys._current_frames()
    del frames[threading.get_ident()]
    # A daemon thread keeps nothing alive by itself, so those come last.
    threads = sorted(threading.enumerate(), key=lambda thread: thread.daemon)
    threads = [thread for thread in threads if thread.ident in frames]
    for thread in threads[:_NAMED]:
        lines.append(f"thread {thread.name!r}{' (daemon)' if thread.daemon else ''}:\n")
        lines += traceback.format_stack(frames[thread.ident or 0])
    if len(threads) > _NAMED:
        lines.append(f"... and {len(threads) - _NAMED:,} more threads\n")
    return "".join(lines)
