"""A lock for the processes of one host: `flock` on a file that holds the fencing number."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Unpack

import trio

from .._base import _forks
from .._data._service import Options, Service
from ._campaign import note_reached
from ._common import named

# `flock` cannot be awaited, and a thread that waited for it could not be cancelled.
_POLL = 0.1
_LONGEST = 64


def file_lock(path: str | os.PathLike[str], **options: Unpack[Options]) -> Service[int]:
    """Make a lock for :func:`leader`, which one process of this host holds at a time.

    Its value is a number that grows with each new holder, and is kept in the file. The file is
    made if it is missing, and must be left in place: deleting it loses the lock. POSIX only.
    The options are those of :class:`~trio_lifecycle.Service`.
    """
    if os.name != "posix":
        raise NotImplementedError("file_lock() needs flock, which Windows lacks")
    if not os.fspath(path):
        raise ValueError("file_lock() needs the path of a file, and got an empty one")
    whole_path = os.path.abspath(path)  # the working directory may change while it is held
    named(options, "file_lock")

    async def hold(task_status: trio.TaskStatus[int]) -> None:
        while True:
            # Opened afresh each time, since a lock on a file that was deleted excludes nobody.
            with _opened(whole_path) as fd:
                if _try_lock(fd) and _is_at(fd, whole_path):
                    task_status.started(await trio.to_thread.run_sync(_count, fd, whole_path))
                    while _is_at(fd, whole_path):  # noqa: ASYNC110  (there is no event for it)
                        await trio.sleep(_POLL)
                    raise FileNotFoundError(f"the lock file {whole_path!r} was deleted or replaced")
            note_reached()
            await trio.sleep(_POLL)

    return Service(hold, **options)


@contextmanager
def _opened(path: str) -> Iterator[int]:
    # The lock belongs to the open file, so a forked child would keep it held.
    with _forks.no_fork():
        fd = os.open(path, os.O_RDWR | os.O_CREAT, 0o666)
        _forks.keep_from_children(fd)
    try:
        yield fd
    finally:
        with _forks.no_fork():
            _forks.release(fd)
            os.close(fd)


def _try_lock(fd: int) -> bool:
    import fcntl  # here, so that the package still imports on Windows

    try:
        fcntl.flock(fd, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    return True


def _is_at(fd: int, path: str) -> bool:
    try:
        return os.path.samestat(os.fstat(fd), os.stat(path))
    except FileNotFoundError:
        return False


def _count(fd: int, path: str) -> int:
    """Add one to the number in the file, and return it once it is safe on the disk."""
    data = os.pread(fd, _LONGEST, 0)
    text = data.decode("utf-8-sig", "replace").strip() or "0"
    if len(data) == _LONGEST or not (text.isascii() and text.isdigit()):
        raise ValueError(
            f"{path!r} holds something other than a number, so it is no lock file, and is left "
            "as it is: give file_lock() a path of its own"
        )
    number = int(text) + 1
    # Written before the rest is cut off, so that no crash leaves the file empty.
    os.ftruncate(fd, os.pwrite(fd, b"%d\n" % number, 0))
    os.fsync(fd)
    return number
