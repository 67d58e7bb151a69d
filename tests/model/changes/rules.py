"""What the manual promises of a program that changes, as rules over a stage's records.

They work from what the services and callers saw, the reports and the log. They share no code
with the library.
"""

import traceback
from collections import Counter, defaultdict
from pathlib import Path

import trio

import trio_lifecycle as tl

from ..rules import CLOSE, leaves
from . import feature_rules
from .cases import GROUP
from .records import NEVER, Scripted, lineage

TRIO = str(Path(trio.__file__).parent) + "/"
AT_REST = {tl.ServiceState.RUNNING, tl.ServiceState.FINISHED, tl.ServiceState.FAILED}
REFUSALS = {"add": ValueError, "remove": LookupError, "restart": LookupError}


def check(stage):
    judge = Judge(stage)
    judge.check_bookkeeping()
    judge.check_the_end()
    judge.check_overlaps()
    judge.check_reloads()
    judge.check_errors()
    judge.check_who_was_stopped()
    for run in stage.runs:
        judge.check_closing(run)
        judge.check_order(run)
    for attempt in stage.attempts:
        judge.check_call(attempt)
    if stage.rest:
        judge.check_rest()
    feature_rules.check(stage)


class Judge:
    def __init__(self, stage):
        self.stage, self.top = stage, stage.top
        self.report = stage.top.app.report
        self.timeout = stage.case.timeout
        self.forced = feature_rules.second_signal(stage)
        self.removals = [a.result for a in stage.attempts if a.call.verb == "remove" and a.result]
        self.reload_lines = [line for line in stage.log if line.event.startswith("reload")]
        self.told = [
            leaf
            for error in (
                stage.raised,
                *(error for report in (self.report, *self.removals) for error in report.errors),
                *(attempt.error for attempt in stage.attempts),
                *(line.error for line in stage.log),
            )
            for leaf in leaves(error)
        ]

    # What the rules ask about

    def reload_of(self, run):
        """Return the line that began the reload in which this run began: the innermost open one."""
        earlier = self.stage.log[: run.lines_before]
        latest = {line.path: line for line in earlier if line.event.startswith("reload")}
        around = (latest.get(each.unit.world.path) for each in lineage(run))
        begun = next((line for line in around if line and line.event == "reloading"), None)
        return begun or latest.get(None)

    def verdict(self, run):
        """Return the line that ended that reload."""
        begun, later = self.reload_of(run), self.stage.log[run.lines_before :]
        ours = (line for line in later if line.path == (begun and begun.path))
        return next((line for line in ours if line.event.startswith("reload")), None)

    def is_rejected(self, run):
        verdict = run.is_on_trial and self.verdict(run)
        return bool(verdict) and verdict.event == "reload_failed"

    def is_unseen(self, run):
        """Whether it is, or is inside, a new run that never took the place of the old."""
        return any(each.beside and each.shown is NEVER for each in lineage(run))

    def delays(self):
        """Yield each stretch of time that a stop may have had to wait for."""
        for run in self.stage.runs:
            yield run.stopping.time, run.closed.time
            for use in run.uses:
                yield use.began.time, use.ended.time
            if run.unit.part.during_shutdown and run.stopping < run.failed < NEVER:
                # A retry in its last turn is part of that turn, and so is the backoff before it.
                later = [each.began for each in run.unit.runs if each.began > run.began]
                yield run.closed.time, min(later, default=run.closed).time

    def is_out_of_time(self, run, moment):
        """Whether a budget that covers this run can have reached its reserve."""
        if self.forced <= moment or self.has_lost_its_lock(run, moment):
            return True
        for each in lineage(run):
            world = each.unit.world
            if world.triggered <= moment:
                budget = world.token.deadline - world.triggered.time
                if moment.time >= world.triggered.time + 0.8 * budget - CLOSE:
                    return True
        since = moment.time
        for began, ended in sorted(self.delays(), reverse=True):
            if began < since <= ended + CLOSE:
                since = began
        return moment.time - since >= 0.8 * self.timeout - CLOSE

    def has_lost_its_lock(self, run, moment):
        leases = (each.unit.world.lease for each in lineage(run))
        return any(lease and lease.lost <= moment for lease in leases)

    def is_named_as_lost(self, run):
        """A loss is in the report, but that of a member or a rejected run may be in the log."""
        paths = {each.unit.path for each in lineage(run)}
        if paths.intersection(self.report.cut_short + self.report.abandoned):
            return True
        is_apart = (
            any(each.unit.is_member for each in lineage(run))
            or self.is_unseen(run)
            or self.has_lost_its_lock(run, run.closed)
        )
        return (is_apart or run.ended > self.top.stopped) and any(
            line.event in ("cut_short", "abandoned") and line.path in paths
            for line in self.stage.log
        )

    # The rules

    def check_bookkeeping(self):
        refusals = {a.error: REFUSALS.get(a.call.verb, ()) for a in self.stage.attempts}
        for error in self.told:
            if isinstance(error, Scripted | tl.Unavailable | tl.Interrupted | TimeoutError):
                continue
            frames = traceback.extract_tb(error.__traceback__)
            is_meant = type(error) is RuntimeError or isinstance(error, refusals.get(error, ()))
            is_raised = not frames or not frames[-1].filename.startswith(TRIO)
            if not (is_meant and is_raised):
                raise AssertionError("an error came from the bookkeeping") from error

    def check_the_end(self):
        stage, top = self.stage, self.top
        assert top.stopped.time <= top.triggered.time + self.timeout + CLOSE, "guarantee 5"
        assert self.report.abandoned or not stage.left_behind, "guarantee 10"
        assert not stage.left_for_good, "guarantee 10"
        for run in stage.runs:
            assert run.closed <= stage.unwound, "all that was opened is closed"
            if run.closed > top.stopped:
                paths = {each.unit.path for each in lineage(run)}
                assert paths.intersection(self.report.abandoned), "guarantee 7"
            if run.began.step > run.unit.world.triggered.step:
                retried = any(each.unit.part.during_shutdown for each in lineage(run))
                assert retried, "nothing launches in a shutdown"
        late = {run.unit.path for run in stage.runs if run.closed > run.unit.world.stopped}
        late |= {p.run.unit.check_path for p in stage.probes if p.ended > p.run.unit.world.stopped}
        assert set(self.report.abandoned) <= late, "only what still runs is abandoned"

    def check_overlaps(self):
        by_name = defaultdict(list)
        for run in self.stage.runs:
            earlier = by_name[run.unit.world, run.unit.path]
            # The callback of a run that crashed may be put off until a later run's turn.
            others = [r for r in earlier if (r.ended if r.failed < NEVER else r.closed) > run.began]
            assert len(others) <= 1, "at most two runs at once"
            for other in others:
                both = run.unit.part.reloadable and other.unit.part.reloadable
                assert both, "two runs at once only if it is reloadable"
            earlier.append(run)

    def check_closing(self, run):
        part = run.unit.part
        assert len(run.callbacks) <= 1, "it is closed once"
        if run.ready is NEVER or run.asked.step <= run.ready.step:
            return
        # A retried run gets no callback, and one that a stop catches as it gets ready may not.
        is_settled = run.failed is NEVER and run.ready.time < run.asked.time
        if part.callback and is_settled and not run.callbacks:
            assert self.is_named_as_lost(run), "all that was opened is closed"
        if any(call.cancelled for call in run.callbacks):
            assert self.is_named_as_lost(run), "a callback was cut short silently"
        if part.graceful and is_settled and run.cancelled is not NEVER:
            assert self.is_named_as_lost(run), "a run was cut short silently"
            assert self.is_out_of_time(run, run.cancelled), "guarantee 6"

    def check_order(self, run):
        for held in run.holds:
            closing = held.stopping
            is_left_in_peace = run.unit.part.is_job and self.gave_up_by(held, closing)
            if closing < held.failed and closing < NEVER and not is_left_in_peace:
                # A main service that has returned takes no part in a restart, callback and all.
                stays_out = run.finished < closing < run.unit.world.triggered
                done = run.closed if run.failed is NEVER and not stays_out else run.ended
                in_order = done <= closing or self.is_out_of_time(run, closing)
                assert in_order, f"{run} is closed before {held}, which it holds"
        closing = run.stopping
        for use in run.uses:
            if closing < min(use.ended, run.failed) and not self.is_failing_inside(run, closing):
                assert use.began <= closing, "a value that is closing is not lent"
                assert self.is_out_of_time(run, closing), "a value was closed under its user"
                assert self.is_named_as_lost(run), "a use() block was cut short silently"

    def gave_up_by(self, run, moment):
        """Whether it fell with a provider, which the run itself cannot tell from a restart."""
        ours = (line for line in self.stage.log if line.path == run.unit.path)
        return any(line.event == "error" and run.began < line.moment <= moment for line in ours)

    def is_failing_inside(self, run, moment):
        return run.inner is not None and run.inner.triggered < moment

    def check_reloads(self):
        switches = defaultdict(set)
        for run in self.stage.runs:
            if run.beside and run.inner and run.inner.triggered < run.shown < NEVER:
                is_done = run.unit.part.main and run.inner.trigger is tl.Trigger.COMPLETED
                assert is_done, "it switched to a host whose new subtree was going down"
            if not run.is_on_trial:
                continue
            assert run.unit.part.reloadable
            # A job that the switch restarts has its value on offer only once its callback is due.
            is_closing = any(each.began.time == run.shown.time for each in run.callbacks)
            if run.shown is not NEVER and not (run.unit.part.is_job and is_closing):
                switches[id(self.reload_of(run))].add(run.shown.step)
            if self.is_rejected(run):
                assert run.shown is NEVER, "a value from a failed reload was on offer"
                for viewer in run.viewers:
                    is_fellow = viewer.unit.part.reloadable and viewer.shown is NEVER
                    assert is_fellow, f"{viewer} saw a value from a failed reload"
                marks = [leaf for error in self.report.errors for leaf in leaves(error)]
                for error, source, moment in self.stage.errors:
                    if source is run and moment < self.top.triggered:
                        assert error not in marks, "a failed reload does not mark the report"
        assert all(len(steps) == 1 for steps in switches.values()), "all switch in one step"

    def check_errors(self):
        for error, run, _ in self.stage.errors:
            assert error in self.told, f"an error of {run} was lost silently"

    def check_who_was_stopped(self):
        """Before the shutdown, only what a change or a failure concerns is stopped."""
        stage, concerned = self.stage, set()
        made = [(each.call, each.world) for each in stage.attempts if each.world]
        targets = {w.path_of(call.target) for call, w in made if call.verb == "restart"}
        targets |= {w.path_of(f"{GROUP}/{c.target}") for c, w in made if c.verb == "remove"}
        switches = Counter()
        for line in self.reload_lines:
            switches[line.path] += {"reloading": 1, "reload_failed": -1}.get(line.event, 0)
        for unit in stage.units:
            part, group = unit.part, unit.world.path_of(GROUP)
            calls = [call for call, world in made if world is unit.world]
            syncs = [call.members for call in calls if call.verb == "sync"]
            added = {part.name for call in calls if call.verb == "add" for part in call.members}
            around = [unit.world, *(each.unit.world for each in lineage(unit.world.host))]
            may_have_switched = any(switches[world.path] > 0 for world in around)
            differs = any(part not in wanted or part.name in added for wanted in syncs)
            if (
                unit.path in targets
                or (unit.is_member and (differs or group in targets or part.is_job or part.main))
                or (part.reloadable and may_have_switched)
                or any(run.failed < NEVER and not self.is_unseen(run) for run in unit.runs)
                or any(run.sick < NEVER for run in unit.runs)
                or any(run.finished < NEVER for run in unit.runs if part.callback)
            ):
                concerned.add(unit)
        for run in stage.runs:
            if any(held.unit in concerned for held in run.holds):
                concerned.add(run.unit)
        for run in stage.runs:
            if run.stopping < run.unit.world.triggered and not self.is_unseen(run):
                assert run.unit in concerned, "the rest is left alone"

    def check_call(self, attempt):
        stage, call, world = self.stage, attempt.call, attempt.world
        if world is None or call.verb in ("hangup", "readiness"):  # which are no changes
            return
        if stage.rest and attempt.began < stage.rest:
            assert attempt.ended.time < stage.rest.time, "every call returns or raises"
        if not attempt.caller:
            due = max(attempt.began.time, world.stopped.time)
            assert attempt.ended.time <= due, "no call outlasts the lifecycle"
        if attempt.began > world.triggered and attempt.outcome != "stopped":
            is_refused = isinstance(attempt.error, tl.Unavailable | LookupError)
            assert is_refused or attempt.outcome == "cancelled", "a shutdown refuses changes"
        if attempt.outcome == "stopped":
            self.check_for_deadlock(attempt)
        if attempt.outcome != "returned":
            return
        if call.verb == "sync":
            self.check_sync(attempt)
        if attempt.caller:  # it may have returned early
            return
        since = [run for run in stage.runs if run.began >= attempt.began]
        if call.verb == "restart" and call.target.split("/")[-1] != GROUP:
            runs = [run for run in stage.runs if run.unit.path == world.path_of(call.target)]
            # A main service that returns before its turn has done its work, and does not run again.
            moments = [moment for run in runs for moment in (run.ready, run.finished)]
            assert any(attempt.began <= m <= attempt.ended for m in moments), "it is ready again"
        if call.verb == "add":
            runs = [run for run in since if run.unit.part is call.members[0]]
            assert any(min(run.ready, run.failed) <= attempt.ended for run in runs), "it was tried"
        if call.verb == "remove":
            path = world.path_of(f"{GROUP}/{call.target}")
            for run in (run for run in stage.runs if run.unit.world is world):
                if run.unit.path == path and run.began < attempt.began < attempt.ended < run.closed:
                    assert self.is_unseen(run) or not attempt.result.clean, "it is gone, or named"

    def check_for_deadlock(self, attempt):
        """A call that waited until its caller ran out of time had something else to wait for."""
        end = attempt.ended
        if end.time - max(attempt.began.time, attempt.caller.asked.time) < 0.8 * self.timeout:
            return
        ours = list(lineage(attempt.caller))
        spans = [(a.began, a.ended) for a in self.stage.attempts if a is not attempt and a.caller]
        for run in self.stage.runs:
            spans += [(span.began, span.ended) for span in run.callbacks]
            if run not in ours:
                spans += [(run.began, min(run.ready, run.ended)), (run.stopping, run.closed)]
                is_apart = run.unit.world is not attempt.caller.unit.world
                uses = (use for use in run.uses if is_apart or use.began > attempt.began)
                spans += [(use.began, use.ended) for use in uses]
        busy = any(began.time < end.time and end.time - 1 <= ended.time for began, ended in spans)
        assert busy, "a call waited for its own caller"

    def check_sync(self, attempt):
        rivals = [
            other
            for other in self.stage.attempts
            if other is not attempt and other.call.verb in ("add", "remove", "sync")
            if other.world is attempt.world
            if other.ended >= attempt.began and other.began.time >= attempt.began.time
        ]
        if not attempt.caller and not any(other.began <= attempt.ended for other in rivals):
            self.check_members(attempt.call, attempt.members)
            if self.stage.rest and not rivals and attempt.world in self.stage.members_at_rest:
                self.check_members(attempt.call, self.stage.members_at_rest[attempt.world])

    def check_members(self, call, members):
        wanted = {part.name: part for part in call.members}
        assert set(members) <= set(wanted), "a sync removes the absent"
        for name, part in wanted.items():
            assert part.is_job or part.main or name in members, "a sync adds the new"
            if run := members.get(name):
                assert run.unit.part == part, "a sync replaces what differs"

    def check_rest(self):
        """Once all changes are over, none is left half done."""
        stage = self.stage
        for services in stage.states_at_rest:
            for name, statistics in services.items():
                assert statistics.state in AT_REST, f"{name} never came to rest"
        for run in stage.runs:
            if run.began < stage.rest < run.ended:
                assert stage.values_at_rest.get(run.unit) is run, "only current runs are left"
        for unit, run in stage.values_at_rest.items():
            if run and run.unit is unit:
                assert run.stopping > stage.rest, "what is on offer is open"
                for held in run.holds:
                    current = stage.values_at_rest[held.unit]
                    is_equal = current and held.unit.part.kind == "constant"
                    is_done = (unit.part.is_job and not current) or feature_rules.has_returned(run)
                    assert current is held or is_equal or is_done, "it holds the current value"
