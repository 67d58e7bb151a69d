"""Start Trio services in order, keep them healthy, and stop them in order within a budget."""

from ._backoff import Backoff
from ._check import Check, CheckResult, Degraded, Health
from ._controller import Controller, current_controller
from ._periodic import periodic
from ._program._lifecycle import lifecycle
from ._program._run import run
from ._report import Event, Failure, Interrupted, Report, ServiceStatistics, Statistics
from ._restart import Restart
from ._service import Service, job, resource
from ._states import CheckStatus, Ending, ServiceState, State, Trigger
from ._timers import Timers
from ._token import Shutdown, StopToken

__all__ = [
    "Backoff",
    "Check",
    "CheckResult",
    "CheckStatus",
    "Controller",
    "Degraded",
    "Ending",
    "Event",
    "Failure",
    "Health",
    "Interrupted",
    "Report",
    "Restart",
    "Service",
    "ServiceState",
    "ServiceStatistics",
    "Shutdown",
    "State",
    "Statistics",
    "StopToken",
    "Timers",
    "Trigger",
    "current_controller",
    "job",
    "lifecycle",
    "periodic",
    "resource",
    "run",
]
