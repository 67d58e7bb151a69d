"""A restart that somebody has asked for, and the planned stops that all changes set off."""

from collections.abc import Collection
from typing import Any

from ..._base._arguments import did_you_mean
from ..._data._service import Service
from ..._data._states import Shutdown, Trigger
from ..._data._unavailable import Unavailable
from ..._rules._machine import Cue, LastTurn, Phase
from ..._rules._order import StartGate, Wave
from .._entry import Entry
from .._failure import failed_providers, provider_gave_up, recall_holders, stop_for_now
from .._lifecycle import Lifecycle
from .._run import Run
from .._runner import Runner
from ._change import Change, Steps, until_done

_CAME_UP = Phase.RUNNING, Phase.FINISHING, Phase.FINISHED


def find(root: Lifecycle, service: Service[Any] | str) -> Entry:
    """Find a service by its object or its path, in a lifecycle or its subtrees."""
    if not isinstance(service, (Service, str)):
        raise TypeError(f'name a service by its object, or as in "group/member", not {service!r}')
    name = service if isinstance(service, str) else service.name

    def look_in(prefix: str, lifecycle: Lifecycle) -> Entry | None:
        if isinstance(service, Service):
            return lifecycle.listing.find(service)
        return lifecycle.entries.get(name[len(prefix) :]) if name.startswith(prefix) else None

    # The tree is walked only if need be, since that visits every service.
    if entry := look_in("", root) or next(filter(None, (look_in(*e) for e in root.tree())), None):
        return entry
    if isinstance(service, Service):
        raise LookupError(f"{name!r} is not one of this lifecycle's services")
    known = [prefix + each for prefix, lifecycle in root.tree() for each in lifecycle.entries]
    raise LookupError(f"there is no service {name!r}{did_you_mean(name, known)}")


def restart(
    entry: Entry, *, only_if_failed: bool = False, is_by_name: bool = False
) -> Change[None]:
    """Queue a restart behind the other changes to this service."""
    what = f"restart {entry.name!r}"
    steps = _restart(what, entry, entry.change, only_if_failed, is_by_name)
    entry.change = change = Change(entry.runner.lifecycle, what, steps)
    return change


def _restart(
    what: str, entry: Entry, earlier: Change[Any] | None, only_if_failed: bool, is_by_name: bool
) -> Steps[None]:
    yield from wait_in_queue(entry, earlier)
    del earlier  # or each change would keep all those before it alive
    while entry.runner.has_given_up and entry.runner.machine.phase is not Phase.FAILED:
        yield entry.runner
    runner, lifecycle = entry.runner, entry.runner.lifecycle
    refuse_if_removed(runner, what)
    if only_if_failed and not runner.has_given_up:
        return
    for provider in failed_providers(runner):
        refusal = provider_gave_up(entry.name, provider)
        refusal.add_note(f"restart {provider.name!r} instead, which restarts its holders too")
        raise refusal
    runner.tell("restart_requested", "is to restart")
    runner.run.is_next_requested |= is_by_name
    old = None if runner.machine.phase is Phase.PENDING else runner.run
    holders = _begin_restart(runner)
    if (failure := (yield from until_ready(entry, what, old))) is not None:
        raise failure
    for holder, run in holders.items():
        if holder.entry.group is entry:  # a group is only as ready as its members
            try:
                error = yield from until_ready(holder.entry, what, run)
                failure = error if failure is None else failure
            except Unavailable:
                lifecycle.check_allowed(what)  # or else that member has been removed
        # The caller finds a holder up if that takes nothing but its launch.
        while holder.is_spawned:
            yield holder
    if failure is not None:
        raise failure


def _begin_restart(runner: Runner) -> dict[Runner, Run]:
    """Cut its backoff short, revive what has given up, and take it down with its holders.

    Return those holders, in start order, with their old runs.
    """
    if (streak := runner.streak) is not None:
        streak.backoff = None
        if runner.has_given_up:
            streak.forget()
    if runner.spec.main:
        runner.lifecycle.count_in(runner.entry)
    runner.cue(Cue.REVIVE if runner.has_given_up else Cue.RECALL)
    affected = {runner: None}
    recall_holders(runner.holders, affected)
    restart_apart(affected, Shutdown(Trigger.RESTART, f"{runner.name!r} is restarting"))
    revive_holders(affected)
    holders = (each for each in affected if each is not runner and not each.is_leaving)
    return {each: each.run for each in sorted(holders, key=lambda each: each.node.rank)}


def revive_holders(providers: Collection[Runner]) -> dict[Entry, Change[None]]:
    """Try again those holders that have given up, since a new value may be what they lacked."""
    failed = {h.entry: None for each in providers for h in each.holders if h.has_given_up}
    return {entry: restart(entry, only_if_failed=True) for entry in failed}


def wait_in_queue(entry: Entry, earlier: Change[Any] | None) -> Steps[None]:
    """Wait for an earlier change to this service, and for any run of it beside the current one."""
    yield from until_done(earlier)
    while entry.others:
        yield entry.others[0]


def until_ready(entry: Entry, what: str, old: Run | None) -> Steps[BaseException | None]:
    """Wait for the outcome of the first run after `old`. Return its error, if it fails."""
    while True:
        runner, run = entry.runner, entry.runner.run
        if runner.has_given_up:
            return entry.last_error
        if run is not old and run.error is not None:
            return run.error
        # A run that announces itself after it was recalled or told to stop never comes up.
        has_come_up = run is not old and runner.machine.phase in _CAME_UP
        if has_come_up or (runner.is_up and not runner.waves):
            return None
        if runner.is_leaving:
            refuse_if_removed(runner, what)
        yield runner


def refuse_if_removed(runner: Runner, what: str) -> None:
    runner.lifecycle.check_allowed(what)
    if runner.is_leaving:
        raise Unavailable(f"cannot {what}: it has been removed")


def restart_apart(affected: Collection[Runner], cause: Shutdown) -> None:
    """Like `stop_for_now`, but they then wait only for each other, and for no unrelated restart."""
    gate: StartGate[Runner] = StartGate()
    for runner in affected:
        if runner.stands_for_entry and runner.run.started_at is not None:
            runner.entry.gates += (gate,)
            if runner.spec.critical:
                gate.close(runner.node)
    stop_for_now(affected, cause)


def stop_for_good(
    leaving: Collection[Runner], cause: Shutdown, first: Collection[Runner] = ()
) -> None:
    """Give these runners their last turns, in order, and then drop them.

    The order also takes in `first`, who are being stopped already.
    """
    # A reload can outlast a subtree. A runner that has had its turn there will never take another.
    leaving = [runner for runner in leaving if runner.machine.last_turn is not LastTurn.OVER]
    wave = Wave({*leaving, *first}, cause, is_last=True)
    wave.open()
    for runner in leaving:
        runner.machine.leave()
        runner.stop_checks()
        runner.waves = (wave, *runner.waves)
        runner.wake()
    for runner in first:
        if wave not in runner.waves:
            runner.waves += (wave,)
