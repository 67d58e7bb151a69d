"""Where a runner stands, and what others see of that. `Runner` adds how it moves."""

from abc import abstractmethod
from collections.abc import Iterable, Iterator, Mapping, Sequence
from types import MappingProxyType
from typing import Any, Protocol, Self
from weakref import WeakSet

import trio
from trio.lowlevel import Task

from .._base._errors import is_a
from .._data._loss import Kind, Loss
from .._data._report import Interrupted
from .._data._service import Spec
from .._data._states import State
from .._data._token import Reader
from .._health._checks import Checks
from .._health._monitor import Monitor
from .._observe._tally import Tally, interruption
from .._rules._machine import GIVEN_UP, SHOWN, UP, Phase
from .._rules._order import Node, StartGate, Wave
from .._rules._reachable import reachable
from .._rules._streak import Streak
from .._runtime._backlog import items
from .._runtime._runtime import Runtime
from ._countdown import Countdown
from ._draining import Drains, backlog_of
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
    is_evicted: bool

    def fail(self, runner: Any, error: BaseException, *, unhealthy: bool = False) -> None: ...
    def fall_if_stranded(self, runner: Any) -> None: ...
    def count_in(self, place: Place[Any]) -> None: ...
    def count_out(self, place: Place[Any]) -> None: ...
    def note_unfinished(self, loss: Loss) -> None: ...
    @property
    def will_host_answer(self) -> bool: ...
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
    def is_batch(self) -> bool:
        """Whether its work is done only if it returns unasked. A subtree answers for itself."""
        return self.spec.main and self.spec.has_work_to_finish and not self.run.is_subtree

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
    def is_about_to_close(self) -> bool:
        is_stopping = bool(self.waves) or self.countdown.cause is not None
        return is_stopping and self.run.task is not None and self.run.error is None

    @property
    def hands_on(self) -> bool:
        """Whether it is a resource that does no work of its own, as a subtree does."""
        return self.spec.kind == "resource" and not self.run.is_subtree

    @property
    def held(self) -> Iterable[Self]:
        """Those whose values its latest run has."""
        return (self.run.held or self.providers).values()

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

    def cut_short(
        self, why: str, stacks: str = "", *, again: bool = False, kind: Kind = Kind.CUT_SHORT
    ) -> None:
        """Record a loss, unless one is known for this run. With `again`, do so all the same."""
        if again or not self.run.is_cut_short:
            self.runtime.record.cut_short(self._lose(why, kind), stacks, self.aside)

    def note_cut_short(self, why: str) -> None:
        """What the service says itself is never a repeat."""
        self.cut_short(why, again=True)

    def leave_unfinished(self, why: str, kind: Kind = Kind.CUT_SHORT) -> None:
        if self.is_leaving:
            self.cut_short(why, kind=kind)
        elif not self.run.is_cut_short:
            self.run.is_cut_short = True
            self._note_unfinished_work(Loss(self.name, why, kind, self.is_batch))

    def _note_unfinished_work(self, loss: Loss) -> None:
        # What a restart of the host may yet make good must not undo the work of other holders.
        if not self.overseer.will_host_answer:
            self.interrupt_providers(loss)
        self.overseer.note_unfinished(loss)

    def _lose(self, why: str, kind: Kind) -> Loss:
        self.run.is_cut_short = True
        self.interrupt_providers(loss := Loss(self.name, why, kind, self.is_batch))
        return loss

    def undo_half(self) -> None:
        """Keep the half of a job from being committed, where it is cancelled only to run again.

        That is no loss, unless other work is rolled back with it.
        """
        lineage = list(self.lineage())
        if self.is_ending and not self.overseer.will_host_answer:
            return  # it is counted, and that reaches all that it holds
        held = reachable((p for each in lineage for p in each.held), lambda each: each.held)
        undone = [p for p in held if p.hands_on and p.is_about_to_close]
        why = "it was cancelled midway, and a resource that it shares with others is rolled back"
        loss = Loss(self.name, why)
        for each in undone:
            if each.run.holders_error is None:
                each.run.holders_error = interruption(loss, self.runtime.now())
        # After a reload's switch, the holders are tied to the new run.
        holders = (h for p in undone for h in (*p.holders, *p.place.runner.holders))
        others = [each for each in holders if each is not self and not each.hands_on]
        if others or any(self.place.backlogs or p.run.is_lent for p in undone):
            self._count_for_certain(why)

    def interrupt_providers(self, loss: Loss) -> None:
        if self.providers:
            self.pass_to_providers(interruption(loss, self.runtime.now()))

    def pass_to_providers(self, error: BaseException) -> None:
        """Have each resource whose value it holds, at any depth, be left with this error."""
        # A run on trial must leave the current runs untouched.
        is_on_trial = not self.is_current and self.aside is not None
        pass_down([p for p in self.held if not (is_on_trial and p.is_current)], error)

    def lineage(self) -> Iterator["Standing"]:
        """Yield it, and each host around it."""
        each: object = self
        while isinstance(each, Standing):
            yield each
            each = each.runtime.host

    def watch_drain(self, channel: trio.MemoryReceiveChannel[Any]) -> Reader | None:
        backlog = backlog_of(channel, self.runtime, self.name)
        if backlog is None:
            return None
        for each in self.lineage():
            if each.place.backlogs is None:
                each.place.backlogs = WeakSet()
            each.place.backlogs.add(backlog)
        providers = [provider for each in self.lineage() for provider in each.providers.values()]
        for run in (provider.run for provider in providers):
            if run.lent_backlogs is None:
                run.lent_backlogs = WeakSet()
            run.lent_backlogs.add(backlog)

        def values_going() -> list[object]:
            going = [p for p in providers if not p.is_up or p.is_ending or p.countdown.cause]
            return [each.value for each in (self, *going)]

        self.run.drains = self.run.drains or Drains()
        return self.run.drains.follow(backlog, values_going)

    def lose_items_in_hand(self, count: int, how: str) -> None:
        why = f"{items(count)} in its hands when it {how}"
        if how == "raised":
            why += ". To keep an item, catch its error inside the loop and try it again"
        self._count_for_certain(why)

    def _count_for_certain(self, why: str) -> None:
        self.note_cut_short(why)
        # A failed reload or a lost lock leaves the report unmarked, but this work is gone.
        if any(each.overseer.is_evicted or each.aside for each in self.lineage()):
            *_, outermost = self.runtime.lineage()
            if not any(each.aside and each.aside.is_reported for each in self.lineage()):
                outermost.record.note_loss(Loss(self.runtime.record.path(self.name), why))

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
            for loss in self._clear_leftovers().values():
                loss = loss.inside(self.name)
                if self.aside is None:
                    self._note_unfinished_work(loss)
                else:
                    self.interrupt_providers(loss)
                    self.runtime.record.cut_short(loss, "", self.aside)

    def _clear_leftovers(self) -> dict[str, Loss]:
        leftovers, self.place.leftovers = self.place.leftovers, None
        assert leftovers is not None
        for kept in leftovers.kept:
            self._close(kept)
        return leftovers.unfinished

    def _close(self, kept: Kept) -> None:
        if loss := kept.close():
            self.note_cut_short(loss)


def pass_down(providers: Iterable[Standing], error: BaseException) -> None:
    """Let an error pass through these and their own providers, as through nested blocks."""

    def is_news_to(each: Standing) -> bool:
        known = each.run.holders_error
        return known is None or (is_a(known, Interrupted) and not is_a(error, Interrupted))

    def further(each: Standing) -> Iterable[Standing]:
        return filter(is_news_to, each.held)

    for each in reachable(filter(is_news_to, providers), further):
        each.run.holders_error = error
