"""What a failure leads to: a restart, or giving up, for the service and for its holders."""

from .._base._errors import first_exit
from .._data._states import Shutdown, Trigger
from .._rules._machine import IN_GOOD_STANDING, Cue, Phase
from .._rules._order import Wave
from ._runner import Runner
from ._stopper import Stopper


def fail(runner: Runner, error: BaseException, stopper: Stopper, *, unhealthy: bool) -> None:
    """Deal with an error of a run or of its callback, a missed start timeout, or bad health."""
    record = runner.runtime.record
    backoff = _decide_restart(runner, error, unhealthy=unhealthy)
    if backoff is None:
        _give_up(runner, error, stopper)
    else:
        runner.cue(Cue.RECALL)
        record.retried(runner.place, error, backoff)
    if not runner.spec.critical:
        runner.open_gate()  # the start waits for an optional service's first attempt only
    if not runner.countdown.is_ending:  # otherwise the shutdown stops them all, in its own order
        _take_down_holders(runner, stopper)


def _decide_restart(runner: Runner, error: BaseException, *, unhealthy: bool) -> float | None:
    """Return the backoff before the restart, or None if there will be no restart."""
    streak = runner.streak
    if streak is None or runner.has_given_up or runner.countdown.is_ending:
        return None
    if not (unhealthy or streak.covers(error)):
        return None
    return streak.grant_restart(runner.runtime.now())


def _give_up(runner: Runner, error: BaseException, stopper: Stopper) -> None:
    runner.runtime.record.gave_up(runner.place, error, critical=runner.spec.critical)
    runner.cue(Cue.GIVE_UP)
    runner.runtime.agenda.append(runner)
    if runner.spec.critical or first_exit(error) is not None:
        stopper.trigger_by_error(runner.name, error)


def _take_down_holders(failed: Runner, stopper: Stopper) -> None:
    """Stop what is left of a failed service, and first all that hold its value, at any depth."""
    affected = {failed: None}
    todo = [failed]
    while todo:
        provider = todo.pop()
        for holder in provider.holders:
            if failed.has_given_up:
                goes_too = _fall_with(holder, provider, failed, stopper)
            else:
                goes_too = _recall(holder)
            if failed.countdown.is_ending:
                return
            if goes_too:
                todo.append(holder)
            if goes_too or holder.waves:
                affected[holder] = None
    reason = f"{failed.name!r} {'gave up' if failed.has_given_up else 'is restarting'}"
    wave = Wave(affected, Shutdown(Trigger.RESTART, reason), for_good=False)
    wave.open()
    for runner in affected:
        # One that is in a wave already gets its turn there, and this wave only waits for it.
        runner.waves += (wave,)
    failed.runtime.agenda += affected


def _recall(holder: Runner) -> bool:
    # One that is not in good standing is down already, and so are its own holders.
    if holder.phase not in IN_GOOD_STANDING or _is_finished_main(holder):
        return False
    holder.cue(Cue.RECALL)
    return True


def _fall_with(holder: Runner, provider: Runner, failed: Runner, stopper: Stopper) -> bool:
    if holder.has_given_up or _is_finished_main(holder):
        return False
    if holder.phase is Phase.FINISHED and not holder.holders:
        return False  # a job whose work is done, and whose result nobody uses
    error = RuntimeError(f"{holder.name!r} needs {provider.name!r}, which gave up")
    error.__cause__ = failed.place.last_error
    _give_up(holder, error, stopper)
    if not holder.spec.critical:
        holder.open_gate()
    return True


def _is_finished_main(runner: Runner) -> bool:
    return runner.phase is Phase.FINISHED and runner.spec.main
