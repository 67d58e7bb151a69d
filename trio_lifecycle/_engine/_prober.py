"""Running one health check."""

from __future__ import annotations

import logging
from typing import TYPE_CHECKING

import outcome
import trio
from trio.lowlevel import Task, enable_ki_protection

from .._base._call_back import call_back
from .._base._cancelled import split_cancelled
from .._base._errors import describe, first_exit, is_a, leaves
from .._base._stacks import position
from .._base._text import one_line, text_of
from .._data._check import Check, CheckResult, Degraded
from .._data._states import CheckStatus
from . import _failure

if TYPE_CHECKING:
    from ._lifecycle import Lifecycle
    from ._runner import Runner

OK = CheckResult(CheckStatus.OK)
_STALE_AFTER_INTERVALS = 3


class Prober:
    """Runs one check, one probe at a time, and keeps its latest result.

    It has a task only while its probe runs; the lifecycle's alarms do the waiting.
    """

    def __init__(self, lifecycle: Lifecycle, check: Check, runner: Runner | None = None) -> None:
        self.lifecycle = lifecycle
        self.check = check
        self.name = check.name
        self.runner = runner
        self._bad_in_a_row = 0
        self.is_active = False
        self.tasks: list[Task] = []
        self._scope: trio.CancelScope | None = None  # as long as the probe exists
        self._answer: trio.Event | None = None  # as long as its result is wanted
        self._latest: tuple[CheckResult, float] | None = None
        self._began_at = self._due_at = 0.0

    def _doubt(self, has_doubts: bool) -> None:
        """Say whether its service may count as healthy. Only an interval check has a say."""
        if self.runner is not None and self.runner.doubting is not None and self.check.interval:
            (self.runner.doubting.add if has_doubts else self.runner.doubting.discard)(self)

    def result(self) -> CheckResult | None:
        if (latest := self._latest) is None:
            return None
        result, at = latest
        age = self.lifecycle.now() - at
        interval = self.check.interval
        stale = interval is not None and age > _STALE_AFTER_INTERVALS * interval
        if stale and result.status is not CheckStatus.ERROR:
            return CheckResult(CheckStatus.ERROR, f"stale: its last result is {age:.3g}s old")
        return result

    def resume(self) -> None:
        if self.is_active:
            return
        self.is_active = True
        if self.check.interval is not None:
            self._due_at = self.lifecycle.now()
            if self._scope is None:
                self._begin()
            else:  # a probe from before the restart has yet to unwind
                self.lifecycle.alarms.set(self._on_alarm, self._due_at + self.check.interval)

    def suspend(self) -> None:
        self.is_active = False
        self._latest, self._bad_in_a_row = None, 0
        self._doubt(True)
        self.lifecycle.alarms.clear(self._on_alarm)
        if self._scope is not None:
            self._scope.cancel("the check is no longer wanted")
        self._release_askers()

    def ask(self) -> trio.Event | None:
        """See to a fresh result. Return what to wait for, if anything."""
        if not self.is_active or self.check.interval is not None:
            return None
        if self._scope is None:
            self._begin()
        elif self._answer is None and self._latest is None:
            self._record(self._wedged())
        return self._answer

    def _on_alarm(self) -> None:
        if not self.is_active:  # a request to stop has come between the alarm and this
            return
        if self._scope is None:
            self._begin()
            return
        if self.check.interval is not None:
            self.lifecycle.alarms.set(self._on_alarm, self.lifecycle.now() + self.check.interval)
        if self._answer is None:
            self._record(self._wedged())
        else:
            detail = f"timed out after {self.check.timeout:g}s at {position(self.tasks)}"
            self._scope.cancel("the check timed out")
            self._record(CheckResult(CheckStatus.ERROR, detail))

    def _wedged(self) -> CheckResult:
        detail = f"timed out, and the probe ignores cancellation at {position(self.tasks)}"
        return CheckResult(CheckStatus.ERROR, detail)

    def _begin(self) -> None:
        self._began_at = self.lifecycle.now()
        self._due_at = self._began_at + (self.check.interval or 0)
        self._scope = trio.CancelScope()
        self._answer = trio.Event()
        self.lifecycle.alarms.set(self._on_alarm, self._began_at + self.check.timeout)
        self.lifecycle.spawn(self._probe, self._scope, name=f"{self.name} (check)")

    @enable_ki_protection
    async def _probe(self, scope: trio.CancelScope) -> None:
        lifecycle = self.lifecycle
        lifecycle.agenda.heed_requests()
        result = None
        if not scope.cancel_called:
            self.tasks = [trio.lowlevel.current_task()]
            lifecycle.owners[self.tasks[0]], lifecycle.probing[self] = self, None
            args = (self.runner.value,) if self.runner and self.check._takes_value else ()
            with scope:
                ending = await outcome.acapture(call_back, self.check.probe, *args)
            del lifecycle.owners[self.tasks[0]], lifecycle.probing[self]
            result = self._judge(ending)
        self._scope, self.tasks = None, []
        if self.is_active and self.check.interval is not None:
            lifecycle.alarms.set(self._on_alarm, self._due_at)
        else:
            lifecycle.alarms.clear(self._on_alarm)
        if result is not None and self._answer is not None:
            self._record(result)
        lifecycle.agenda.settle()

    def _judge(self, ending: outcome.Outcome[object]) -> CheckResult:
        try:
            passed = ending.unwrap() is not False
        except BaseException as error:
            if first_exit(error) is not None:
                _failure.record_error(self.lifecycle, self.name, error, is_critical=False)
                self.lifecycle.shutdown.trigger_by_error(self.name, error)
            elif self._answer is None and (late := split_cancelled(error)[1]) is not None:
                text = f"raised after it was cancelled: {one_line(describe(late))}"
                self.lifecycle.record.tell(
                    self.name, "late_error", text, logging.WARNING, error=late
                )
            if all(is_a(leaf, Degraded) for leaf in leaves(error)):
                return CheckResult(CheckStatus.DEGRADED, "; ".join(map(text_of, leaves(error))))
            return CheckResult(CheckStatus.ERROR, describe(error))
        return OK if passed else CheckResult(CheckStatus.ERROR, "the probe returned False")

    def _record(self, result: CheckResult) -> None:
        before = self._latest[0] if self._latest else OK
        self._latest = result, self.lifecycle.now()
        if result.status is not before.status:
            level = logging.INFO if result is OK else logging.WARNING
            detail = f": {one_line(result.detail)}" if result.detail else ""
            text = f"is {result.status.value}{detail}"
            self.lifecycle.record.tell(self.name, f"check_{result.status.value}", text, level)
        self._release_askers()
        if self.runner is not None and self.check.interval is not None:
            self._apply_policy(self.runner, result)

    def _apply_policy(self, runner: Runner, result: CheckResult) -> None:
        self._bad_in_a_row = self._bad_in_a_row + 1 if result.status is CheckStatus.ERROR else 0
        self._doubt(self._bad_in_a_row > 0)
        if not self._bad_in_a_row:
            runner.judge_health()
        elif (streak := runner.streak) is not None:
            streak.unhealthy(self._began_at)
            if self._bad_in_a_row == streak.policy.unhealthy_after and not runner.is_ending:
                error = RuntimeError(
                    f"service {runner.name!r} is unhealthy: check {self.name!r} failed "
                    f"{self._bad_in_a_row} in a row; the last said: {result.detail}"
                )
                _failure.fail(runner, error, is_always_covered=True)

    def _release_askers(self) -> None:
        if self._answer is not None:
            self._answer.set()
            self._answer = None
