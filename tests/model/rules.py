"""What the manual promises, as rules over a stage's records.

The rules work from what the services themselves saw, and from the graph as it is written.
They share no code with the controller.
"""

from itertools import pairwise
from math import inf

import pytest
import trio

import trio_lifecycle as tl
from trio_lifecycle import Ending, Trigger

from .stage import BACKOFF

NEVER = (inf, inf)
CLOSE = 1e-9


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
    optional = [f.error for f in top.forwarded if f.service and not top.is_critical[f.service]]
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
        Trigger.COMPLETED: stage.body_finished or any(s.kind == "main" for s in top.scripts),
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
            self.check_starts(index, script, runs)
            self.check_restarts(script, runs)
            self.check_tokens(script, runs)
            self.check_callbacks(script, runs)
            self.check_turn(index, script, runs)
            self.check_losses(script, runs)
            self.check_errors(script, runs)
        if world.host:
            self.check_subtree(*world.host)

    def failures(self, script):
        return [failure for failure in self.world.forwarded if failure.service == script.name]

    def check_starts(self, index, script, runs):
        for run in runs:
            assert run.began.step <= self.trigger.step, "nothing launches in a shutdown"
            for i in script.waits_for(index):
                theirs = self.world.runs[f"s{i}"]
                if self.scripts[i].critical and self.scripts[i].kind != "main":
                    assert any(r.ready and r.ready <= run.began for r in theirs)
            for name, value in run.got.items():
                current = [r for r in self.world.runs[name] if r.began <= run.began][-1]
                assert value is current or value is None, "it holds the current value"
                assert not (current.error and current.ended < run.began)
        # With nothing going wrong before it, the time of its launch follows from the graph.
        earlier = [self.scripts[i] for i in script.waits_for(index)]
        if all(not self.failures(s) and s.kind != "main" for s in self.scripts[: index + 1]):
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
                        if newer and run.ended > later.began and script.kind != "main":
                            assert later.began.time >= run.asked.time + self.world.timeout - CLOSE

    def check_tokens(self, script, runs):
        for run in runs:
            if run.asked and run.asked.step > self.trigger.step:
                assert run.token.cause is self.report.cause, "guarantee 3"
            elif run.asked and run.asked.step < self.trigger.step:
                assert run.token.cause.trigger is Trigger.RESTART
            if run.cancelled and run.cancelled.time < run.began.time + script.start_timeout:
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

    def check_turn(self, index, script, runs):
        run = runs[-1] if runs else None
        if not run or run.token.cause is not self.report.cause or self.forced:
            return
        turn = run.asked
        works = [
            work
            for waiter in self.waiters(index)
            for work in self.world.runs[waiter.name] + self.world.callbacks[waiter.name]
        ]
        drains = self.was_running and self.report.cause.trigger is not Trigger.FAILURE
        earliest = self.trigger.time + (self.world.drain_delay if drains else 0)
        assert turn.time >= earliest - CLOSE
        # What was already being stopped for a restart has a budget of its own.
        adopted = any(
            (work.asked or NEVER if work.token else work.began) < self.trigger < work.ended
            for work in works
        )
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
        if innocent and script.kind != "main" and name in self.report.cut_short:
            late = max(work.ended.time for work in works)
            timed_out = runs[-1].asked or works[-1].began
            assert late >= min(self.four_fifths, timed_out.time + script.stop_timeout)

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

    def check_subtree(self, outer, script, run):
        assert self.world.stopped.time <= outer.app.token.deadline + CLOSE or run.cancelled
        if self.world.stopped <= outer.stopped:
            for loss in "cut_short", "abandoned":
                for name in getattr(self.report, loss):
                    assert f"{script.name}/{name}" in getattr(outer.app.report, loss)
        for later in outer.runs[script.name]:
            if later.began > run.began:
                inside = [w for runs in self.world.runs.values() for w in runs]
                assert all(work.ended <= later.began for work in inside)
