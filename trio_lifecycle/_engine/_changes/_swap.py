"""New before old: candidates start beside the current runners, and all take over, or none does."""

from collections.abc import Callable, Iterable
from contextlib import suppress

from ..._base._errors import describe, is_a
from ..._data._service import Spec
from ..._data._states import Shutdown, State, Trigger
from ..._data._unavailable import Unavailable
from ..._observe._account import Account
from ..._rules._order import Node
from .._entry import Entry
from .._failure import failed_providers, give_up, provider_gave_up, recall_holders
from .._lifecycle import Lifecycle
from .._run import Run
from .._runner import Runner
from ._change import Change, Steps, first_step_of
from ._restart import restart_apart, revive_holders, stop_for_good


class Swap:
    """The candidates of a reload, or the one that is to replace a member of a group."""

    def __init__(self, change: Change[None], reason: str) -> None:
        self.change = change
        self._cause = Shutdown(Trigger.RESTART, reason)
        self._account = Account()
        self._candidates: dict[Entry, Runner] = {}
        self._leaving: list[Runner] = []
        self.is_decided = self.has_switched = False
        #: After the switch, the holders that are being restarted, with their old runs.
        self.recalled: dict[Runner, Run] = {}
        #: And those that had given up, and are being tried again.
        self.revived: dict[Entry, Change[None]] = {}

    def run(
        self,
        add_candidates: Steps[None],
        check: Callable[[Runner | Change[None] | None], None],
        on_switch: Callable[[], None],
    ) -> Steps[None]:
        """Try the candidates, and then switch to them or raise. Wait for the losers to stop.

        `check` may raise too. It gets what is being waited for, or None just before the switch.
        """
        try:
            for awaited in self._try(add_candidates):
                check(awaited)
                yield awaited
                self._raise_error()
            check(None)
        except Exception as error:
            self._decide()
            self._retire([new for new in self._candidates.values() if not new.is_leaving])
            if not self.change.lifecycle.shutdown.is_expected:
                with suppress(Unavailable):  # the first error says more
                    yield from self._until_stopped()
            raise error from error.__cause__
        self._switch()
        on_switch()
        yield from self._until_stopped()

    def add(self, entry: Entry, spec: Spec, node: Node) -> Runner:
        """Start a candidate, with the values of those before it."""
        listing = entry.runner.lifecycle.listing
        new = self._candidates[entry] = listing.add_candidate(entry, spec, node, self._candidates)
        new.swap, new.account = self, self._account
        launch(new)
        return new

    def fail(self, error: BaseException) -> None:
        self._account.add_error(error)
        self.change.lifecycle.agenda.due.append(self.change.advance)

    def until_up(self, runners: list[Runner]) -> Steps[None]:
        """Wait until these candidates are up at one moment."""
        has_waited = True
        while has_waited:  # one that was up may have been recalled along with its provider
            has_waited = False
            for runner in runners:
                while not (_is_whole(runner) or runner.is_ending or self.is_decided):
                    has_waited = True
                    yield runner

    def forget(self) -> None:
        """Let go of the old runs, since a lifecycle keeps its latest reload."""
        self._candidates, self._leaving, self.recalled, self.revived = {}, [], {}, {}

    def _try(self, add_candidates: Steps[None]) -> Steps[None]:
        yield from add_candidates
        for last in list(self._candidates.values())[-1:]:
            yield from first_step_of(last)
        yield from self.until_up(list(self._candidates.values()))

    def _raise_error(self) -> None:
        for error in self._account.errors[:1]:
            if not is_a(error, Exception):  # a SystemExit would end the caller's program after all
                raise RuntimeError(f"a new run tried to exit: {describe(error)}") from error
            raise error

    def _decide(self) -> None:
        self.is_decided = True
        for new in self._candidates.values():
            new.swap = None

    def _switch(self) -> None:
        """Make every candidate current, in one step."""
        self._decide()
        self.has_switched = True
        # A member may have been removed meanwhile, or a subtree may have begun to stop.
        candidates = self._candidates.values()
        self._retire([new for new in candidates if new.is_ending and not new.is_leaving])
        pairs = {new.entry.runner: new for new in candidates if not new.is_ending}
        stale: list[Runner] = []
        for new in pairs.values():
            new.take_over()
            new.wake()
        for old, new in pairs.items():
            holders = [holder for holder in old.holders if not holder.is_leaving]
            for holder in holders:
                providers = holder.providers.items()
                holder.take_values({key: new if each is old else each for key, each in providers})
                holder.wake()  # it may be down, waiting for the old run
            stale += () if _is_same(old, new) else holders
        affected: dict[Runner, None] = {}
        recall_holders(stale, affected)
        for runners in _by_lifecycle(affected).values():
            restart_apart(runners, self._cause)
        self.recalled = {runner: runner.run for runner in affected if not runner.is_leaving}
        self.revived = revive_holders([*pairs.values(), *affected])
        self._retire(list(pairs), affected)
        self.change.lifecycle.note_in_service_changed()

    def _retire(self, runners: list[Runner], first: Iterable[Runner] = ()) -> None:
        self._leaving += runners
        stopping = _by_lifecycle(first)
        for lifecycle, leaving in _by_lifecycle(runners).items():
            # A member that is being removed has a stop of its own, and still holds its values.
            holders = [holder for each in leaving for holder in each.holders if holder.waves]
            stop_for_good(leaving, self._cause, stopping.get(lifecycle, []) + holders)

    def _until_stopped(self) -> Steps[None]:
        for runner in reversed(self._leaving):
            while runner.waves:
                yield runner


def launch(runner: Runner) -> None:
    """Set off a runner that was not there at the start."""
    runner.wake()
    for provider in failed_providers(runner)[:1]:
        give_up(runner, provider_gave_up(runner.name, provider))


def _is_whole(runner: Runner) -> bool:
    """Tell whether it is up, and no subtree of its own is on its way down or lacks a service."""
    if runner.run.has_lost_subtree and runner.run.task is not None:
        return False
    return runner.is_up and all(
        subtree.state is State.RUNNING
        and not subtree.gate.closed
        and all(
            _is_whole(each)
            for each in subtree.entry_runners
            if each.is_critical and (each.run.subtrees or each.run.has_lost_subtree)
        )
        for subtree in runner.run.counted_subtrees
    )


def _by_lifecycle(runners: Iterable[Runner]) -> dict[Lifecycle, list[Runner]]:
    found: dict[Lifecycle, list[Runner]] = {}
    for runner in runners:
        found.setdefault(runner.lifecycle, []).append(runner)
    return found


def _is_same(old: Runner, new: Runner) -> bool:
    """Tell whether holders may keep the old value. A stop callback would close it under them."""
    if old.run.result is not None and old.spec.stop is None and old.is_up:
        with suppress(Exception):
            return not old.run.result.differ_from(new.value)
    return False
