"""Running one service, again and again, as the state machine says."""

from collections.abc import Callable, Mapping
from enum import Enum, auto
from functools import partial
from math import inf
from typing import Any

import trio
from trio.lowlevel import enable_ki_protection

from .._base._errors import is_a
from .._base._settings import Settings
from .._base._stacks import position
from .._data._loss import Kind
from .._data._report import Interrupted
from .._data._service import Spec
from .._rules._machine import GIVEN_UP, IN_GOOD_STANDING, TABLE, Action, Cue, Phase
from .._rules._order import Node, Wave
from ._live import Users
from ._place import Place
from ._run import End, Run, not_ready_in_time, returned_early, sift
from ._standing import DOWN, NOBODY, PENDING, RETURNED, Overseer, Standing
from ._turn import Limits, Turn, limits_for

LAUNCH, READY, ENDED = Cue.LAUNCH, Cue.READY, Cue.ENDED
LAST_TURN, CLOSED = Cue.LAST_TURN, Cue.CLOSED


_TIME_FOR_A_RESTART = 60.0
_TIMES_THE_FIRST_START = 4


class _Owed(Enum):
    """When the stop callback is due, for the last value that was announced."""

    AT_ANY_TURN = auto()
    AT_LAST_TURN = auto()  # that run has crashed, and a restart does not call back for it


