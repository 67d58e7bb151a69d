"""What a report must say of the work, judged from the services' own notes and public results."""

from collections import Counter
from math import inf

import trio

import trio_lifecycle as tl

from .cases import BODY, GROUP, HOSTS, RESOURCES
from .records import Channel, Run, Scripted, Transaction

BUDGET = 8
UNHURRIED = 0.8  # the share of a budget in which nothing is cut short
IN_A_SUBTREE = 0.4  # and what is left of that, at the least, two levels down
ROUNDING = 1e-6


def check(stage):
    facts = Facts(stage)
    for rule in RULES:
        rule(facts)


def leaves(*errors):
    for error in errors:
        if isinstance(error, BaseExceptionGroup):
            yield from leaves(*error.exceptions)
        elif error is not None:
            yield error


def is_within(path, other):
    return f"{path}/".startswith(f"{other}/")


def is_restart(cause):
    return cause is not None and cause.trigger is tl.Trigger.RESTART


def names_in(report):
    return {*report.cut_short, *report.abandoned}


class Facts:
    def __init__(self, stage):
        self.stage, self.report, self.parts = stage, stage.report, stage.parts
        self.runs = [run for runs in stage.runs.values() for run in runs]
        self.removals = [each.report for each in stage.attempts if each.report is not None]
        self.budget = stage.case.timeout or BUDGET
        self.triggered = stage.ended - self.report.duration
        reported = [error for each in (self.report, *self.removals) for error in each.errors]
        #: An exit from within a service is a request to stop, too.
        self.exits = [run.ended for run in self.runs if not isinstance(run.error, Exception | None)]
        #: The errors that the program was told of as final.
        self.final = list(leaves(stage.raised, *reported))
        self.told = [*self.final, *leaves(*(each.error for each in stage.attempts))]
        self.is_patient = (
            stage.case.timeout is None and self.report.cause.trigger is tl.Trigger.COMPLETED
        )

    def hosts_of(self, path):
        return [host for host in self.parts if host != path and is_within(path, host)]

    def met_a_lost_lock(self, *paths):
        stage = self.stage
        return stage.has_lost_the_lock and any(is_within(path, stage.leader) for path in paths)

    def is_on_trial(self, run):
        """Tell whether it may be the new run of a reload, or part of one."""
        paths = run.path, *self.hosts_of(run.path)
        return run.in_reload and any(self.parts[path].reloadable for path in paths)

    def was_removed(self, path):
        """Tell whether `remove` was called for it, and so answers for it."""
        calls = [each.call for each in self.stage.attempts if each.call.verb == "remove"]
        return any(is_within(path, f"{GROUP}/{call.target}") for call in calls)

    def removal_began(self, path):
        """Return when a call first takes out, or replaces, the member that this is part of."""
        if not path.startswith(f"{GROUP}/"):
            return inf
        member, versions = path.split("/")[1], set()
        for each in self.stage.attempts:
            call, is_named = each.call, member in each.call.target
            if is_named and call.verb in ("add", "sync"):
                versions.add(call.version if call.verb == "sync" else None)
            if call.verb == "remove" and is_named:
                return each.began
            if call.verb == "sync" and (not is_named or len(versions) > 1):
                return each.began
        return inf

    def is_in_a_failed_add(self, run):
        """Tell whether it was part of a member's start, and the caller got that member's error."""
        member = "/".join(run.path.split("/")[:2])
        failed = [each.error for each in self.stage.attempts if each.call.verb in ("add", "sync")]
        hosts = self.stage.runs[member] if run.path.startswith(f"{GROUP}/") else ()
        errors = leaves(*(host.error for host in hosts if host.began <= run.began <= host.ended))
        return any(error in list(leaves(*failed)) for error in errors)

    def is_in_a_removal(self, path):
        names = {name for report in self.removals for name in names_in(report)}
        return any(is_within(path, name) for name in names)

    def was_down(self, path):
        """Tell whether it may have been awaiting a restart at the end."""
        runs = self.stage.runs[path]
        # A member may have been removed while it was down, and then added again.
        last = runs if path.startswith(f"{GROUP}/") else runs[-1:]
        if any(run.outcome == "raised" and run.part.restarts for run in last):
            return True
        if runs and runs[-1].token is not None and runs[-1].outcome != "cancelled":
            # A restart of its provider also revives one that had failed.
            is_revived = runs[-1].outcome == "raised" and any(
                each.call.verb == "restart" and each.began >= runs[-1].ended
                for each in self.stage.attempts
            )
            return is_restart(runs[-1].cause) or is_revived
        # With no token it cannot tell why it was stopped, so any planned restart will do.
        return any(each.call.verb in ("restart", "reload") for each in self.stage.attempts) or any(
            run.outcome == "raised" and run.part.kind == "subtree" for run in self.runs
        )

    def is_unfinished(self, path):
        """Tell whether it is a job that began, or a main service, and did not get to its end."""
        part, runs = self.parts[path], self.stage.runs[path]
        if part.main:
            return not any(run.outcome == "returned" and run.cause is None for run in runs[-1:])
        return part.kind == "job" and bool(runs) and runs[-1].outcome != "returned"

    def has_lost(self, path):
        """Tell whether anything happened to this service that may be called a loss."""
        part, runs = self.parts.get(path), self.stage.runs[path]
        if part is None:  # a leader's lock
            return False
        if part.kind in (*HOSTS, "group"):
            if any(self.has_lost(f"{path}/{each.name}") for each in part.inner):
                return True
            # A host is a graceful service, which an exit from within may end in its turn.
            errors = [run.error for run in self.runs if is_within(run.path, path) and run.error]
            if not all(isinstance(error, Exception) for error in errors):
                return True
            if part.is_main and any(run.outcome == "raised" for run in runs):
                return True
        for run in runs:
            is_exit = run.error is not None and not isinstance(run.error, Exception)
            if run.in_hand or run.ended > self.stage.ended:
                return True
            if part.is_graceful and (run.outcome == "cancelled" or run.is_overdue or is_exit):
                return True
            if (part.main or part.kind == "job") and (run.outcome != "returned" or run.cause):
                return True
        hosts = (run for host in self.hosts_of(path) for run in self.stage.runs[host][1:])
        if part.main and any(host.began >= run.ended for host in hosts for run in runs[-1:]):
            return True  # its host has begun again, and has not got as far as this batch
        is_missed = part.critical or part.is_main or part.kind == "job" or path.startswith(GROUP)
        return (
            self.is_unfinished(path)
            or (is_missed and self.was_down(path))
            or any(self.left_by(path))
        )

    def left_by(self, path):
        for channel in self.stage.channels:
            if any(run.path == path for run in channel.drainers):
                yield channel.left

    def holders_of(self, name):
        """Yield the path of each service that holds this resource, or shares a host that does."""
        names = {name} | {part.name for part in self.parts.values() if part.kind == "session"}
        for path, part in self.parts.items():
            if part.kind != "group" and part.uses & names:
                yield from (each for each in self.parts if is_within(each, path))


