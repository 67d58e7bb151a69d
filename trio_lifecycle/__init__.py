"""Start Trio services in order, keep them healthy, and stop them in order within a budget."""

from ._base._public import publish as _publish
from ._core._controller import Controller, current_controller
from ._core._group import Group, group
from ._core._live import Live, live
from ._data._backoff import Backoff
from ._data._check import Check, CheckResult, Degraded, Health
from ._data._report import Interrupted, Report
from ._data._restart import Restart
from ._data._service import Options, Service, job, resource
from ._data._states import CheckStatus, Ending, ServiceState, Shutdown, State, Trigger
from ._data._statistics import Event, Failure, ServiceStatistics, Statistics
from ._data._token import StopToken
from ._data._unavailable import Unavailable
from ._program._lifecycle import lifecycle
from ._program._run import run
from ._services._periodic import periodic
from ._services._timers import Timers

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
    "Group",
    "Health",
    "Interrupted",
    "Live",
    "Options",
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
    "Unavailable",
    "current_controller",
    "group",
    "job",
    "lifecycle",
    "live",
    "periodic",
    "resource",
    "run",
]

_publish(globals(), __all__)
