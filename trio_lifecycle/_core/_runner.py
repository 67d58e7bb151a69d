"""Running one service, again and again, as the state machine says."""

from collections.abc import Callable, Mapping, Sequence
from enum import Enum, auto
from functools import partial
from math import inf
from types import MappingProxyType
from typing import Any, Protocol

import trio
from trio.lowlevel import Task, enable_ki_protection

from .._base._errors import is_a
from .._base._stacks import position
from .._data._report import Interrupted
from .._data._service import Spec
from .._data._states import State
from .._health._checks import Checks
from .._health._monitor import Monitor
from .._rules._machine import GIVEN_UP, IN_GOOD_STANDING, SHOWN, TABLE, UP, Action, Cue, Phase
from .._rules._order import Node, StartGate, Wave
from .._rules._streak import Streak
from .._runtime._runtime import Runtime
from ._countdown import Countdown
from ._place import Kept, Place
from ._run import Run, not_ready_in_time, returned_early, sift
from ._turn import Turn

_NOBODY: Mapping[Any, Any] = MappingProxyType({})

# Every service meets these, and a member of an enum is slow to look up.
PENDING, DOWN, RETURNED = Phase.PENDING, Phase.DOWN, Phase.RETURNED
LAUNCH, READY, ENDED = Cue.LAUNCH, Cue.READY, Cue.ENDED
LAST_TURN, CLOSED = Cue.LAST_TURN, Cue.CLOSED


class Overseer(Protocol):
    """What a runner asks of its lifecycle, when a matter concerns other services too."""

    runtime: Runtime
    countdown: Countdown
    gate: "StartGate[Runner]"

    def fail(self, runner: "Runner", error: BaseException, *, unhealthy: bool = False) -> None: ...
    def count_out(self, runner: "Runner") -> None: ...
    def note_unfinished(self, name: str, why: str) -> None: ...


class _Owed(Enum):
    """When the stop callback is due, for the last value that was announced."""

    NEVER = auto()
    AT_ANY_TURN = auto()
    AT_LAST_TURN = auto()  # that run has crashed, and a restart does not call back for it


_NEVER = _Owed.NEVER


