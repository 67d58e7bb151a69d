"""What lets the suite run quickly, side by side, and the same however it was started."""

import gc
import os
import signal
import sys

import pytest

pytest_plugins = ["pytester", "trio_lifecycle.testing.plugin"]

# Without compiled files, each of many hundred child processes would compile the package anew.
os.environ.pop("PYTHONDONTWRITEBYTECODE", None)
sys.dont_write_bytecode = False


def pytest_configure():
    # A shell's background job ignores SIGINT and SIGQUIT, and nohup ignores SIGHUP. Every child
    # would inherit that, and the tests that send these signals would wait in vain.
    for number in signal.SIGINT, signal.SIGQUIT, signal.SIGHUP:
        if signal.getsignal(number) == signal.SIG_IGN:
            usual = signal.default_int_handler if number == signal.SIGINT else signal.SIG_DFL
            signal.signal(number, usual)


@pytest.hookimpl(optionalhook=True)
def pytest_xdist_auto_num_workers():
    """Many tests mostly wait, so one worker for each core would leave the cores idle."""
    return min(3 * (os.cpu_count() or 1), 16)


def pytest_collection_finish():
    # The modules and the collected tests live to the end. No later collection need walk them.
    gc.collect()
    gc.freeze()
