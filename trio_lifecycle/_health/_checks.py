"""The checks of one service, and what their results mean for its restart policy."""

from collections.abc import Sequence
from typing import Any, Protocol

from .._data._check import Check, CheckResult
from .._data._states import CheckStatus
from .._rules._streak import Streak
from .._runtime._runtime import Runtime
from ._monitor import Monitor


class Patient(Protocol):
    """The service that is being checked."""

    value: Any

    @property
    def name(self) -> str: ...
    @property
    def streak(self) -> Streak | None: ...
    @property
    def trouble(self) -> str | None: ...
    def fail_unhealthy(self, error: Exception) -> None: ...


class Checks:
    """Runs a service's checks while it is up, and fails it if its policy says so."""

    def __init__(self, runtime: Runtime, checks: Sequence[Check], patient: Patient) -> None:
        self._runtime = runtime
        self._patient = patient
        self.monitors = [
            Monitor(runtime, check, check.name, lambda: patient.value, self._judge)
            for check in checks
        ]
        self._with_interval = sum(check.interval is not None for check in checks)
        self._passing: set[Monitor] = set()
        self._bad_in_a_row: dict[Monitor, int] = {}

    @property
    def decide_health(self) -> bool:
        """Whether being ready is not enough for the service to count as healthy."""
        return self._with_interval > 0

    def resume(self) -> None:
        for monitor in self.monitors:
            monitor.resume()

    def suspend(self) -> None:
        self._passing.clear()
        self._bad_in_a_row.clear()
        for monitor in self.monitors:
            monitor.suspend()

    def _judge(self, monitor: Monitor, result: CheckResult) -> None:
        streak = self._patient.streak
        if streak is None or monitor.check.interval is None:
            return
        if result.status is not CheckStatus.ERROR:
            self._bad_in_a_row.pop(monitor, None)
            self._passing.add(monitor)
            if len(self._passing) == self._with_interval and self._patient.trouble is None:
                streak.healthy(self._runtime.now())
            return
        self._passing.discard(monitor)
        count = self._bad_in_a_row[monitor] = self._bad_in_a_row.get(monitor, 0) + 1
        streak.unhealthy(monitor.began_at)
        if count == streak.policy.unhealthy_after:
            error = RuntimeError(
                f"service {self._patient.name!r} is unhealthy: check {monitor.name!r} failed "
                f"{count} in a row; the last said: {result.detail}"
            )
            self._patient.fail_unhealthy(error)
