"""What the manual promises of a master, judged from what its workers and its operator saw."""

import signal

from .cases import BEFORE_RUNNING
from .workers import USUAL_PORT


def check(stage):
    for rule in RULES:
        rule(stage)


def is_deployed(attempt):
    return attempt.verb == "reload" and attempt.result["text"].startswith("deployed")


def is_scaled(attempt):
    return attempt.verb == "scale" and attempt.result["text"].startswith("scaled")


def of_release(stage, release):
    return [worker for worker in stage.workers if worker.release == release]


def every_command_gets_a_true_outcome(stage):
    assert all(attempt.result for attempt in stage.attempts), "every command is answered"
    for attempt in stage.attempts:
        result, new = attempt.result, of_release(stage, attempt.release)
        if is_deployed(attempt):
            assert attempt.release > attempt.releases_before, "the code is that of the request"
            assert {each.release for each in attempt.alive} <= {attempt.release}, "the old are gone"
            assert any(each.has_run and each.was_in_service for each in new)
        elif attempt.verb == "reload" and result["text"] != "the master is stopping":
            assert not result["ok"]
            assert not set(new) & set(attempt.alive), "the new workers are gone"
            assert any(each.script.fault for each in new), "a sound release is not refused"
        elif attempt.verb == "reload":
            assert attempt.was_stopping and not result["ok"]
        elif is_scaled(attempt):
            assert all(each.number < attempt.workers for each in attempt.alive)
        elif attempt.verb == "scale":
            assert attempt.was_stopping or any(each.script.fault for each in stage.workers)
        elif attempt.verb == "stop":
            assert not attempt.alive
            assert result["ok"] == (stage.status == 0)


def a_release_that_fails_on_probation_is_not_deployed(stage):
    for attempt in filter(is_deployed, stage.attempts):
        first = {each.number: each for each in reversed(of_release(stage, attempt.release))}
        # Those that a later change of scale has launched were never on probation.
        for worker in (each for each in first.values() if each.number == 0):
            script = worker.script
            assert script.fault not in BEFORE_RUNNING
            if script.fault in ("fails", "dies", "blocks", "is unready", "stops itself"):
                assert script.fault_time >= stage.case.probation, f"{worker} has passed"


def one_release_is_in_service(stage):
    for look in stage.looks:
        serving = {worker.release for worker, is_serving, _ in look if is_serving}
        assert len(serving) <= 1, "never two at once"


def no_worker_stands_idle_while_clients_wait(stage):
    for look in stage.looks:
        if not any(is_serving or worker.script.fault == "blocks" for worker, is_serving, _ in look):
            # Only those of a deploy that is still starting may, so they are the newest.
            idle = {worker.release for worker, _, could_serve in look if could_serve}
            for release in idle:
                is_starting = any(w.release == release and not could for w, _, could in look)
                assert release > 1 and is_starting, f"release {release} could have served"


def at_the_end_one_release_is_wholly_in_service(stage):
    if stage.was_stopped_by_a_call:
        return
    assert stage.at_rest, "it comes to rest"
    release = max((each.release for each in stage.outcomes if is_deployed(each)), default=1)
    counts = [stage.case.workers, *(each.workers for each in stage.outcomes if is_scaled(each))]
    found = sorted((worker.release, worker.number) for worker in stage.at_rest)
    assert found == [(release, number) for number in range(counts[-1])]


def no_address_is_unbound_while_it_is_wanted(stage):
    assert stage.closed_under == []
    # Only a master that is about to exit may let go of the one that all workers use.
    assert stage.bindings.count(USUAL_PORT) <= 1 or stage.was_stopped_by_a_call
    assert not stage.bound and not stage.left_alive, "nothing is left behind"


def every_loss_reaches_a_status(stage):
    losers = [worker for worker in stage.workers if worker.has_lost]
    assert stage.status == 1 or not losers, f"{losers} have lost work"
    assert stage.status == 0 or losers or any(each.script.fault for each in stage.workers)
    for attempt in (each for each in stage.attempts if is_deployed(each) or is_scaled(each)):
        told = attempt.result["text"]
        assert attempt.result["ok"] == (", but " not in told)
        # Of one that is killed in its stop, the master cannot know that it had nothing to lose.
        # Nor of one that fails while it is out of service, and so may be giving up a lock.
        is_in_doubt = any(
            each.status == -signal.SIGKILL or (each.script.fault == "fails" and not each.is_put_in)
            for each in stage.workers
        )
        assert attempt.result["ok"] or losers or is_in_doubt, "it tells of no loss that was not"
    for worker in (each for each in losers if each.script.loses and not each.script.fault):
        if worker.told == "replaced" and worker.status == 1 and not stage.was_stopped_by_a_call:
            told = " ".join(each.result.get("text", "") for each in stage.attempts)
            assert f"process {worker.pid} " in told, "it is in the result of what stopped it"


def no_worker_is_misjudged(stage):
    for worker in stage.workers:
        if stage.stop_signals < 2:
            assert worker.signals.count(signal.SIGTERM) <= 1, "one request never counts as two"
            assert worker.script.fault or set(worker.signals) <= {signal.SIGTERM}, worker


RULES = [
    every_command_gets_a_true_outcome,
    a_release_that_fails_on_probation_is_not_deployed,
    one_release_is_in_service,
    no_worker_stands_idle_while_clients_wait,
    at_the_end_one_release_is_wholly_in_service,
    no_address_is_unbound_while_it_is_wanted,
    every_loss_reaches_a_status,
    no_worker_is_misjudged,
]
