"""What an adapter may ask of the lifecycle that runs it, beyond the public API."""

from typing import Protocol

from trio.lowlevel import enable_ki_protection

from ._attempt import OWNER
from ._supervisor import Supervisor


class Kept(Protocol):
    """Something that outlives a service's runs, such as its listening sockets."""

    def close(self) -> str | None:
        """Let go of it for good. Return what was lost with it, if anything."""


class Inside:
    """The current run's view of its own service."""

    def __init__(self) -> None:
        owner = OWNER.get()
        assert isinstance(owner, Supervisor)
        self._service = owner
        self.name = owner.crew.ledger.path(owner.name)
        #: How long a stop of this service may take.
        self.stop_time = min(owner.spec.stop_timeout, owner.crew.timeout)

    @property
    def kept(self) -> Kept | None:
        """What earlier runs left. It is closed once there will be no further run."""
        return self._service.kept

    @kept.setter
    def kept(self, kept: Kept) -> None:
        self._service.kept = kept

    @property
    def shutting_down(self) -> bool:
        """Whether its lifecycle, or one around that, has been triggered."""
        return self._service.crew.ending

    @property
    def is_last_run(self) -> bool:
        return self._service.crew.ending or self._service.gave_up

    @enable_ki_protection
    def fail(self, error: Exception) -> None:
        """Fail now, but go on running until an orderly turn to stop."""
        self._service.fail(error)
        self._service.crew.settle()
