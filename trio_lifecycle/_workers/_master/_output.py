"""The master's log, which a thread writes, so that a full pipe can never block the master."""

import logging
import os
import queue
import threading
from contextlib import suppress

from ..._base._log import JsonLines

_STDERR = 2
_BYTES_KEPT = 2**22
_LAST_LINES_WITHIN = 1.0


class _Lines(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        return record.getMessage() if hasattr(record, "worker") else super().format(record)


class Stderr(logging.Handler):
    """Keeps a few megabytes for a reader that is behind, and counts the lines beyond those."""

    def __init__(self, *, as_json: bool) -> None:
        super().__init__()
        text = _Lines("%(asctime)s %(levelname)s master: %(message)s")
        self.setFormatter(JsonLines() if as_json else text)
        self._lines: queue.SimpleQueue[bytes | None] = queue.SimpleQueue()
        # Each of these two is changed by one thread only.
        self._given = self._written = 0
        self._dropped = 0
        self._thread = threading.Thread(target=self._write, name="log", daemon=True)
        self._thread.start()

    def emit(self, record: logging.LogRecord) -> None:
        if self._given - self._written > _BYTES_KEPT:
            self._dropped += 1
            return
        if self._dropped:
            text = f"has dropped {self._dropped:,} lines, since nobody was reading them"
            fields = {"msg": text, "levelno": logging.WARNING, "levelname": "WARNING"}
            self._dropped = 0
            self._give(logging.makeLogRecord(fields))
        self._give(record)

    def finish(self) -> None:
        self._lines.put(None)
        self._thread.join(_LAST_LINES_WITHIN)

    def _give(self, record: logging.LogRecord) -> None:
        line = f"{self.format(record)}\n".encode(errors="backslashreplace")
        self._given += len(line)
        self._lines.put(line)

    def _write(self) -> None:
        # Straight to the descriptor, since Python needs the lock of sys.stderr in order to exit.
        while (line := self._lines.get()) is not None:
            with suppress(OSError):
                rest = line
                while rest:
                    rest = rest[os.write(_STDERR, rest) :]
            self._written += len(line)
