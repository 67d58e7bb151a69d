"""Running one health check."""

from __future__ import annotations

import logging
from typing import TYPE_CHECKING

import outcome
import trio
from trio.lowlevel import Task, enable_ki_protection

from .._base._call_back import call_back
from .._base._cancelled import split_cancelled
from .._base._errors import describe, first_exit, leaves
from .._base._stacks import position
from .._base._text import one_line
from .._core._attempt import OWNER
from .._data._check import Check, CheckResult, Degraded
from .._data._states import CheckStatus, State

if TYPE_CHECKING:
    from .._core._crew import Crew
    from .._core._supervisor import Supervisor

OK = CheckResult(CheckStatus.OK)
_STALE_AFTER_INTERVALS = 3


class Monitor:
    """It has a task only while its probe runs; the crew's alarms do the waiting."""

    def __init__(self, crew: Crew, check: Check, service: Supervisor | None) -> None:
        self.crew = crew
        self.check = check
        self.name = check.name
        self.service = service
        self.active = False
        self.tasks: list[Task] = []
        self._scope: trio.CancelScope | None = None  # as long as the probe exists
        self._answer: trio.Event | None = None  # as long as its result is wanted
        self._latest: tuple[CheckResult, float] | None = None
        self._began_at = self._due_at = 0.0
        self._bad_in_a_row = 0

    def result(self) -> CheckResult | None:
        if (latest := self._latest) is None:
            return None
        result, at = latest
        age = self.crew.now() - at
        interval = self.check.interval
        stale = interval is not None and age > _STALE_AFTER_INTERVALS * interval
        if stale and result.status is not CheckStatus.ERROR:
            return CheckResult(CheckStatus.ERROR, f"stale: its last result is {age:.3g}s old")
        return result

    def resume(self) -> None:
        """Start checking, if the lifecycle and the service are both up."""
        service = self.service
        if self.crew.state is not State.RUNNING or (service and not service.up):
            return
        if self.active or (service and service.finished and service.spec.main):
            return
        self.active = True
        if self.check.interval is not None:
            self._due_at = self.crew.now()
            if self._scope is None:
                self._begin()
            else:  # a probe from before the restart has yet to unwind
                self.crew.alarms.set(self, self._due_at + self.check.interval)

    def suspend(self) -> None:
        self.active = False
        self._latest = None
        self._bad_in_a_row = 0
        self.crew.alarms.clear(self)
        if self._scope is not None:
            self._scope.cancel("the check is no longer wanted")
        self._release_askers()

    def ask(self) -> trio.Event | None:
        """See to a fresh result. Return what to wait for, if anything."""
        if not self.active or self.check.interval is not None:
            return None
        if self._scope is None:
            self._begin()
        elif self._answer is None and self._latest is None:
            self._record(self._wedged())
        return self._answer

    def on_alarm(self) -> None:
        if self._scope is None:
            self._begin()
            return
        if self.check.interval is not None:
            self.crew.alarms.set(self, self.crew.now() + self.check.interval)
        if self._answer is None:
            self._record(self._wedged())
        else:
            detail = f"timed out after {self.check.timeout:g}s at {position(self.tasks)}"
            self._scope.cancel("the check timed out")
            self._record(CheckResult(CheckStatus.ERROR, detail))
        self.crew.settle()

    def _wedged(self) -> CheckResult:
        detail = f"timed out, and the probe ignores cancellation at {position(self.tasks)}"
        return CheckResult(CheckStatus.ERROR, detail)

    def _begin(self) -> None:
        self._began_at = self.crew.now()
        self._due_at = self._began_at + (self.check.interval or 0)
        self._scope = trio.CancelScope()
        self._answer = trio.Event()
        self.crew.alarms.set(self, self._began_at + self.check.timeout)
        self.crew.spawn(self._probe, self._scope, name=f"{self.name} (check)")

    @enable_ki_protection
    async def _probe(self, scope: trio.CancelScope) -> None:
        crew = self.crew
        result = None
        if not scope.cancel_called:
            OWNER.set(self)
            self.tasks = [trio.lowlevel.current_task()]
            args = (self.service.value,) if self.service and self.check._takes_value else ()
            with scope:
                ending = await outcome.acapture(call_back, self.check.probe, *args)
            result = self._judge(ending)
        self._scope, self.tasks = None, []
        if self.active and self.check.interval is not None:
            crew.alarms.set(self, self._due_at)
        else:
            crew.alarms.clear(self)
        if result is not None and self._answer is not None:
            self._record(result)
        crew.settle()

    def _judge(self, ending: outcome.Outcome[object]) -> CheckResult:
        try:
            passed = ending.unwrap() is not False
        except BaseException as error:
            if first_exit(error):
                self.crew.ledger.failure(self.name, error, critical=False)
                self.crew.trigger_by_error(self.name, error)
            elif self._answer is None and (late := split_cancelled(error)[1]):
                text = f"raised after it was cancelled: {one_line(describe(late))}"
                self.crew.ledger.log_service(logging.WARNING, self.name, "late_error", text, late)
            if all(isinstance(leaf, Degraded) for leaf in leaves(error)):
                return CheckResult(CheckStatus.DEGRADED, "; ".join(map(str, leaves(error))))
            return CheckResult(CheckStatus.ERROR, describe(error))
        return OK if passed else CheckResult(CheckStatus.ERROR, "the probe returned False")

    def _record(self, result: CheckResult) -> None:
        before = self._latest[0] if self._latest else OK
        self._latest = result, self.crew.now()
        if result.status is not before.status:
            level = logging.INFO if result is OK else logging.WARNING
            detail = f": {one_line(result.detail)}" if result.detail else ""
            text = f"is {result.status.value}{detail}"
            self.crew.ledger.log_service(level, self.name, f"check_{result.status.value}", text)
        self._release_askers()
        self._bad_in_a_row = self._bad_in_a_row + 1 if result.status is CheckStatus.ERROR else 0
        if self.service is not None and self.check.interval is not None:
            self._tell_restart_policy(self.service, result)

    def _tell_restart_policy(self, service: Supervisor, result: CheckResult) -> None:
        if service.streak is None or self.crew.ending:
            return
        if self._bad_in_a_row:
            service.streak.unhealthy(self._began_at)
        elif all(m._latest and not m._bad_in_a_row for m in service.monitors if m.check.interval):
            service.streak.healthy(self.crew.now())
        if self._bad_in_a_row == service.streak.policy.unhealthy_after:
            error = RuntimeError(
                f"service {service.name!r} is unhealthy: check {self.name!r} failed "
                f"{self._bad_in_a_row} in a row; the last said: {result.detail}"
            )
            service.fail(error, unhealthy=True)

    def _release_askers(self) -> None:
        if self._answer is not None:
            self._answer.set()
            self._answer = None
