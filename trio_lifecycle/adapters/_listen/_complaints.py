"""Logging what clients cause, without letting them flood the log."""

import logging
from math import inf

import trio

from ..._base._errors import describe, leaves
from ..._base._log import log
from ..._base._text import one_line

_LINES = 10
_SECONDS = 10.0


class Complaints:
    """Allows a few lines in each period, and counts the others."""

    def __init__(self, server: str) -> None:
        self._server = server
        self._period_ends = -inf
        self._lines = 0

    def allow(self) -> bool:
        """Count a complaint, and tell whether it may be logged."""
        if (now := trio.current_time()) >= self._period_ends:
            self.flush()
            self._period_ends = now + _SECONDS
        self._lines += 1
        return self._lines <= _LINES

    def about_client(self, error: BaseException) -> None:
        if self.allow():
            text = "%r dropped a client's connection or stream: %s"
            why = one_line(describe(error))
            log(logging.WARNING, self._server, "client_error", text, self._server, why)

    def about_stall(self, kind: str, seconds: float) -> None:
        if self.allow():
            text = "%r dropped one of the %s, after %.3gs without progress"
            log(logging.WARNING, self._server, "client_stalled", text, self._server, kind, seconds)

    def about_accepting(self, why: str) -> None:
        if self.allow():
            text = "%r cannot accept for now, so clients wait: %s"
            log(logging.WARNING, self._server, "accept_error", text, self._server, why)

    def about_handler(self, errors: BaseException) -> None:
        if self.allow():
            first, *others = leaves(errors)
            text = "a handler of %r failed: %s"
            why, error = one_line(describe(errors)), errors if others else first
            log(logging.ERROR, self._server, "handler_error", text, self._server, why, error=error)

    def flush(self) -> None:
        if (unsaid := self._lines - _LINES) > 0:
            text = "%r had %d more errors from clients, which were not logged"
            log(logging.WARNING, self._server, "errors_not_logged", text, self._server, unsaid)
        self._lines = 0
