"""What a failure leads to: a restart, or giving up, for the service and for its holders."""

from itertools import islice
from typing import Any

from .._base._errors import describe, first_exit, is_a
from .._data._loss import Kind
from .._data._states import Shutdown, Trigger
from .._rules._machine import Cue, Phase
from .._rules._reachable import reachable
from ._changes import Change, watch
from ._runner import Runner
from ._stopper import Stopper
from ._waves import is_finished_main, recall_holders, stop_for_now


def fail(runner: Runner, error: BaseException, stopper: Stopper, *, unhealthy: bool) -> None:
    """Deal with an error of a run or of its callback, a missed start timeout, or bad health."""
    backoff = _decide_restart(runner, error, unhealthy=unhealthy)
    if runner.run.error is None:
        runner.run.error = error
    if backoff is None:
        give_up(runner, error, stopper)
    else:
        runner.cue(Cue.RECALL)
        runner.runtime.record.retried(runner.place, error, backoff)
    if not runner.spec.critical:
        runner.open_gate()  # the start waits for an optional service's first attempt only
    # In any other case a shutdown, or a change, is about to stop them all in its own order.
    if runner.is_current and not runner.is_ending:
        _take_down_holders(runner, stopper)


def _decide_restart(runner: Runner, error: BaseException, *, unhealthy: bool) -> float | None:
    """Return the backoff before the restart, or None if there will be no restart."""
    streak = runner.streak
    if streak is None or runner.has_given_up:
        return None
    if runner.is_ending and not runner.retries_to_the_end():
        return None
    if not (unhealthy or streak.covers(error)):
        return None
    return streak.grant_restart(runner.runtime.now())


def give_up(runner: Runner, error: BaseException, stopper: Stopper) -> None:
    record = runner.runtime.record
    leaving = first_exit(error)
    if runner.aside is not None and not runner.is_current:
        if leaving is None or is_a(leaving, SystemExit):
            leaving = None  # a bad settings file must not end the program, however it says so
            record.failed_on_trial(runner.name, error, runner.aside)
        else:
            record.gave_up(runner.place, error, critical=False)
    else:
        record.gave_up(runner.place, error, critical=runner.is_critical, aside=runner.aside)
    _count_losses(runner, error, leaving)
    runner.cue(Cue.GIVE_UP)
    runner.runtime.agenda.append(runner)
    if runner.is_critical or leaving is not None:
        stopper.trigger_by_error(runner.name, error)


def _count_losses(runner: Runner, error: BaseException, leaving: BaseException | None) -> None:
    """See that no work that this error has ended can pass for done."""
    runner.pass_to_providers(error)
    if not runner.is_current:
        return
    if not runner.is_critical and leaving is None:
        _tell_hosts(runner, error)
    is_batch = runner.spec.main and not runner.is_member and not runner.has_given_up
    if leaving is None:
        if is_batch and not runner.is_critical:
            runner.cut_short(f"it is a main service, and failed: {describe(error)}")
    elif runner.spec.graceful and (runner.is_ending or runner.run.turn is not None):
        runner.cut_short(f"{describe(leaving)} ended it before it had finished its stop")
    elif is_batch and runner.is_batch and not is_a(leaving, SystemExit):
        runner.cut_short("it is a main service, and Ctrl-C ended it", kind=Kind.INTERRUPTED)


def _tell_hosts(runner: Runner, error: BaseException) -> None:
    """They will not fail with it, but may have handed it the values that they hold."""
    for host in islice(runner.lineage(), 1, None):
        host.pass_to_providers(error)
        # The caller of a change is told of its own errors, and that of abandoned work is too late.
        if runner.aside is None and not runner.runtime.record.closed:
            host.runtime.record.tally.add_error(error)


def _take_down_holders(failed: Runner, stopper: Stopper) -> None:
    """Stop what is left of a failed service, and first all that hold its value, at any depth."""
    affected = {failed: None}
    if not failed.has_given_up:
        recall_holders(failed.holders, affected)
        stop_for_now(affected, Shutdown(Trigger.RESTART, f"{failed.name!r} is restarting"))
        return
    todo = [failed]
    while todo:
        provider = todo.pop()
        for holder in provider.holders:
            if _falls_too(holder):
                error = provider_gave_up(holder.name, provider)
                error.__cause__ = failed.place.last_error
                give_up(holder, error, stopper)
                if failed.countdown.is_ending:
                    return
                holder.open_gate()
                todo.append(holder)
            elif not holder.waves:
                continue
            affected[holder] = None
    stop_for_now(affected, Shutdown(Trigger.RESTART, f"{failed.name!r} gave up"))


def _falls_too(holder: Runner) -> bool:
    if holder.has_given_up or holder.is_leaving or is_finished_main(holder):
        return False
    # A job whose work is done, and whose result nobody uses, is left in peace.
    return holder.phase is not Phase.FINISHED or bool(holder.holders) or holder.place.is_live


def fall_if_stranded(holder: Runner, stopper: Stopper) -> None:
    """Fail a job that was left in peace when a provider gave up, and is now due to run again."""
    for provider in _fallen_providers(holder):
        if (revival := _revival_of(provider)) is not None:
            watch(revival, holder)  # it may yet be refused
            continue
        give_up(holder, provider_gave_up(holder.name, provider), stopper)
        if not holder.is_ending:
            _take_down_holders(holder, stopper)
        return


def _revival_of(fallen: Runner) -> Change[Any] | None:
    """Return a change under way that may start it again, directly or through what it fell with."""
    for runner in reachable([fallen], _fallen_providers):
        change: Change[Any] | None = runner.place.change
        if change is not None and not change.is_done:
            return change
    return None


def _fallen_providers(runner: Runner) -> list[Runner]:
    return [provider for provider in runner.providers.values() if provider.has_given_up]


def provider_gave_up(name: str, provider: Runner) -> RuntimeError:
    error = RuntimeError(f"{name!r} needs {provider.name!r}, which gave up")
    error.__cause__ = provider.place.last_error
    return error
