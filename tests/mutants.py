"""Remove each guard in turn, from a copy of the package, and see that a test fails each time."""

import os
import shutil
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

ROOT = Path(__file__).parent.parent
REPEATS = 3


class Mutant(NamedTuple):
    guard: str
    module: str
    old: str
    new: str
    tests: str  # the part of the suite that must notice: a file, and a `pytest -k` expression


# fmt: off
MUTANTS = [
    Mutant("cancellation poll before completion", "_core/_course",
           "if trio.current_effective_deadline() <= self._runtime.now():", "if False:",
           "core/test_guarantees Test04"),
    Mutant("shield that severs the services", "_runtime/_refuge",
           "shield=True):\n            await refuge.start", "):\n            await refuge.start",
           "core/test_guarantees Test02"),
    Mutant("shield while the refuge opens", "_runtime/_refuge",
           "shield=True):\n            await self._opened", "):\n            await self._opened",
           "core/test_guarantees Test04"),
    Mutant("shield of the refuge's system task", "_runtime/_refuge",
           "shield=True):\n                async with", "):\n                async with",
           "core/test_guarantees after_the_main_task"),
    Mutant("shield of the alarms", "_runtime/_refuge",
           "shield=True):\n                    await self._work",
           "):\n                    await self._work",
           "core/test_start_and_stop nursery_open"),
    Mutant("shield of the budget", "_core/_course", "left, shield=True", "left",
           "core/test_guarantees Test02"),
    Mutant("shield of the block's wait", "_core/_controller", "CancelScope(shield=True)",
           "CancelScope()",
           "core/test_guarantees Test02"),
    Mutant("shield of the stop callback", "_core/_turn", "CancelScope(shield=True, ",
           "CancelScope(",
           "core/test_start_and_stop nursery_open"),
    Mutant("letting go of abandoned work", "_core/_course", "self._refuge.let_go()", "pass",
           "core/test_guarantees Test05"),
    Mutant("reserve of the budget", "_rules/_budget", "width = self._reserve / self._levels",
           "width = 0",
           "core/test_guarantees Test06"),
    Mutant("sharing what a blocked loop leaves", "_rules/_budget",
           "if left < width * (depth + 1):", "if False:", "core/test_guarantees Test06"),
    Mutant("deadlines at the reserve", "_core/_stopper",
           "self._runtime.alarms.set(self, budget.reserve_starts)", "pass",
           "core/test_start_and_stop shield"),
    Mutant("work wins a tie with its alarm", "_runtime/_alarms",
           "await trio.lowlevel.checkpoint()", "pass",
           "core/test_start_and_stop exactly"),
    Mutant("closed-channel guard", "_observe/_broadcast",
           "if self._closed:\n            return", "pass", "core/test_guarantees Test09"),
    Mutant("closed-record guard", "_observe/_record",
           "if self.closed:\n                return", "pass", "core/test_guarantees Test07"),
    Mutant("one shutdown", "_core/_stopper",
           "if countdown.cause is not None:\n            return\n        cause,", "cause,",
           "core/test_guarantees Test01"),
    Mutant("later runs join the first", "_core/_controller",
           "if self.state is not State.NEW:", "if False:", "core/test_guarantees Test01"),
    Mutant("a stop before the start", "_core/_remote",
           "if self._early is not None:", "if False:", "core/test_guarantees Test01"),
    Mutant("a trigger on its way wins", "_core/_stopper", "self.pending or (cause", "(cause",
           "core/test_guarantees Test03"),
    Mutant("a token keeps its cause", "_data/_token",
           "if self._cause is not None:\n            return\n        self._cause = cause",
           "self._cause = cause", "data/test_token cause_stays"),
    Mutant("a callback runs once", "_core/_runner",
           "spec, self._owed = self.spec, None", "spec = self.spec",
           "core/test_restarts adopts"),
    Mutant("second look at the first step", "_core/_runner",
           "if self._may_launch() and (not self.providers or self.is_provided_for):", "if True:",
           "core/test_start_and_stop first_step"),
    Mutant("the caller's context", "_runtime/_runtime",
           "self._context.run(self.nursery.start_soon, ", "self.nursery.start_soon(",
           "core/test_guarantees Test12"),
    Mutant("a repeated signal is the same", "_program/_signals", "<= _SAME_SIGNAL_WITHIN", "< 0",
           "core/test_guarantees Test11"),
    Mutant("a waiting body is excused", "_core/_body", "self._excused |= self._waiting", "pass",
           "core/test_body in_wait"),
    Mutant("no restart in a shutdown", "_core/_failures",
           "if runner.is_ending and not runner.retries_to_the_end():", "if False:",
           "core/test_restarts is_final"),
    Mutant("no restart beside abandoned work", "_core/_runner",
           "self.is_spawned or self.run.subtrees:", "self.is_spawned:",
           "core/test_subtrees abandoned"),
    Mutant("no backoff alarm left at a launch", "_core/_runner",
           "Run(self)\n            runtime.alarms.clear(self)", "Run(self)",
           "core/test_recovery backoff_alarm"),
    Mutant("a group is split without its own derive", "_base/_cancelled",
           "except Exception:", "except ():", "core/test_odd_objects beside_a_cancellation"),
    Mutant("a note may be refused", "_base/_errors", "suppress(BaseException)", "suppress()",
           "core/test_odd_objects error_of_a_run"),
    Mutant("an error is not asked for its class", "_base/_errors",
           "issubclass(type(error), kinds)", "isinstance(error, kinds)",
           "core/test_odd_objects error_of_a_run"),
    Mutant("a group is not asked for its members", "_base/_errors",
           'vars(BaseExceptionGroup)["exceptions"].__get__(error)', "error.exceptions",
           "core/test_odd_objects error_of_a_run"),
    Mutant("str() may fail", "_base/_text", "except BaseException:", "except ():",
           "core/test_odd_objects degraded"),
    Mutant("a name is made plain", "_base/_arguments", "name = str.__str__(name)", "pass",
           "core/test_odd_objects subclass_of_str"),
    Mutant("a log handler may raise", "_base/_log", "suppress(Exception)", "suppress()",
           "core/test_odd_objects log_handler"),
    Mutant("subtrees' names are kept apart", "_health/_answer",
           "unique_names(_results(", "dict(_results(", "core/test_nesting same_names"),
    Mutant("a host answers for its subtree's backoff", "_core/_supervisor",
           "self.nest.take_over(name, why, cause)", "False", "core/test_nesting clean_report"),
    Mutant("a host that is back owes nothing", "_core/_standing",
           "if place.leftovers is not None:\n", "if False:\n",
           "core/test_nesting clean_report"),
    Mutant("a host that stays down owes its subtree's work", "_core/_standing",
           "in self._clear_leftovers().items():", "in ():", "core/test_nesting never_comes_back"),
    Mutant("the limit on nesting", "_core/_nesting", ">= MAX_DEPTH", "> MAX_DEPTH",
           "core/test_nesting refused"),
    Mutant("what has given up is not shown as running", "_rules/_machine",
           "_P.DOOMED: _S.STOPPING", "_P.DOOMED: _S.RUNNING", "core/test_recovery given_up"),
    Mutant("a dropped channel is closed", "_observe/_broadcast", "self._twin.close()", "pass",
           "observe/test_bounds dropped_channel"),
    Mutant("a clone keeps its subscription", "_observe/_broadcast", "self._twin.close()",
           "return False", "observe/test_bounds clone"),
    Mutant("the bound on errors", "_observe/_tally", "len(self.errors) < self.room", "True",
           "observe/test_bounds omitted"),
    Mutant("the bound on losses", "_observe/_tally", "len(losses) < self.room", "True",
           "observe/test_bounds omitted"),
    Mutant("a shutdown's own losses are all kept", "_observe/_record",
           "self.tally.room = inf  # a shutdown", "pass  # a shutdown",
           "observe/test_bounds omitted"),
    Mutant("the bound on a shutdown's log", "_observe/_record",
           "+= self.state is State.STOPPING", "+= 0", "observe/test_bounds logs_a_hundred"),
    Mutant("stale rule", "_health/_monitor", "if stale and", "if False and",
           "health/test_health stale"),
    Mutant("one probe at a time", "_health/_monitor",
           "if self._scope is None:\n            self._begin()\n        elif",
           "if True:\n            self._begin()\n        elif", "health/test_health share"),
    Mutant("single firer, by hand", "_services/_timers", "if self._live:", "if False:",
           "services/test_timers one_firer"),
    Mutant("single firer, running", "_services/_timers", "if self._live or self._by_hand:",
           "if False:",
           "services/test_timers one_firer"),
    Mutant("a released hold never fires", "_services/_timers",
           "if not self._overruled[key]:  # it may", "if True:  # it may",
           "services/test_timers just_before"),
    Mutant("shield of a process's time to stop", "adapters/_process", "_POLL, shield=True", "_POLL",
           "adapters/test_process whole_group"),
    Mutant("shield of a thread's time to stop", "adapters/_thread",
           "stop_token.deadline, shield=True", "stop_token.deadline",
           "adapters/test_thread ignores"),
    Mutant("serving the backlog", "adapters/_listen/_server",
           "range(2 * lease.address.backlog + 1)", "()", "adapters/test_tcp backlog"),
    Mutant("hanging up at the deadline", "adapters/_listen/_server",
           "in self._connections:\n                        connection.hang_up()",
           "in ():\n                        pass", "adapters/test_asgi stops_reading"),
    Mutant("descriptors kept for probes", "adapters/_listen/_server",
           "if self._crowded and is_crowded", "if False and is_crowded",
           "adapters/servers/test_crowds api-POST"),
    Mutant("the linger", "adapters/_listen/_server", "min(_LINGER, left / 4)", "0",
           "adapters/servers/test_draining may_still_send"),
    Mutant("a WebSocket handler catches up", "adapters/_asgi/_websocket",
           "await self._let_handler_catch_up()", "pass",
           "adapters/servers/test_draining before_the_stop"),
    Mutant("back-pressure on HTTP/2 output", "adapters/_asgi/_hypercorn",
           "while output is not None and", "while False and",
           "adapters/servers/test_settings no_credit"),
    Mutant("process: forks lose the guard's pipe", "adapters/_process_group",
           "keep_from_children(ours)", "pass", "adapters/test_process linger"),
    Mutant("process: a scan looks again", "adapters/_process_table",
           "range(_PASSES)", "range(1)", "adapters/test_process born_during"),
    Mutant("process: shield of a shared scan", "adapters/_process_table",
           "shield=True", "shield=False", "adapters/test_process share_a_scan"),
    Mutant("systemd: a missed ping is made up", "adapters/_systemd",
           "self._watchdog / 20", "self._watchdog / 2", "adapters/test_systemd made_up"),
    Mutant("systemd: retry while the socket is full", "adapters/_systemd",
           "error.errno in _SHORTAGES", "False", "adapters/test_systemd waits_for_room"),
    Mutant("systemd: the last wait for room", "adapters/_systemd",
           "await notifier.flush(stop_token)", "pass", "adapters/test_systemd very_end"),
    Mutant("signals held back across a fork", "_program/_signals",
           "signal.SIG_BLOCK, ours)", "signal.SIG_BLOCK, ())",
           "program/test_forks straight_after_start"),
    Mutant("no faulthandler thread across a fork", "_program/_watchdog",
           "        watchdog._clear_backstop()\n", "",
           "program/test_forks whole_interpreter"),
    Mutant("a late copy of a signal is swallowed", "_program/_signals",
           "self._previous.keys() - self._received", "self._previous",
           "program/test_signals copy_is_swallowed"),
    Mutant("a handler's stop() is put off", "_core/_controller",
           " or in_signal_handler()", "", "program/test_stop_in_handler waits"),
    Mutant("calls of stop() do not nest", "_core/_controller",
           "self._threads_in_stop.add(thread)", "pass", "program/test_stop_in_handler pile_up"),
    Mutant("a shutdown refuses a change", "_core/_changes",
           "if self.countdown.is_ending:", "if False:",
           "core/change/test_guarantees refuses_every"),
    Mutant("a shutdown overtakes a change", "_core/_changes",
           "if changes.countdown.is_ending:", "if False:",
           "core/change/test_guarantees overtaken"),
    Mutant("a caller that is being stopped is let go", "_core/_changes",
           "if _waits_for(target, mine):", "if False:",
           "core/change/test_guarantees being_stopped"),
    Mutant("a caller in a use() block is let go", "_core/_changes",
           "if used.waves and", "if False and",
           "core/change/test_guarantees in_a_use_block"),
    Mutant("restarts queue", "_core/_restart",
           "while earlier is not None and not earlier.is_done:", "while False:",
           "core/change/test_guarantees in_sequence"),
    Mutant("a restart ends a backoff", "_core/_restart",
           "streak.backoff = None", "pass",
           "core/change/test_restart backoff_short"),
    Mutant("a restart revives holders", "_core/_restart",
           "    revive_holders(changes, affected)\n", "",
           "core/change/test_restart revives"),
    Mutant("a name waits for its old owner", "_core/_members",
           "is not None and not member.is_removed:", "is not None and False:",
           "core/change/test_groups not_reused"),
    Mutant("a removal keeps its own losses", "_core/_members",
           "runner.aside = self.tally", "pass",
           "core/change/test_groups own_report"),
    Mutant("an overtaken removal hands over its losses", "_core/_members",
           "record.take_in(self.tally)", "pass",
           "core/change/test_guarantees overtaken_removal"),
    Mutant("a failed replacement is tried again", "_core/_members",
           "member.settings = member.settings_in_force", "pass",
           "core/change/test_sync old_stays"),
    Mutant("sync leaves the rest alone", "_core/_group",
           "member.settings != settings", "True",
           "core/change/test_sync rest_alone"),
    Mutant("a member is never critical", "_core/_roster",
           "critical=False, ", "",
           "core/change/test_guarantees Test15"),
    Mutant("a member names only what its group waits for", "_core/_roster",
           " or not waits_for(group.node, place.runner.node)", "",
           "core/change/test_wrong_calls later"),
    Mutant("a failed reload stops its new runs", "_core/_reload",
           "trial.discard()", "pass",
           "core/change/test_guarantees Test16"),
    Mutant("reloads share one more", "_core/_reload",
           "self._latest is None or self._latest.has_begun", "True",
           "core/change/test_reload share_one_more"),
    Mutant("an equal result restarts no holder", "_core/_trial",
           "if _is_same(old, new) else", "if False else",
           "core/change/test_reload result_changed"),
    Mutant("a value that gets closed is never the same", "_core/_trial",
           " and old.spec.stop is None", "",
           "core/change/test_reload result_changed"),
    Mutant("a new run cannot exit the program", "_core/_trial",
           "if not is_a(error, Exception):", "if False:",
           "core/change/test_reload system_exit"),
    Mutant("a stop waits for use() blocks", "_core/_turn",
           "self._users = users", "pass",
           "core/change/test_guarantees Test17"),
    Mutant("the token waits for use() blocks", "_core/_turn",
           " and self._users is None:", ":",
           "core/change/test_guarantees Test17"),
    Mutant("a backoff ends at the last turn", "_core/_runner",
           "self.place.streak.backoff = None", "pass",
           "core/change/test_during_shutdown backoff_ends"),
    Mutant("a stop that cuts into the handler of a reload", "_program/_signals",
           "if number in self._handling:", "if self._handling:",
           "core/change/test_reload cuts_into"),
    Mutant("the lock outlasts abandoned work", "adapters/_campaign",
           "await subtree.wait_unwound()", "pass",
           "adapters/test_leader abandoned_work"),
    Mutant("only the services' end releases the lock", "adapters/_campaign",
           "shield=True):\n            try:", "):\n            try:",
           "adapters/test_leader abandoned_work"),
    Mutant("a new leader looks for a trigger once more", "adapters/_campaign",
           "if self._is_over:\n                tenant", "if False:\n                tenant",
           "adapters/test_leader overtakes"),
    Mutant("a caller in a linked wave is let go", "_core/_changes",
           "for wave in linked)", "for wave in target.waves)",
           "model/test_model holder"),
    Mutant("a newcomer waits for a replaced run", "_core/_members",
           "namesake.others[0] if is_gone else namesake.runner", "namesake.runner",
           "model/test_model replaced"),
    Mutant("a recalled run is not the outcome of a change", "_core/_restart",
           "runner.phase in _CAME_UP", "run.ready_at is not None",
           "core/change/test_restart was_recalled"),
    Mutant("a job that cannot run again fails", "_core/_runner",
           "self.overseer.fall_if_stranded(self)", "pass",
           "core/change/test_stranded_jobs critical_one"),
    Mutant("a stranded job waits for a revival", "_core/_failures",
           "(revival := _revival_of(provider)) is not None", "False",
           "core/change/test_stranded_jobs same_restart"),
    Mutant("a stranded job hears of a refused revival", "_core/_failures",
           "watch(revival, holder)", "pass",
           "core/change/test_stranded_jobs refused"),
    Mutant("a reload passes over a stranded job", "_core/_reload",
           " and old.is_provided_for\n", "\n",
           "core/change/test_stranded_jobs reload"),
    Mutant("a caller behind a trial is let go", "_core/_changes",
           "self._watch(target)", "pass",
           "core/change/test_restart ahead_of_it"),
    Mutant("a rejected run waits for a member that is leaving", "_core/_trial",
           " | holders)", ")",
           "model/test_model removed"),
    Mutant("a client that has left is owed nothing", "adapters/_asgi/_connection",
           " and not self.has_hung_up()\n", "\n",
           "adapters/servers/test_draining has_left_is_not"),
]
# fmt: on


