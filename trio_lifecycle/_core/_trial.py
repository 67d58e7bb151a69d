"""New before old: runs that start beside the current ones, and all take over, or none does."""

from collections.abc import Callable
from contextlib import suppress
from typing import cast

from .._base._errors import describe, is_a
from .._data._service import Spec
from .._data._states import Shutdown, Trigger
from .._observe._tally import Tally
from .._rules._order import Node
from ._changes import Change, Steps
from ._place import Place
from ._restart import revive_holders
from ._runner import Runner
from ._supervisor import Supervisor
from ._waves import recall_holders, restart_apart, stop_for_good


class Trial:
    """The new runs of a reload, or the one that replaces a member of a group."""

    def __init__(self, change: Change[None], reason: str, on_error: Callable[[], None]) -> None:
        self._change = change
        self._cause = Shutdown(Trigger.RESTART, reason)
        self._tally = Tally()
        self._tally.on_error = on_error
        self._new: dict[Place[Runner], Runner] = {}
        #: After the switch, the holders that are being restarted, and those being tried again.
        self.recalled: list[Runner] = []
        self.revived: dict[Place[Runner], Change[None]] = {}
        self._leaving: list[Runner] = []

    def add(self, place: Place[Runner], spec: Spec, node: Node) -> Runner:
        """Start a new run, with the values of the new runs before it."""
        roster = _supervisor(place.runner).roster
        new = self._new[place] = roster.add_beside(place, spec, node, self._new)
        new.aside = self._tally
        new.overseer.changes.on_trial[new] = self._change
        new.runtime.agenda.append(new)
        return new

    def raise_error(self) -> None:
        for error in self._tally.errors[:1]:
            if not is_a(error, Exception):  # a SystemExit would end the caller's program after all
                raise RuntimeError(f"a new run tried to exit: {describe(error)}") from error
            raise error

    def until_up(self, runners: list[Runner] | None = None) -> Steps[None]:
        """Wait until these new runs, or all, are up at one moment."""
        runners = list(self._new.values()) if runners is None else runners
        has_waited = True
        while has_waited:  # one that was up may have been recalled along with its provider
            has_waited = False
            self.raise_error()
            for runner in runners:
                while not (runner.is_up or runner.is_ending):
                    has_waited = True
                    yield runner
                    self.raise_error()

    def discard(self) -> None:
        self._end()
        self._retire([new for new in self._new.values() if not new.is_leaving], {})

    def switch(self) -> None:
        """Make every new run current, in one step."""
        self._end()
        # A member may have been removed meanwhile, or a subtree may have begun to stop.
        self._retire(
            [new for new in self._new.values() if new.is_ending and not new.is_leaving], {}
        )
        pairs = {place.runner: new for place, new in self._new.items() if not new.is_ending}
        stale: dict[Supervisor, list[Runner]] = {}
        for old, new in pairs.items():
            old.is_leaving = True
            new.take_over()
            new.runtime.agenda.append(new)
        for old, new in pairs.items():
            holders = [holder for holder in old.holders if not holder.is_leaving]
            for holder in holders:
                if holder.run.is_busy and not _is_same(old, new):
                    holder.run.held = holder.run.held or holder.providers
                providers = holder.providers.items()
                holder.take_values({key: new if each is old else each for key, each in providers})
                holder.runtime.agenda.append(holder)  # it may be down, waiting for the old run
            stale.setdefault(_supervisor(old), []).extend(() if _is_same(old, new) else holders)
        stopping: dict[Supervisor, dict[Runner, None]] = {}
        for supervisor, holders in stale.items():
            affected = stopping[supervisor] = {}
            recall_holders(holders, affected)
            restart_apart(affected, self._cause)
            self.recalled += (runner for runner in affected if not runner.is_leaving)
            fresh = {new: None for new in pairs.values() if new.overseer is supervisor}
            self.revived |= revive_holders(supervisor.changes, fresh | affected)
        self._retire(list(pairs), stopping)

    def until_stopped(self) -> Steps[None]:
        """Wait until the runs that lost have passed their turns."""
        for runner in reversed(self._leaving):
            while runner.waves:
                yield runner

    def _end(self) -> None:
        self._tally.on_error = None
        for new in self._new.values():
            new.overseer.changes.on_trial.pop(new, None)

    def _retire(self, runners: list[Runner], first: dict[Supervisor, dict[Runner, None]]) -> None:
        self._leaving += runners
        by_lifecycle: dict[Supervisor, list[Runner]] = {}
        for runner in runners:
            by_lifecycle.setdefault(_supervisor(runner), []).append(runner)
        for supervisor, leaving in by_lifecycle.items():
            # A member that is being removed has a stop of its own, and still holds its values.
            holders = {holder: None for each in leaving for holder in each.holders if holder.waves}
            stop_for_good(leaving, self._cause, first.get(supervisor, {}) | holders)


def _supervisor(runner: Runner) -> Supervisor:
    return cast(Supervisor, runner.overseer)


def _is_same(old: Runner, new: Runner) -> bool:
    """Tell whether holders may keep the old value. A stop callback would close it under them."""
    if old.spec.kind == "job" and old.spec.stop is None and old.is_up and old.run.result:
        with suppress(Exception):
            return not old.run.result.differ_from(new.value)
    return False
