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
    Mutant("cancellation poll before completion", "_core/_conductor",
           "if trio.current_effective_deadline() <= self._crew.now():", "if False:",
           "guarantees Test04"),
    Mutant("shield that severs the services", "_runtime/_refuge",
           "shield=True):\n            await refuge.start", "):\n            await refuge.start",
           "guarantees Test02"),
    Mutant("shield while the refuge opens", "_runtime/_refuge",
           "shield=True):\n            await self._opened", "):\n            await self._opened",
           "guarantees Test04"),
    Mutant("shield of the refuge's system task", "_runtime/_refuge",
           "shield=True):\n                async with", "):\n                async with",
           "guarantees after_the_main_task"),
    Mutant("shield of the alarms", "_runtime/_refuge",
           "shield=True):\n                    await self._work",
           "):\n                    await self._work",
           "start_and_stop nursery_open"),
    Mutant("shield of the budget", "_core/_conductor", "left, shield=True", "left",
           "guarantees Test02"),
    Mutant("shield of the block's wait", "_core/_controller", "CancelScope(shield=True)", "CancelScope()",
           "guarantees Test02"),
    Mutant("shield of the stop callback", "_core/_turn", "CancelScope(shield=True)", "CancelScope()",
           "start_and_stop nursery_open"),
    Mutant("letting go of abandoned work", "_core/_conductor", "self._refuge.let_go()", "pass",
           "guarantees Test05"),
    Mutant("reserve of the budget", "_rules/_budget", "width = self._reserve / self._levels", "width = 0",
           "guarantees Test06"),
    Mutant("sharing what a blocked loop leaves", "_rules/_budget",
           "if left < width * (depth + 1):", "if False:", "guarantees Test06"),
    Mutant("deadlines at the reserve", "_core/_crew",
           "self.alarms.set(self, budget.reserve_starts)", "pass", "start_and_stop shield"),
    Mutant("work wins a tie with its alarm", "_runtime/_alarms", "await trio.lowlevel.checkpoint()", "pass",
           "start_and_stop exactly"),
    Mutant("closed-channel guard", "_observe/_broadcast",
           "if self._closed:\n            return", "pass", "guarantees Test09"),
    Mutant("closed-ledger guard", "_observe/_ledger",
           "if self.closed:\n                return", "pass", "guarantees Test07"),
    Mutant("one shutdown", "_core/_crew",
           "if self.cause is not None:\n            return\n        cause,", "cause,",
           "guarantees Test01"),
    Mutant("later runs join the first", "_core/_controller",
           "if self.state is not State.NEW:", "if False:", "guarantees Test01"),
    Mutant("a stop before the start", "_core/_remote",
           "if self._early is not None:", "if False:", "guarantees Test01"),
    Mutant("a trigger on its way wins", "_core/_crew", "self.pending or (cause", "(cause",
           "guarantees Test03"),
    Mutant("a token keeps its cause", "_data/_token",
           "if self._cause is not None:\n            return\n        self._cause = cause",
           "self._cause = cause", "token cause_stays"),
    Mutant("a callback runs once", "_core/_supervisor", "self._owes_callback &= not calls_back", "pass",
           "restarts adopts"),
    Mutant("second look at the first step", "_core/_supervisor",
           "if self._wants_launch() and self._is_provided_for():", "if True:",
           "start_and_stop first_step"),
    Mutant("the caller's context", "_core/_crew",
           "self._context.run(self._nursery.start_soon, ", "self._nursery.start_soon(",
           "guarantees Test12"),
    Mutant("a repeated signal is the same", "_program/_signals", "<= _SAME_SIGNAL_WITHIN", "< 0",
           "guarantees Test11"),
    Mutant("a waiting body is excused", "_core/_body", "self._excused |= self._waiting", "pass",
           "body in_wait"),
    Mutant("no restart in a shutdown", "_core/_supervisor",
           "self.gave_up or crew.ending:", "self.gave_up:", "restarts is_final"),
    Mutant("no restart beside abandoned work", "_core/_supervisor",
           "self._recall or self.subtrees or", "self._recall or", "subtrees abandoned"),
    Mutant("no backoff alarm left at a launch", "_core/_supervisor",
           "crew.alarms.clear(self)  # due", "pass  # due", "restarts backoff_alarm"),
    Mutant("stale rule", "_health/_monitor", "if stale and", "if False and", "health stale"),
    Mutant("one probe at a time", "_health/_monitor",
           "if self._scope is None:\n            self._begin()\n        elif",
           "if True:\n            self._begin()\n        elif", "health share"),
    Mutant("single firer, by hand", "_services/_timers", "if self._live:", "if False:", "timers one_firer"),
    Mutant("single firer, running", "_services/_timers", "if self._live or self._by_hand:", "if False:",
           "timers one_firer"),
    Mutant("a released hold never fires", "_services/_timers",
           "if not self._overruled[key]:  # it may", "if True:  # it may", "timers just_before"),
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
]
# fmt: on


def run_tests(folder, tests):
    file, keyword = tests.split()
    path = f"tests/{file if '/' in file else 'test_' + file}.py"
    command = [sys.executable, "-B", "-m", "pytest", "-qx", "--timeout=30", path, "-k", keyword]
    env = os.environ | {"PYTHONPATH": folder}  # so that child programs get the copy too
    run = subprocess.run(command, cwd=folder, env=env, capture_output=True, timeout=120)
    return run.returncode


def trial(mutant):
    """Return None if the tests pass with the guard, and fail each time without it."""
    with tempfile.TemporaryDirectory() as folder:
        ignore = shutil.ignore_patterns("__pycache__")
        for part in "trio_lifecycle", "tests":
            shutil.copytree(ROOT / part, Path(folder, part), ignore=ignore)
        shutil.copy(ROOT / "pyproject.toml", folder)
        if run_tests(folder, mutant.tests) != 0:
            return "its tests do not pass with the guard in place"
        module = Path(folder, "trio_lifecycle", mutant.module + ".py")
        source = module.read_text()
        if source.count(mutant.old) != 1:
            return f"its code is in the module {source.count(mutant.old)} times, not once"
        module.write_text(source.replace(mutant.old, mutant.new))
        statuses = [run_tests(folder, mutant.tests) for _ in range(REPEATS)]
    # Only 1 means that a test failed; a mutant that breaks the import proves nothing.
    return None if set(statuses) == {1} else f"pytest ended with {statuses}"


if __name__ == "__main__":
    chosen = [m for m in MUTANTS if all(word in m.guard for word in sys.argv[1:])]
    missed = 0
    with ThreadPoolExecutor(os.cpu_count()) as pool:
        for mutant, problem in zip(chosen, pool.map(trial, chosen), strict=True):
            missed += problem is not None
            print(f"{mutant.guard}: {'MISSED, ' + problem if problem else 'caught'}", flush=True)
    print(f"mutants: {len(chosen) - missed} passed, {missed} failed")
    sys.exit(missed > 0)
