"""What an adapter may ask of the lifecycle that runs it, beyond the public API."""

from trio.lowlevel import enable_ki_protection

from .._runtime._runtime import current_owners
from ._place import Kept
from ._runner import Runner


class Inside:
    """The current run's view of its own service."""

    def __init__(self) -> None:
        owner = next(current_owners())
        assert isinstance(owner, Runner)
        self._runner = owner
        self.name = owner.runtime.record.path(owner.name)
        #: How long a stop of this service may take.
        self.stop_time = min(owner.spec.stop_timeout, owner.countdown.timeout)

    @property
    def kept(self) -> Kept | None:
        """What earlier runs left. It is closed once there will be no further run."""
        return self._runner.kept

    @kept.setter
    def kept(self, kept: Kept) -> None:
        self._runner.kept = kept

    @property
    def shutting_down(self) -> bool:
        """Whether its lifecycle, or one around that, has been triggered."""
        return self._runner.countdown.is_ending

    @property
    def is_last_run(self) -> bool:
        return self._runner.countdown.is_ending or self._runner.has_given_up

    @enable_ki_protection
    def fail(self, error: Exception) -> None:
        """Fail now, but go on running until an orderly turn to stop."""
        self._runner.fail(error)
        self._runner.runtime.settle(self._runner)
