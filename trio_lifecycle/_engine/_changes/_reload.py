"""A reload: a new run for each reloadable service, all or nothing."""

import logging
from itertools import groupby
from math import inf

from ..._base._errors import add_note, describe, is_a
from ..._base._stacks import position
from ..._base._text import one_line
from ..._data._states import ReloadState
from ..._data._unavailable import Unavailable
from ..._observe._record import NOT_LOGGED
from ..._rules._machine import Phase
from .._entry import Entry
from .._lifecycle import Lifecycle
from .._runner import Runner
from ._change import Change, Steps, first_step_of, until_done
from ._restart import restart, until_ready
from ._swap import Swap

TIMEOUT = 60.0


def request_reload(lifecycle: Lifecycle, timeout: float) -> Change[None]:
    """Queue a reload. Those that are asked for during one share one more after it."""
    lifecycle.check_allowed("reload")
    latest = lifecycle.reload
    if latest is None or latest.has_begun:
        latest = lifecycle.reload = Reload(lifecycle, latest)
    latest.timeout = max(latest.timeout, timeout)
    return latest.change


class Reload:
    def __init__(self, lifecycle: Lifecycle, earlier: "Reload | None") -> None:
        self._lifecycle = lifecycle
        self.timeout = 0.0
        self.has_begun = False
        self._deadline = inf
        #: The reloadable services that were not up, and so got no candidate.
        self._passed_over: list[Entry] = []
        self._parts: list[Change[None]] = []
        steps = self._steps(None if earlier is None else earlier.change)
        self.change: Change[None] = Change(lifecycle, "reload", steps)
        self._swap = Swap(self.change, "a reload")

    def _steps(self, earlier: Change[None] | None) -> Steps[None]:
        yield from until_done(earlier)
        self.has_begun, earlier = True, None
        lifecycle, swap = self._lifecycle, self._swap
        lifecycle.check_allowed("reload")
        tell, began = lifecycle.record.tell, lifecycle.now()
        self._deadline = began + self.timeout
        lifecycle.alarms.set(self.change.advance, self._deadline)
        tell(None, "reloading", "is reloading", state=ReloadState.RELOADING)
        failure = None
        try:
            yield from swap.run(self._add_candidates(lifecycle), self._check, self._catch_up)
            yield from self._until_holders_are_back()
        except Exception as error:
            failure = error
            if swap.has_switched and is_a(error, Unavailable):
                # A shutdown may keep us from seeing the end, but the new runs have taken over.
                add_note(error, "the switch to the new runs was made")
                failure = None
            raise
        finally:
            lifecycle.agenda.due += (part.advance for part in self._parts)
            self._parts, self._passed_over = [], []
            swap.forget()
            why = "" if failure is None else one_line(describe(failure))
            if not swap.has_switched:
                text = f"could not reload, and nothing has changed: {why}"
                tell(
                    None,
                    "reload_failed",
                    text,
                    logging.ERROR,
                    state=ReloadState.FAILED,
                    error=failure,
                )
            else:
                text = f"has reloaded, in {lifecycle.now() - began:.3g}s"
                tell(None, "reloaded", text, state=ReloadState.RELOADED, error=failure)
                if failure is not None:
                    tell(None, "holder_failed", f"is not whole: {why}", logging.ERROR)

    def _add_candidates(self, lifecycle: Lifecycle) -> Steps[None]:
        swap = self._swap
        concerned = [
            each for each in lifecycle.entry_runners if each.spec.reloadable or each.run.subtrees
        ]
        concerned.sort(key=lambda runner: runner.node.depth)
        # Services at one depth of the order wait for none of each other, and so go side by side.
        for _, level in groupby(concerned, lambda runner: runner.node.depth):
            started, parts = [], []
            for entry in [runner.entry for runner in level]:
                if not entry.runner.spec.reloadable:
                    for subtree in entry.runner.run.subtrees:
                        parts.append(Change(self._lifecycle, "reload", self._reach_into(subtree)))
                        self._parts.append(parts[-1])
                    continue
                while not swap.is_decided and (entry.others or not _is_idle(entry)):
                    yield entry.others[0] if entry.others else entry.change or entry.runner
                old = entry.runner
                if swap.is_decided:
                    return
                # A finished job stays up though a provider has given up, but cannot run again.
                if (
                    old.is_up
                    and old.is_provided_for
                    and not (old.is_ending or old.is_finished_main)
                ):
                    started.append(swap.add(entry, old.spec, old.node))
                else:
                    self._passed_over.append(entry)
            yield from swap.until_up(started)
            for part in parts:
                yield from until_done(part)
            if swap.is_decided:
                return

    def _reach_into(self, subtree: Lifecycle) -> Steps[None]:
        # It takes its place in the subtree's own queue, or two reloads could wait for each other.
        while (other := subtree.reload) and not (other.change.is_done or self._swap.is_decided):
            yield other.change
        if not self._swap.is_decided:
            subtree.reload = self
            yield from self._add_candidates(subtree)

    def _check(self, awaited: Runner | Change[None] | None) -> None:
        if awaited is None:
            self._lifecycle.check_allowed("reload")
        elif self._lifecycle.now() >= self._deadline:
            raise self._too_slow(awaited)

    def _catch_up(self) -> None:
        """Restart the reloadable services that got no candidate, unless they are down anyway."""
        for entry in self._passed_over:
            runner = entry.runner
            is_behind = runner.machine.phase is Phase.STARTING or (
                runner.is_up and not runner.spec.main
            )
            if not runner.is_ending and (is_behind or runner.has_given_up):
                self._swap.revived[entry] = restart(entry, only_if_failed=runner.has_given_up)

    def _until_holders_are_back(self) -> Steps[None]:
        failed: dict[Entry, BaseException] = {}
        for awaited in self._follow_holders(failed):
            self._check(awaited)
            if failed and self._lifecycle.shutdown.is_expected:
                break
            yield awaited
        for entry, error in failed.items():
            others = f", nor did {len(failed) - 1:,} more" if len(failed) > 1 else ""
            text = f"{entry.runner.path!r} did not come back{others}: {describe(error)}"
            raise RuntimeError(f"the switch was made, but {text}") from error

    def _follow_holders(self, failed: dict[Entry, BaseException]) -> Steps[None]:
        """Wait for those that the switch has restarted, and note in `failed` who is not back."""
        recalled = self._swap.recalled
        # In start order, since one that fails keeps those after it from starting at all.
        for holder in sorted(recalled, key=lambda runner: runner.node.rank):
            while holder.waves:
                yield holder
            is_due = holder.has_given_up or (holder.is_provided_for and not holder.is_ending)
            if not is_due or not holder.stands_for_entry or holder.is_leaving:
                continue
            try:
                error = yield from until_ready(holder.entry, "reload", recalled[holder])
            except Unavailable:
                self._lifecycle.check_allowed("reload")  # or else it was removed
                continue
            if error is not None:
                failed[holder.entry] = error
                if holder.is_critical:
                    return
        for entry, change in self._swap.revived.items():
            yield from until_done(change)
            # A refused restart, or a member that was down anyway, is not the reload's doing.
            if (
                change.error is not None
                and change.error is entry.runner.run.error
                and not entry.group
            ):
                failed[entry] = change.error
        for last in list(recalled)[-1:]:
            yield from first_step_of(last)
        for holder, old in recalled.items():
            if holder.run is not old and holder.run.error is not None and not holder.is_leaving:
                failed.setdefault(holder.entry, holder.run.error)

    def _too_slow(self, awaited: Runner | Change[None]) -> TimeoutError:
        while isinstance(awaited, Change) and awaited.awaited is not None:
            awaited = awaited.awaited
        what, where = "the reload was not ready", ""
        if self._swap.has_switched:
            what = "the switch was made, but a holder was not back"
        if isinstance(awaited, Runner):
            where = f"; {awaited.path!r} was waiting at {position(awaited.run.tasks)}"
        error = TimeoutError(f"{what} within its timeout of {self.timeout:g}s{where}")
        if not self._swap.has_switched:
            tell = self._lifecycle.record.tell
            tell(None, "error", what, NOT_LOGGED, error=error, role="candidate")
        return error


def _is_idle(entry: Entry) -> bool:
    return entry.change is None or entry.change.is_done