def nothing_is_saved_twice(facts):
    saved = Counter(item.number for item in facts.stage.store.saved)
    assert set(saved.values()) <= {1}


def the_notes_agree_with_the_channels(facts):
    """This one checks the model itself."""
    waiting = Counter(item.place for item in facts.stage.items)
    for channel in facts.stage.channels:
        assert waiting[channel] == channel.left


def a_clean_report_means_that_all_was_saved(facts):
    if not facts.report.clean:
        return
    for item in facts.stage.items:
        place = item.place
        if not item.is_accepted or item in facts.stage.store.saved:
            continue
        if isinstance(place, Channel):
            told = any(facts.is_in_a_removal(run.path) for run in place.drainers)
            assert told or not place.drainers, f"{item} was left, and the report is clean"
        elif isinstance(place, Run):
            assert facts.is_in_a_removal(place.path), f"{item} was dropped, and the report is clean"
        else:
            assert isinstance(place, Transaction)
            is_told = is_rollback_told(facts, place)
            assert is_told or is_done_again(facts, item), f"{item}, and the report is clean"


def is_done_again(facts, item):
    """Tell whether it is part of a job that did not finish, and that another run does whole."""
    run = item.maker
    is_one_piece = run.part.kind == "job" or run.part.main
    is_its_own = item.place.holders.get(run.path) is not None
    runs = facts.stage.runs[run.path]
    is_spare = facts.is_on_trial(run) and any(each.outcome == "returned" for each in runs)
    return is_one_piece and is_its_own and (run is not runs[-1] or is_spare)


