"""The errors and losses that go into a report."""

from collections.abc import Iterable, Mapping
from math import inf
from types import MappingProxyType

from .._data._loss import Kind, Loss
from .._data._report import Interrupted, Report
from .._data._states import Ending, Shutdown, Trigger
from .._data._statistics import ServiceStatistics

# How many reasons are kept for one name.
_REASONS = 3


class Account:
    """Keeps the first `room` of each kind and counts the rest: a program may run for years."""

    def __init__(self, room: float = inf) -> None:
        self.room = room
        self.errors: list[BaseException] = []
        self.cut_short: dict[str, list[Loss]] = {}
        self.abandoned: dict[str, list[Loss]] = {}
        self.omitted = 0
        #: Whether a caller is going to get a report of this one.
        self.is_reported = False
        #: Whether it is that of a member whose work another is about to take up.
        self.has_heir = False

    def add_error(self, error: BaseException) -> None:
        if len(self.errors) < self.room:
            self.errors.append(error)
        else:
            self.omitted += 1

    def add_loss(self, loss: Loss) -> None:
        names = self.abandoned if loss.kind is Kind.ABANDONED else self.cut_short
        if loss.name not in names and len(names) >= self.room:
            self.omitted += 1
            return
        known = names.setdefault(loss.name, [])
        if loss not in known:
            known[_REASONS - 1 :] = [loss]  # once there are enough, the latest replaces the last

    @property
    def losses(self) -> list[Loss]:
        return [
            loss for each in (*self.cut_short.values(), *self.abandoned.values()) for loss in each
        ]

    def report(
        self,
        cause: Shutdown,
        ending: Ending,
        services: Mapping[str, ServiceStatistics],
        cancelled: Iterable[str],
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
            services=MappingProxyType(services),
            omitted=self.omitted,
            _losses=tuple(self.losses),
            _cancelled=frozenset(cancelled),
            _started_at=started_at,
            _triggered_at=triggered_at,
        )


def interruption(loss: Loss, now: float) -> Interrupted:
    """Return the error with which a resource is left when one of its holders has this loss."""
    account = Account()
    account.add_loss(loss)
    cause = Shutdown(Trigger.STOP, f"{loss.name!r} was cut short")
    return Interrupted(account.report(cause, Ending.TERMINATED, {}, (), now, now, now))
