"""Setting off planned stops: who goes down with whom, and in what order."""

from collections.abc import Collection, Iterable

from .._data._states import Shutdown
from .._rules._machine import IN_GOOD_STANDING, Cue, Phase
from .._rules._order import StartGate, Wave
from ._runner import Runner


def recall_holders(holders: Iterable[Runner], affected: dict[Runner, None]) -> None:
    """Mark these holders for a restart, and theirs at any depth. Add all to `affected`."""
    todo = list(holders)
    while todo:
        holder = todo.pop()
        # One that is not in good standing is down already, and so are its own holders.
        if holder.phase in IN_GOOD_STANDING and not (holder.is_leaving or is_finished_main(holder)):
            holder.cue(Cue.RECALL)
            todo += holder.holders
        elif not (holder.waves or holder.is_leaving):
            continue
        affected[holder] = None


def is_finished_main(runner: Runner) -> bool:
    return runner.phase is Phase.FINISHED and runner.spec.main


def stop_for_now(affected: Collection[Runner], cause: Shutdown) -> None:
    """Give these runners their turns, in order. They must all be of one lifecycle."""
    wave = Wave(affected, cause, for_good=False)
    wave.open()
    for runner in affected:
        # One that is in a wave already gets its turn there, and this wave only waits for it.
        runner.waves += (wave,)
        runner.runtime.agenda.append(runner)


def restart_apart(affected: Collection[Runner], cause: Shutdown) -> None:
    """Like `stop_for_now`, but they then wait only for each other, and for no unrelated restart."""
    gate: StartGate[Runner] = StartGate()
    for runner in affected:
        if runner.is_current and runner.run.started_at is not None:
            runner.place.gates += (gate,)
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
    leaving = [runner for runner in leaving if not _is_shut_down(runner)]
    wave = Wave({*leaving, *first}, cause, for_good=True)
    wave.open()
    for runner in leaving:
        runner.is_leaving = True
        runner.stop_checks()
        runner.waves = (wave, *runner.waves)
        runner.runtime.agenda.append(runner)
    for runner in first:
        if wave not in runner.waves:
            runner.waves += (wave,)


def _is_shut_down(runner: Runner) -> bool:
    wave = runner.countdown.wave
    return wave is not None and runner not in wave.left