def is_rollback_told(facts, transaction):
    stage, run = facts.stage, transaction.run
    if any(error in facts.told for error in leaves(transaction.left_with)):
        return True
    holders = list(facts.holders_of(run.part.name))
    if any(facts.is_in_a_removal(path) for path in (run.path, *holders)):
        return True
    if BODY in holders and any(each.outcome == "cancelled" for each in stage.runs[BODY]):
        is_raised = isinstance(stage.raised, (tl.Interrupted, KeyboardInterrupt, SystemExit))
        return is_raised or stage.outer.cancelled_caught
    # The manual promises that neither a lost lock nor a subtree that is retried marks the report.
    # So a transaction that either one rolls back has to speak for itself.
    hosts = [each for path in facts.hosts_of(run.path) for each in stage.runs[path]]
    retried = leaves(*(each.error for each in hosts if each.part.restarts))
    return facts.met_a_lost_lock(run.path, *holders) or any(
        error in leaves(transaction.left_with) for error in retried
    )


def a_clean_report_means_that_jobs_and_batches_are_done(facts):
    if not facts.report.clean:
        return
    for path, part in facts.parts.items():
        if not facts.is_unfinished(path) or facts.was_removed(path):
            continue
        runs = facts.stage.runs[path]
        if part.main:
            # A batch may end itself, and then the status is its own.
            has_quit = any(isinstance(run.error, SystemExit) for run in runs)
            is_done = any(run.outcome == "returned" and run.cause is None for run in runs)
            assert has_quit or is_done, f"the batch {path} is unfinished, and the report is clean"
            continue
        last = runs[-1]
        is_spare = last.in_reload and any(run.outcome == "returned" for run in runs)
        is_told = last.error in facts.told or last.is_evicted or facts.is_in_a_failed_add(last)
        # The retry that it awaited is for whoever has the lock now.
        is_handed_on = part.restarts and last.outcome == "raised" and facts.met_a_lost_lock(path)
        assert is_told or is_spare or is_handed_on, f"{last} is unfinished, and the report is clean"


def an_unclean_report_names_a_real_loss(facts):
    for report in facts.report, *facts.removals:
        for name in names_in(report):
            is_left = any(message.path == name for message in facts.stage.messages)
            # What a member leaves in its channel is lost at its removal, whoever takes it later.
            if not is_left or (report is facts.report and facts.removal_began(name) == inf):
                assert facts.has_lost(name), f"{name} has lost nothing:\n{report}"
    if facts.report.ending is tl.Ending.FAILED:
        failed = [run for run in facts.runs if run.error is not None and run.part.critical]
        assert failed or isinstance(facts.stage.raised, tl.Unavailable), facts.report


def nothing_is_half_committed(facts):
    for transaction in facts.stage.transactions:
        if not transaction.is_committed:
            continue
        is_last = not is_restart(transaction.run.cause)
        for run, outcome in transaction.outcomes.items():
            part, why = run.part, f"{transaction} was committed after {run}"
            is_one_piece = part.kind == "job" or part.main or run.path == BODY
            if run.path == BODY and not is_last:
                continue  # nothing restarts the body along with what it has read
            if facts.is_on_trial(run):
                continue  # what the run of a failed reload has done is not undone
            if outcome == "raised":
                assert run.error not in facts.final or not is_last, why
                is_retried = part.restarts and run is not facts.stage.runs[run.path][-1]
                is_half = is_one_piece and is_written_by(transaction, run)
                assert is_retried or not (is_half and is_last), why
            elif outcome == "returned":
                assert not (part.main and run.cause and is_last), why
            else:
                assert not (is_one_piece or part.is_graceful or run.in_hand), why


def is_written_by(transaction, run):
    return any(item.maker is run for item in transaction.items)


def nothing_is_rolled_back_without_a_reason(facts):
    for transaction in facts.stage.transactions:
        if transaction.is_committed or transaction.run.outcome == "cancelled":
            continue
        holders = list(facts.holders_of(transaction.run.part.name))
        runs = [run for path in holders for run in facts.stage.runs[path]]
        if isinstance(transaction.left_with, tl.Interrupted):
            is_cancelled = any(run.path == BODY and run.outcome == "cancelled" for run in runs)
            is_evicted = facts.met_a_lost_lock(*holders)
            assert is_cancelled or is_evicted or any(map(facts.has_lost, holders)), transaction
            continue
        for error in leaves(transaction.left_with):
            failed = [run for run in runs if run.error is error]
            if isinstance(error, Scripted):
                assert failed, f"{transaction}, which is no holder's error"
                movers = [run for run in failed if run.part.kind not in (*RESOURCES, *HOSTS)]
                is_retried = any(run is not facts.stage.runs[run.path][-1] for run in movers)
                # The run that a reload has replaced is never retried.
                is_plain = all(
                    run.part.restarts and not run.part.reloadable and "/" not in run.path
                    for run in movers
                )
                assert not (is_retried and is_plain), f"{transaction}, though that was retried"


