"""What lets the suite run quickly, side by side, and the same however it was started."""

import gc
import os
import signal
import sys

import coverage
import pytest

pytest_plugins = ["pytester", "trio_lifecycle.testing.plugin"]

# Without compiled files, each of many hundred child processes would compile the package anew.
os.environ.pop("PYTHONDONTWRITEBYTECODE", None)
sys.dont_write_bytecode = False

# These repeat, at length or in whole programs, what other tests cover. Measuring them would double
# their cost, so the coverage gate has to be met without them.
UNMEASURED = (
    "tests/examples/",
    "tests/test_docs.py",
    "tests/model/test_processes.py",
    "tests/program/test_reload_under_load.py",
    "::test_random_programs_keep_every_guarantee",
    "::test_random_clients_are_answered",
    "::test_ten_thousand_services",
    "::test_restarts_leave_memory_flat",
    "::test_holding_one_key_a_million_times",
    "::test_holds_cost_a_logarithmic_number",
    "::test_outside_systemd_or_with_nobody_listening_it_does_no_harm[/",
    "::test_many_deploys_leave",
)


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


@pytest.hookimpl(trylast=True)
def pytest_collection_modifyitems(config, items):
    """Begin with the tests that have asked for more time, so that none is left to end alone."""
    if not hasattr(config, "workerinput"):
        return
    long = [item for item in items if item.get_closest_marker("timeout")]
    items[:] = [item for item in items if not item.get_closest_marker("timeout")]
    for position, item in enumerate(long):
        # A worker holds two tests at a time, and a long one must not wait for another.
        items.insert(2 * position, item)


def pytest_collection_finish():
    # The modules and the collected tests live to the end. No later collection need walk them.
    gc.collect()
    gc.freeze()
    gc.set_threshold(10_000)


@pytest.hookimpl(wrapper=True)
def pytest_runtest_protocol(item):
    measurement = coverage.Coverage.current()
    if measurement is None or not any(part in item.nodeid for part in UNMEASURED):
        return (yield)
    with pytest.MonkeyPatch.context() as patch:
        patch.delenv("COVERAGE_PROCESS_CONFIG", raising=False)  # it starts coverage in a child
        measurement.stop()
        try:
            return (yield)
        finally:
            measurement.start()
