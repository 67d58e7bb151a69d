"""A restart that somebody has asked for."""

import logging
from typing import Any

from .._data._states import Shutdown, Trigger
from .._data._unavailable import Unavailable
from .._rules._machine import Cue, Phase
from ._changes import Change, Changes, Steps
from ._failures import provider_gave_up
from ._place import Place
from ._run import Run
from ._runner import Runner
from ._waves import recall_holders, restart_apart

_STEPS_FOR_A_HOLDER = 6
_CAME_UP = Phase.RUNNING, Phase.FINISHING, Phase.FINISHED


def restart(
    changes: Changes, place: Place[Runner], *, only_if_failed: bool = False
) -> Change[None]:
    """Queue a restart behind the other changes to this service."""
    what = f"restart {place.name!r}"
    steps = _restart(changes, what, place, place.change, only_if_failed)
    place.change = change = changes.begin(what, steps)
    return change


def wait_in_queue(place: Place[Runner], earlier: Change[Any] | None) -> Steps[None]:
    """Wait for an earlier change to this service, and for any run of it beside the current one."""
    while earlier is not None and not earlier.is_done:
        yield earlier
    while place.others:
        yield place.others[0]


def until_ready(place: Place[Runner], what: str, old: Run | None) -> Steps[BaseException | None]:
    """Wait for the outcome of the first run after `old`. Return its error, if it fails."""
    while True:
        runner = place.runner
        run = runner.run
        if runner.has_given_up:
            return place.last_error
        if run is not old and run.error is not None:
            return run.error
        # A run that announces itself after it was recalled or told to stop never comes up.
        has_come_up = run is not old and runner.phase in _CAME_UP
        if has_come_up or (runner.is_up and not runner.waves):
            return None
        refuse_if_removed(runner, what)
        yield runner


def refuse_if_removed(runner: Runner, what: str) -> None:
    if runner.is_leaving:
        raise Unavailable(f"cannot {what}: it has been removed")


def _restart(
    changes: Changes,
    what: str,
    place: Place[Runner],
    earlier: Change[Any] | None,
    only_if_failed: bool,
) -> Steps[None]:
    yield from wait_in_queue(place, earlier)
    del earlier  # or each change would keep all those before it alive
    while place.runner.has_given_up and place.runner.phase is not Phase.FAILED:
        yield place.runner
    runner = place.runner
    changes.check_allowed(what)
    refuse_if_removed(runner, what)
    if only_if_failed and not runner.has_given_up:
        return
    for provider in runner.providers.values():
        if provider.has_given_up:
            refusal = provider_gave_up(place.name, provider)
            refusal.add_note(f"restart {provider.name!r} instead, which restarts its holders too")
            raise refusal
    runner.runtime.record.log_service(
        logging.INFO, place.name, "restart_requested", "is to restart"
    )
    old = None if runner.phase is Phase.PENDING else runner.run
    holders = _take_down(changes, runner)
    if (failure := (yield from until_ready(place, what, old))) is not None:
        raise failure
    for holder, run in holders.items():
        if holder.place.group is place:  # a group is only as ready as its members
            try:
                error = yield from until_ready(holder.place, what, run)
                failure = error if failure is None else failure
            except Unavailable:
                changes.check_allowed(what)  # or else that member has been removed
        elif not (yield from _comes_up_at_once(changes, holder)):
            break
    if failure is not None:
        raise failure


def _comes_up_at_once(changes: Changes, holder: Runner) -> Steps[bool]:
    """Give a holder a few steps, but no time, so that the caller finds it up if it can be."""
    for _ in range(_STEPS_FOR_A_HOLDER):
        if not (holder.is_spawned or holder.phase is Phase.STARTING):
            return True
        changes.runtime.alarms.set(changes, changes.runtime.now())
        yield holder
    return False


def _take_down(changes: Changes, runner: Runner) -> dict[Runner, Run]:
    """Return the holders that go down with it, in start order, with their old runs."""
    if (streak := runner.streak) is not None:
        streak.backoff = None
        if runner.has_given_up:
            streak.forget()
    if runner.spec.main:
        runner.overseer.count_in(runner.place)
    runner.cue(Cue.REVIVE if runner.has_given_up else Cue.RECALL)
    affected = {runner: None}
    recall_holders(runner.holders, affected)
    restart_apart(affected, Shutdown(Trigger.RESTART, f"{runner.name!r} is restarting"))
    revive_holders(changes, affected)
    holders = (each for each in affected if each is not runner and not each.is_leaving)
    return {each: each.run for each in sorted(holders, key=lambda each: each.node.rank)}


def revive_holders(
    changes: Changes, providers: dict[Runner, None]
) -> dict[Place[Runner], Change[None]]:
    """Try again those holders that have given up, since a new value may be what they lacked."""
    fallen = {h.place: None for each in providers for h in each.holders if h.has_given_up}
    return {place: restart(changes, place, only_if_failed=True) for place in fallen}
