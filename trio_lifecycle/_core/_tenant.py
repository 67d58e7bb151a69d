"""Lifecycles that an adapter runs on terms of its own."""

from .._data._states import Shutdown, Trigger
from ._controller import Controller


def keep_private(app: Controller) -> None:
    """Have `app` log nothing, and be no subtree of the service that runs it."""
    app._supervisor.may_nest = False
    app._supervisor.record.is_silent = True


class Tenant:
    """A subtree that comes and goes while its host stays ready.

    It counts for the host's health only from the end of its start, and until it is evicted.
    """

    def __init__(self, app: Controller) -> None:
        self._supervisor = app._supervisor
        self._supervisor.is_tenant = True

    @property
    def is_evicted(self) -> bool:
        return self._supervisor.is_evicted

    def stop(self, cause: Shutdown) -> None:
        """Stop it in order, for its host's reason."""
        self._supervisor.stopper.trigger(cause)

    def evict(self, why: str) -> None:
        """Cancel it all now. What that cuts short is logged, but is not in the host's report."""
        self._supervisor.is_evicted = True
        self.stop(Shutdown(Trigger.STOP, why))
        self._supervisor.stopper.force(why)
