"""The states of things, and the reasons for a stop."""

from dataclasses import dataclass
from enum import Enum

from .._base._text import one_line


class State(Enum):
    """Where a lifecycle is. It only moves forward."""

    NEW = "new"
    STARTING = "starting"
    RUNNING = "running"
    STOPPING = "stopping"
    STOPPED = "stopped"


class ServiceState(Enum):
    """Where one service is."""

    #: Waiting for its first launch.
    PENDING = "pending"
    #: Launched, and not ready yet.
    STARTING = "starting"
    #: Ready.
    RUNNING = "running"
    #: A job or a ``main`` service that has returned.
    FINISHED = "finished"
    #: On its way out: its run or its ``stop`` callback has yet to end.
    STOPPING = "stopping"
    #: Down, and waiting to be launched again.
    RESTARTING = "restarting"
    #: Ended by the shutdown.
    STOPPED = "stopped"
    #: Ended by an error, and its policy will not restart it.
    FAILED = "failed"
    #: Never launched, because the shutdown came first.
    SKIPPED = "skipped"
    #: Still running when the budget ended.
    ABANDONED = "abandoned"


class ReloadState(Enum):
    """Where a reload is."""

    RELOADING = "reloading"
    #: The new runs have taken over.
    RELOADED = "reloaded"
    #: The new runs are gone, and nothing has changed.
    FAILED = "reload_failed"


class Trigger(Enum):
    """What began a shutdown."""

    #: :meth:`Controller.stop` was called, or :exc:`SystemExit` raised.
    STOP = "stop"
    #: A signal arrived, or :exc:`KeyboardInterrupt` was raised.
    SIGNAL = "signal"
    #: An enclosing scope was cancelled.
    PARENT = "parent"
    #: A critical service or the body failed.
    FAILURE = "failure"
    #: The body was left, or all ``main`` services returned.
    COMPLETED = "completed"
    #: Only this service is stopping: its lifecycle goes on.
    RESTART = "restart"


@dataclass(frozen=True)
class Shutdown:
    """Why something is stopping."""

    #: The kind of cause.
    trigger: Trigger
    #: Its details, for people.
    reason: str = ""

    def __str__(self) -> str:
        return self.trigger.value + (f" ({one_line(self.reason)})" if self.reason else "")


class Ending(Enum):
    """How a lifecycle ended."""

    #: It finished its work.
    COMPLETED = "completed"
    #: It was told to stop.
    TERMINATED = "terminated"
    #: A critical service, its callback or the body raised an error.
    FAILED = "failed"


class CheckStatus(Enum):
    """The health of one service or check."""

    OK = "ok"
    #: Impaired, but it still passes.
    DEGRADED = "degraded"
    ERROR = "error"
