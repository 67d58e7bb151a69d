"""The errors and losses that go into a report."""

from collections.abc import Callable, Mapping
from math import inf

from .._data._report import Report
from .._data._states import Ending, Shutdown
from .._data._statistics import ServiceStatistics


class Tally:
    """Keeps the first `room` of each kind and counts the rest: a program may run for years."""

    def __init__(self, room: float = inf) -> None:
        self.room = room
        self.errors: list[BaseException] = []
        #: Each name, with the first reason.
        self.cut_short: dict[str, str] = {}
        self.abandoned: dict[str, str] = {}
        self.omitted = 0
        self.on_error: Callable[[], None] | None = None

    def add_error(self, error: BaseException) -> None:
        if len(self.errors) < self.room:
            self.errors.append(error)
        else:
            self.omitted += 1
        if self.on_error is not None:
            self.on_error()

    def add_loss(self, name: str, why: str, *, abandoned: bool) -> None:
        losses = self.abandoned if abandoned else self.cut_short
        if len(losses) < self.room:
            losses.setdefault(name, why)
        elif name not in losses:
            self.omitted += 1

    def report(
        self,
        cause: Shutdown,
        ending: Ending,
        services: Mapping[str, ServiceStatistics],
        started_at: float,
        triggered_at: float,
        now: float,
    ) -> Report:
        return Report(
            cause=cause,
            ending=ending,
            errors=tuple(self.errors),
            cut_short=tuple(self.cut_short),
            abandoned=tuple(self.abandoned),
            duration=now - triggered_at,
            services=services,
            omitted=self.omitted,
            _why_cut_short=dict(self.cut_short),
            _started_at=started_at,
            _triggered_at=triggered_at,
        )
