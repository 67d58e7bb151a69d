"""Running one health check."""

import logging
from collections.abc import Callable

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
from .._runtime._runtime import Runtime

OK = CheckResult(CheckStatus.OK)
_STALE_AFTER_INTERVALS = 3


class Monitor:
    """Runs one check, one probe at a time, and keeps its latest result.

    It has a task only while its probe runs; the lifecycle's alarms do the waiting.
    """

    def __init__(
        self,
        runtime: Runtime,
        check: Check,
        name: str,
        get_value: Callable[[], object] = lambda: None,
        on_result: Callable[["Monitor", CheckResult], None] = lambda monitor, result: None,
    ) -> None:
        self.runtime = runtime
        self.check = check
        self.name = name
        self._get_value = get_value
        self._on_result = on_result
        self.is_active = False
        self.tasks: list[Task] = []
        self._scope: trio.CancelScope | None = None  # as long as the probe exists
        self._answer: trio.Event | None = None  # as long as its result is wanted
        self._latest: tuple[CheckResult, float] | None = None
        self.began_at = self._due_at = 0.0

    def result(self) -> CheckResult | None:
        if (latest := self._latest) is None:
            return None
        result, at = latest
        age = self.runtime.now() - at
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
            self._due_at = self.runtime.now()
            if self._scope is None:
                self._begin()
            else:  # a probe from before the restart has yet to unwind
                self.runtime.alarms.set(self, self._due_at + self.check.interval)

    def suspend(self) -> None:
        self.is_active = False
        self._latest = None
        self.runtime.alarms.clear(self)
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

    def on_alarm(self) -> None:
        if self._scope is None:
            self._begin()
            return
        if self.check.interval is not None:
            self.runtime.alarms.set(self, self.runtime.now() + self.check.interval)
        if self._answer is None:
            self._record(self._wedged())
        else:
            detail = f"timed out after {self.check.timeout:g}s at {position(self.tasks)}"
            self._scope.cancel("the check timed out")
            self._record(CheckResult(CheckStatus.ERROR, detail))
        self.runtime.settle()

    def _wedged(self) -> CheckResult:
        detail = f"timed out, and the probe ignores cancellation at {position(self.tasks)}"
        return CheckResult(CheckStatus.ERROR, detail)

    def _begin(self) -> None:
        self.began_at = self.runtime.now()
        self._due_at = self.began_at + (self.check.interval or 0)
        self._scope = trio.CancelScope()
        self._answer = trio.Event()
        self.runtime.alarms.set(self, self.began_at + self.check.timeout)
        self.runtime.spawn(self._probe, self._scope, name=f"{self.name} (check)")

    @enable_ki_protection
    async def _probe(self, scope: trio.CancelScope) -> None:
        runtime = self.runtime
        result = None
        if not scope.cancel_called:
            self.tasks = [trio.lowlevel.current_task()]
            runtime.owners[self.tasks[0]], runtime.probing[self] = self, None
            args = (self._get_value(),) if self.check._takes_value else ()
            with scope:
                ending = await outcome.acapture(call_back, self.check.probe, *args)
            del runtime.owners[self.tasks[0]], runtime.probing[self]
            result = self._judge(ending)
        self._scope, self.tasks = None, []
        if self.is_active and self.check.interval is not None:
            runtime.alarms.set(self, self._due_at)
        else:
            runtime.alarms.clear(self)
        if result is not None and self._answer is not None:
            self._record(result)
        runtime.settle()

    def _judge(self, ending: outcome.Outcome[object]) -> CheckResult:
        try:
            passed = ending.unwrap() is not False
        except BaseException as error:
            if first_exit(error) is not None:
                self.runtime.on_exit_request(self.name, error)
            elif self._answer is None and (late := split_cancelled(error)[1]) is not None:
                text = f"raised after it was cancelled: {one_line(describe(late))}"
                self.runtime.record.log_service(
                    logging.WARNING, self.name, "late_error", text, late
                )
            if all(is_a(leaf, Degraded) for leaf in leaves(error)):
                return CheckResult(CheckStatus.DEGRADED, "; ".join(map(text_of, leaves(error))))
            return CheckResult(CheckStatus.ERROR, describe(error))
        return OK if passed else CheckResult(CheckStatus.ERROR, "the probe returned False")

    def _record(self, result: CheckResult) -> None:
        before = self._latest[0] if self._latest else OK
        self._latest = result, self.runtime.now()
        if result.status is not before.status:
            level = logging.INFO if result is OK else logging.WARNING
            detail = f": {one_line(result.detail)}" if result.detail else ""
            text = f"is {result.status.value}{detail}"
            self.runtime.record.log_service(level, self.name, f"check_{result.status.value}", text)
        self._release_askers()
        self._on_result(self, result)

    def _release_askers(self) -> None:
        if self._answer is not None:
            self._answer.set()
            self._answer = None
