"""Holding the budget back while a program that has ended by itself finishes its backlog."""

from collections.abc import Callable

from .._rules._budget import RESERVE
from .._runtime._runtime import Runtime


class Patience:
    """Lasts while some backlog gets shorter, and then counts the budget from when one last did.

    A budget cuts nothing short before its reserve, so it can be fixed as late as that.
    """

    def __init__(self, runtime: Runtime, timeout: float, on_end: Callable[[float], None]) -> None:
        """`on_end` gets the time from which the budget counts."""
        self._runtime = runtime
        self._allowance = timeout * (1 - RESERVE)
        self._on_end = on_end
        self._since = runtime.now()
        # Those that come later do not count, or a busy program could go on for ever.
        self._backlogs = list(runtime.backlogs)
        for backlog in self._backlogs:
            backlog.restart_progress()
        runtime.alarms.set(self, self._since + self._allowance)

    def on_alarm(self) -> None:
        latest = max(backlog.progress_at for backlog in self._backlogs)
        if latest > self._since:
            self._since = latest
            self._runtime.alarms.set(self, latest + self._allowance)
        else:
            self._on_end(self._since)
