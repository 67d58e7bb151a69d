"""Keeping our descriptors from forked children.

Close-on-exec does nothing for a child that never calls exec, such as a `multiprocessing` worker.
While it lives, it would hold a port open, a lock taken, or a pipe short of its end of file.
"""

import os
import socket
import threading
from contextlib import AbstractContextManager

_private: set[int | socket.socket] = set()
_forking = threading.RLock()


def no_fork() -> AbstractContextManager[object]:
    """Hold up forks in other threads, from opening a descriptor until it is registered."""
    return _forking


def keep_from_children(fd: int | socket.socket) -> None:
    _private.add(fd)


def release(fd: int | socket.socket) -> None:
    """Call this just before closing a descriptor that was kept from children."""
    _private.discard(fd)


def _in_child() -> None:
    global _forking
    _forking = threading.RLock()
    if not _private:
        return
    # Replaced and not closed, since the objects that own these numbers may yet close them.
    null = os.open(os.devnull, os.O_RDWR)
    while _private:
        each = _private.pop()
        if (fd := each if isinstance(each, int) else each.fileno()) != -1:
            os.dup2(null, fd, inheritable=False)
    os.close(null)


if hasattr(os, "register_at_fork"):  # pragma: no branch
    os.register_at_fork(
        before=lambda: _forking.acquire(),
        after_in_parent=lambda: _forking.release(),
        after_in_child=_in_child,
    )
