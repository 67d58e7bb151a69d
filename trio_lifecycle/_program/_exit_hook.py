"""Learning that the interpreter has begun to exit.

`atexit` comes too late, since Python joins its threads first, and that is where programs hang.
The hook before it is not documented. `concurrent.futures` relies on it in every Python that we
support, and no other module of ours may use it.
"""

import atexit
import threading
from collections.abc import Callable
from contextlib import ExitStack, suppress

# Exit handlers run last first, so one that is registered on import follows the program's own.
_last = ExitStack()
atexit.register(_last.close)


def after_exit_handlers(fn: Callable[[], None]) -> None:
    _last.callback(fn)


def before_threads_are_joined(fn: Callable[[], None]) -> None:
    """Call `fn` at the exit, ahead of all hooks that were registered earlier."""
    with suppress(RuntimeError):  # the exit has begun already
        threading._register_atexit(fn)  # type: ignore[attr-defined]
