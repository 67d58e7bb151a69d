"""A reload: a new run for each reloadable service, all or nothing."""

import logging
from collections.abc import Mapping
from itertools import groupby
from math import inf

from .._base._errors import add_note, describe, is_a
from .._base._stacks import position
from .._base._text import one_line
from .._data._unavailable import Unavailable
from .._rules._machine import Phase
from .._runtime._runtime import Runtime
from ._changes import Change, Steps
from ._place import Place
from ._restart import restart, until_ready
from ._run import Run
from ._runner import Runner
from ._supervisor import Supervisor
from ._trial import Trial
from ._waves import is_finished_main

TIMEOUT = 60.0


class Reloader:
    """Runs one reload at a time. Calls made during one share one more after it."""

    def __init__(self, supervisor: Supervisor) -> None:
        self._supervisor = supervisor
        self._latest: _Reload | None = None

    def request(self, timeout: float) -> Change[None]:
        self._supervisor.changes.check_allowed("reload")
        if self._latest is None or self._latest.has_begun:
            self._latest = _Reload(self._supervisor, timeout, self._latest)
        return self._latest.change


class _Reload:
    def __init__(self, supervisor: Supervisor, timeout: float, earlier: "_Reload | None") -> None:
        self._supervisor = supervisor
        self._runtime = supervisor.runtime
        self._timeout = timeout
        self._earlier = earlier
        self._deadline = inf
        self.has_begun = self._has_switched = False
        self._subtrees: dict[Runtime, None] = {}
        self._passed_over: list[Place[Runner]] = []
        self.change = supervisor.changes.begin("reload", self._steps())
        self.change.runtimes = self._subtrees

    def _steps(self) -> Steps[None]:
        while self._earlier and not self._earlier.change.is_done:
            yield self._earlier.change
        self.has_begun, self._earlier = True, None
        self._supervisor.changes.check_allowed("reload")
        record, began = self._runtime.record, self._runtime.now()
        self._deadline = began + self._timeout
        self._runtime.alarms.set(self.change, self._deadline)
        record.log_lifecycle(logging.INFO, "reloading", "is reloading")
        self._tell(True, None)
        failure = None
        try:
            yield from self._reload()
        except Exception as error:
            # A shutdown may keep us from seeing the end, but the new runs have taken over.
            failure = None if self._has_switched and is_a(error, Unavailable) else error
            if failure is None:
                add_note(error, "the switch to the new runs was made")
            raise
        finally:
            self._runtime.alarms.clear(self.change)
            if self._has_switched:
                took = self._runtime.now() - began
                record.log_lifecycle(logging.INFO, "reloaded", f"has reloaded, in {took:.3g}s")
            if failure is not None:
                why = one_line(describe(failure))
                if self._has_switched:
                    record.log_lifecycle(logging.ERROR, "holder_failed", f"is not whole: {why}")
                else:
                    text = f"could not reload, and nothing has changed: {why}"
                    record.log_lifecycle(logging.ERROR, "reload_failed", text)
            self._tell(False, failure)

    def _tell(self, is_beginning: bool, error: BaseException | None) -> None:
        for listener in list(self._runtime.reload_listeners):
            listener(is_beginning, error)

    def _reload(self) -> Steps[None]:
        trial = Trial(self.change, "a reload", self._wake)
        try:
            for awaited in self._try_all(trial):
                if self._runtime.now() >= self._deadline:
                    raise self._too_slow(awaited)
                yield awaited
                trial.raise_error()
            self._supervisor.changes.check_allowed("reload")
        except Exception as error:
            trial.discard()
            try:
                if not self._supervisor.countdown.is_ending:
                    yield from trial.until_stopped()
            except Unavailable:
                pass  # the first error says more
            raise error from error.__cause__
        trial.switch()
        self._has_switched = True
        self._recalled_runs = {holder.run for holder in trial.recalled}
        again = {place: self._catch_up(place) for place in self._passed_over}
        yield from trial.until_stopped()
        failed: dict[Place[Runner], BaseException] = {}
        for awaited in self._until_back(trial.recalled, trial.revived | again, failed):
            if self._runtime.now() >= self._deadline:
                raise self._too_slow(awaited)
            if failed and self._supervisor.countdown.is_ending:
                break
            yield awaited
        for place, cause in failed.items():
            name = place.runner.runtime.record.path(place.name)
            others = f", nor did {len(failed) - 1:,} more" if len(failed) > 1 else ""
            raise RuntimeError(
                f"the switch was made, but {name!r} did not come back{others}: {describe(cause)}"
            ) from cause

    def _wake(self) -> None:
        # By an alarm, since the error may be in a subtree, whose agenda is not ours.
        self._runtime.alarms.set(self.change, self._runtime.now())

    def _try_all(self, trial: Trial) -> Steps[None]:
        yield from self._try(trial, self._supervisor)
        yield from trial.until_up()

    def _try(self, trial: Trial, supervisor: Supervisor) -> Steps[None]:
        concerned = [
            each for each in supervisor.services if each.spec.reloadable or each.run.subtrees
        ]
        concerned.sort(key=_rank)
        for _, same_rank in groupby(concerned, _rank):
            places, started = [runner.place for runner in same_rank], []
            for place in places:
                if place.runner.spec.reloadable:
                    yield from self._until_free(place)
                    old = place.runner
                    # A finished job stays up though a provider has given up, but cannot run again.
                    can_run = old.is_up and old.is_provided_for
                    if can_run and not (old.is_ending or is_finished_main(old)):
                        started.append(trial.add(place, old.spec, old.node))
                    else:
                        self._passed_over.append(place)
            yield from trial.until_up(started)
            for place in places:
                for subtree in () if place.runner.spec.reloadable else place.runner.parts:
                    self._subtrees[subtree.runtime] = None
                    yield from self._try(trial, subtree)

    def _until_free(self, place: Place[Runner]) -> Steps[None]:
        while (place.change is not None and not place.change.is_done) or place.others:
            yield place.others[0] if place.others else place.change

    def _catch_up(self, place: Place[Runner]) -> Change[None] | None:
        """Restart a reloadable service that was not up for the trial, unless it is down anyway."""
        runner = place.runner
        is_behind = runner.phase is Phase.STARTING or (runner.is_up and not runner.spec.main)
        if runner.is_ending or not (is_behind or runner.has_given_up):
            return None
        return restart(runner.overseer.changes, place, only_if_failed=runner.has_given_up)

    def _until_back(
        self,
        holders: list[Runner],
        restarts: Mapping[Place[Runner], Change[None] | None],
        failed: dict[Place[Runner], BaseException],
    ) -> Steps[None]:
        """Wait for those that the switch has restarted, and note in `failed` who is not back."""
        runs: dict[Runner, Run] = {}
        # In start order, since one that fails keeps those after it from starting at all.
        for holder in sorted(holders, key=_rank):
            while holder.waves:
                yield holder
            old = holder.run if holder.phase is Phase.DOWN else None
            if old is not None and old.error is not None and old not in self._recalled_runs:
                failed[holder.place] = old.error  # its new run has come and gone already
            elif holder.is_current and holder.is_provided_for and not holder.is_leaving:
                if holder.is_ending and not holder.has_given_up:
                    continue
                try:
                    error = yield from until_ready(holder.place, "reload", old)
                except Unavailable:
                    self._supervisor.changes.check_allowed("reload")  # or else it was removed
                    continue
                if error is None:
                    runs[holder] = holder.run
                else:
                    failed[holder.place] = error
            if holder.place in failed and holder.is_critical:
                return
        for place, change in restarts.items():
            while change is not None and not change.is_done:
                yield change
            # A refused restart, or a member that was down anyway, is not the reload's doing.
            error = place.runner.run.error
            if (
                change is not None
                and error is not None
                and change.error is error
                and not place.group
            ):
                failed[place] = error
        if runs and not self._supervisor.countdown.is_ending:
            yield from self._supervisor.changes.one_step(next(iter(runs)))
        failed.update(
            {each.place: run.error for each, run in runs.items() if run.error is not None}
        )

    def _too_slow(self, awaited: Runner | Change[None]) -> TimeoutError:
        while isinstance(awaited, Change) and awaited.awaited is not None:
            awaited = awaited.awaited
        where = ""
        if isinstance(awaited, Runner):
            path = awaited.runtime.record.path(awaited.name)
            where = f"; {path!r} was waiting at {position(awaited.tasks)}"
        what = "the reload was not ready"
        if self._has_switched:
            what = "the switch was made, but a holder was not back"
        return TimeoutError(f"{what} within its timeout of {self._timeout:g}s{where}")


def _rank(runner: Runner) -> int:
    return runner.node.rank
