"""What an adapter may ask of the lifecycle that runs it, beyond the public API."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import trio
from trio.lowlevel import enable_ki_protection

from .._data._states import ServiceState, Trigger
from .._runtime._runtime import current_owners
from ._place import Kept, Leftovers
from ._runner import Runner


class Inside:
    """The current run's view of its own service."""

    def __init__(self) -> None:
        #: Its own runner, and then that of each host around it.
        self._lineage = [owner for owner in current_owners() if isinstance(owner, Runner)]
        self._runner = runner = self._lineage[0]
        self.name = runner.runtime.record.path(runner.name)
        #: How long a stop of this service may take.
        self.stop_time = min(runner.spec.stop_timeout, runner.countdown.timeout)
        #: One dict for the whole tree of lifecycles, in which a run can find what another has kept.
        self.shared: dict[Any, Any] = self._lineage[-1].runtime.shared

    @property
    def memory(self) -> dict[Any, Any]:
        """A dict of its own, which outlasts restarts and reloads, those of its hosts included."""
        return self._runner.runtime.memory.of(self._runner.name).values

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
        is_over = self._runner.is_ending or self._runner.has_given_up
        return is_over and self._restarting_host() is None

    @property
    def is_on_trial(self) -> bool:
        """Whether it is part of a reload that has not switched, and may never."""
        return any(not each.is_current and each.aside is not None for each in self._lineage)

    @property
    def is_in_service(self) -> bool:
        return all(each.is_current and not each.is_leaving for each in self._lineage)

    async def until_trial_is_over(self) -> None:
        """Return once its reload has switched. If that fails, the turn to stop comes instead."""
        for runner in self._lineage:
            while not runner.is_current and runner.aside is not None:
                watcher = _Watcher()
                if runner.place.watchers is None:
                    runner.place.watchers = {}
                runner.place.watchers[watcher] = None
                try:
                    await watcher.moved.wait()
                finally:
                    del runner.place.watchers[watcher]

    def leave_with_host(self, kept: Kept) -> bool:
        """If a host around it is restarting, have that close `kept` once it is back or is gone."""
        host = self._restarting_host()
        if host is not None:
            host.place.leftovers = host.place.leftovers or Leftovers()
            host.place.leftovers.kept.append(kept)
        return host is not None

    def _restarting_host(self) -> Runner | None:
        for host in self._lineage[1:]:
            turn = host.run.turn
            is_restart = turn is not None and turn.cause.trigger is Trigger.RESTART
            if is_restart and not (host.is_ending or host.has_given_up):
                return host
        return None

    @contextmanager
    def watching_reloads(
        self, listener: Callable[[bool, BaseException | None], None]
    ) -> Iterator[None]:
        """Call `listener(True, None)` as a reload begins, and `(False, error)` as it ends."""
        self._runner.runtime.reload_listeners.append(listener)
        try:
            yield
        finally:
            self._runner.runtime.reload_listeners.remove(listener)

    def expect_reloads(self) -> None:
        """Count as having a reloadable service, before any has started."""
        self._runner.runtime.note_reloadable()

    def set_trouble(self, why: str | None) -> None:
        """Show in health as `DEGRADED` for this reason, or with `None` as well again."""
        self._runner.run.trouble = why

    def troubled(self) -> Iterator[tuple[str, ServiceState]]:
        """Yield the services of its lifecycle that have gone down, and are not back."""
        for entry, state in self._runner.runtime.record.troubled.items():
            yield entry.name, state

    @contextmanager
    def watching_removals(self, listener: Callable[[], None]) -> Iterator[None]:
        """Call `listener()` when a troubled member is removed."""
        self._runner.runtime.record.removal_listeners.append(listener)
        try:
            yield
        finally:
            self._runner.runtime.record.removal_listeners.remove(listener)

    @enable_ki_protection
    def fail(self, error: Exception) -> None:
        """Fail now, but go on running until an orderly turn to stop."""
        self._runner.fail(error)
        self._runner.runtime.settle(self._runner)


class _Watcher:
    def __init__(self) -> None:
        self.moved = trio.Event()

    def advance(self) -> None:
        self.moved.set()
