"""Start Trio services in order, keep them healthy, and stop them in order within a budget."""

from ._base._public import publish as _publish
from ._data._backoff import Backoff
from ._data._check import Check, CheckResult, Degraded, Health
from ._data._report import Interrupted, Report
from ._data._restart import Restart
from ._data._service import Options, Service, job, need, resource, take_needs
from ._data._states import CheckStatus, Ending, ReloadState, ServiceState, Shutdown, State, Trigger
from ._data._statistics import Event, Fact, Failure, ServiceStatistics, Statistics
from ._data._token import StopToken
from ._data._unavailable import Unavailable
from ._engine._changes._group import Group, group
from ._engine._context import ServiceContext, current_service
from ._engine._controller import Controller, current_controller
from ._engine._live import Live, live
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
    "Fact",
    "Failure",
    "Group",
    "Health",
    "Interrupted",
    "Live",
    "Options",
    "ReloadState",
    "Report",
    "Restart",
    "Service",
    "ServiceContext",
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
    "current_service",
    "group",
    "job",
    "lifecycle",
    "live",
    "need",
    "periodic",
    "resource",
    "run",
    "take_needs",
]

_publish(globals(), __all__)
