"""What the manual promises of signals, main services, checks and leaders, amid changes."""

from signal import SIGTERM

import trio_lifecycle as tl

from ..rules import CLOSE
from .actors import PROBE_TIMEOUT
from .records import NEVER, lineage

SAME_SIGNAL_WITHIN = 0.5


def check(stage):
    check_signals(stage)
    for world in stage.worlds:
        check_completion(stage, world)
    for unit in stage.units:
        if unit.part.main:
            check_main(stage, unit)
        if unit.part.kind == "leader":
            check_leader(stage, unit)
    for probe in stage.probes:
        check_probe(stage, probe)
    for attempt in stage.attempts:
        if attempt.call.verb == "readiness":
            check_readiness(attempt)


# Signals


def has_reloadable(parts):
    return any(part.reloadable or has_reloadable(part.inner) for part in parts)


def must_reload(stage, moment):
    """Whether a SIGHUP at this moment means a reload, beyond doubt."""
    ran = (run.unit.part for run in stage.runs if run.began < moment)
    return any(part.reloadable for part in (*stage.case.parts, *ran))


def may_hide_reloadable(stage, moment):
    """Whether a leader has yet to run a service that could turn out to hold a reloadable one."""
    earlier = (line for line in stage.log if line.moment < moment)
    have_led = {line.path for line in earlier if line.event == "lifecycle_running"}
    return any(
        part.kind in ("resource", "subtree", "group")
        for unit in stage.units
        if unit.part.kind == "leader" and unit.path not in have_led
        for part in unit.part.inner
    )


def second_signal(stage):
    """Return the moment from which a signal may have ended the budget."""
    stops = [(n, at) for n, at in stage.signals if n == SIGTERM or not must_reload(stage, at)]
    late = (
        at for n, at in stops if n == SIGTERM and at.time > stops[0][1].time + SAME_SIGNAL_WITHIN
    )
    return next(late, NEVER)


def check_signals(stage):
    top, case = stage.top, stage.case
    may_stop = [at for n, at in stage.signals if n == SIGTERM or not must_reload(stage, at)]
    if top.trigger is tl.Trigger.SIGNAL:
        assert may_stop and may_stop[0] <= top.triggered, "only a signal to stop triggers a stop"
    terms = [at.time for number, at in stage.signals if number == SIGTERM]
    if terms and terms[-1] > terms[0] + SAME_SIGNAL_WITHIN:
        assert top.stopped.time <= terms[-1] + CLOSE, "a second signal ends the budget at once"
    for number, at in stage.signals:
        members = [part for call in case.calls for part in call.members]
        may_reload = has_reloadable([*case.parts, *members]) or may_hide_reloadable(stage, at)
        if number == SIGTERM or not may_reload:
            assert top.triggered.time <= at.time, "a signal stops it"
        elif must_reload(stage, at) and stage.rest and at < stage.rest:
            begun = (line for line in stage.log if (line.event, line.path) == ("reloading", None))
            assert any(line.moment >= at for line in begun), "a SIGHUP leads to a reload"


# Main services


def has_returned(run):
    """Whether its work was done unasked. A host's is when its subtree has completed."""
    return run.finished < NEVER or bool(run.inner and run.inner.trigger is tl.Trigger.COMPLETED)


def check_completion(stage, world):
    if world.host:  # leaving the block of a subtree completes it too
        return
    mains = [u for u in stage.units if u.world is world and u.part.main and not u.is_member]
    if world.trigger is tl.Trigger.COMPLETED:
        assert mains, "only main services complete it"
        for unit in mains:
            errors = (line for line in stage.log if (line.event, line.path) == ("error", unit.path))
            is_over = any(line.moment <= world.triggered for line in errors) or any(
                run.ended <= world.triggered for run in unit.runs
            )
            assert is_over, "it completes once all main services have returned or given up"
    if stage.rest and mains:
        assert any(run.ended > stage.rest for unit in mains for run in unit.runs) or not all(
            unit.runs for unit in mains
        ), "it goes on only for a main service"
    if world.app.report.clean:
        for unit in mains:
            if not unit.part.inner and unit.part.kind != "leader":
                assert any(map(has_returned, unit.runs)), "a clean batch has done all its work"


def check_main(stage, unit):
    calls = [each.call for each in stage.attempts]
    if any(call.verb == "restart" for call in calls) or unit.is_member:
        return
    for run in unit.runs:
        if run.finished < NEVER and not run.is_on_trial and run.sick is NEVER:
            later = [each for each in unit.runs if each.began > run.closed and not each.beside]
            is_spoilt = run.failed < NEVER or any(each.is_on_trial for each in unit.runs)
            assert is_spoilt or not later, "a main service that has returned does not run again"


# Checks


def check_probe(stage, probe):
    run = probe.run
    assert probe.was_on_offer, "a probe gets the current value, and none runs while it is down"
    assert probe.began <= run.unit.world.triggered, "no probe runs from the trigger on"
    assert probe.ended <= stage.unwound, "all that was opened is closed"
    if probe.ended > stage.top.stopped:
        paths = {run.unit.check_path, *(each.unit.path for each in lineage(run.unit.world.host))}
        assert paths.intersection(stage.top.app.report.abandoned), "a probe that lasts is named"
    for other in stage.probes:
        if other.run.unit is run.unit and other.began < probe.began < other.ended:
            # A member that is removed and comes again is another service.
            between = [each for each in stage.log if other.began < each.moment < probe.began]
            is_new = any(e.event == "removed" and e.path == run.unit.path for e in between)
            is_beside = run.unit.part.reloadable or is_new
            assert other.run is not run and is_beside, "one probe at a time"
    if stage.rest and run.sick.time + PROBE_TIMEOUT < stage.rest.time and not run.unit.part.main:
        assert stage.values_at_rest.get(run.unit) is not run, "bad health restarts it"


def check_readiness(attempt):
    assert attempt.outcome in ("returned", "cancelled"), "readiness() raises nothing"
    waited = attempt.ended.time - attempt.began.time
    assert waited <= PROBE_TIMEOUT, "askers get their answer by the timeout"
    if attempt.began > attempt.world.triggered:
        assert not waited, "from the trigger on it answers at once"
    if attempt.result and attempt.result.healthy:
        assert attempt.ended <= attempt.world.triggered, "it is not ready in a shutdown"
        assert not attempt.missing, "it is ready only while each critical service is up"


# Leaders


def check_leader(stage, unit):
    led = [run for run in stage.runs if run.unit.world.lease in unit.leases]
    for run in led:
        lease = run.unit.world.lease
        assert lease.began < run.began, "its services start only with the lock"
        if lease.lost is NEVER:
            assert run.closed <= lease.ended, "the lock is released only after they have ended"
        else:
            assert run.began.time <= lease.lost.time, "nothing starts once the lock is lost"
            ended = min(run.cancelled, run.ended)
            assert ended.time <= lease.lost.time, "a lost lock cancels them at once"
        for other in led:
            world = other.unit.world
            if world.host is run.unit.world.host and world.lease.began < lease.began:
                assert other.closed <= run.began, "it stands by again once they have ended"
    assert all(lease.ended <= stage.unwound for lease in unit.leases), "the lock is released"
    if stage.rest and (run := stage.values_at_rest.get(unit)) and run.ended > stage.rest:
        held = [lease for lease in unit.leases if lease.began < stage.rest < lease.ended]
        assert held, "a leader takes a lock that is free"
