"""What happened, as frozen records."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from ._check import CheckResult
from ._states import Ending, ServiceState, Shutdown, State
from ._timeline import timeline


@dataclass(frozen=True)
class Failure:
    """An error, as :meth:`Controller.errors` forwards it."""

    #: The service's name, or ``None`` for the body.
    service: str | None
    #: The original exception.
    error: BaseException
    #: Whether the service's restart policy gave it another run.
    will_restart: bool


@dataclass(frozen=True)
class Event:
    """A change of state, as :meth:`Controller.events` forwards it."""

    #: When, on Trio's clock.
    time: float
    #: The service's name, or ``None`` for the controller.
    service: str | None
    #: The new state.
    state: ServiceState | State
    #: The error that led to it, if one did.
    error: BaseException | None = None


@dataclass(frozen=True, slots=True)
class ServiceStatistics:
    """A snapshot of one service.

    Its times are those of its latest run, on Trio's clock; ``None`` if not reached.
    """

    #: Where it is.
    state: ServiceState
    #: When it was launched.
    started_at: float | None
    #: When it became ready.
    ready_at: float | None
    #: When its turn to stop began.
    stopping_at: float | None
    #: When its run, and its callback if it had one, ended.
    stopped_at: float | None
    #: How many times it was launched again.
    restarts: int
    #: Its latest error, even one that it recovered from.
    last_error: BaseException | None


@dataclass(frozen=True)
class Statistics:
    """A snapshot of a lifecycle."""

    #: Where it is.
    state: State
    #: Each service, by name, in the order listed.
    services: Mapping[str, ServiceStatistics]
    #: The latest result of each check that has one.
    checks: Mapping[str, CheckResult]
    #: How many items were lost from full event and error channels.
    dropped: int


@dataclass(frozen=True, kw_only=True)
class Report:
    """The account of a lifecycle that has stopped. ``str(report)`` is a timeline for people."""

    #: What began the shutdown.
    cause: Shutdown
    #: How it ended.
    ending: Ending
    #: The errors that no restart made good, those of non-critical services included.
    errors: tuple[BaseException, ...]
    #: The names of the services that did not get to finish their work.
    cut_short: tuple[str, ...]
    #: The names of the services and checks still running at the deadline.
    abandoned: tuple[str, ...]
    #: Seconds from the trigger to ``STOPPED``.
    duration: float
    #: Each service's last snapshot, by name.
    services: Mapping[str, ServiceStatistics] = field(repr=False)
    _why_cut_short: Mapping[str, str] = field(repr=False)
    _started_at: float = field(repr=False)
    _triggered_at: float = field(repr=False)

    @property
    def clean(self) -> bool:
        """Whether it did not fail, and nothing was cut short or abandoned."""
        return not (self.ending is Ending.FAILED or self.cut_short or self.abandoned)

    def __str__(self) -> str:
        return timeline(self)


class Interrupted(Exception):
    """The body of ``async with lifecycle(...)`` did not run to its end."""

    #: The account of the shutdown that interrupted it.
    report: Report

    def __init__(self, report: Report) -> None:
        super().__init__(report)
        self.report = report

    def __str__(self) -> str:
        return (
            f"a shutdown, caused by {self.report.cause}, kept the body of the block from running "
            "to its end. To run until shutdown, make `await app.wait()` the body, or use "
            "`await app.run()`, which also allows for an interrupted start"
        )
