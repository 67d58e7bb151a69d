"""Where a runner stands, and what others see of that. `Runner` adds how it moves."""

from abc import abstractmethod
from collections.abc import Mapping, Sequence
from types import MappingProxyType
from typing import Any, Protocol, Self

from trio.lowlevel import Task

from .._data._service import Spec
from .._data._states import State
from .._health._checks import Checks
from .._health._monitor import Monitor
from .._observe._tally import Tally
from .._rules._machine import GIVEN_UP, SHOWN, UP, Phase
from .._rules._order import Node, StartGate, Wave
from .._rules._streak import Streak
from .._runtime._runtime import Runtime
from ._countdown import Countdown
from ._place import Kept, Place
from ._run import Run

NOBODY: Mapping[Any, Any] = MappingProxyType({})

# Every service meets these, and a member of an enum is slow to look up.
PENDING, DOWN, RETURNED = Phase.PENDING, Phase.DOWN, Phase.RETURNED


class Overseer(Protocol):
    """What a runner asks of its lifecycle, when a matter concerns other services too."""

    runtime: Runtime
    countdown: Countdown
    gate: StartGate[Any]
    changes: Any

    def fail(self, runner: Any, error: BaseException, *, unhealthy: bool = False) -> None: ...
    def fall_if_stranded(self, runner: Any) -> None: ...
    def count_in(self, place: Place[Any]) -> None: ...
    def count_out(self, place: Place[Any]) -> None: ...
    def note_unfinished(self, name: str, why: str) -> None: ...
    def drop(self, runner: Any) -> None: ...


