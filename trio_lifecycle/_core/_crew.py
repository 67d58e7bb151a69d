"""All the services of a lifecycle: their order, their budget, and what they share."""

from __future__ import annotations

import contextvars
import logging
from collections import deque
from collections.abc import Awaitable, Callable, Iterator, Mapping, Sequence
from math import inf
from types import MappingProxyType
from typing import TYPE_CHECKING, Any

import trio
from trio.lowlevel import Task

from .._base._errors import describe, first_exit
from .._base._stacks import is_inside, position, stacks
from .._data._check import Check
from .._data._report import ServiceStatistics
from .._data._service import Service
from .._data._states import ServiceState, Shutdown, State, Trigger
from .._data._token import StopToken
from .._health._monitor import Monitor
from .._observe._ledger import BODY, Ledger
from .._rules._budget import Budget
from .._runtime._alarms import Alarms
from ._attempt import OWNER
from ._graph import Graph
from ._supervisor import Supervisor

if TYPE_CHECKING:
    from ._controller import Controller

# A subtree ends just before its host's deadline, so that the host can still return in time.
_SUBTREE_SHARE = 0.99
_TURNS_AT_ONCE = 16
_MAX_PROGRESS_LINES = 5


class Crew:
    now: Callable[[], float]

    def __init__(
        self,
        controller: Controller,
        services: Sequence[Service[Any]],
        checks: Sequence[Check],
        timeout: float,
        on_deadline: Callable[[Budget], None],
    ) -> None:
        self.controller = controller
        self.timeout = timeout
        self._on_deadline = on_deadline
        self.graph = graph = Graph(services, checks)
        self.starts = graph.start_gates()
        self.stops = graph.stop_gates()
        self.ledger = Ledger(len(services))
        self.alarms = Alarms()
        self.token = StopToken(self._note_cut_short)

        self.state = State.NEW
        self.cause: Shutdown | None = None
        # A trigger from a signal handler or a thread, and its time, until the loop gets to it.
        self.pending: tuple[Shutdown, float] | None = None
        self.ending = False  # this lifecycle, or one around it, is shutting down
        self.budget: Budget | None = None
        self.was_running = False
        self.host: Supervisor | None = None
        self.counts_for_host_health = False
        self.start_is_over = trio.Event()
        self.mains_are_done = trio.Event()
        self.unwound = trio.Event()

        self._todo: deque[int] = deque()
        self.turns_are_open = True
        self._still_unwinding = 1  # our own tasks, and one more for each subtree

        self.supervisors: list[Supervisor] = []
        self.monitors = [Monitor(self, check, None) for check in checks]
        self._mains: set[int] = set()
        for i, service in enumerate(services):
            spec = service._spec
            supervisor = Supervisor(self, spec, i, graph.depths[i])
            self.supervisors.append(supervisor)
            self.starts.hold(i)
            if spec.needs:
                supervisor.providers = {
                    keyword: self.supervisors[graph.index[needed]]
                    for keyword, needed in spec.needs.items()
                }
            if spec.checks:
                supervisor.monitors = tuple(Monitor(self, c, supervisor) for c in spec.checks)
                self.monitors += supervisor.monitors
            if spec.main:
                self._mains.add(i)

    def move(self, state: State, detail: str = "") -> None:
        self.state = state
        self.ledger.lifecycle_moved(state, detail)

    # Starting

    def enter(self) -> None:
        """Take up the caller's clock, context and place in the task tree."""
        self.now = self.ledger.now = trio.lowlevel.current_clock().current_time
        self._context = contextvars.copy_context()
        self.started_at = self.now()
        self._find_host()
        self.move(State.STARTING)

    def launch(self, nursery: trio.Nursery) -> None:
        self._nursery = nursery
        self.settle(*filter(self.starts.is_free, range(len(self.supervisors))))

    def spawn(self, fn: Callable[..., Awaitable[None]], *args: object, name: str) -> None:
        # Whichever task is running spawns the next, and must not pass on its own variables.
        self._context.run(self._nursery.start_soon, fn, *args, name=name)

    def settle(self, *affected: int) -> None:
        """Do all that has become due. A queue, not recursion: chains can be long."""
        todo, supervisors = self._todo, self.supervisors
        todo.extend(affected)
        while todo:
            supervisors[todo.popleft()].advance()
        if self.cause is not None:
            if not self.stops.held and self.turns_are_open:
                self.alarms.close()
        elif not self.starts.held and not self.was_running:
            self.was_running = True
            self.move(State.RUNNING, f" after {self.now() - self.started_at:.3g}s")
            self.start_is_over.set()
            for monitor in self.monitors:
                monitor.resume()

    def release_start(self, i: int) -> None:
        self._todo.extend(self.starts.release(i))

    def came_up(self, i: int) -> None:
        self.release_start(i)
        # Holders of a non-critical service wait for more than its gate.
        if i in self.graph.holders:
            self._todo.extend(self.graph.holders[i])

    def main_ended(self, i: int) -> None:
        if i in self._mains:
            self._mains.remove(i)
            if not self._mains:
                self.mains_are_done.set()

    # Restarting

    def recall_with_holders(self, failed: Supervisor) -> None:
        """Stop what is left of a failed service, and first all that hold its value."""
        if self.ending:
            return
        reason = f"{failed.name!r} {'gave up' if failed.gave_up else 'is restarting'}"
        if failed.busy or failed.spec.kind == "job" or failed.index in self.graph.holders:
            failed.recall_for_restart(reason)
        self._todo.append(failed.index)
        todo = [failed]
        while todo:
            provider = todo.pop()
            for i in self.graph.holders.get(provider.index, ()):
                holder = self.supervisors[i]
                if holder.gave_up or (holder.finished and holder.spec.main):
                    continue
                if not failed.gave_up:
                    if not holder.is_current:
                        continue  # it is down already, and so are its own holders
                    if holder.spec.critical:
                        self.starts.hold(i)
                elif holder.finished and i not in self.graph.holders:
                    continue  # a job whose work is done, and whose result nobody uses
                else:
                    error = RuntimeError(f"{holder.name!r} needs {provider.name!r}, which gave up")
                    error.__cause__ = failed.last_error
                    holder.record_failure(error, retriable=False)
                    if holder.spec.critical:
                        return  # the shutdown stops them all
                holder.recall_for_restart(reason)
                self._todo.append(i)
                todo.append(holder)

    # Stopping

    def trigger(self, cause: Shutdown) -> None:
        """Begin the shutdown, unless it has begun. No turn starts before `open_turns`."""
        if self.cause is not None:
            return
        cause, now = self.pending or (cause, self.now())
        self.cause, self.triggered_at = cause, now
        self.turns_are_open = False
        self._spread_the_end()
        deadline = min(now + self.timeout, self._ceiling())
        self.budget = Budget(now, deadline, self.graph.levels + 1)  # one more for the body
        for supervisor in self.supervisors:
            supervisor.recall(cause)
        for monitor in self.monitors:
            monitor.suspend()
        self._announce_deadline(cause, self.budget)
        self.start_is_over.set()
        self.move(State.STOPPING, f": {cause}")

    def _spread_the_end(self) -> None:
        self.ending = True
        for supervisor in self.supervisors:
            for subtree in supervisor.subtrees:
                subtree._spread_the_end()

    def trigger_by_error(self, name: str, error: BaseException) -> None:
        leaving = first_exit(error)
        trigger = Trigger.FAILURE
        if leaving is not None:
            trigger = Trigger.STOP if isinstance(leaving, SystemExit) else Trigger.SIGNAL
        self.trigger(Shutdown(trigger, f"{name}: {describe(error)}"))

    def release_stop(self, i: int) -> None:
        self._todo.extend(self.stops.release(i))

    async def open_turns(self) -> None:
        self.turns_are_open = True
        free = [i for i in reversed(range(len(self.supervisors))) if self.stops.is_free(i)]
        self.settle(*free[:_TURNS_AT_ONCE])
        # In batches: thousands of Cancelled errors alive together keep the garbage collector busy.
        for start in range(_TURNS_AT_ONCE, len(free), _TURNS_AT_ONCE):
            await trio.lowlevel.checkpoint()
            self.settle(*free[start : start + _TURNS_AT_ONCE])

    def force(self, why: str) -> None:
        """End the budget now."""
        if self.state is State.STOPPING:
            for supervisor in self.supervisors:
                if supervisor.busy:
                    supervisor.cut_short(why)
            self._shrink(self.now())

    def expire(self) -> None:
        """With no time left, let every turn that remains run out at once, in order."""
        self._shrink(self.now())  # the two clock readings may differ by a rounding error
        self.turns_are_open = True
        self.settle(*reversed(range(len(self.supervisors))))
        self.alarms.ring()

    def abandon(self) -> None:
        for supervisor in self.supervisors:
            if supervisor.busy:
                supervisor.abandon()
        for name, tasks in self.running():
            self.ledger.note_abandoned(name, stacks(tasks))

    def _shrink(self, deadline: float) -> None:
        if self.cause and self.budget and deadline < self.budget.deadline:
            self.budget.shrink(self.now(), deadline)
            self._announce_deadline(self.cause, self.budget)

    def _announce_deadline(self, cause: Shutdown, budget: Budget) -> None:
        self._on_deadline(budget)
        self.token._fire(cause, budget.deadline)
        self.alarms.set(self, budget.reserve_starts)
        self.on_alarm()

    def has_time(self, now: float) -> bool:
        """Whether a shutdown is under way, and has yet to touch its reserve."""
        return self.budget is not None and now < self.budget.reserve_starts

    def on_alarm(self) -> None:
        """Hold each turn in progress to its slot of the budget."""
        assert self.budget is not None
        for supervisor in self.supervisors:
            if supervisor.turn is not None:
                supervisor.turn.tighten(*self.budget.slot(self.now(), supervisor.depth))

    def _note_cut_short(self, why: str) -> None:
        owner = OWNER.get()
        self.ledger.note_cut_short(owner.name if owner and owner.crew is self else BODY, why)

    # Nesting

    def _find_host(self) -> None:
        host = OWNER.get()
        task = trio.lowlevel.current_task()
        if not isinstance(host, Supervisor) or host.attempt is None:
            return
        # A task that a service put in someone else's nursery has its variables too.
        if is_inside(task, host.attempt.task):
            self.host = host
            self.ending = host.crew.ending
            # One that a request handler opens must not make the whole server unready.
            self.counts_for_host_health = task is host.attempt.task or not host.up
            host.subtrees += (self,)
            host.crew._still_unwinding += 1
            self.ledger.nest_in(host.crew.ledger, host.name)

    def lineage(self) -> Iterator[Crew]:
        """Yield this crew and those around it."""
        yield self
        if self.host is not None:
            yield from self.host.crew.lineage()

    def _ceiling(self) -> float:
        if self.host is None or self.host.turn is None:
            return inf
        now = self.now()
        return now + max(self.host.turn.deadline - now, 0) * _SUBTREE_SHARE

    def follow_host(self) -> None:
        if self.state is State.STOPPING:
            self._shrink(self._ceiling())

    def on_unwound(self) -> None:
        self._still_unwinding -= 1
        if not self._still_unwinding:
            self.unwound.set()
            if host := self.host:
                host.subtrees = tuple(crew for crew in host.subtrees if crew is not self)
                host.crew.settle(host.index)
                host.crew.on_unwound()

    # Looking on

    def statistics(self) -> Mapping[str, ServiceStatistics]:
        return MappingProxyType({s.spec.name: s.statistics() for s in self.supervisors})

    def running(self) -> list[tuple[str, list[Task]]]:
        """Return the services and checks that have tasks."""
        owners: list[Supervisor | Monitor] = [*self.supervisors, *self.monitors]
        return [(owner.name, tasks) for owner in owners if (tasks := owner.tasks)]

    def log_progress(self) -> None:
        """Say what a slow start or stop is waiting for."""
        if self.cause is None:
            doing, since = "start", self.started_at
            slow = (ServiceState.STARTING, ServiceState.STOPPING, ServiceState.RESTARTING)
            awaited = [(s.name, s.tasks) for s in self.supervisors if s.state in slow]
        else:
            doing, since = "stop", self.triggered_at
            awaited = [(s.name, s.tasks) for s in self.supervisors if s.turn and not s.turn.overdue]
            awaited = awaited or self.running()
        for name, tasks in awaited[:_MAX_PROGRESS_LINES]:
            where = f"at {position(tasks)}" if tasks else "awaiting a restart"
            text = f"holds up the {doing} ({self.now() - since:.0f}s so far), {where}"
            self.ledger.log_service(logging.INFO, name, "waiting", text)
        if len(awaited) > _MAX_PROGRESS_LINES:
            more = len(awaited) - _MAX_PROGRESS_LINES
            self.ledger.log_lifecycle(logging.INFO, "waiting", f"also waits for {more} more")
