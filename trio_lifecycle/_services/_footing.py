"""What `periodic` and `Timers` ask of the lifecycle, beyond what adapters do."""

from collections.abc import Callable

import trio

from .._core._inside import Inside
from .._core._runner import Runner
from .._runtime._alarms import Alarms
from .._runtime._runtime import current_owners


class Footing(Inside):
    """A run's view of its own service, with its restart policy and its lifecycle's alarms."""

    @classmethod
    def find(cls) -> "Footing | None":
        """Return that of the current task, if it is part of a service."""
        return cls() if isinstance(next(current_owners(), None), Runner) else None

    @property
    def alarms(self) -> Alarms:
        return self._runner.runtime.alarms

    @property
    def asked_restart(self) -> object:
        """The latest change to this very service, if it is a restart that somebody asked for."""
        change = self._runner.place.change
        return change if change is not None and change.what.startswith("restart ") else None

    def count_as_healthy(self, is_healthy: bool) -> None:
        """Start or stop the time that counts towards the `reset_after` of its restart policy."""
        if (streak := self._runner.streak) is not None:
            (streak.healthy if is_healthy else streak.unhealthy)(trio.current_time())

    def leave_unfinished(self, why: str) -> None:
        """Count a loss, unless a host around it is restarted, and so can yet make it good."""
        runner = self._runner
        if runner.run.is_cut_short or runner.countdown.cause is None:
            runner.note_cut_short(why)
        else:
            runner.leave_unfinished(why)

    def unless_run_again(self, callback: Callable[[], None]) -> None:
        """Have `callback` called if the restart that is ending this run leads to no other."""
        if self.kept is None:
            self.kept = _Callbacks()
        if isinstance(self.kept, _Callbacks):
            self.kept.append(callback)

    def note_run_again(self) -> None:
        if isinstance(self.kept, _Callbacks):
            self.kept.clear()


class _Callbacks(list[Callable[[], None]]):
    def close(self) -> None:
        for callback in self:
            callback()