class Standing:
    """The state of a runner, and its ties to its place and to other runners.

    A runner is *current* if its place shows it, and has its value. A reload puts a second one
    *on trial* beside that. One that is *leaving* has been replaced or removed, and will be
    dropped once it has stopped.
    """

    __slots__ = (
        "aside", "checks", "countdown", "holders", "is_leaving", "kept", "lives", "node",
        "overseer", "phase", "place", "providers", "run", "runtime", "spec", "value", "waves",
    )  # fmt: skip

    def __init__(self, overseer: Overseer, spec: Spec, node: Node, place: Place[Any] | None):
        self.overseer = overseer
        self.runtime = overseer.runtime
        self.countdown = overseer.countdown
        self.spec = spec
        self.node = node
        self.phase = PENDING
        #: Its latest run, or before the first launch, the one to come.
        self.run = Run(self)
        self.place: Place[Any] = place or Place(spec.name, self, self.run, spec.restart)
        self.value: Any = None
        #: Whose values it gets, by keyword, and who gets its own.
        self.providers: Mapping[str, Self] = NOBODY
        self.holders: Mapping[Self, None] = NOBODY
        #: The `Live` objects that it gets, by keyword.
        self.lives: Mapping[str, object] = NOBODY
        #: The planned stops that wait for it. Its turn comes in the first.
        self.waves: tuple[Wave[Any], ...] = ()
        self.is_leaving = False
        #: If set, its errors and losses are a change's business, and go here and not in the report.
        self.aside: Tally | None = None
        self.checks = Checks(self.runtime, spec.checks, self) if spec.checks else None
        self.kept: Kept | None = None

    @abstractmethod
    def advance(self) -> None: ...

    @abstractmethod
    def on_ready(self, run: Run, value: object) -> None: ...

    # What others see of it

    @property
    def name(self) -> str:
        return self.place.name

    @property
    def is_current(self) -> bool:
        return self.place.runner is self

    @property
    def is_ending(self) -> bool:
        """Whether this run is meant to be its last."""
        return self.is_leaving or self.countdown.is_ending

    @property
    def streak(self) -> Streak | None:
        return self.place.streak if self.place.runner is self else None

    @property
    def is_up(self) -> bool:
        return self.phase in UP

    @property
    def is_critical(self) -> bool:
        return self.spec.critical and self.place.runner is self

    @property
    def is_member(self) -> bool:
        return self.place.group is not None

    @property
    def has_given_up(self) -> bool:
        return self.phase in GIVEN_UP

    @property
    def has_value(self) -> bool:
        is_done = self.phase in (Phase.FINISHED, Phase.FINISHING)
        return is_done or (self.run.is_busy and self.run.ready_at is not None)

    @property
    def has_backoff(self) -> bool:
        return (streak := self.streak) is not None and streak.backoff is not None

    @property
    def is_provided_for(self) -> bool:
        return all(each.phase in UP for each in self.providers.values())

    @property
    def tasks(self) -> list[Task]:
        return self.run.tasks

    @property
    def monitors(self) -> Sequence[Monitor]:
        return () if self.checks is None else self.checks.monitors

    @property
    def trouble(self) -> str | None:
        return self.run.trouble

    @property
    def parts(self) -> list[Any]:
        parts = [subtree.as_part for subtree in list(self.run.subtrees)]
        return [part for part in parts if part is not None]

    def show(self) -> None:
        """Write its state to the record. Phases that pass within one step are never shown."""
        place, phase = self.place, self.phase
        if SHOWN[phase] is not place.state and place.runner is self:
            by_error = phase in GIVEN_UP or (phase is DOWN and self.has_backoff)
            self.runtime.record.service_moved(place, SHOWN[phase], by_error)
        if place.watchers:
            self.runtime.agenda += place.watchers

    # Its ties

    def take_values(self, providers: Mapping[str, Self]) -> None:
        for provider in self.providers.values():
            provider.remove_holder(self)
        self.providers = providers
        for provider in providers.values():
            provider.add_holder(self)

    def add_holder(self, holder: Self) -> None:
        if not isinstance(self.holders, dict):
            self.holders = {}
        self.holders[holder] = None

    def remove_holder(self, holder: Self) -> None:
        assert isinstance(self.holders, dict)
        self.holders.pop(holder, None)

    def take_over(self) -> None:
        """End its trial, and become current. It must be up."""
        place = self.place
        old, place.runner = place.runner, self
        place.others = (*(each for each in place.others if each is not self), old)
        place.streak = None if self.spec.restart is None else Streak(self.spec.restart)
        assert self.aside is not None
        self.runtime.record.take_in(self.aside, only=place.name)
        self.aside = None
        self.runtime.record.launched(place, self.run)
        if self.phase is Phase.FINISHED:
            self.count_out()
        self.come_up()

    # Losses

    def cut_short(self, why: str, stacks: str = "", *, again: bool = False) -> None:
        """Record a loss, unless one is known for this run. With `again`, do so all the same."""
        if again or not self.run.is_cut_short:
            self.run.is_cut_short = True
            self.runtime.record.cut_short(self.place.name, why, stacks, self.aside)

    def note_cut_short(self, why: str) -> None:
        """What the service says itself is never a repeat."""
        self.cut_short(why, again=True)

    def leave_unfinished(self, why: str) -> None:
        if self.is_leaving:
            self.cut_short(why)
        elif not self.run.is_cut_short:
            self.run.is_cut_short = True
            self.overseer.note_unfinished(self.name, why)

    def fail(self, error: BaseException) -> None:
        self.overseer.fail(self, error)

    def fail_unhealthy(self, error: Exception) -> None:
        if not self.is_ending:
            self.overseer.fail(self, error, unhealthy=True)

    # The actions of the state machine that concern its place

    def come_up(self) -> None:
        place = self.place
        if place.runner is self:
            place.is_down = False
            if place.leftovers is not None:
                self._clear_leftovers()
            if place.streak is not None and not (self.checks and self.checks.decide_health):
                place.streak.healthy(self.runtime.now())
            if self.checks is not None:
                self.resume_checks()
            self.runtime.agenda += self.overseer.gate.open(self.node)
            if place.gates:
                self._open_own_gates()
            if place.on_finished is not None and self.phase is Phase.FINISHED:
                place.on_finished()
        if self.holders:
            self.runtime.agenda += self.holders

    def _open_own_gates(self) -> None:
        gates, self.place.gates = self.place.gates, ()
        for gate in gates:
            self.runtime.agenda += gate.open(self.node) if self.spec.critical else ()

    def resume_checks(self) -> None:
        is_wanted = self.phase in UP and not (self.phase is Phase.FINISHED and self.spec.main)
        is_running = self.runtime.record.state is State.RUNNING
        if self.checks is not None and is_wanted and is_running and not self.is_leaving:
            self.checks.resume()

    def open_gate(self) -> None:
        if self.is_current:
            self.runtime.agenda += self.overseer.gate.open(self.node)

    def go_down(self) -> None:
        if (streak := self.streak) is not None:
            streak.unhealthy(self.runtime.now())
        self.stop_checks()
        if self.is_critical:
            self.overseer.gate.close(self.node)

    def stop_checks(self) -> None:
        if self.checks is not None:
            self.checks.suspend()

    def note_down(self) -> None:
        if self.is_current:
            self.place.is_down = True

    def count_out(self) -> None:
        if self.spec.main and self.is_current:
            self.overseer.count_out(self.place)

    def let_go(self) -> None:
        if self.kept is not None:
            kept, self.kept = self.kept, None
            self._close(kept)
        if self.place.leftovers is not None and self.is_current:
            for name, why in self._clear_leftovers().items():
                if self.aside is None:
                    self.overseer.note_unfinished(f"{self.name}/{name}", why)
                else:
                    self.runtime.record.cut_short(f"{self.name}/{name}", why, "", self.aside)

    def _clear_leftovers(self) -> dict[str, str]:
        leftovers, self.place.leftovers = self.place.leftovers, None
        assert leftovers is not None
        for kept in leftovers.kept:
            self._close(kept)
        return leftovers.unfinished

    def _close(self, kept: Kept) -> None:
        if loss := kept.close():
            self.note_cut_short(loss)