class Runner:
    """Gives the state machine its cues, and carries out its actions.

    Each `on_...` method notes some news and then settles the agenda, which calls `advance` on
    everyone affected.
    """

    __slots__ = (
        "_is_spawned", "_overseer", "_owed", "checks", "countdown", "holders", "kept", "node",
        "phase", "place", "providers", "run", "runtime", "spec", "value", "waves",
    )  # fmt: skip

    def __init__(self, overseer: Overseer, spec: Spec, node: Node) -> None:
        self._overseer = overseer
        self.runtime = overseer.runtime
        self.countdown = overseer.countdown
        self.spec = spec
        self.node = node
        self.phase = PENDING
        #: Its latest run, or before the first launch, the one to come.
        self.run = Run(self)
        self.place = Place(spec.name, self, self.run, spec.restart)
        self.value: Any = None
        self._owed = _NEVER
        self._is_spawned = False  # a task has been spawned for it, and has yet to take a step
        #: Whose values it gets, by keyword, and who gets its own.
        self.providers: Mapping[str, Runner] = _NOBODY
        self.holders: Mapping[Runner, None] = _NOBODY
        #: The restarts that wait for it to stop. Its turn comes in the first.
        self.waves: tuple[Wave[Runner], ...] = ()
        self.checks = Checks(self.runtime, spec.checks, self) if spec.checks else None
        self.kept: Kept | None = None

    def take_values(self, providers: Mapping[str, "Runner"]) -> None:
        self.providers = providers
        for provider in providers.values():
            if not isinstance(provider.holders, dict):
                provider.holders = {}
            provider.holders[self] = None

    # What others see of it

    @property
    def name(self) -> str:
        return self.place.name

    @property
    def streak(self) -> Streak | None:
        return self.place.streak

    @property
    def is_up(self) -> bool:
        return self.phase in UP

    @property
    def is_critical(self) -> bool:
        return self.spec.critical

    @property
    def has_given_up(self) -> bool:
        return self.phase in GIVEN_UP

    @property
    def has_value(self) -> bool:
        is_done = self.phase in (Phase.FINISHED, Phase.FINISHING)
        return is_done or (self.run.is_busy and self.run.ready_at is not None)

    @property
    def tasks(self) -> list[Task]:
        return self.run.tasks

    @property
    def monitors(self) -> Sequence[Monitor]:
        return () if self.checks is None else self.checks.monitors

    @property
    def parts(self) -> list[Any]:
        parts = [subtree.as_part for subtree in list(self.run.subtrees)]
        return [part for part in parts if part is not None]

    # The state machine

    def cue(self, cue: Cue) -> None:
        move = TABLE[self.phase].get(cue)
        if move is not None:
            self.phase, actions = move
            for action in actions:
                _ACTIONS[action](self)

    def show(self) -> None:
        """Write its state to the record. Phases that pass within one step are never shown."""
        state = SHOWN[phase := self.phase]
        if state is not self.place.state:
            by_error = phase in GIVEN_UP or (phase is DOWN and self._has_backoff())
            self.runtime.record.service_moved(self.place, state, by_error)

    def advance(self) -> None:
        run = self.run
        if run.turn is not None and run.task is None and run.turn.callback_scope is None:
            run.turn.end()
            run.turn = None
        # A shutdown takes over from any restart.
        wave = self.countdown.wave or (self.waves[0] if self.waves else None)
        if wave is not None and wave.is_free(self):
            if run.turn is None:
                self.take_turn(wave)
            if run.turn is None or run.turn.is_overdue:
                self.pass_turn(wave)
        if run.task is None and run.turn is None:
            self._rest()
        if SHOWN[self.phase] is not self.place.state:
            self.show()

    def _rest(self) -> None:
        """Do what is due while nothing of it is running."""
        countdown = self.countdown
        if self.phase is PENDING:
            if countdown.cause is None:
                self._consider_launch()
            else:
                self.cue(Cue.CALL_OFF)
        elif self.phase is DOWN:
            if countdown.is_ending:
                self.cue(Cue.CALL_OFF)
            else:
                self._note_down()
                self._consider_launch()
        if self.phase is RETURNED:
            wave = countdown.wave
            if self._owed is _NEVER or not (wave is None or self in wave.left):
                self.cue(CLOSED)

    # Starting

    def _consider_launch(self) -> None:
        # A subtree's abandoned work is part of the old run.
        if self._is_spawned or self.waves or self.run.subtrees:
            return
        if not self._overseer.gate.admits(self):
            return
        streak = self.place.streak
        if self.providers and not self._is_provided_for():
            if not self.spec.critical:  # or one optional service could block the start for good
                self.open_gate()
        elif streak is not None and streak.backoff and self.runtime.now() < streak.due_at:
            self.runtime.alarms.set(self, streak.due_at)
        else:
            self._is_spawned = True
            self.runtime.spawn(self._launch, name=self.place.name)

    def _is_provided_for(self) -> bool:
        return all(each.phase in UP for each in self.providers.values())

    def _still_wants_launch(self) -> bool:
        if self.providers and not self._is_provided_for():
            return False
        if self.phase is PENDING:
            return self.countdown.cause is None
        return self.phase is DOWN and not self.countdown.is_ending

    @enable_ki_protection
    async def _launch(self) -> None:
        self._is_spawned = False
        if self._still_wants_launch():  # much can happen between a spawn and its first step
            needs = self._needs() if self.providers else _NOBODY
            run = self._begin_run()
            result, cancelled, error = None, False, None
            try:
                with run.scope:
                    try:
                        result = await run.call(needs)
                    except BaseException as raised:
                        cancelled, error = sift(raised, run.scope, self)
            except RuntimeError as misnested:  # it left a cancel scope open
                error = misnested
            self._end_run(result, cancelled, error)
        self.runtime.settle(self)

    def _needs(self) -> Mapping[str, object]:
        return {keyword: each.value for keyword, each in self.providers.items()}

    def _begin_run(self) -> Run:
        spec, runtime = self.spec, self.runtime
        if self.phase is DOWN:
            self.run = Run(self)
            runtime.alarms.clear(self)
            if self.place.streak is not None:
                self.place.streak.backoff = None
        run, now = self.run, runtime.now()
        runtime.owners[run.begin(now)] = self
        runtime.record.launched(self.place, run)
        self.cue(LAUNCH)
        self.show()
        if spec.kind == "service" and not spec.takes_status:
            self.on_ready(run, None)
        elif spec.start_timeout < inf:
            runtime.alarms.set(self, now + spec.start_timeout)
        return run

    def on_ready(self, run: Run, value: object) -> None:
        self._take_value(value)
        if self.spec.start_timeout < inf:
            self.runtime.alarms.clear(self)
        self.cue(READY)
        self.show()
        self.runtime.settle()

    def _take_value(self, value: object) -> None:
        self.value = value
        self.run.ready_at = self.runtime.now()
        self._owed = _NEVER if self.spec.stop is None else _Owed.AT_ANY_TURN

    def on_alarm(self) -> None:
        """Its backoff has ended, or its start timeout has passed. The phase tells which."""
        if self.phase in (Phase.STARTING, Phase.STALE_STARTING):
            error = not_ready_in_time(self.name, self.spec, position(self.tasks))
            # It fails now, and not once it has unwound: it may never do that.
            self.run.scope.cancel("its start_timeout has passed")
            self.fail(error)
        self.runtime.settle(self)

    # Ending

    def _end_run(self, result: object, cancelled: bool, error: BaseException | None) -> None:
        spec, run = self.spec, self.run
        assert run.task is not None
        del self.runtime.owners[run.task]
        run.task = None
        if spec.start_timeout < inf:
            self.runtime.alarms.clear(self)
        if error is not None and spec.kind == "resource" and is_a(error, Interrupted):
            error = None  # a subtree that ended by itself has simply returned
        if error is not None:
            self._crash(error)
        elif cancelled:
            if spec.main and self.countdown.cause is not None and not self.has_given_up:
                self._leave_unfinished("it is a main service, and was cancelled before it returned")
        elif spec.kind == "job" or (spec.main and run.turn is None):
            self._finish(result)
        elif self.phase in IN_GOOD_STANDING and not self.countdown.is_ending:
            self._crash(returned_early(self.name, spec))
        self._wind_up()

    def _finish(self, result: object) -> None:
        if self.spec.kind == "job":
            self._take_value(result)
        elif self.run.ready_at is None:
            self._take_value(None)
        self.cue(Cue.DONE)
        # The work of a main service is not done twice, unless its token may have ended it.
        was_asked_to_stop = self.run.token is not None and self.run.token.cancelled
        if self.spec.main and not was_asked_to_stop and not self._has_backoff():
            self.cue(Cue.DONE_FOR_GOOD)

    def _crash(self, error: BaseException) -> None:
        if self._owed is _Owed.AT_ANY_TURN:
            self._owed = _Owed.AT_LAST_TURN
        self.fail(error)

    def on_callback_ended(self, raised: BaseException | None, scope: trio.CancelScope) -> None:
        if raised is not None:
            _, error = sift(raised, scope, self)
            if error is not None:
                self.fail(error)
        self._wind_up()
        self.runtime.settle(self)

    def _wind_up(self) -> None:
        if self.run.task is None:
            self.run.stopped_at = now = self.runtime.now()
            if self.place.streak is not None:
                self.place.streak.start_backoff(now)
            if self.run.turn is None or self.run.turn.callback_scope is None:
                self.cue(ENDED)

    def fail(self, error: BaseException) -> None:
        self._overseer.fail(self, error)

    def fail_unhealthy(self, error: Exception) -> None:
        if not self.countdown.is_ending:
            self._overseer.fail(self, error, unhealthy=True)

    def _has_backoff(self) -> bool:
        return self.place.streak is not None and self.place.streak.backoff is not None

    # Turns

    def take_turn(self, wave: "Wave[Runner]") -> None:
        """Begin its turn, unless it is in one, or has nothing to stop."""
        if self.run.turn is None and (self.run.task is not None or self._calls_back(wave)):
            self.cue(LAST_TURN if wave.for_good else Cue.TURN)

    def _calls_back(self, wave: "Wave[Runner]") -> bool:
        return self._owed is _Owed.AT_ANY_TURN or (wave.for_good and self._owed is not _NEVER)

    def pass_turn(self, wave: "Wave[Runner]") -> None:
        """Let the turn go on to the services that were started before it."""
        if wave.for_good and self.phase not in GIVEN_UP:
            if self.place.is_down and self.spec.critical:
                self._leave_unfinished("it was down, awaiting a restart")
            elif self.spec.main and self.run.started_at is None:
                self._leave_unfinished("it is a main service, and never got to run")
        waves, self.waves = self.waves, ()
        for each in (wave,) if wave is self.countdown.wave else waves:
            self.runtime.agenda += each.release(self)

    def _leave_unfinished(self, why: str) -> None:
        if not self.run.is_cut_short:
            self.run.is_cut_short = True
            self._overseer.note_unfinished(self.name, why)

    def cut_short(self, why: str, stacks: str = "", *, again: bool = False) -> None:
        """Record a loss, unless one is known for this run. With `again`, do so all the same."""
        if again or not self.run.is_cut_short:
            self.run.is_cut_short = True
            self.runtime.record.cut_short(self.place.name, why, stacks)

    def note_cut_short(self, why: str) -> None:
        self.cut_short(why, again=True)

    # The actions of the state machine

    def _come_up(self) -> None:
        place = self.place
        place.is_down, place.unfinished = False, None
        if place.streak is not None and not (self.checks and self.checks.decide_health):
            place.streak.healthy(self.runtime.now())
        if self.checks is not None:
            self.resume_checks()
        self.open_gate()
        if self.holders:
            self.runtime.agenda += self.holders

    def resume_checks(self) -> None:
        is_wanted = self.phase in UP and not (self.phase is Phase.FINISHED and self.spec.main)
        if self.checks is not None and is_wanted and self.runtime.record.state is State.RUNNING:
            self.checks.resume()

    def open_gate(self) -> None:
        self.runtime.agenda += self._overseer.gate.open(self.node)

    def _go_down(self) -> None:
        if self.place.streak is not None:
            self.place.streak.unhealthy(self.runtime.now())
        self.stop_checks()
        if self.spec.critical:
            self._overseer.gate.close(self.node)

    def stop_checks(self) -> None:
        if self.checks is not None:
            self.checks.suspend()

    def _begin_turn(self) -> None:
        spec, run = self.spec, self.run
        wave = self.countdown.wave or self.waves[0]
        is_serving = run.task is not None and run.ready_at is not None
        if not is_serving:
            self.runtime.alarms.clear(self)  # its start timeout, or its backoff
        callback = None
        if spec.stop is not None and self._calls_back(wave):
            self._owed = _NEVER
            callback = partial(spec.stop, self.value) if spec.stop_takes_value else spec.stop
        graceful = spec.graceful and is_serving and not run.scope.cancel_called
        run.turn = Turn(self, run, wave.cause, graceful)
        run.stopping_at = now = self.runtime.now()
        run.stopped_at = None
        self.show()
        run.turn.begin(now, callback)

    def _note_down(self) -> None:
        self.place.is_down = True

    def _count_out(self) -> None:
        self._overseer.count_out(self)

    def _let_go(self) -> None:
        if self.kept is not None:
            kept, self.kept = self.kept, None
            if loss := kept.close():
                self.note_cut_short(loss)
        if self.place.unfinished is not None:
            unfinished, self.place.unfinished = self.place.unfinished, None
            for name, why in unfinished.items():
                self._overseer.note_unfinished(f"{self.name}/{name}", why)


_ACTIONS: dict[Action, Callable[[Runner], None]] = {
    Action.COME_UP: Runner._come_up,
    Action.GO_DOWN: Runner._go_down,
    Action.STOP_CHECKS: Runner.stop_checks,
    Action.BEGIN_TURN: Runner._begin_turn,
    Action.NOTE_DOWN: Runner._note_down,
    Action.COUNT_OUT: Runner._count_out,
    Action.LET_GO: Runner._let_go,
}