class Runner(Standing):
    """Gives the state machine its cues, and carries out its actions.

    Each `on_...` method notes some news and then settles the agenda, which calls `advance` on
    everyone affected.
    """

    __slots__ = ("_last_turn", "_owed", "is_spawned")

    def __init__(self, overseer: Overseer, spec: Spec, node: Node, place: Place[Any] | None = None):
        Standing.__init__(self, overseer, spec, node, place)
        self._owed: _Owed | None = None
        #: A task has been spawned for it, and has yet to take a step.
        self.is_spawned = False
        # With `during_shutdown`, its last turn may span several runs, which share these limits.
        self._last_turn: Limits | None = None

    def cue(self, cue: Cue) -> None:
        move = TABLE[self.phase].get(cue)
        if move is not None:
            self.phase, actions = move
            for action in actions:
                _ACTIONS[action](self)

    def advance(self) -> None:
        run = self.run
        if run.turn is not None and run.task is None and run.turn.callback_scope is None:
            run.turn.end()
            run.turn = None
        # A shutdown takes over from any planned stop.
        wave = self.countdown.wave or (self.waves[0] if self.waves else None)
        if wave is not None and wave.is_free(self) and not self._stays_for_retry(wave):
            if run.turn is None:
                self.take_turn(wave)
            if run.turn is None or run.turn.is_overdue:
                self.pass_turn(wave)
        if run.task is None and run.turn is None:
            self._rest()
        self.show()

    def _rest(self) -> None:
        """Do what is due while nothing of it is running."""
        if self.phase is PENDING or self.phase is DOWN:
            if self._may_launch():
                if self.phase is DOWN:
                    self.note_down()
                self._consider_launch()
            else:
                self.cue(Cue.CALL_OFF)
        if self.phase is RETURNED and (self._owed is None or self._has_had_last_turn()):
            self.cue(CLOSED)
        if self.is_leaving and not self.waves and not self.run.subtrees:
            self.show()
            self.overseer.drop(self)

    # Starting

    def _may_launch(self) -> bool:
        if self.phase is PENDING:  # a subtree goes on starting until its own trigger
            return self.countdown.cause is None and not self.is_leaving
        return self.phase is DOWN and (not self.is_ending or self.retries_to_the_end())

    def _consider_launch(self) -> None:
        # A subtree's abandoned work is part of the old run.
        if self.is_spawned or self.run.subtrees:
            return
        # In a shutdown the order of the start no longer matters, and a trial has its own.
        is_in_order = self.phase is PENDING or not self.is_ending
        if is_in_order and self.waves:
            return
        gate = self.place.gates[-1] if self.place.gates else self.overseer.gate
        if is_in_order and self.place.runner is self and not gate.admits(self):
            return
        streak = self.place.streak and self.streak
        if self.providers and not self.is_provided_for:
            if not self.spec.critical:  # or one optional service could block the start for good
                self.open_gate()
            if self.is_current and not self.is_ending:
                self.overseer.fall_if_stranded(self)
        elif streak is not None and streak.backoff and self.runtime.now() < streak.due_at:
            turn_ends = inf if self._last_turn is None else self._last_turn.cancel_at
            self.runtime.alarms.set(self, min(streak.due_at, turn_ends))
        else:
            self.is_spawned = True
            self.runtime.spawn(self._launch, name=self.place.name)

    @enable_ki_protection
    async def _launch(self) -> None:
        self.is_spawned = False
        # Much can happen between a spawn and its first step.
        if self._may_launch() and (not self.providers or self.is_provided_for):
            self._begin_run()
            # This frame lasts as long as the service, so it keeps as few locals as it can.
            try:
                end = End(await self.run.call(self._needs()))
            except BaseException as raised:
                end = sift(raised, self.run.scope, self)
            self._end_run(end)
        self.runtime.settle(self)

    def _needs(self) -> Mapping[str, object]:
        if not (self.providers or self.lives):
            return NOBODY
        return {keyword: each.value for keyword, each in self.providers.items()} | dict(self.lives)

    def _begin_run(self) -> None:
        spec, runtime = self.spec, self.runtime
        if self.phase is DOWN:
            last, self.run = self.run, Run(self)
            runtime.alarms.clear(self)
            if (streak := self.streak) is not None:
                if streak.backoff is not None:
                    self._limit_restart(last)
                streak.backoff = None
        run, now = self.run, runtime.now()
        runtime.owners[run.begin(now)] = self
        if self.place.runner is self:
            runtime.record.launched(self.place, run)
        self.cue(LAUNCH)
        self.show()
        if spec.kind == "service" and not spec.takes_status:
            self.on_ready(run, None)
        elif run.start_timeout < inf:
            runtime.alarms.set(self, now + run.start_timeout)
        if self._last_turn is not None:  # it is launched in its turn, so its token fires at once
            runtime.settle(self)

    def _limit_restart(self, last: Run) -> None:
        """Keep a run that its policy launches from hanging for good before it is ready."""
        spec, usual = self.spec, self.place.first_start
        if spec.has_start_timeout or (spec.main and spec.kind == "job"):  # that is the whole batch
            return
        if spec.kind == "service" and not spec.takes_status:
            return
        if usual is None and last.started_at is not None and last.stopped_at is not None:
            usual = (
                last.stopped_at - last.started_at
            )  # so a start that is merely long does get done
        self.run.start_timeout = max(_TIME_FOR_A_RESTART, _TIMES_THE_FIRST_START * (usual or 0))

    def on_ready(self, run: Run, value: object) -> None:
        self._take_value(value)
        if run.start_timeout < inf:
            self.runtime.alarms.clear(self)
        is_let_start = run.turn is not None and self._last_turn and not run.scope.cancel_called
        if is_let_start and run.turn is not None and run.turn.callback_scope is None:
            # It was let start in its turn, to finish its backlog.
            self.place.is_down = False
            run.turn.call_back(self._claim_callback())
        self.cue(READY)
        self.show()
        self.runtime.settle()

    def _take_value(self, value: object) -> None:
        if self.place.is_live:
            self.run.users = Users()
        self.value = value
        self.run.ready_at = now = self.runtime.now()
        if self.place.streak is not None and self.place.first_start is None:
            self.place.first_start = now - (self.run.started_at or 0)
        self._owed = None if self.spec.stop is None else _Owed.AT_ANY_TURN

    def on_alarm(self) -> None:
        """Its backoff has ended, or its start timeout has passed. The phase tells which."""
        if self.phase in (Phase.STARTING, Phase.STALE_STARTING):
            error = not_ready_in_time(self.name, self.run, self.spec, position(self.tasks))
            # It fails now, and not once it has unwound: it may never do that.
            self.run.scope.cancel("its start_timeout has passed")
            # A limit that we set must not make a failure final, whatever `on` says.
            self.overseer.fail(self, error, unhealthy=not self.spec.has_start_timeout)
        self.runtime.settle(self)

    # Ending

    def _end_run(self, end: End) -> None:
        spec, run = self.spec, self.run
        assert run.task is not None
        del self.runtime.owners[run.task]
        error = run.end() or end.error
        run.was_cancelled = end.was_cancelled
        if run.start_timeout < inf:
            self.runtime.alarms.clear(self)
        if error is not None and spec.kind == "resource" and is_a(error, Interrupted):
            error = None  # a subtree that ended by itself has simply returned
        if run.drains is not None:
            run.drains.end()
            if run.drains.in_hand and (error is not None or end.was_cancelled):
                how = "was cancelled" if error is None else "raised"
                self.lose_items_in_hand(len(run.drains.in_hand), how)
            run.drains = None
        if error is not None:
            self._crash(error)
        elif end.was_cancelled:
            self._note_unfinished("was cancelled before it returned")
        elif spec.kind == "job" or (spec.main and run.turn is None):
            if spec.main and run.token is not None and run.token.cancelled:
                self._note_unfinished("was asked to stop before it had returned")
            self._finish(end.result)
        elif self.phase in IN_GOOD_STANDING and not self.is_ending:
            self._crash(returned_early(self.name, spec))
        elif spec.main and run.turn is not None and run.turn.has_asked:
            self._note_unfinished("was asked to stop before it had returned")
        self._wind_up()

    def _note_unfinished(self, how: str) -> None:
        """Count a job or main service that has not done its work, unless it will run again."""
        is_for_good = self.is_leaving or self.countdown.cause is not None
        if not self.is_current or self.has_given_up:
            return
        if self.run.was_cancelled and (self.is_batch or self.spec.kind == "job"):
            self.undo_half()
        if not is_for_good:
            return
        if self.is_batch:
            self.leave_unfinished(f"it is a main service, and {how}", Kind.INTERRUPTED)
        elif self.spec.kind == "job":
            advice = "" if self.spec.graceful else ". Without graceful=False it could have finished"
            self.leave_unfinished(f"it is a job, and {how}{advice}")

    def _finish(self, result: object) -> None:
        if self.spec.kind == "job":
            self._take_value(result)
            if self.spec.reloadable:
                self.run.result = Settings(result)
        elif self.run.ready_at is None:
            self._take_value(None)
        self.cue(Cue.DONE)
        # The work of a main service is not done twice, unless its token may have ended it.
        was_asked_to_stop = self.run.token is not None and self.run.token.cancelled
        if self.spec.main and not was_asked_to_stop and not self.has_backoff:
            self.cue(Cue.DONE_FOR_GOOD)

    def _crash(self, error: BaseException) -> None:
        if self._owed is not None:
            self._owed = _Owed.AT_LAST_TURN
        self.fail(error)

    def on_callback_ended(self, raised: BaseException | None, scope: trio.CancelScope) -> None:
        if raised is not None and (error := sift(raised, scope, self).error) is not None:
            if self.is_ending:  # another run would not make this good
                self._last_turn = Limits(-inf, -inf)
            self.fail(error)
        self._wind_up()
        self.runtime.settle(self)

    def _wind_up(self) -> None:
        run = self.run
        if run.task is None:
            run.stopped_at = now = self.runtime.now()
            if self.place.streak is not None and (streak := self.streak) is not None:
                streak.start_backoff(now)
            if run.turn is None or run.turn.callback_scope is None:
                self.cue(ENDED)

    # Restarting during a shutdown

    def retries_to_the_end(self) -> bool:
        """Tell whether its policy still allows a restart, though it is meant to stop."""
        if not self._has_such_a_policy() or self._has_had_last_turn():
            return False
        if self.phase is DOWN and self._owed is _Owed.AT_ANY_TURN:
            return False  # a job's last result has yet to be closed, and a new run would lose it
        if self._last_turn is None:
            return True
        if self._has_nothing_to_retry_for():
            return False
        # A run that is only going to be cancelled could not finish any backlog.
        return self.spec.graceful and self.runtime.now() < self._last_turn.cancel_at

    def _has_such_a_policy(self) -> bool:
        if (streak := self.streak) is None:
            return False
        # Until its turn, items may yet come to a channel that is empty now.
        wish = streak.policy.during_shutdown
        return bool(self.place.backlogs) if wish is None else wish

    def _has_nothing_to_retry_for(self) -> bool:
        """Tell whether all the work that it is known for comes from channels, which are empty."""
        restart, place = self.spec.restart, self.place
        if restart is not None and restart.during_shutdown:
            return False
        return bool(place.backlogs) and not place.holds_items

    def _stays_for_retry(self, wave: "Wave[Runner]") -> bool:
        """Tell whether to keep the turn, which has found it down, and launch it again."""
        if not (self.phase is DOWN and wave.for_good and self._has_such_a_policy()):
            return False
        if self._last_turn is None and self.place.streak is not None:
            self.place.streak.backoff = None  # a backoff ends when its turn comes
        self._last_turn = limits_for(self, self.runtime.now(), self._last_turn)
        return self.retries_to_the_end() and self.is_provided_for and not self.run.subtrees

    # Turns

    def _has_had_last_turn(self) -> bool:
        wave = self.countdown.wave
        if self.is_leaving:
            return not self.waves
        return wave is not None and self not in wave.left

    def take_turn(self, wave: "Wave[Runner]") -> None:
        """Begin its turn, unless it is in one, or has nothing to stop."""
        run = self.run
        if run.turn is None and (run.task is not None or self._calls_back(wave) or self._is_used()):
            self.cue(LAST_TURN if wave.for_good else Cue.TURN)

    def _calls_back(self, wave: "Wave[Runner]") -> bool:
        return self._owed is not None and (wave.for_good or self._owed is _Owed.AT_ANY_TURN)

    def _is_used(self) -> bool:
        """Tell whether a `use()` block has its value, and that is still good."""
        run = self.run
        if run.users is None or not run.users.open or run.stopping_at is not None:
            return False
        return run.task is not None or self.spec.kind == "job"

    def _claim_callback(self) -> Callable[[], object] | None:
        spec, self._owed = self.spec, None
        if spec.stop is not None and spec.stop_takes_value:
            return partial(spec.stop, self.value)
        return spec.stop

    def _begin_turn(self) -> None:
        spec, run, now = self.spec, self.run, self.runtime.now()
        wave = self.countdown.wave or self.waves[0]
        is_serving = run.task is not None and run.ready_at is not None
        if not is_serving:
            self.runtime.alarms.clear(self)  # its start timeout, or its backoff
        is_back_for_more = False
        if spec.restart is not None and wave.for_good and self._has_such_a_policy():
            self._last_turn = limits_for(self, now, self._last_turn)
            is_back_for_more = self.phase is Phase.STOPPING and self.place.is_down
        # The callback of a run that has yet to get ready is called when it does.
        calls_back = self._calls_back(wave) and not (is_back_for_more and run.task is not None)
        callback = self._claim_callback() if calls_back else None
        users = run.users if run.users is not None and self._is_used() else None
        may_finish = spec.kind == "job" and self.is_current
        is_welcome = is_serving or ((is_back_for_more or may_finish) and run.task is not None)
        graceful = spec.graceful and is_welcome and not run.scope.cancel_called
        run.turn = Turn(self, run, wave.cause, graceful)
        run.stopping_at, run.stopped_at = now, None
        self.show()
        for backlog in run.lent_backlogs or ():  # closing a channel empties it
            backlog.look()
        limits = self._last_turn
        if may_finish and run.task is not None and run.started_at is not None:
            limits = limits_for(self, now, limits)
            limits = limits._replace(
                cancel_at=min(limits.cancel_at, run.started_at + run.start_timeout)
            )
        run.turn.begin(now, callback, users, limits)

    def pass_turn(self, wave: "Wave[Runner]") -> None:
        """Let the turn go on to the services that were started before it."""
        if wave.for_good and self.phase not in GIVEN_UP and self.place.runner is self:
            if self.place.is_down:
                self._note_down_for_good()
            elif self.is_batch and self.run.started_at is None:
                why = "it is a main service, and never got to run"
                self.leave_unfinished(why, Kind.INTERRUPTED)
        waves, self.waves = self.waves, ()
        for each in (wave,) if wave is self.countdown.wave else waves:
            self.runtime.agenda += each.release(self)

    def _note_down_for_good(self) -> None:
        spec, why = self.spec, "it was down, awaiting a restart"
        is_half_done = spec.kind == "job" and self.run.ready_at is None
        is_missed = spec.critical or self.is_leaving or is_half_done or self._has_such_a_policy()
        if self.is_batch:
            self.leave_unfinished(why, Kind.INTERRUPTED)
        elif is_missed and (spec.kind == "job" or not self._has_nothing_to_retry_for()):
            self.leave_unfinished(why)


_ACTIONS: dict[Action, Callable[[Runner], None]] = {
    Action.COME_UP: Runner.come_up,
    Action.GO_DOWN: Runner.go_down,
    Action.STOP_CHECKS: Runner.stop_checks,
    Action.BEGIN_TURN: Runner._begin_turn,
    Action.NOTE_DOWN: Runner.note_down,
    Action.COUNT_OUT: Runner.count_out,
    Action.LET_GO: Runner.let_go,
}
