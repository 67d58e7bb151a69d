"""All the services of one lifecycle, and the parts that look after them."""

import sys
from collections.abc import Mapping, Sequence
from typing import Any, cast

import trio

from .._data._check import Check
from .._data._loss import Loss
from .._data._service import Service
from .._data._states import State
from .._health._monitor import Monitor
from .._observe._record import Record
from .._rules._order import StartGate
from .._rules._traffic import Traffic
from .._runtime._runtime import Runtime
from . import _failures
from ._changes import Changes
from ._countdown import Countdown
from ._nesting import Nest
from ._place import Place
from ._roster import Roster
from ._runner import Runner
from ._stopper import Stopper


class Supervisor:
    """Puts the parts of a lifecycle together, and starts its services.

    Each part sees it only through a narrow protocol: a runner as its `Overseer`, a host as its
    `Guest`, and health as a `Lifecycle`.
    """

    def __init__(
        self,
        controller: object,
        services: Sequence[Service[Any]],
        checks: Sequence[Check],
        timeout: float | None,
        overrides: Mapping[Service[Any], Service[Any]],
    ) -> None:
        self.record = Record(len(services))
        self.runtime = Runtime(controller, self.record, self._on_settled)
        self.runtime.on_exit_request = self._on_exit_request
        self.countdown = Countdown(timeout)
        self.gate: StartGate[Runner] = StartGate()
        self.changes = Changes(self.runtime, self.countdown)
        self.roster = Roster(self, self.changes.lived)
        self.roster.list_all(services, checks, overrides)
        self.stopper = Stopper(self.runtime, self.countdown, self.roster)
        self.stopper.on_ending = self.changes.overtake
        self.stopper.on_trigger = self._on_trigger
        self.monitors = [Monitor(self.runtime, check, check.name) for check in checks]
        self.traffic = Traffic()
        self.nest: Nest | None = None
        #: See `_tenant` for these three.
        self.may_nest, self.is_tenant, self.is_evicted = True, False, False
        self.was_running = False
        #: Set at RUNNING, or at a trigger that comes first.
        self.start_is_over = trio.Event()
        self.mains_are_done = trio.Event()
        self._mains = {runner.place for runner in self.roster.runners if runner.spec.main}

    @property
    def state(self) -> State:
        return self.record.state

    @property
    def services(self) -> list[Runner]:
        """The current runners: those that are listed, and then the members of groups."""
        places = cast("list[Place[Runner]]", list(self.record.entries.values()))
        return [place.runner for place in places]

    # Starting

    def enter(self) -> None:
        """Take up the caller's clock, context and place in the task tree."""
        self.nest = Nest.find(self) if self.may_nest else None
        if self.nest is not None:
            self.stopper.nest = self.nest
            if self.countdown.is_default:
                self.countdown.timeout = self.nest.timeout
        self.runtime.enter()
        self.started_at = self.runtime.now()
        self.gate.close_all([runner.node for runner in self.roster.runners])
        self.record.lifecycle_moved(State.STARTING)

    def launch(self, nursery: trio.Nursery) -> None:
        self.runtime.nursery = nursery
        self.record.ambient_error = sys.exception()
        self.runtime.settle(*(self.roster.runners if self.countdown.cause is None else ()))

    def launch_member(self, runner: Runner) -> None:
        self.runtime.agenda.append(runner)
        for provider in runner.providers.values():
            if provider.has_given_up:
                error = _failures.provider_gave_up(runner.name, provider)
                _failures.give_up(runner, error, self.stopper)
                return

    def _on_settled(self) -> None:
        wave = self.countdown.wave
        if wave is not None:
            if not wave.left and wave.is_open:
                self.runtime.alarms.close()  # that is the last of our own tasks
        elif not self.was_running and not self.gate.closed:
            self.was_running = True
            took = self.runtime.now() - self.started_at
            self.record.lifecycle_moved(State.RUNNING, f" after {took:.3g}s")
            self.start_is_over.set()
            for monitor in self.monitors:
                monitor.resume()
            for runner in self.roster.runners:
                if runner.checks is not None and runner.is_current:
                    runner.resume_checks()

    def _on_trigger(self) -> None:
        for monitor in self.monitors:
            monitor.suspend()
        for runner in self.roster.runners:
            if runner.checks is not None:
                runner.stop_checks()
        self.start_is_over.set()

    def _on_exit_request(self, name: str, error: BaseException) -> None:
        self.record.failure(name, error, critical=False)
        self.stopper.trigger_by_error(name, error)

    # What runners ask

    def fail(self, runner: Runner, error: BaseException, *, unhealthy: bool = False) -> None:
        _failures.fail(runner, error, self.stopper, unhealthy=unhealthy)

    def fall_if_stranded(self, runner: Runner) -> None:
        _failures.fall_if_stranded(runner, self.stopper)

    def drop(self, runner: Runner) -> None:
        self.roster.drop(runner)

    def count_in(self, place: Place[Runner]) -> None:
        if place.group is None:
            self._mains.add(place)

    def count_out(self, place: Place[Runner]) -> None:
        if place in self._mains:
            self._mains.remove(place)
            if not self._mains:
                self.mains_are_done.set()

    def note_unfinished(self, loss: Loss) -> None:
        """Record work that is left undone only because nothing more is launched."""
        if self.nest is not None and self.will_host_answer and self.nest.take_over(loss):
            self.record.tally.add_loss(loss)
        else:
            self.record.cut_short(loss)

    @property
    def will_host_answer(self) -> bool:
        """Whether a restart of its host may yet finish the work that its shutdown leaves undone."""
        cause = self.countdown.cause
        return self.nest is not None and cause is not None and self.nest.may_come_back(cause)

    # What a host asks

    def expect_end(self) -> None:
        self.stopper.expect_end()

    def follow_host(self) -> None:
        self.stopper.follow_host()
