"""What the record holds for one service."""

from typing import Protocol

from .._data._states import ServiceState
from .._data._statistics import ServiceStatistics


class Times(Protocol):
    """The moments of one run. Each is None until it is reached."""

    started_at: float | None
    ready_at: float | None
    stopping_at: float | None
    stopped_at: float | None
    was_cancelled: bool


class Entry:
    """A service's history, as users see it. Only `Record` changes it."""

    __slots__ = ("last_error", "name", "restarts", "since", "state", "times")

    def __init__(self, name: str, times: Times) -> None:
        self.name = name
        self.state = ServiceState.PENDING
        #: When it entered that state. None stands for the start of its lifecycle.
        self.since: float | None = None
        #: Those of its latest run.
        self.times = times
        self.restarts = 0
        self.last_error: BaseException | None = None

    def statistics(self) -> ServiceStatistics:
        t = self.times
        return ServiceStatistics(
            self.state, t.started_at, t.ready_at, t.stopping_at, t.stopped_at,
            self.restarts, self.last_error,
        )  # fmt: skip
