"""The account of a lifecycle that has stopped."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from ._loss import Loss
from ._states import Ending, Shutdown
from ._statistics import ServiceStatistics
from ._timeline import timeline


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
    #: How many errors and names from before the shutdown were left out, beyond the first thousand.
    omitted: int = 0
    _losses: tuple[Loss, ...] = field(repr=False)
    _cancelled: frozenset[str] = field(repr=False)
    _started_at: float = field(repr=False)
    _triggered_at: float = field(repr=False)

    @property
    def clean(self) -> bool:
        """Whether it did not fail, and nothing was cut short or abandoned."""
        return not (self.ending is Ending.FAILED or self.cut_short or self.abandoned)

    def __str__(self) -> str:
        return timeline(self)


class Interrupted(Exception):
    """The body of ``async with lifecycle(...)`` did not run to its end.

    A :func:`resource` is left with this error too, if one of its holders was cut short.
    """

    #: The account of the shutdown that interrupted it. For a resource, it has that loss alone.
    report: Report

    def __init__(self, report: Report) -> None:
        super().__init__(report)
        self.report = report

    def __str__(self) -> str:
        if not self.report.services and self.report._losses:
            name, why, *_ = self.report._losses[0]
            return f"{name!r} was cut short: {why}"
        return (
            f"a shutdown, caused by {self.report.cause}, kept the body of the block from running "
            "to its end. To run until shutdown, make `await app.wait()` the body, or use "
            "`await app.run()`, which also allows for an interrupted start"
        )
