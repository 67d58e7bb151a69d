"""The state machine of one service.

Each `on_...` method notes what happened and then lets the crew settle, which calls
`advance` on everyone affected. `advance` looks only at the present state, so it may be
called at any time. All of this is synchronous, and so needs no lock.
"""

from __future__ import annotations

from collections.abc import Mapping
from logging import INFO
from math import inf
from types import MappingProxyType
from typing import TYPE_CHECKING, Any

import trio
from trio.lowlevel import Task, enable_ki_protection

from .._base._cancelled import split_cancelled
from .._base._errors import first_exit
from .._base._log import logger
from .._base._stacks import position
from .._data._report import Interrupted, ServiceStatistics
from .._data._restart import Streak
from .._data._service import Spec
from .._data._states import MOVES, ServiceState, Shutdown, Trigger
from ._attempt import OWNER, Attempt, not_ready_in_time, returned_early
from ._turn import Turn

if TYPE_CHECKING:
    from .._health._monitor import Monitor
    from ._crew import Crew
    from ._inside import Kept

# Short names, which are also quicker than Enum's attribute look-up.
PENDING = ServiceState.PENDING
STARTING = ServiceState.STARTING
RUNNING = ServiceState.RUNNING
STOPPING = ServiceState.STOPPING
RESTARTING = ServiceState.RESTARTING
FINISHED = ServiceState.FINISHED
STOPPED = ServiceState.STOPPED
FAILED = ServiceState.FAILED
SKIPPED = ServiceState.SKIPPED

_NO_PROVIDERS: Mapping[str, Supervisor] = MappingProxyType({})


