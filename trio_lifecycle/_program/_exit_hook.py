"""Learning that the interpreter has begun to exit.

`atexit` comes too late, since Python joins its threads first, and that is where programs hang.
The hook before it is not documented. `concurrent.futures` relies on it in every Python that we
support, and no other module of ours may use it.
"""

import threading
from collections.abc import Callable
from contextlib import suppress


def before_threads_are_joined(fn: Callable[[], None]) -> None:
    """Call `fn` at the exit, ahead of all hooks that were registered earlier."""
    with suppress(RuntimeError):  # the exit has begun already
        threading._register_atexit(fn)  # type: ignore[attr-defined]