def run_tests(folder, tests):
    file, keyword = tests.split()
    path = f"tests/{file}.py"
    command = [sys.executable, "-m", "pytest", "-qx", "--timeout=30", path, "-k", keyword]
    command.append("--tb=no")  # nobody reads the tracebacks, which are slow to make
    env = os.environ | {"PYTHONPATH": folder}  # so that child programs get the copy too
    env.pop("PYTHONDONTWRITEBYTECODE", None)  # a repeat need not compile everything again
    run = subprocess.run(command, cwd=folder, env=env, capture_output=True, timeout=120)
    return run.returncode


def copy_project(source, folder):
    # Compiled files are left behind, so that none can stand in for a mutated module.
    ignore = shutil.ignore_patterns("__pycache__")
    for part in "trio_lifecycle", "tests":
        shutil.copytree(Path(source, part), Path(folder, part), ignore=ignore)
    shutil.copy(Path(source, "pyproject.toml"), folder)


def trial(original, mutant):
    """Return None if the tests fail each time without the guard, or else what went wrong."""
    with tempfile.TemporaryDirectory() as folder:
        copy_project(original, folder)
        module = Path(folder, "trio_lifecycle", mutant.module + ".py")
        source = module.read_text() if module.exists() else ""
        if source.count(mutant.old) != 1:
            return f"its code is in the module {source.count(mutant.old)} times, not once"
        module.write_text(source.replace(mutant.old, mutant.new))
        statuses = [run_tests(folder, mutant.tests) for _ in range(REPEATS)]
    # Only 1 means that a test failed; a mutant that breaks the import proves nothing.
    return None if set(statuses) == {1} else f"pytest ended with {statuses}"


def main(words):
    """Try the mutants that have all these words in their guard or their module."""
    chosen = [m for m in MUTANTS if all(word in f"{m.guard} {m.module}" for word in words)]
    missed = 0
    with tempfile.TemporaryDirectory() as original, ThreadPoolExecutor(os.cpu_count()) as pool:
        copy_project(ROOT, original)
        # Many mutants share their tests, which need to pass only once.
        selections = dict.fromkeys(mutant.tests for mutant in chosen)
        baselines = {tests: pool.submit(run_tests, original, tests) for tests in selections}

        def judge(mutant):
            if baselines[mutant.tests].result() != 0:
                return "its tests do not pass with the guard in place"
            return trial(original, mutant)

        for mutant, problem in zip(chosen, pool.map(judge, chosen), strict=True):
            missed += problem is not None
            print(f"{mutant.guard}: {'MISSED, ' + problem if problem else 'caught'}", flush=True)
    print(f"mutants: {len(chosen) - missed} passed, {missed} failed")
    return missed > 0


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
