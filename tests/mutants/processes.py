"""The guards of child processes, workers and the exit."""

from . import Mutant

# fmt: off
MUTANTS = [
    Mutant("shield of a process's time to stop", "adapters/_process", "_POLL, shield=True", "_POLL",
           "adapters/test_process whole_group"),
    Mutant("shield of a thread's time to stop", "adapters/_thread",
           "stop_token.deadline, shield=True", "stop_token.deadline",
           "adapters/test_thread ignores"),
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
    Mutant("no faulthandler thread across a fork", "_program/_watchdog",
           "        watchdog._clear_backstop()\n", "",
           "program/test_forks whole_interpreter"),
]
# fmt: on
