"""The shutdown of one lifecycle: its trigger, its budget, and its turns."""

from collections.abc import Callable, Iterator, Sequence
from math import inf

import trio
from trio.lowlevel import Task

from .._base._errors import describe, first_exit, is_a
from .._base._stacks import stacks
from .._data._states import Shutdown, State, Trigger
from .._data._token import StopToken
from .._observe._record import BODY
from .._rules._budget import Budget
from .._rules._machine import Cue
from .._rules._order import Wave
from .._runtime._runtime import Owner, Runtime, current_owners
from ._countdown import Countdown
from ._roster import Roster

_TURNS_AT_ONCE = 16


class Stopper:
    """Carries out the steps of a shutdown. `Course` says when each is due."""

    def __init__(self, runtime: Runtime, countdown: Countdown, roster: Roster) -> None:
        self._runtime = runtime
        self._countdown = countdown
        self._roster = roster
        #: The lifecycle's own token, which fires at the trigger.
        self.token = StopToken(self._note_cut_short)
        #: A trigger from a signal handler or a thread, and its time, until the loop gets to it.
        self.pending: tuple[Shutdown, float] | None = None
        self.triggered_at = inf
        #: Given the time now, the latest end that a host allows.
        self.ceiling: Callable[[float], float] = lambda now: inf
        self.on_ending: Callable[[], None] = lambda: None
        self.on_trigger: Callable[[], None] = lambda: None
        self.on_deadline: Callable[[Budget], None] = lambda budget: None

    def trigger(self, cause: Shutdown) -> None:
        """Begin the shutdown, unless it has begun. No turn comes before `open_turns`."""
        countdown = self._countdown
        if countdown.cause is not None:
            return
        cause, now = self.pending or (cause, self._runtime.now())
        countdown.cause, self.triggered_at = cause, now
        self.expect_end()
        deadline = min(now + countdown.timeout, self.ceiling(self._runtime.now()))
        countdown.budget = Budget(now, deadline, self._roster.order.levels + 1)  # and the body
        countdown.wave = Wave(self._roster.runners, cause, for_good=True)
        self.on_trigger()
        self._announce_deadline(cause, countdown.budget)
        self._runtime.record.lifecycle_moved(State.STOPPING, f": {cause}")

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
            self._shrink(self.ceiling(self._runtime.now()))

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
                for name in runner.aside.abandoned:
                    self._runtime.record.note_loss(name, "", abandoned=True)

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

    def _shrink(self, deadline: float) -> None:
        cause, budget = self._countdown.cause, self._countdown.budget
        if cause is not None and budget is not None and deadline < budget.deadline:
            budget.shrink(self._runtime.now(), deadline)
            self._announce_deadline(cause, budget)

    def _announce_deadline(self, cause: Shutdown, budget: Budget) -> None:
        self.on_deadline(budget)
        self.token._fire(cause, budget.deadline)
        self._runtime.alarms.set(self, budget.reserve_starts)
        self.on_alarm()

    def _note_cut_short(self, why: str) -> None:
        owners = current_owners() if trio.lowlevel.in_trio_task() else ()
        names = (owner.name for owner in owners if owner.runtime is self._runtime)
        self._runtime.record.cut_short(next(names, BODY), why)
