"""Keeping Python from warning of a fork when the only other threads are the hard exit's.

From 3.12 on it warns, since a child could deadlock on a lock that another thread held. Our threads
only wait, and hold none that a child uses. Ending them for each fork would not do: the child could
take the last place for a thread, and some versions count after the hook that would start them anew.
"""

import os
import re
import sys
import threading
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, suppress

_WARNING = r"This process \(pid=\d+\) is multi-threaded, use of fork"
_FILTER = ("ignore", re.compile(_WARNING, re.IGNORECASE), DeprecationWarning, None, 0)

_ours: set[int] = set()


def _threads() -> set[int]:
    """Return all threads, those of native code included, or none where we cannot see them."""
    with suppress(OSError):
        return set(map(int, os.listdir("/proc/self/task")))
    return set()


@contextmanager
def harmless_threads() -> Iterator[None]:
    """Note that a thread which starts in this block is no danger to a fork."""
    before = _threads()
    yield
    if before:
        after = _threads()
        _ours.intersection_update(after)
        _ours.update(after - before)


def warn_of_other_threads_only() -> None:
    """Call this before each fork. The filter stays until the next, since no hook is late enough."""
    if sys.version_info >= (3, 12) and _ours:  # pragma: no cover  (measured on one Python)
        if _threads() - _ours != {threading.get_native_id()}:
            with suppress(ValueError):
                warnings.filters.remove(_FILTER)  # type: ignore[attr-defined]
        # Each change of the filters lets the warnings that were shown once be shown again.
        elif _FILTER not in warnings.filters[:1]:
            warnings.filterwarnings("ignore", _WARNING, DeprecationWarning)
