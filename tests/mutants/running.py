"""Runs pytest on a copy of the project, many hundred times, with little cost to start."""

import multiprocessing
import os
import sys
import threading
from multiprocessing.connection import wait

import pytest

PATIENCE = 300

# Imports would cost more than most tests, so each run is forked from a process that has made them.
# None of these may import trio_lifecycle, which each run takes from its own copy.
FORKS = multiprocessing.get_context("forkserver")
FORKS.set_forkserver_preload(["coverage", "pytest", "pytest_trio.plugin", "trio.testing"])
# Starting a process polls all the others, which is not safe while another thread joins one.
ONE_AT_A_TIME = threading.Lock()


def run_tests(folder, tests):
    """Return the status with which pytest ends."""
    file, keyword = tests.split()
    arguments = ["-qx", "--timeout=30", f"tests/{file}.py", "-k", keyword]
    arguments += ["--tb=no", "--assert=plain"]  # nobody reads why a test failed
    arguments += ["--disable-plugin-autoload", "-ppytest_trio.plugin", "-ppytest_timeout"]
    run = FORKS.Process(target=_in_the_copy, args=(folder, arguments))
    with ONE_AT_A_TIME:
        run.start()
    wait([run.sentinel], PATIENCE)
    with ONE_AT_A_TIME:
        run.kill()
        run.join()
    return run.exitcode


def _in_the_copy(folder, arguments):
    status = pytest.ExitCode.INTERNAL_ERROR  # an exception here must not pass for a failed test
    try:
        os.chdir(folder)
        sys.path.insert(0, folder)
        os.environ["PYTHONPATH"] = folder  # so that child programs get the copy too
        for name in [name for name in sys.modules if name.partition(".")[0] == "tests"]:
            del sys.modules[name]
        assert "trio_lifecycle" not in sys.modules
        for descriptor in 1, 2:
            os.dup2(os.open(os.devnull, os.O_WRONLY), descriptor)
        status = pytest.main(arguments)
    finally:
        os._exit(status)  # a mutant may have left threads that never end
