"""The account of a lifecycle. Whatever goes into it is also logged and forwarded."""

from __future__ import annotations

import logging
from collections.abc import Callable

from .._base._cancelled import displaced_by
from .._base._errors import EXITS, add_note, describe, leaves
from .._base._log import log
from .._base._text import one_line
from .._data._report import Event, Failure
from .._data._states import ServiceState, State
from ._broadcast import Broadcast

BODY = "<body>"

_CHATTER = (ServiceState.STARTING, ServiceState.STOPPING, ServiceState.SKIPPED)


class Ledger:
    now: Callable[[], float]

    def __init__(self, services: int) -> None:
        # Room for the whole of an uneventful life, which may pass before anyone reads.
        capacity = 256 + 4 * services
        self.events: Broadcast[Event] = Broadcast(capacity)
        self.failures: Broadcast[Failure] = Broadcast(capacity)
        self.errors: list[BaseException] = []
        self.cut_short: dict[str, str] = {}
        self.abandoned: dict[str, None] = {}
        self.failed = False
        self.exit_requested = False
        self.closed = False
        self._to_raise: list[tuple[str | None, BaseException]] = []
        self._outer: tuple[Ledger, str] | None = None
        self._host_path: str | None = None

    def nest_in(self, outer: Ledger, host: str) -> None:
        self._outer = outer, host
        self._host_path = outer.path(host)

    def path(self, name: str) -> str:
        """Return a name as the outermost lifecycle knows it."""
        return name if self._host_path is None else f"{self._host_path}/{name}"

    def close(self) -> None:
        self.closed = True
        self.events.close()
        self.failures.close()

    def log_lifecycle(self, level: int, event: str, text: str) -> None:
        who = "lifecycle" if self._host_path is None else f"subtree {self._host_path!r}"
        log(level, self._host_path, event, "%s %s", who, text)

    def log_service(
        self, level: int, name: str, event: str, text: str, error: BaseException | None = None
    ) -> None:
        path = self.path(name)
        log(level, path, event, "%r %s", path, text, error=error)

    def lifecycle_moved(self, state: State, detail: str = "") -> None:
        self.events.send(Event(self.now(), None, state))
        self.log_lifecycle(logging.INFO, f"lifecycle_{state.value}", f"is {state.value}{detail}")

    def service_moved(self, name: str, state: ServiceState, error: BaseException | None) -> None:
        self.events.send(Event(self.now(), name, state, error))
        level = logging.DEBUG if state in _CHATTER else logging.INFO
        self.log_service(level, name, state.value, f"is {state.value}")

    def retried(self, name: str, error: BaseException, delay: float) -> None:
        self.failures.send(Failure(name, error, will_restart=True))
        text = f"failed, and restarts in {delay:.3g}s: {one_line(describe(error))}"
        self.log_service(logging.WARNING, name, "error", text, error)

    def failure(self, name: str | None, error: BaseException, *, critical: bool) -> None:
        """Record an error that is final. The body's has no name."""
        self.failures.send(Failure(name, error, will_restart=False))
        exits = [isinstance(leaf, EXITS) for leaf in leaves(error)]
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
        if not all(exits):
            self.errors.append(error)
            self.failed |= critical
        if critical or any(exits):
            self._to_raise.append((name, error))

    def displaced(self, name: str, cancelled: BaseException) -> None:
        """Log the errors that our cancellation replaced; they may have been handled already."""
        for error in displaced_by(cancelled):
            text = f"was cancelled while handling {one_line(describe(error))}"
            self.log_service(logging.WARNING, name, "displaced_error", text, error)

    def note_cut_short(self, name: str, why: str, stacks: str = "") -> None:
        text = f"was cut short: {one_line(why)}" + (f"\n{stacks}" if stacks else "")
        self.log_service(logging.WARNING, name, "cut_short", text)
        for ledger, path in self._outwards(name):
            ledger.cut_short.setdefault(path, why)

    def note_abandoned(self, name: str, stacks: str) -> None:
        text = f"was abandoned: it ignores cancellation, and is still at\n{stacks}"
        self.log_service(logging.WARNING, name, "abandoned", text)
        for ledger, path in self._outwards(name):
            ledger.abandoned[path] = None

    def exception(self) -> BaseException | None:
        """Return what the block must raise."""
        if not self._to_raise:
            return None
        if len(self._to_raise) == 1:
            name, error = self._to_raise[0]
            first, *others = leaves(error)
            if isinstance(first, EXITS) and not others:
                return first
            if name is None:
                return error
        for name, error in self._to_raise:
            if name is None:
                add_note(error, "in the body of the lifecycle")
        return BaseExceptionGroup("errors in a lifecycle", [error for _, error in self._to_raise])

    def _outwards(self, name: str) -> list[tuple[Ledger, str]]:
        """Return this ledger and those around it, each with its own form of `name`."""
        if self._outer is None:
            return [(self, name)]
        outer, host = self._outer
        return [(self, name), *outer._outwards(f"{host}/{name}")]
