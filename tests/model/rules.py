"""What the manual promises, as rules over a stage's records.

The rules work from what the services themselves saw, and from the graph as it is written.
They share no code with the controller, and take only the manual's diagram from it.
"""

from itertools import pairwise
from math import inf

import pytest
import trio

import trio_lifecycle as tl
from trio_lifecycle import Ending, ServiceState, Trigger
from trio_lifecycle._rules._machine import visible_moves

from .stage import BACKOFF

NEVER = (inf, inf)
CLOSE = 1e-9
MOVES = visible_moves()
# The reasons for a loss that a restart of the host can make good.
UNFINISHED = ("it was down, awaiting a restart", "it is a main service, and", "it is a job, and")


def leaves(error):
    if isinstance(error, BaseExceptionGroup):
        return [leaf for inner in error.exceptions for leaf in leaves(inner)]
    return [] if error is None else [error]


def read_all(channel):
    items = []
    with pytest.raises(trio.EndOfChannel):  # guarantee 9: it is closed, and still readable
        while True:
            items.append(channel.receive_nowait())
    return items


def can_be_made_good(world, name):
    # A host that is not ready is just cancelled, so only its own token tells of the restart.
    report, host = world.app.report, world.host[2]
    is_recalled = host.asked and host.token.cause.trigger is Trigger.RESTART
    may_restart = is_recalled or report.cause.trigger is Trigger.FAILURE
    return may_restart and all(
        loss.why.startswith(UNFINISHED) for loss in report._losses if loss.name == name
    )


def check(stage):
    for world in stage.worlds:
        Judge(world).check()
    check_the_block(stage)


def check_the_block(stage):
    top, raised = stage.top, stage.raised
    report = top.app.report
    if not report.abandoned:
        assert not stage.left_behind, "guarantee 10"
    for world in stage.worlds:
        for book in world.runs, world.callbacks, world.probes:
            assert all(work.ended <= stage.unwound for works in book.values() for work in works)

    # Guarantee 8: the block raises what the report blames, and nothing else.
    optional = [
        failure.error
        for world in stage.worlds
        for failure in world.forwarded
        if failure.service and not world.is_critical[failure.service]
    ]
    blamed = [e for e in report.errors if not any(e is other for other in optional)]
    interrupts = [e for e in leaves(raised) if isinstance(e, KeyboardInterrupt)]
    for error in blamed:
        assert set(leaves(error)) <= set(leaves(raised))
    assert (report.ending is Ending.FAILED) == bool(blamed)
    if blamed == [stage.body_error] and not interrupts:
        assert raised is stage.body_error
    elif blamed:
        assert isinstance(raised, BaseExceptionGroup)
    elif len(leaves(raised)) == len(interrupts) == 1:
        assert raised is interrupts[0]
        assert report.ending is Ending.TERMINATED
    elif not interrupts:
        cancelled = [moment for moment, kind, _ in stage.fired if kind == "cancel"]
        if cancelled:
            assert isinstance(raised, trio.Cancelled), "guarantee 2"
        elif stage.case.body == "run" or stage.body_finished:
            assert raised is None
        else:
            assert isinstance(raised, tl.Interrupted)
        completed = report.cause.trigger is Trigger.COMPLETED
        assert (report.ending is Ending.COMPLETED) == completed
    if stage.body_error is not None:
        assert stage.body_error in leaves(raised)

    # Guarantees 3 and 4: the cause is a trigger that really came first.
    early = {kind for _, kind, too_late in stage.fired if not too_late}
    if "cancel" in early:
        assert report.cause.trigger is not Trigger.COMPLETED
    if early:
        assert top.triggered.time == stage.fired[0][0].time
    assert {
        Trigger.STOP: "stop" in early or stage.case.body == "stop",
        Trigger.PARENT: "cancel" in early,
        Trigger.SIGNAL: "signal" in early or interrupts,
        Trigger.FAILURE: blamed,
        Trigger.COMPLETED: stage.body_finished or any(s.is_main for s in top.scripts),
    }[report.cause.trigger]

    # Guarantee 11: only a second signal shortens the budget.
    signals = [moment.time for moment, kind, _ in stage.fired if kind == "signal"]
    seconds = [time for time in signals if time - signals[0] > 0.5]
    if seconds:
        assert top.stopped.time <= seconds[0] + CLOSE
    else:
        assert top.app.token.deadline == pytest.approx(top.triggered.time + top.timeout)