class Supervisor:
    __slots__ = (
        "_awaits_restart", "_crashed", "_cut", "_delay", "_owes_callback", "_recall",
        "_retry_at", "_spawned", "attempt", "crew", "depth", "finished", "gave_up", "index",
        "kept", "last_error", "monitors", "providers", "ready_at", "restarts", "spec", "started_at",
        "state", "stopped_at", "stopping_at", "streak", "subtrees", "turn", "up", "value",
    )  # fmt: skip

    def __init__(self, crew: Crew, spec: Spec, index: int, depth: int) -> None:
        self.crew = crew
        self.spec = spec
        self.index = index
        self.depth = depth
        self.providers = _NO_PROVIDERS
        self.monitors: tuple[Monitor, ...] = ()
        self.subtrees: tuple[Crew, ...] = ()
        self.kept: Kept | None = None
        self.streak = None if spec.restart is None else Streak(spec.restart)

        self.state = PENDING
        self.attempt: Attempt | None = None
        self.turn: Turn | None = None
        self.value: Any = None
        self.up = False  # others may take its value
        self.finished = False  # a job or main service, done
        self.gave_up = False
        self._spawned = False  # its task has yet to take a step
        self._recall: Shutdown | None = None  # it must stop when its turn comes
        self._owes_callback = False
        self._crashed = False  # so the callback that it owes waits for the shutdown
        self._awaits_restart = False
        self._cut = False  # this run is already known to be cut short
        self._delay: float | None = None  # the backoff, once a restart is granted
        self._retry_at = 0.0

        self.started_at: float | None = None
        self.ready_at: float | None = None
        self.stopping_at: float | None = None
        self.stopped_at: float | None = None
        self.restarts = 0
        self.last_error: BaseException | None = None

    @property
    def name(self) -> str:
        return self.spec.name

    @property
    def busy(self) -> bool:
        """Whether its run or its callback is in progress."""
        return self.attempt is not None or (
            self.turn is not None and self.turn.callback_scope is not None
        )

    @property
    def is_current(self) -> bool:
        """Whether it is up, or starting with values that are."""
        return self.up or (self.attempt is not None and not self.attempt.stale)

    @property
    def tasks(self) -> list[Task]:
        tasks = (self.turn and self.turn.callback_task, self.attempt and self.attempt.task)
        return [task for task in tasks if isinstance(task, Task)]

    def statistics(self) -> ServiceStatistics:
        times = self.started_at, self.ready_at, self.stopping_at, self.stopped_at
        return ServiceStatistics(self.state, *times, self.restarts, self.last_error)

    # Deciding what is due

    def advance(self) -> None:
        crew = self.crew
        if self.turn is not None and self.attempt is None and self.turn.callback_scope is None:
            crew.alarms.clear(self.turn)
            self.turn = None
        if self._recall is not None and crew.turns_are_open and crew.stops.is_free(self.index):
            if self.turn is None:
                self._begin_turn(self._recall)
            if self.turn is None or self.turn.overdue:
                self._pass_the_turn()
        if self.attempt is None and self.turn is None:
            self._rest()
            if self._wants_launch():
                self._consider_launch()

    def _wants_launch(self) -> bool:
        if self.state is PENDING:
            return self.crew.cause is None
        return self.state is RESTARTING and not self.crew.ending

    def _consider_launch(self) -> None:
        crew = self.crew
        # A subtree's abandoned work is part of the old run.
        if self._spawned or self._recall or self.subtrees or not crew.starts.is_free(self.index):
            return
        if not self._is_provided_for():
            if not self.spec.critical:  # or one optional service could block startup for good
                crew.release_start(self.index)
        elif self._delay is not None and crew.now() < self._retry_at:
            crew.alarms.set(self, self._retry_at)
        else:
            if self._delay is not None:
                crew.alarms.clear(self)  # due but not rung, it would pass for a start timeout
            self._spawned = True
            crew.spawn(self._run, name=self.spec.name)

    def _is_provided_for(self) -> bool:
        return not self.providers or all(provider.up for provider in self.providers.values())

    def _begin_turn(self, cause: Shutdown) -> None:
        for_good = self.crew.cause is not None
        calls_back = self._owes_callback and (for_good or not self._crashed)
        if (self.attempt is None and not calls_back) or (self.finished and not for_good):
            return
        if self.state is not RUNNING:
            self.crew.alarms.clear(self)  # its start timeout, or its backoff
        self.turn = Turn(self, cause, graceful=self.spec.graceful and self.state is RUNNING)
        self.up = False
        self._owes_callback &= not calls_back
        self.stopping_at, self.stopped_at = self.crew.now(), None
        self._awaits_restart |= not for_good
        if self.state is not FAILED:
            self._move(STOPPING)
        self.turn.begin(self.stopping_at, self.spec.stop if calls_back else None)

    def _pass_the_turn(self) -> None:
        for_good = self.crew.cause is not None
        if for_good and self._awaits_restart and self.spec.critical and not self.gave_up:
            self.cut_short("it was down, awaiting a restart")
        elif for_good and self.spec.main and self.started_at is None and not self.gave_up:
            self.cut_short("it is a main service, and never got to run")
        self._recall = None
        self.crew.release_stop(self.index)

    def _rest(self) -> None:
        """Move to the state that fits, now that nothing of it is running."""
        if self.kept is not None and (self.gave_up or self.finished or self.crew.ending):
            kept, self.kept = self.kept, None
            if loss := kept.close():
                self.note_cut_short(loss)
        if self.gave_up:
            self._move(FAILED)
        elif self.finished:
            self._move(FINISHED)
        elif self.state is PENDING:
            if self.crew.cause is not None:
                self._move(SKIPPED)
        elif not self.crew.ending:
            self._awaits_restart = True
            self._move(RESTARTING)
        elif self.state is not SKIPPED:
            turn_is_to_come = self._recall is not None or self.crew.cause is None
            self._move(STOPPING if self._owes_callback and turn_is_to_come else STOPPED)

    def _move(self, state: ServiceState) -> None:
        ledger = self.crew.ledger
        if state is self.state or ledger.closed:
            return
        assert state in MOVES[self.state], (self.state, state)
        self.state = state
        if ledger.events.channels or logger.isEnabledFor(INFO):  # usually nobody is looking
            failed = state is FAILED or (state is RESTARTING and self._delay is not None)
            ledger.service_moved(self.spec.name, state, self.last_error if failed else None)

    # Running

    @enable_ki_protection
    async def _run(self) -> None:
        self._spawned = False
        # Much can happen between a spawn and its first step.
        if self._wants_launch() and self._is_provided_for():
            OWNER.set(self)
            attempt = self._begin_attempt()
            result, cancelled, error = None, False, None
            try:
                with attempt.scope:
                    try:
                        result = await attempt.call()
                    except BaseException as raised:
                        cancelled, error = self.sift(raised, attempt.scope)
            except RuntimeError as misnested:  # it left a cancel scope open
                error = misnested
            self._end_attempt(attempt, result, cancelled, error)
        self.crew.settle(self.index)

    def _begin_attempt(self) -> Attempt:
        attempt = self.attempt = Attempt(self)
        self.restarts += self.started_at is not None
        self.started_at = self.crew.now()
        self.ready_at = self.stopping_at = self.stopped_at = self._delay = None
        self._cut = False
        self._move(STARTING)
        if self.spec.kind == "service" and not self.spec.takes_status:
            self.on_ready(attempt, None)
        elif self.spec.start_timeout < inf:
            self.crew.alarms.set(self, self.started_at + self.spec.start_timeout)
        return attempt

    def sift(
        self, raised: BaseException, scope: trio.CancelScope
    ) -> tuple[bool, BaseException | None]:
        """Tell whether we cancelled it, and return its real error if it has one."""
        if type(raised) is trio.Cancelled and raised.__context__ is None and scope.cancel_called:
            return True, None  # the usual way to end
        cancelled, error = split_cancelled(raised)
        if cancelled is None:
            return False, error
        self.crew.ledger.displaced(self.spec.name, cancelled)
        if error is None and not scope.cancel_called:
            error = RuntimeError(f"{self.name!r} raised a Cancelled that was not meant for it")
            error.__cause__ = cancelled
        return scope.cancel_called, error

    def on_ready(self, attempt: Attempt, value: object) -> None:
        if attempt is not self.attempt:
            return
        self._take_value(value)
        if self.state is STARTING:  # else it has been cancelled already
            self._move(RUNNING)
            if self.spec.start_timeout < inf:
                self.crew.alarms.clear(self)
            if not attempt.stale:
                self._come_up()
            self.crew.settle()

    def _take_value(self, value: object) -> None:
        self.value = value
        self.ready_at = self.crew.now()
        self._owes_callback = self.spec.stop is not None
        self._crashed = False

    def _come_up(self) -> None:
        crew = self.crew
        self.up = True
        self._awaits_restart = False
        if self.streak is not None and not any(m.check.interval for m in self.monitors):
            self.streak.healthy(crew.now())
        for monitor in self.monitors:
            monitor.resume()
        crew.came_up(self.index)

    def _end_attempt(
        self, attempt: Attempt, result: object, cancelled: bool, error: BaseException | None
    ) -> None:
        spec, crew = self.spec, self.crew
        was = self.state
        self.attempt = None
        self.up = False
        self._suspend_checks()
        self._note_the_end()
        if was is STARTING:
            crew.alarms.clear(self)  # its start timeout
        if spec.kind == "resource" and isinstance(error, Interrupted):
            error = None  # a subtree that ended by itself has simply returned
        if error is not None:
            self._crashed = True
            self.fail(error)
        elif cancelled:
            if spec.main and crew.cause is not None and not self.gave_up:
                self.cut_short("it is a main service, and was cancelled before it returned")
        elif spec.kind == "job" or (spec.main and was is not STOPPING):
            if spec.kind == "job" or self.ready_at is None:
                self._take_value(result if spec.kind == "job" else None)
            # The work of a main service is not done twice, unless its token may have ended it.
            whole = spec.main and not (attempt.token and attempt.token.cancelled)
            if (whole or not attempt.stale) and not self.gave_up and self._delay is None:
                self.finished = True
                self._come_up()
                crew.main_ended(self.index)
        elif not (attempt.stale or crew.ending):
            self._crashed = True
            self.fail(returned_early(spec))

    def _note_the_end(self) -> None:
        self.stopped_at = self.crew.now()
        if self._delay is not None:
            self._retry_at = self.stopped_at + self._delay

    def on_callback_ended(self, error: BaseException | None) -> None:
        if self.attempt is None:
            self._note_the_end()
        if error is not None:
            self.fail(error)
        self.crew.settle(self.index)

    def on_alarm(self) -> None:
        if self.state is STARTING and self.attempt is not None:
            error = not_ready_in_time(self.spec, position(self.tasks))
            # Failed now, not once it has unwound: it may never do that.
            self.attempt.scope.cancel("its start_timeout has passed")
            self._move(STOPPING)
            self.fail(error)
        self.crew.settle(self.index)

    # Failing

    def fail(self, error: BaseException, *, unhealthy: bool = False) -> None:
        retriable = self.streak is not None and (unhealthy or self.streak.covers(error))
        self.record_failure(error, retriable=retriable)
        self.crew.recall_with_holders(self)

    def record_failure(self, error: BaseException, *, retriable: bool) -> None:
        crew = self.crew
        self.last_error = error
        self._go_down()
        if not retriable or self.gave_up or crew.ending:
            self._delay = None
        elif self._delay is None and self.streak is not None:  # one run counts once
            self._delay = self.streak.next_delay()
        if self._delay is not None:
            self._retry_at = crew.now() + self._delay
            self._awaits_restart |= self.state is not RUNNING
            crew.ledger.retried(self.name, error, self._delay)
        else:
            self.gave_up = True
            crew.ledger.failure(self.name, error, critical=self.spec.critical)
            if self.spec.critical or first_exit(error):
                crew.trigger_by_error(self.name, error)
            crew.main_ended(self.index)
        if self.spec.critical:
            crew.starts.hold(self.index)
        else:
            crew.release_start(self.index)

    def _go_down(self) -> None:
        self.up = self.finished = False
        if self.attempt is not None:
            self.attempt.stale = True
        if self.streak is not None:
            self.streak.unhealthy(self.crew.now())
        self._suspend_checks()

    def _suspend_checks(self) -> None:
        for monitor in self.monitors:
            monitor.suspend()

    # Being told to stop

    def recall_for_restart(self, reason: str) -> None:
        self._go_down()
        self.recall(Shutdown(Trigger.RESTART, reason))

    def recall(self, cause: Shutdown) -> None:
        self._recall = cause
        self.crew.stops.hold(self.index)

    def cut_short(self, why: str) -> None:
        if not self._cut:
            self.note_cut_short(why)

    def note_cut_short(self, why: str, stacks: str = "") -> None:
        self._cut = True
        self.crew.ledger.note_cut_short(self.name, why, stacks)

    def abandon(self) -> None:
        if self.state is STOPPING:
            self._move(ServiceState.ABANDONED)
