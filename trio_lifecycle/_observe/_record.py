"""The one place where what happens to a lifecycle is written down."""

import logging
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from math import inf
from typing import Protocol

from .._base._cancelled import displaced_by
from .._base._errors import EXITS, add_note, describe, is_a, leaves
from .._base._log import log, logger
from .._base._text import one_line
from .._data._loss import Kind, Loss
from .._data._states import ServiceState, State
from .._data._statistics import Event, Failure
from ._entry import Entry, Times
from ._feed import Feed
from ._tally import Tally

BODY = "<body>"

_CHATTER = (ServiceState.STARTING, ServiceState.STOPPING, ServiceState.SKIPPED)
# Every move meets these, and a member of an enum is slow to look up.
_TROUBLE, _STARTING = (ServiceState.RESTARTING, ServiceState.FAILED), ServiceState.STARTING
# How many errors and losses from before the shutdown a report keeps, beside one for each service.
_KEPT = 1000
# A stack costs far more than a turn, so a shutdown logs only this many losses of each kind.
_LOGGED_IN_SHUTDOWN = 100


class Outer(Protocol):
    """Where a subtree's record passes its losses on."""

    def note_loss(self, loss: Loss) -> None: ...


class Record:
    """The account of one lifecycle.

    Each method notes a fact, logs it, and forwards it to subscribers. Statistics, metrics and the
    report only read what is here.
    """

    now: Callable[[], float]

    def __init__(self, services: int) -> None:
        self.state = State.NEW
        self.since: float | None = None
        self.entries: dict[str, Entry] = {}
        #: Those that have gone down, and have not been ready since.
        self.troubled: dict[Entry, ServiceState] = {}
        #: Called when one of those is removed, of which no event need tell.
        self.removal_listeners: list[Callable[[], None]] = []
        # Room for the whole of an uneventful life, which may pass before anyone reads.
        capacity = 256 + 4 * services
        self.events: Feed[Event] = Feed(capacity)
        self.failures: Feed[Failure] = Feed(capacity)
        self.tally = Tally(_KEPT + services)
        self.failed = False
        self.exit_requested = False
        self.closed = False
        self.is_silent = False
        #: An error that is being handled around `trio.run`, and so is the context of all others.
        self.ambient_error: BaseException | None = None
        self._to_raise: list[tuple[str | None, BaseException]] = []
        self._onlookers: list[Tally] = []
        self._outer: Outer | None = None
        self._host_path: str | None = None
        self._in_shutdown = {"cut_short": 0, "abandoned": 0}

    def nest_in(self, outer: Outer, around: "Record", host: str) -> None:
        self._outer, self._host_path = outer, around.path(host)
        self.events.nest_in(around.events, host)
        self.failures.nest_in(around.failures, host)

    def forget(self, entry: Entry) -> None:
        del self.entries[entry.name]
        if self.troubled.pop(entry, None) is not None:
            for listener in self.removal_listeners:
                listener()

    def path(self, name: str) -> str:
        """Return a name as the outermost lifecycle knows it."""
        return name if self._host_path is None else f"{self._host_path}/{name}"

    def shorten(self, loss: Loss) -> Loss:
        """Turn the whole path in a loss into the name that this lifecycle knows."""
        return loss._replace(name=loss.name.removeprefix(self.path("")))

    def close(self) -> None:
        for event, count in self._in_shutdown.items():
            if (more := count - _LOGGED_IN_SHUTDOWN) > 0:
                text = (
                    f"has {more:,} more that were {event.replace('_', ' ')}; the report names all"
                )
                self.log_lifecycle(logging.WARNING, event, text)
        self.closed = True
        self.events.close()
        self.failures.close()

    # Logging

    def log_lifecycle(self, level: int, event: str, text: str) -> None:
        who = "lifecycle" if self._host_path is None else f"subtree {self._host_path!r}"
        if not self.is_silent:
            log(level, self._host_path, event, "%s %s", who, text)

    def log_service(
        self, level: int, name: str, event: str, text: str, error: BaseException | None = None
    ) -> None:
        path = self.path(name)
        if not self.is_silent:
            log(level, path, event, "%r %s", path, text, error=error)

    # States

    def lifecycle_moved(self, state: State, detail: str = "") -> None:
        self.since = now = self.now()
        self.state = state
        if state is State.STOPPING:
            self.tally.room = inf  # a shutdown is finite, so all of it is kept
        self.events.send(Event(now, None, state))
        self.log_lifecycle(logging.INFO, f"lifecycle_{state.value}", f"is {state.value}{detail}")

    def launched(self, entry: Entry, times: Times) -> None:
        entry.restarts += entry.times is not times
        entry.times = times

    def service_moved(self, entry: Entry, state: ServiceState, by_error: bool) -> None:
        if self.closed:
            return
        entry.state = state
        entry.since = now = self.now()
        if state in _TROUBLE:
            self.troubled[entry] = state
        elif self.troubled and state is not _STARTING:
            self.troubled.pop(entry, None)
        if self.events.may_be_heard:
            error = entry.last_error if by_error else None
            self.events.send(Event(now, entry.name, state, error))
        if logger.isEnabledFor(logging.INFO):
            level = logging.DEBUG if state in _CHATTER else logging.INFO
            self.log_service(level, entry.name, state.value, f"is {state.value}")

    # Errors

    def retried(self, entry: Entry, error: BaseException, delay: float) -> None:
        entry.last_error = error
        self.failures.send(Failure(entry.name, error, will_restart=True))
        text = f"failed, and restarts in {delay:.3g}s: {one_line(describe(error))}"
        self.log_service(logging.WARNING, entry.name, "error", text, error)

    def gave_up(
        self, entry: Entry, error: BaseException, *, critical: bool, aside: Tally | None = None
    ) -> None:
        entry.last_error = error
        self.failure(entry.name, error, critical=critical, aside=aside)

    def failed_on_trial(self, name: str, error: BaseException, aside: Tally) -> None:
        add_note(error, f"in the new run of service {self.path(name)!r}")
        text = f"has a new run that failed: {one_line(describe(error))}"
        self.log_service(logging.ERROR, name, "error", text, error)
        aside.add_error(error)

    def failure(
        self, name: str | None, error: BaseException, *, critical: bool, aside: Tally | None = None
    ) -> None:
        """Record an error that is final. The body's has no name."""
        self.failures.send(Failure(name, error, will_restart=False))
        exits = [is_a(leaf, EXITS) for leaf in leaves(error)]
        if name is not None:
            add_note(error, f"in service {name!r}")
            if not all(exits):
                late = " after it was abandoned" if self.closed else ""
                text = f"failed{late}: {one_line(describe(error))}"
                self.log_service(logging.ERROR, name, "error", text, error)
            elif self.closed:
                self.log_service(logging.ERROR, name, "error", "tried to exit too late", error)
            if self.closed:
                return
        self.exit_requested |= any(exits)
        if critical or any(exits):
            self.tally.room = inf  # this error ends the lifecycle
            self._to_raise.append((name, error))
        if not all(exits):
            (aside or self.tally).add_error(error)
            self.failed |= critical

    def displaced(self, name: str, cancelled: BaseException) -> None:
        """Log the errors that our cancellation replaced; they may have been handled already."""
        for error in displaced_by(cancelled):
            if error is not self.ambient_error:
                text = f"was cancelled while handling {one_line(describe(error))}"
                self.log_service(logging.WARNING, name, "displaced_error", text, error)

    def exception(self) -> BaseException | None:
        """Return what the block must raise."""
        if not self._to_raise:
            return None
        if len(self._to_raise) == 1:
            name, error = self._to_raise[0]
            first, *others = leaves(error)
            if is_a(first, EXITS) and not others:
                return first
            if name is None:
                return error
        for name, error in self._to_raise:
            if name is None:
                add_note(error, "in the body of the lifecycle")
        return BaseExceptionGroup("errors in a lifecycle", [error for _, error in self._to_raise])

    # Losses

    def will_log(self, event: str) -> bool:
        """Tell whether the next loss of this kind gets a line, and so is worth a stack."""
        return self._in_shutdown[event] < _LOGGED_IN_SHUTDOWN

    def cut_short(self, loss: Loss, stacks: str = "", aside: Tally | None = None) -> None:
        if self._count("cut_short"):
            text = f"was cut short: {one_line(loss.why)}" + (f"\n{stacks}" if stacks else "")
            self.log_service(logging.WARNING, loss.name, "cut_short", text)
        self.note_loss(loss, aside)

    def abandoned(self, name: str, stacks: str) -> None:
        if self._count("abandoned"):
            text = f"was abandoned: it ignores cancellation, and is still at\n{stacks}"
            self.log_service(logging.WARNING, name, "abandoned", text)
        self.note_loss(Loss(name, "it ignores cancellation", Kind.ABANDONED))

    def note_loss(self, loss: Loss, aside: Tally | None = None) -> None:
        """Every loss comes through here, on its way to a report and to those around it."""
        (aside or self.tally).add_loss(loss)
        if aside is None:
            for tally in self._onlookers:
                tally.add_loss(loss)
            if self._outer is not None:
                self._outer.note_loss(loss)

    @contextmanager
    def watching_losses(self) -> Iterator[Tally]:
        """Gather what is lost during the block."""
        self._onlookers.append(tally := Tally(_KEPT))
        try:
            yield tally
        finally:
            self._onlookers.remove(tally)

    def take_in(self, aside: Tally, *, only: str | None = None) -> None:
        """Put in the report what a change had kept aside, or `only` what concerns one service."""
        for error in aside.errors:
            self.tally.add_error(error)
        for loss in aside.losses:
            if only is None or loss.name == only or loss.name.startswith(f"{only}/"):
                self.note_loss(loss)

    def _count(self, event: str) -> bool:
        will_log = self._in_shutdown[event] < _LOGGED_IN_SHUTDOWN
        self._in_shutdown[event] += self.state is State.STOPPING
        return will_log
