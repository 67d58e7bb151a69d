"""The course of a lifecycle, from its start to its report."""

import logging
from collections.abc import Callable
from dataclasses import replace
from functools import partial

import trio
from trio.lowlevel import enable_ki_protection

from .._base._stacks import own_position
from .._data._loss import Loss
from .._data._report import Report
from .._data._states import Ending, Shutdown, State, Trigger
from .._observe._record import BODY
from .._observe._tally import interruption
from .._rules._budget import Budget
from .._runtime._refuge import Refuge
from ._body import Body
from ._drain_delay import keep_serving
from ._progress import log_progress, narrate
from ._standing import pass_down
from ._supervisor import Supervisor

# What was cancelled at the very deadline gets a few steps, but next to no time, to unwind.
_LAST_STEPS = 200
_LAST_SECONDS = 0.05
_PARENT = Shutdown(Trigger.PARENT, "an enclosing scope was cancelled")


class Course:
    """The waits of a lifecycle, in order: for a trigger, the drain delay, the body, the turns.

    It runs as one task, the only one that sees the caller's cancel scopes and acts on them.
    """

    def __init__(
        self,
        supervisor: Supervisor,
        body: Body,
        drain_delay: float | None,
        on_stopped: Callable[[], None],
    ) -> None:
        self._supervisor = supervisor
        self._stopper = supervisor.stopper
        self._runtime = supervisor.runtime
        self._record = supervisor.record
        self._body = body
        self._drain_delay = drain_delay
        self._on_stopped = on_stopped
        self._refuge = Refuge(self._runtime.alarms.run, self._runtime.tie_loose_end)
        self._budget_scope: trio.CancelScope | None = None
        self._step_scope: trio.CancelScope | None = None
        self.report: Report | None = None
        self.stopped = trio.Event()

    @property
    def _cause(self) -> Shutdown:
        assert self._supervisor.countdown.cause is not None
        return self._supervisor.countdown.cause

    @enable_ki_protection
    async def run(self, nursery: trio.Nursery) -> None:
        try:
            await self._refuge.open(nursery)
            await self._run_until_triggered()
            budget = self._supervisor.countdown.budget
            assert budget is not None
            if self._stopper.patience is not None:
                nursery.start_soon(self._heed_cancellation, name="trio_lifecycle patience")
            left = max(budget.deadline - self._runtime.now(), 0)
            with trio.move_on_after(left, shield=True) as self._budget_scope:
                await self._drain(budget)
                await self._stop_body(budget)
                await self._stopper.open_turns()
                await narrate(self._refuge.empty, partial(log_progress, self._supervisor))
            if not self._refuge.empty.is_set():
                await self._abandon_the_rest(budget)
            self._write_report()
        finally:
            self._on_stopped()
            self.stopped.set()

    async def _run_until_triggered(self) -> None:
        supervisor = self._supervisor
        supervisor.launch(self._refuge.nursery)
        try:
            await narrate(supervisor.start_is_over, partial(log_progress, supervisor))
            with self._stopper.token.scope():
                await supervisor.mains_are_done.wait()
        except trio.Cancelled:
            # Swallowed here, it still reaches the block, which raises it when we are done.
            self._stopper.trigger(_PARENT)
        self.complete()

    @enable_ki_protection
    async def _heed_cancellation(self) -> None:
        try:
            await self.stopped.wait()
        except trio.Cancelled:
            self._stopper.trigger(_PARENT)

    def complete(self) -> None:
        """Record completion, unless anything else has triggered the shutdown or could."""
        # A cancellation can be visible before any task has been woken by it.
        if trio.current_effective_deadline() <= self._runtime.now():
            self._stopper.trigger(_PARENT)
        nest = self._supervisor.nest
        if nest is not None and nest.cause is not None:
            self._stopper.trigger(nest.cause)  # a subtree stops for its host's reason
        self._stopper.trigger(Shutdown(Trigger.COMPLETED))

    async def _drain(self, budget: Budget) -> None:
        with trio.move_on_at(budget.reserve_starts) as self._step_scope:
            await keep_serving(self._supervisor, self._drain_delay)

    async def _stop_body(self, budget: Budget) -> None:
        body = self._body
        body.take_turn()
        _, move_on_at = budget.slot(self._runtime.now(), self._supervisor.roster.order.levels)
        with trio.move_on_at(move_on_at) as self._step_scope:
            await narrate(body.out_of_the_way, self._log_slow_body)
        if body.task is not None and not body.out_of_the_way.is_set():
            why = f"the services had to go on without it; it is at {own_position(body.task)}"
            self._record.cut_short(Loss(BODY, why))
            self.interrupt_what_is_lent(why)

    def interrupt_what_is_lent(self, why: str) -> None:
        self.pass_to_what_is_lent(interruption(Loss(BODY, why), self._runtime.now()))

    def pass_to_what_is_lent(self, error: BaseException) -> None:
        """The body is a holder of each value that it has read."""
        pass_down([each for each in self._supervisor.roster.runners if each.run.is_lent], error)

    def _log_slow_body(self) -> None:
        assert self._body.task is not None
        text = f"holds up the stop, at {own_position(self._body.task)}"
        self._record.log_service(logging.INFO, BODY, "waiting", text)

    async def _abandon_the_rest(self, budget: Budget) -> None:
        self._body.take_turn()
        self._stopper.expire()
        # A subtree takes fewer steps than its host, so that it gets to name the culprit.
        for _ in range(_LAST_STEPS // len(list(self._runtime.lineage()))):
            await trio.lowlevel.cancel_shielded_checkpoint()
            if self._refuge.empty.is_set():
                return
            is_late = self._runtime.now() > budget.deadline + _LAST_SECONDS
            if is_late and any(self._stopper.still_running()):
                break
        self._stopper.abandon()
        self._refuge.let_go()

    def follow(self, budget: Budget) -> None:
        """Take up a budget that is new, or has shrunk."""
        self._body.set_deadline(budget.deadline)
        if self._budget_scope is not None:
            self._budget_scope.deadline = budget.deadline
        if self._step_scope is not None:
            self._step_scope.deadline = min(self._step_scope.deadline, budget.reserve_starts)

    def body_failed(self, error: BaseException) -> None:
        self._record.failure(None, error, critical=True)
        self.pass_to_what_is_lent(error)
        self._stopper.trigger_by_error(BODY, error)
        if self.report is not None:  # a body can outlive the shutdown
            errors = tuple(self._record.tally.errors)
            self.report = replace(self.report, ending=self._ending(), errors=errors)

    def interrupted(self, interrupt: KeyboardInterrupt) -> None:
        if self._record.exit_requested:
            self._stopper.force("a second KeyboardInterrupt ended the budget")
        else:
            self.body_failed(interrupt)

    def _ending(self) -> Ending:
        if self._record.failed:
            return Ending.FAILED
        if self._cause.trigger is Trigger.COMPLETED and not self._record.exit_requested:
            return Ending.COMPLETED
        return Ending.TERMINATED

    def _write_report(self) -> None:
        record = self._record
        self._stopper.lose_patience(self._runtime.now())  # the exit of the process has a bound too
        self._stopper.count_what_lingers()
        self._stopper.count_backlogs()
        times = self._supervisor.started_at, self._stopper.triggered_at, self._runtime.now()
        self.report = record.tally.report(
            self._cause, self._ending(), record.entries.values(), *times
        )
        record.lifecycle_moved(State.STOPPED, f" after {self.report.duration:.3g}s")
        record.close()
