"""The sequence of a lifecycle, from its start to its report."""

import logging
from collections.abc import Callable
from dataclasses import replace
from math import inf

import trio
from trio.lowlevel import enable_ki_protection

from .._base._log import logger
from .._base._stacks import own_position
from .._data._report import Report
from .._data._states import Ending, Shutdown, State, Trigger
from .._observe._ledger import BODY
from .._rules._budget import Budget
from .._runtime._refuge import Refuge
from ._body import Body
from ._crew import Crew

_PROGRESS_EVERY = 3.0
# What was cancelled at the very deadline gets a few steps, but next to no time, to unwind.
_LAST_STEPS = 200
_LAST_SECONDS = 0.05


class Conductor:
    def __init__(
        self, crew: Crew, body: Body, drain_delay: float, on_stopped: Callable[[], None]
    ) -> None:
        self._crew = crew
        self._body = body
        self._drain_delay = drain_delay
        self._on_stopped = on_stopped
        self._refuge = Refuge(crew.alarms.run, crew.on_unwound)
        self._budget_scope: trio.CancelScope | None = None
        self._phase_scope: trio.CancelScope | None = None
        self.report: Report | None = None
        self.stopped = trio.Event()

    @enable_ki_protection
    async def conduct(self, nursery: trio.Nursery) -> None:
        """The one task that both lives under the caller's cancel scopes and acts on them."""
        crew = self._crew
        try:
            await self._refuge.open(nursery)
            await self._run_until_triggered()
            assert crew.budget is not None
            left = max(crew.budget.deadline - crew.now(), 0)
            with trio.move_on_after(left, shield=True) as self._budget_scope:
                await self._drain(crew.budget)
                await self._stop_body(crew.budget)
                await crew.open_turns()
                await self._narrate(self._refuge.empty, crew.log_progress)
            if not self._refuge.empty.is_set():
                await self._give_up(crew.budget)
            self._write_report()
        finally:
            self._on_stopped()
            self.stopped.set()

    async def _run_until_triggered(self) -> None:
        crew = self._crew
        crew.launch(self._refuge.nursery)
        try:
            await self._narrate(crew.start_is_over, crew.log_progress)
            with crew.token.scope():
                await crew.mains_are_done.wait()
        except trio.Cancelled:
            # Swallowed here, it still reaches the block, which raises it when we are done.
            crew.trigger(_PARENT)
        self.complete()

    def complete(self) -> None:
        """Record completion, unless anything else has triggered the shutdown or could."""
        # A cancellation can be visible before any task has been woken by it.
        if trio.current_effective_deadline() <= self._crew.now():
            self._crew.trigger(_PARENT)
        host = self._crew.host
        if host and host.turn and host.spec.kind == "resource":
            self._crew.trigger(host.turn.cause)  # a subtree stops for its host's reason
        self._crew.trigger(Shutdown(Trigger.COMPLETED))

    async def _drain(self, budget: Budget) -> None:
        crew = self._crew
        assert crew.cause is not None
        if self._drain_delay and crew.was_running and crew.cause.trigger is not Trigger.FAILURE:
            text = f"keeps serving for {self._drain_delay:g}s"
            crew.ledger.log_lifecycle(logging.INFO, "draining", text)
            until = min(crew.triggered_at + self._drain_delay, budget.reserve_starts)
            with trio.move_on_at(until) as self._phase_scope:
                await trio.sleep_forever()

    async def _stop_body(self, budget: Budget) -> None:
        crew, body = self._crew, self._body
        body.take_turn()
        _, move_on_at = budget.slot(crew.now(), crew.graph.levels)
        with trio.move_on_at(move_on_at) as self._phase_scope:
            await self._narrate(body.out_of_the_way, self._log_slow_body)
        if body.task is not None and not body.out_of_the_way.is_set():
            why = f"the services had to go on without it; it is at {own_position(body.task)}"
            crew.ledger.note_cut_short(BODY, why)

    def _log_slow_body(self) -> None:
        assert self._body.task is not None
        text = f"holds up the stop, at {own_position(self._body.task)}"
        self._crew.ledger.log_service(logging.INFO, BODY, "waiting", text)

    async def _give_up(self, budget: Budget) -> None:
        crew = self._crew
        self._body.take_turn()
        crew.expire()
        # A subtree takes fewer steps than its host, so that it gets to name the culprit.
        for _ in range(_LAST_STEPS // len(list(crew.lineage()))):
            await trio.lowlevel.cancel_shielded_checkpoint()
            if self._refuge.empty.is_set():
                return
            if crew.now() > budget.deadline + _LAST_SECONDS and crew.running():
                break
        crew.abandon()
        self._refuge.let_go()

    def follow(self, budget: Budget) -> None:
        """Take up a budget that is new, or has shrunk."""
        self._body.set_deadline(budget.deadline)
        if self._budget_scope is not None:
            self._budget_scope.deadline = budget.deadline
        if self._phase_scope is not None:
            self._phase_scope.deadline = min(self._phase_scope.deadline, budget.reserve_starts)

    def body_failed(self, error: BaseException) -> None:
        crew = self._crew
        crew.ledger.failure(None, error, critical=True)
        crew.trigger_by_error(BODY, error)
        if self.report is not None:  # a body can outlive the shutdown
            errors = tuple(crew.ledger.errors)
            self.report = replace(self.report, ending=self._ending(), errors=errors)

    def interrupted(self, interrupt: KeyboardInterrupt) -> None:
        if self._crew.ledger.exit_requested:
            self._crew.force("a second KeyboardInterrupt ended the budget")
        else:
            self.body_failed(interrupt)

    def _ending(self) -> Ending:
        crew = self._crew
        if crew.ledger.failed:
            return Ending.FAILED
        completed = crew.cause is not None and crew.cause.trigger is Trigger.COMPLETED
        if completed and not crew.ledger.exit_requested:
            return Ending.COMPLETED
        return Ending.TERMINATED

    def _write_report(self) -> None:
        crew, ledger = self._crew, self._crew.ledger
        assert crew.cause is not None
        self.report = Report(
            cause=crew.cause,
            ending=self._ending(),
            errors=tuple(ledger.errors),
            cut_short=tuple(ledger.cut_short),
            abandoned=tuple(ledger.abandoned),
            duration=crew.now() - crew.triggered_at,
            services=crew.statistics(),
            _why_cut_short=dict(ledger.cut_short),
            _started_at=crew.started_at,
            _triggered_at=crew.triggered_at,
        )
        crew.move(State.STOPPED, f" after {self.report.duration:.3g}s")
        ledger.close()

    @staticmethod
    async def _narrate(event: trio.Event, log_progress: Callable[[], None]) -> None:
        """Wait for `event`, and say every few seconds what keeps it."""
        while not event.is_set():
            with trio.move_on_after(_PROGRESS_EVERY if logger.isEnabledFor(logging.INFO) else inf):
                await event.wait()
            if not event.is_set():
                log_progress()


_PARENT = Shutdown(Trigger.PARENT, "an enclosing scope was cancelled")
