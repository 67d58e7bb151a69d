"""The shutdown of one lifecycle: its trigger, its budget, and its turns."""

from collections.abc import Callable, Iterator, Sequence
from math import inf
from typing import Any

import trio
from trio.lowlevel import Task

from .._base._errors import describe, first_exit, is_a
from .._base._stacks import stacks
from .._data._loss import Loss
from .._data._states import Shutdown, State, Trigger
from .._data._token import Reader, StopToken
from .._observe._record import BODY
from .._rules._budget import Budget
from .._rules._machine import Cue
from .._rules._order import Wave
from .._runtime._runtime import Owner, Runtime, current_owners
from ._countdown import Countdown
from ._draining import Drains, backlog_of
from ._nesting import Nest
from ._patience import Patience
from ._roster import Roster
from ._runner import Runner

_TURNS_AT_ONCE = 16
_SOMEBODY_WAITS = (Trigger.STOP, Trigger.SIGNAL, Trigger.PARENT)


class Stopper:
    """Carries out the steps of a shutdown. `Course` says when each is due."""

    def __init__(self, runtime: Runtime, countdown: Countdown, roster: Roster) -> None:
        self._runtime = runtime
        self._countdown = countdown
        self._roster = roster
        #: The lifecycle's own token, which fires at the trigger.
        self.token = StopToken(self)
        #: A trigger from a signal handler or a thread, and its time, until the loop gets to it.
        self.pending: tuple[Shutdown, float] | None = None
        self.triggered_at = inf
        self.nest: Nest | None = None
        #: This exists while the budget is held back for a backlog.
        self.patience: Patience | None = None
        self._body_drains = Drains()
        self.on_ending: Callable[[], None] = lambda: None
        self.on_trigger: Callable[[], None] = lambda: None
        self.on_deadline: Callable[[Budget], None] = lambda budget: None

    def trigger(self, cause: Shutdown) -> None:
        """Begin the shutdown, unless it has begun. No turn comes before `open_turns`."""
        countdown = self._countdown
        if countdown.cause is not None:
            if cause.trigger in _SOMEBODY_WAITS:
                self.lose_patience(self._runtime.now())
            return
        cause, now = self.pending or (cause, self._runtime.now())
        countdown.cause, self.triggered_at = cause, now
        self.expect_end()
        deadline = min(now + self._time_allowed(cause), self._ceiling())
        countdown.budget = Budget(now, deadline, self._roster.order.levels + 1)  # and the body
        countdown.wave = Wave(self._roster.runners, cause, for_good=True)
        self.on_trigger()
        self._announce_deadline(cause, countdown.budget)
        self._runtime.record.lifecycle_moved(State.STOPPING, f": {cause}")

    def _time_allowed(self, cause: Shutdown) -> float:
        countdown = self._countdown
        if countdown.is_default and self.nest is not None and self.nest.is_host_unhurried:
            return inf  # the host will say when
        if countdown.is_default and cause.trigger is Trigger.COMPLETED and self._runtime.backlogs:
            self.patience = Patience(self._runtime, countdown.timeout, self.lose_patience)
            return inf
        return countdown.timeout

    def _ceiling(self) -> float:
        return inf if self.nest is None else self.nest.ceiling(self._runtime.now())

    def lose_patience(self, since: float) -> None:
        """Start the budget, as from `since`, if it has been held back."""
        if self.patience is not None:
            self._runtime.alarms.clear(self.patience)
            self.patience = None
            self._shrink(since + self._countdown.timeout, since)

    def trigger_by_error(self, name: str, error: BaseException) -> None:
        leaving = first_exit(error)
        trigger = Trigger.FAILURE
        if leaving is not None:
            trigger = Trigger.STOP if is_a(leaving, SystemExit) else Trigger.SIGNAL
        self.trigger(Shutdown(trigger, f"{name}: {describe(error)}"))

    def expect_end(self) -> None:
        """End restarts, here and in all subtrees, whose own triggers come later."""
        if not self._countdown.is_ending:
            self._countdown.is_ending = True
            self.on_ending()
            for runner in self._roster.runners:
                for subtree in runner.run.subtrees:
                    subtree.expect_end()

    async def open_turns(self) -> None:
        assert self._countdown.wave is not None
        free = self._countdown.wave.open()
        self._runtime.settle(*free[:_TURNS_AT_ONCE])
        # In batches: thousands of Cancelled errors alive together keep the garbage collector busy.
        for start in range(_TURNS_AT_ONCE, len(free), _TURNS_AT_ONCE):
            await trio.lowlevel.checkpoint()
            self._runtime.settle(*free[start : start + _TURNS_AT_ONCE])

    def follow_host(self) -> None:
        if self._runtime.record.state is State.STOPPING:
            self._shrink(self._ceiling())

    def force(self, why: str) -> None:
        """End the budget now."""
        if self._runtime.record.state is State.STOPPING:
            for runner in self._roster.runners:
                if runner.run.is_busy:
                    runner.cut_short(why)
            self._shrink(self._runtime.now())

    def expire(self) -> None:
        """With no time left, let every turn that remains run out at once, in order."""
        self._shrink(self._runtime.now())  # the two clock readings may differ by a rounding error
        wave = self._countdown.wave
        assert wave is not None
        for runner in wave.cut_off():
            runner.take_turn(wave)
            if runner.run.turn is not None:
                runner.run.turn.run_out()
            runner.pass_turn(wave)
            if not runner.run.is_busy:
                runner.advance()
        self._runtime.settle()

    def abandon(self) -> None:
        record = self._runtime.record
        stuck = [runner for runner in self._roster.runners if runner.run.is_busy]
        for runner in stuck:
            runner.cue(Cue.OUT_OF_TIME)
            runner.show()
        owners: list[Owner] = [*stuck, *self._runtime.probing]
        for owner in owners:
            record.abandoned(
                owner.name, stacks(owner.tasks) if record.will_log("abandoned") else ""
            )

    def count_what_lingers(self) -> None:
        """Put in the report any work that a removed member's subtree abandoned, and still runs."""
        for runner in self._roster.runners:
            if runner.aside is not None and runner.run.subtrees:
                for loss, *_ in runner.aside.abandoned.values():
                    self._runtime.record.note_loss(loss)

    def count_backlogs(self) -> None:
        """Put in the report the items that are left in channels."""
        runtime, cause = self._runtime, self._countdown.cause
        if self.nest is None:
            runtime.all_backlogs.count_all()
        elif cause is not None and cause.trigger is not Trigger.RESTART:
            # Something outside may yet drain them, so the lifecycles around judge for themselves.
            for backlog in sorted(runtime.backlogs, key=lambda backlog: backlog.path):
                if not (backlog.readers or backlog.is_shared) and (loss := backlog.loss()):
                    runtime.record.tally.add_loss(runtime.record.shorten(loss))

    def still_running(self) -> Iterator[tuple[str, Sequence[Task]]]:
        """Yield the services and checks that have tasks. Another thread may call this."""
        owners: list[Owner] = [*self._roster.runners, *self._runtime.probing]
        return ((owner.name, tasks) for owner in owners if (tasks := owner.tasks))

    def on_alarm(self) -> None:
        """Limit each turn in progress to its slot of the budget."""
        budget, now = self._countdown.budget, self._runtime.now()
        assert budget is not None
        for runner in list(self._roster.runners):
            if runner.run.turn is not None:
                runner.run.turn.tighten(*budget.slot(now, runner.node.depth))

    def _shrink(self, deadline: float, since: float | None = None) -> None:
        cause, budget = self._countdown.cause, self._countdown.budget
        if cause is not None and budget is not None and deadline < budget.deadline:
            budget.shrink(self._runtime.now() if since is None else since, deadline)
            self._announce_deadline(cause, budget)

    def _announce_deadline(self, cause: Shutdown, budget: Budget) -> None:
        self.on_deadline(budget)
        self.token._fire(cause, budget.deadline)
        self._runtime.alarms.set(self, budget.reserve_starts)
        self.on_alarm()

    # What its token asks

    def note_cut_short(self, why: str) -> None:
        owner = self._caller()
        if isinstance(owner, Runner):
            owner.note_cut_short(why)
        else:
            self._runtime.record.cut_short(Loss(BODY if owner is None else owner.name, why))

    def watch_drain(self, channel: trio.MemoryReceiveChannel[Any]) -> Reader | None:
        if isinstance(owner := self._caller(), Runner):
            return owner.watch_drain(channel)
        backlog = backlog_of(channel, self._runtime, BODY)
        return None if backlog is None else self._body_drains.follow(backlog, list)

    def _caller(self) -> Owner | None:
        owners = current_owners() if trio.lowlevel.in_trio_task() else ()
        return next((owner for owner in owners if owner.runtime is self._runtime), None)
