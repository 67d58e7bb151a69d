"""From SIGTERM to the exit of an idle program."""

import time
from functools import partial

from .measuring import program, ratio, ratio_row, ratio_table, sample

PROGRAMS = {"ours": "our_idle_app", "bare": "bare_signal_handler", "control": "bare_signal_handler"}


def time_to_exit(name):
    with program(name) as (process, _):
        time.sleep(0.05)
        began = time.perf_counter()
        process.terminate()
        process.wait()
        return time.perf_counter() - began


def main():
    exits = sample({key: partial(time_to_exit, name) for key, name in PROGRAMS.items()}, 61)
    ours, control = (ratio(exits[key], exits["bare"]) for key in ("ours", "control"))
    ratio_table()
    ratio_row("SIGTERM to exit, against a handler", [ours], 1.2, 1.05)
    ratio_row("control: the handler against itself", [control])