def the_number_of_items_left_is_true(facts):
    told = {}  # for each channel, how many runs had drained it and how many items were told of
    for message in facts.stage.messages:
        for channel, (left, drainers) in message.channels.items():
            then, before = told.get(channel, (0, 0))
            if message.number == left - (before if then == drainers else 0):
                told[channel] = drainers, left
                break
        else:
            raise AssertionError(f"{message} is untrue; told before: {told}")
    for channel in facts.stage.channels:
        if channel.drainers and channel.left:
            assert told.get(channel, (0, 0))[1] == channel.left, f"{channel.left} in {channel}"


def time_runs_out_no_sooner_than_promised(facts):
    since = last_progress(facts) if facts.is_patient else facts.triggered
    for run in facts.runs:
        if run.outcome != "cancelled" or not run.part.is_graceful or run.is_evicted:
            continue
        if run.cause is facts.report.cause and not (run.in_reload or run.part.kind in HOSTS):
            share = IN_A_SUBTREE if {*facts.hosts_of(run.path)} - {GROUP} else UNHURRIED
            began = min(since, facts.removal_began(run.path))  # a removal has its own budget
            assert run.ended >= began + share * facts.budget - ROUNDING, f"{run} was hurried"


def last_progress(facts):
    """Return when the budget of a program that ended by itself begins, at the earliest."""
    times = []
    for channel in facts.stage.channels:
        shortest = inf
        for time, length in channel.lengths if channel.was_drained_before_the_trigger else ():
            if length < shortest:
                shortest = length
                times.append(time)
    since, asked_at = facts.triggered, min([facts.stage.asked_at, *facts.exits])
    for time in sorted(times):
        if time < min(since + UNHURRIED * BUDGET - ROUNDING, asked_at):
            since = time
    return since


def the_shutdown_is_bounded(facts):
    since = facts.triggered
    if facts.is_patient:
        taken = [time for channel in facts.stage.channels for time, _ in channel.lengths]
        asked = facts.stage.asked_at
        since = max([since, *([asked] if asked < facts.stage.ended else taken + facts.exits)])
    assert facts.stage.ended <= since + facts.budget + ROUNDING


def a_backlog_is_retried_at_a_stop(facts):
    """A worker that crashes with items still waiting gets another run, while there is time."""
    if facts.report.duration >= UNHURRIED * facts.budget:
        return
    for channel in facts.stage.channels:
        for run in channel.drainers:
            is_last = run is facts.stage.runs[run.path][-1] and not run.in_reload
            if is_last and run.part.restarts and run.part.is_graceful and "/" not in run.path:
                is_waiting = any(item.place is channel for item in run.saw_waiting)
                is_alone = run.part.uses <= set(facts.stage.made_outside)
                is_crash = isinstance(run.error, Scripted)
                assert not (is_crash and is_waiting and is_alone), f"{run} was not retried"


def only_the_services_raise(facts):
    """Any other error is a crash of the library's."""
    theirs = [run.error for run in facts.runs if run.part.kind not in HOSTS]
    expected = (Scripted, SystemExit, KeyboardInterrupt, tl.Interrupted, tl.Unavailable)
    expected += (trio.BrokenResourceError, trio.ClosedResourceError)
    for error in leaves(*facts.final, *theirs):
        is_stranded = isinstance(error, RuntimeError) and "gave up" in str(error)
        assert isinstance(error, expected) or is_stranded, repr(error)
    refusals = (LookupError, ValueError, RuntimeError, TimeoutError)
    for error in facts.told:
        assert isinstance(error, expected + refusals), repr(error)


RULES = [
    the_notes_agree_with_the_channels,
    only_the_services_raise,
    nothing_is_saved_twice,
    a_clean_report_means_that_all_was_saved,
    a_clean_report_means_that_jobs_and_batches_are_done,
    an_unclean_report_names_a_real_loss,
    nothing_is_half_committed,
    nothing_is_rolled_back_without_a_reason,
    the_number_of_items_left_is_true,
    time_runs_out_no_sooner_than_promised,
    the_shutdown_is_bounded,
    a_backlog_is_retried_at_a_stop,
]
