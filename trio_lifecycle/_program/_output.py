"""Getting the account to the user, whatever has become of logging, stdout and stderr."""

import errno
import logging
import os
import select
import sys
import time
import traceback
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

from .._base._errors import printable
from .._base._log import JsonLines, log, logger
from .._data._report import Report

STDOUT, STDERR = 1, 2

_READER_HAS_GONE = (errno.EPIPE, errno.EIO, errno.ECONNRESET)  # a pipe, a terminal, a socket
_TIME_TO_PRINT = 0.25
_ATOMIC_WRITE = 512


@contextmanager
def log_lines(*, as_json: bool) -> Iterator[None]:
    """Log to stderr, for as long as the program has set up no logging of its own."""
    if logger.hasHandlers():
        yield
        return
    handler = logging.StreamHandler()
    text = logging.Formatter("%(asctime)s %(levelname)s %(message)s")
    handler.setFormatter(JsonLines() if as_json else text)
    handler.addFilter(lambda _: not any(map(_is_on_stderr, set(_handlers()) - {handler})))
    level = logger.level
    logger.addHandler(handler)
    logger.setLevel(level or logging.INFO)
    try:
        yield
    finally:
        logger.setLevel(level)
        logger.removeHandler(handler)


def give_account(report: Report) -> None:
    """Log the report. If it is not clean, see that stderr gets it one way or the other."""
    log(logging.INFO if report.clean else logging.WARNING, None, "report", "%s", report)
    parts: list[str] = []
    if not (
        _reaches_stderr(logging.ERROR) or (report.clean and logger.isEnabledFor(logging.ERROR))
    ):
        for error in report.errors:
            parts += traceback.format_exception(printable(error))
    if not report.clean and not _reaches_stderr(logging.WARNING):
        parts.append(f"{report}\n")
    with suppress(OSError, ValueError, AttributeError):  # stderr is closed, or there is none
        sys.stderr.write("".join(parts))
        sys.stderr.flush()


def _handlers() -> Iterator[logging.Handler]:
    each: logging.Logger | None = logger
    while each is not None:
        yield from each.handlers
        each = each.parent if each.propagate else None


def _is_on_stderr(handler: logging.Handler) -> bool:
    stream = _unwrapped(getattr(handler, "stream", False))
    return stream is _unwrapped(sys.stderr) or stream is sys.__stderr__


def _reaches_stderr(level: int) -> bool:
    extra = {"service": None, "lifecycle_event": "report"}
    record = logger.makeRecord(logger.name, level, __file__, 0, "", (), None, extra=extra)
    if not (logger.isEnabledFor(level) and logger.filter(record)):
        return False
    handlers = list(_handlers()) or filter(None, [logging.lastResort])
    return any(_is_on_stderr(h) and h.level <= level and h.filter(record) for h in handlers)


class _Forgiving:
    """A standard stream that discards its output once its reader has gone.

    Ctrl-C ends a `tee` along with us. A service's next `print` would then fail in the middle of
    its last work, and Python's own last flush would make the exit status 120.
    """

    def __init__(self, stream: Any) -> None:
        vars(self)["stream"] = stream

    def __getattr__(self, name: str) -> Any:
        found = getattr(self.stream, name)
        return _Forgiving(found) if name == "buffer" else found

    def __setattr__(self, name: str, value: object) -> None:
        setattr(self.stream, name, value)

    def write(self, data: Any) -> Any:
        return self._try(self.stream.write, data)

    def writelines(self, lines: Any) -> None:
        for line in lines:
            self.write(line)

    def flush(self) -> None:
        self._try(self.stream.flush)

    def _try(self, method: Any, *args: object) -> Any:
        try:
            return method(*args)
        except OSError as error:
            if error.errno not in _READER_HAS_GONE:
                raise
        fd = self.stream.fileno()
        os.dup2(null := os.open(os.devnull, os.O_WRONLY), fd)
        os.close(null)
        return method(*args)


def _unwrapped(stream: object) -> object:
    return stream.stream if isinstance(stream, _Forgiving) else stream


# Made once and kept, since another thread may be printing to one when it is taken away.
_FORGIVING = {name: _Forgiving(getattr(sys, f"__{name}__")) for name in ("stdout", "stderr")}


def forgive_lost_readers() -> None:
    """This is safe in a signal handler. A stream that the program has replaced is left alone."""
    for name, forgiving in _FORGIVING.items():
        if getattr(sys, name) is forgiving.stream is not None:
            setattr(sys, name, forgiving)


def restore_streams() -> None:
    for name, forgiving in _FORGIVING.items():
        if getattr(sys, name) is forgiving:
            setattr(sys, name, forgiving.stream)


def say_without_blocking(text: str) -> None:
    """Write as much as stderr takes in a moment, and flush stdout if it has room."""
    # Straight to the descriptor: the thread at fault may hold the lock of sys.stderr.
    data = text.encode(errors="backslashreplace")
    until = time.monotonic() + _TIME_TO_PRINT
    with suppress(OSError):
        while data and _has_room(STDERR, until - time.monotonic()):
            data = data[os.write(STDERR, data[:_ATOMIC_WRITE]) :]
    if _has_room(STDOUT, 0):
        sys.stdout.flush()


def _has_room(fd: int, timeout: float) -> bool:
    # Windows can only select on sockets.
    return timeout >= 0 and (os.name == "nt" or bool(select.select([], [fd], [], timeout)[1]))