class Judge:
    def __init__(self, world):
        self.world = world
        self.scripts = world.scripts
        self.report = world.app.report
        self.events = read_all(world.events)
        world.forwarded = read_all(world.failures)
        self.time_of = dict(zip(map(id, world.forwarded), world.failure_times, strict=True))
        world.is_critical = {script.name: script.critical for script in self.scripts}
        self.trigger = world.triggered
        self.budget = world.first_deadline - self.trigger.time
        self.forced = world.app.token.deadline < world.first_deadline - CLOSE
        self.four_fifths = self.trigger.time + 0.8 * self.budget - CLOSE

    def check(self):
        world = self.world
        assert world.stopped.time <= world.app.token.deadline + CLOSE, "guarantee 5"
        assert self.budget <= world.timeout + CLOSE
        assert self.report.duration == pytest.approx(world.stopped.time - self.trigger.time)
        states = [event.state.value for event in self.events if event.service is None]
        assert states in (
            ["starting", "running", "stopping", "stopped"],
            ["starting", "stopping", "stopped"],
        )
        self.was_running = "running" in states
        for index, script in enumerate(self.scripts):
            runs = world.runs[script.name]
            self.check_states(script)
            self.check_starts(index, script, runs)
            self.check_planned_turns(index, runs)
            self.check_restarts(script, runs)
            self.check_tokens(script, runs)
            self.check_callbacks(script, runs)
            self.check_turn(index, script, runs)
            self.check_losses(script, runs)
            self.check_errors(script, runs)
            self.check_leaving(index, script, runs)
            self.check_recovery(script, runs)
        if world.host:
            self.check_subtree(*world.host)

    def failures(self, script):
        return [failure for failure in self.world.forwarded if failure.service == script.name]

    def check_states(self, script):
        events = [event for event in self.events if event.service == script.name]
        for old, new in pairwise([ServiceState.PENDING, *(event.state for event in events)]):
            assert new in MOVES[old], f"the diagram has no move from {old} to {new}"
        for failure in self.failures(script):
            if not failure.will_restart:
                shown = [
                    event.state.value for event in events if event.time <= self.time_of[id(failure)]
                ]
                assert shown[-1] in ("stopping", "failed", "abandoned"), "it has given up"

    def wave(self, index):
        """This service, and all that hold its value, directly or not."""
        found = {index}
        for later in range(index + 1, len(self.scripts)):
            if found.intersection(self.scripts[later].needs):
                found.add(later)
        return found

    def check_planned_turns(self, index, runs):
        """A restart's turn comes at the failure, unless a service of its own wave holds it up."""
        for run in runs:
            if not run.asked or run.asked.step >= self.trigger.step:
                continue
            now = run.asked.time
            failures = [
                (self.time_of[id(failure)], self.wave(i))
                for i, script in enumerate(self.scripts)
                for failure in self.failures(script)
                if self.time_of[id(failure)] <= now
            ]
            if any(time == now and index in wave for time, wave in failures):
                continue
            # A member of two waves takes its turn in the first, and so passes that one's delay on.
            members = {index}
            for _ in failures:
                members = members.union(*(wave for _, wave in failures if wave & members))
            works = [
                work
                for i in members - {index}
                for book in (self.world.runs, self.world.callbacks)
                for work in book[f"s{i}"]
            ]
            assert any(
                work.ended.time == now or work.stopping.time < now < work.ended.time
                for work in works
            ), "a restart waits only for its own wave"

    def check_starts(self, index, script, runs):
        for run in runs:
            assert run.began.step <= self.trigger.step, "nothing launches in a shutdown"
            for i in script.waits_for(index):
                theirs = self.world.runs[f"s{i}"]
                if self.scripts[i].critical and not self.scripts[i].is_main:
                    assert any(r.ready and r.ready <= run.began for r in theirs)
            for name, value in run.got.items():
                current = [r for r in self.world.runs[name] if r.began <= run.began][-1]
                assert value is current or value is None, "it holds the current value"
                assert not (current.error and current.ended < run.began)
        # With nothing going wrong before it, the time of its launch follows from the graph.
        earlier = [self.scripts[i] for i in script.waits_for(index)]
        if all(not self.failures(s) and not s.is_main for s in self.scripts[: index + 1]):
            firsts = [self.world.runs[s.name][:1] for s in earlier]
            due = max((r[0].ready or NEVER if r else NEVER for r in firsts), default=(0, None))[1]
            due = self.events[0].time if due is None else due
            if runs:
                assert runs[0].began.time == due
            else:
                assert due >= self.trigger.time

    def check_restarts(self, script, runs):
        for old, new in pairwise(runs):
            assert old.ended <= new.began, "never while the old run exists"
            if old.error is not None and not isinstance(old.error, tl.Interrupted):
                assert new.began.time >= old.ended.time + BACKOFF - CLOSE
        if not script.needs:
            assert len(runs) <= 1 + (script.restart_limit or 0)
        probes = self.world.probes[script.name]
        assert all(old.ended <= new.began for old, new in pairwise(probes))
        assert all(probe.began.step <= self.trigger.step for probe in probes)
        # A provider is relaunched only once its holders are gone, or out of time.
        for run in runs:
            for provided in filter(None, run.got.values()):
                for name in run.got:
                    for later in self.world.runs[name]:
                        newer = later.began > run.began and provided in self.world.runs[name]
                        if newer and run.ended > later.began and not script.is_main:
                            asked = run.asked or run.cancelled
                            waited = later.began.time - asked.time
                            assert waited >= self.world.timeout - CLOSE or not run.token

    def check_tokens(self, script, runs):
        for run in runs:
            if run.asked and run.asked.step > self.trigger.step:
                assert run.token.cause is self.report.cause, "guarantee 3"
            elif run.asked and run.asked.step < self.trigger.step:
                assert run.token.cause.trigger is Trigger.RESTART
            in_time = run.cancelled and run.cancelled.time < run.began.time + script.start_timeout
            if in_time and run.token:
                assert run.asked and run.asked <= run.cancelled, "guarantee 2"

    def check_callbacks(self, script, runs):
        calls = self.world.callbacks[script.name]
        values = [call.got["value"] for call in calls if call.got["value"]]
        assert len(set(values)) == len(values), "once for each run"
        assert all(value.ready for value in values)
        ready = [run for run in runs if run.ready]
        if script.callback and ready and script.name not in self.report.cut_short:
            assert calls and calls[-1].began >= ready[-1].ready
        if script.kind == "resource" and script.graceful and script.fault is None:
            for call in calls:
                run = call.got["value"]
                assert run.cancelled or run.ended >= call.ended, "it stays open for its callback"

    def waiters(self, index):
        """All that wait for this service, directly or not."""
        found = {index}
        for later in range(index + 1, len(self.scripts)):
            if found & self.scripts[later].waits_for(later):
                found.add(later)
        return [self.scripts[i] for i in found - {index}]

    def last_turn(self, script, run):
        """When its turn came in the shutdown, if the run could tell."""
        if run.token:
            return run.asked if run.token.cause is self.report.cause else None
        # With no token, callback or graceful wait, a turn is nothing but a cancellation.
        if script.graceful or script.callback or not run.cancelled:
            return None
        timed_out = run.cancelled.time == run.began.time + script.start_timeout
        return run.cancelled if run.cancelled.time > self.trigger.time and not timed_out else None

    def check_turn(self, index, script, runs):
        run = runs[-1] if runs else None
        turn = run and self.last_turn(script, run)
        if not turn or self.forced:
            return
        works = [
            work
            for waiter in self.waiters(index)
            for work in self.world.runs[waiter.name] + self.world.callbacks[waiter.name]
        ]
        drains = self.was_running and self.report.cause.trigger is not Trigger.FAILURE
        earliest = self.trigger.time + (self.world.drain_delay if drains else 0)
        assert turn.time >= earliest - CLOSE
        # What was already being stopped for a restart has a budget of its own.
        adopted = any(work.stopping < self.trigger < work.ended for work in works)
        slow_body = self.world.host is None and self.world.stage.case.body == "hang"
        if turn.time < self.four_fifths and not adopted:
            assert all(work.ended <= turn for work in works), "its waiters have ended"
            if not slow_body:
                due = max([earliest, *(work.ended.time for work in works)])
                assert turn.time == pytest.approx(due), "and it is not kept waiting"

        # Guarantee 6, for a service that was ready.
        if not (run.ready and run.ready.step < turn.step and run.ready.time < turn.time):
            return
        if run.ready.time >= run.began.time + script.start_timeout:
            return
        if script.graceful and run.cancelled:
            share = self.budget / 20 / len(self.scripts)
            promised = max(self.four_fifths, turn.time + share)
            assert run.cancelled.time >= min(promised, turn.time + script.stop_timeout) - CLOSE
            assert script.name in self.report.cut_short
            if script.kind != "subtree":  # which sees its cancellation only once it has stopped
                assert run.cancelled.time <= turn.time + script.stop_timeout + CLOSE
                assert run.cancelled.time < self.world.first_deadline or not self.budget

    def check_losses(self, script, runs):
        world, name = self.world, script.name
        works = runs + world.callbacks[name]
        running = any(work.ended > world.stopped for work in works)
        assert (name in self.report.abandoned) == running, "guarantee 7"
        probing = any(work.ended > world.stopped for work in world.probes[name])
        assert (f"{name}-check" in self.report.abandoned) == probing, "guarantee 7"
        if any(call.cancelled and call.ended <= world.stopped for call in world.callbacks[name]):
            assert name in self.report.cut_short
        failures = self.failures(script)
        retried = failures and all(failure.will_restart for failure in failures)
        crashed = runs and runs[-1].error and runs[-1].ended <= self.trigger
        if script.critical and retried and crashed and script.kind != "subtree":
            assert name in self.report.cut_short, "it was down, awaiting a restart"
        # And no false alarm: a well-behaved service is not blamed.
        innocent = not failures and not script.needs and not self.forced and self.budget > 0
        is_dropped = script.kind == "job" and not script.graceful and runs and runs[-1].cancelled
        if is_dropped and not failures and not runs[-1].ready and runs[-1].ended <= world.stopped:
            assert name in self.report.cut_short or script.needs, "a job that is cancelled counts"
        if innocent and not (script.is_main or is_dropped) and name in self.report.cut_short:
            late = max(work.ended.time for work in works)
            timed_out = runs[-1].asked or (works[-1].began if runs[-1].token else self.trigger)
            assert late >= min(self.four_fifths, timed_out.time + script.stop_timeout)

    def check_leaving(self, index, script, runs):
        """A resource is left with an error if a holder of it came to harm, and only then."""
        holders = [self.scripts[i] for i in self.wave(index) - {index}]
        final = [f.error for each in holders for f in self.failures(each) if not f.will_restart]
        lost = {name.split("/")[0] for name in self.report.cut_short}
        has_subtree = any(each.kind == "subtree" for each in holders)
        for run in runs:
            if isinstance(run.given, tl.Interrupted):
                assert has_subtree or any(each.name in lost for each in holders)
            elif run.given is not None and run.ended <= self.world.stopped:
                assert has_subtree or any(run.given is error for error in final)
            if run.left and run.given is None:
                for work in (work for each in holders for work in self.world.runs[each.name]):
                    has_held = any(value is run for value in work.got.values())
                    has_failed = work.ended < run.left and any(work.error is e for e in final)
                    is_in_time = run.asked and work.ended < run.asked
                    assert not (has_held and has_failed and is_in_time), "half of it would commit"

    def check_errors(self, script, runs):
        failures = self.failures(script)
        for work in runs + self.world.callbacks[script.name]:
            error = work.error
            if error is None or work.ended > self.world.stopped or script.kind == "subtree":
                continue
            (failure,) = [failure for failure in failures if failure.error is error]
            if failure.will_restart:
                assert script.restart_limit and work.ended.step <= self.trigger.step
                assert not isinstance(error, KeyboardInterrupt)
            elif not isinstance(error, KeyboardInterrupt):
                assert error in self.report.errors, "guarantee 8"
                assert f"in service {script.name!r}" in error.__notes__
        if script.critical and any(not failure.will_restart for failure in failures):
            assert self.report.ending is not Ending.COMPLETED

    def check_recovery(self, script, runs):
        """A host that came back up answers for nothing that its subtree merely left unfinished."""
        ups = [
            e.time for e in self.events if e.service == script.name and e.state.value == "running"
        ]
        # A holder can get ready with a value that is gone already, and that is not coming back up.
        last_up = ups[-1] if ups and not script.needs else -inf
        inner = [w for w in self.world.stage.worlds if w.host and w.host[2] in runs]
        for path in self.report.cut_short:
            host, _, name = path.partition("/")
            if name and host == script.name:
                assert any(
                    not can_be_made_good(w, name) or w.stopped.time >= last_up
                    for w in inner
                    if name in w.app.report.cut_short
                ), "a restart has made that good"

    def check_subtree(self, outer, script, run):
        assert self.world.stopped.time <= outer.app.token.deadline + CLOSE or run.cancelled
        if self.world.stopped <= outer.stopped:
            for name in self.report.abandoned:
                assert f"{script.name}/{name}" in outer.app.report.abandoned
            is_back = any(r.ready for r in outer.runs[script.name] if r.began > run.began)
            for name in self.report.cut_short:
                if not (is_back and can_be_made_good(self.world, name)):
                    assert f"{script.name}/{name}" in outer.app.report.cut_short
        for later in outer.runs[script.name]:
            if later.began > run.began:
                inside = [w for runs in self.world.runs.values() for w in runs]
                assert all(work.ended <= later.began for work in inside)
