"""What all topics share: interleaved samples, child programs, and tables."""

import gc
import subprocess
import sys
import threading
import time
from contextlib import contextmanager
from pathlib import Path
from statistics import median


def sample(measures, rounds):
    """Take the measures in turn, again and again, so that a noisy moment hits all alike."""
    samples = {name: [] for name in measures}
    order = list(measures)
    for _ in range(rounds + 1):
        for name in order:
            gc.collect()
            samples[name].append(measures[name]())
        order.reverse()
    return {name: values[1:] for name, values in samples.items()}


def ratio(these, those):
    """Compare within each round, since a shared machine changes speed between rounds."""
    return median(this / that for this, that in zip(these, those, strict=True))


def seconds(fn, *args):
    began = time.perf_counter()
    fn(*args)
    return time.perf_counter() - began


@contextmanager
def program(name, timeout=600):
    """Run a function of programs.py as a child. Yield the process, and its first line."""
    command = [sys.executable, Path(__file__).with_name("programs.py"), name]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL) as process:
        # A wait with a timeout of its own would poll, which would blur the figures.
        watchdog = threading.Timer(timeout, process.kill)
        watchdog.start()
        try:
            if not (line := process.stdout.readline().decode().strip()):
                raise RuntimeError(f"{name} did not start")
            yield process, line
        finally:
            watchdog.cancel()
            process.kill()


def row(label, *cells):
    print(f"| {label:48} |", *(f"{cell:>16} |" for cell in cells), flush=True)


def table(*headings):
    print()
    row(*headings)
    row(*["---"] * len(headings))


def ratio_table():
    table("ratio", "measured", "limit", "aim")


def ratio_row(label, values, limit="", aim=""):
    row(label, ", ".join(f"{value:.2f}" for value in values), limit, aim)
