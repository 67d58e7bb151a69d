"""The master starts its workers, watches them, and replaces those that are lost."""

import os
import signal
import time

import pytest

from ..program.scripts import is_gone, linux_only
from .harness import Load, ask, ask_on, connect, get

pytestmark = [linux_only, pytest.mark.timeout(180)]

# It needs no Trio, so it starts at once even on a busy machine.
FAKE = """
import json, os, socket, time
link = socket.socket(fileno=int(os.environ["TRIO_LIFECYCLE_LINK"].split()[1]))
for kind in {kinds}:
    message = dict(version={version}, type=kind, budget=1, novelty=[1])
    link.sendall(json.dumps(message).encode() + b"\\n")
time.sleep(600)
"""


@pytest.mark.parametrize("point", ["import", "start"])
def test_if_the_first_set_cannot_start_the_master_exits_with_the_cause(site, point):
    site.release("v1")
    site.fail("v1", point, 1)
    site.launch()
    assert site.finish() == 1
    [line] = [line for line in site.log.splitlines() if "cannot start" in line]
    assert "worker 1" in line
    assert f"v1 is broken at {point}" in line


def test_a_module_runs_with_its_arguments_and_a_number_for_each_worker(site):
    site.release("v1")
    (site.folder / "entry.py").write_text(
        "import sys\nsys.path[0] = 'v1'\nimport program\nprogram.main()\n"
    )
    site.start(program=["-m", "entry", "--", "--workers", "x"])
    events = site.expect("running", times=2)
    assert [(e.number, e.detail) for e in events] == [(0, "--workers,x"), (1, "--workers,x")]
    site.stop()


def test_a_slow_import_is_not_taken_for_a_stall(site):
    site.release("v1")
    site.hold("v1", "import")
    site.launch("--stall-timeout", "0.3", workers=1)
    [first] = site.expect("import")
    time.sleep(1)  # only time can show that nothing happens
    site.let_go()
    assert site.expect("start")[0].pid == first.pid
    site.send(signal.SIGTERM)
    site.finish()


@pytest.mark.parametrize(("fault", "event"), [("block", "blocked"), ("sicken", "sick")])
def test_a_worker_that_is_blocked_or_not_live_is_replaced(site, fault, event):
    site.release("v1", budget=0.5)
    site.start("--stall-timeout", "1.5", workers=1)
    site.mark(fault)
    [stalled] = site.expect(event)
    site.wait_until(lambda: is_gone(stalled.pid))
    assert ask(site.port()).pid != stalled.pid
    assert "has been blocked, or not live, for 1.5s" in site.log
    assert fault != "block" or "block_the_loop" in site.log
    site.send(signal.SIGTERM)
    site.finish()  # a busy machine may miss so short a budget


def test_a_client_waits_for_the_replacement_of_the_only_worker(site):
    site.release("v1")
    site.start(workers=1)
    [first], before = site.until_ready(), site.footprint()
    site.hold("v1", "import")
    os.kill(first, signal.SIGKILL)
    site.expect("import", times=2)
    with connect(site.port()) as sock:
        site.let_go()
        assert ask_on(sock).pid != first
    site.expect_serving("v1")
    site.expect_footprint(before)
    site.stop()


def test_neither_a_failing_worker_nor_its_replacement_answers_probes(site):
    site.release("v1", probes=True)
    site.start()
    site.hold("v1", "drain")
    site.hold("v1", "start")
    site.mark("crash")
    site.expect("drain")
    with Load(get, site.port("probes"), "/readyz") as load:
        load.more(30)
        (site.folder / "hold-v1-all-drain").unlink()
        site.expect("start", times=3)
        load.more(30)
        site.let_go()
        site.expect_serving("v1")
    assert {status for status, _ in load.replies} == {200}
    site.stop()


def test_a_worker_of_another_version_fails_the_deploy_cleanly(site):
    site.release("v1")
    site.start(workers=1)
    old, before = site.expect_serving("v1"), site.footprint()
    site.release("v2", FAKE.format(version=2, kinds=["hello", "running"]))
    result = site.begin("reload")()
    assert not result["ok"]
    assert "version 2" in result["text"]
    assert site.expect_serving("v1") == old
    assert ask(site.port()).release == "v1"
    site.expect_footprint(before)
    site.stop()
    assert "Traceback" not in site.log


def test_unknown_fields_and_messages_are_ignored(site):
    site.release("v1", FAKE.format(version=1, kinds=["hello", "novelty", "running"]))
    site.launch()
    site.expect_log("2 workers in service")
    site.send(signal.SIGTERM)
    site.finish()
    assert "Traceback" not in site.log


def test_a_worker_that_does_not_end_itself_is_killed_after_its_budget(site):
    deaf = "import signal; signal.signal(signal.SIGTERM, signal.SIG_IGN)"
    site.release("v1", deaf + FAKE.format(version=1, kinds=["hello", "running"]))
    site.launch(workers=1)
    site.expect_log("in service")
    site.send(signal.SIGTERM)
    assert site.finish() == 1
    assert "worker 0 has outlasted its budget, and is killed" in site.log


def test_output_with_no_end_of_line_is_passed_on(site):
    site.release("v1", "import os, time; os.write(2, b'x' * 70_000); time.sleep(600)")
    site.launch(workers=1)
    site.expect_log("worker 0: xxx")
    site.stop()
    assert site.log.count("x") >= 70_000


def test_a_new_set_that_is_late_is_stopped_and_the_old_goes_on(site):
    site.release("v1", FAKE.format(version=1, kinds=["hello", "running"]))
    site.launch("--start-timeout", "4", workers=1)
    site.expect_log("1 worker in service")
    before = site.processes()
    site.release("v2")
    site.hold("v2", "import")
    site.send(signal.SIGHUP)
    site.expect_log("the deploy failed: worker 0 was not running after 4s")
    site.wait_until(lambda: site.processes() == before)
    site.send(signal.SIGTERM)
    site.finish()


def test_a_first_set_that_is_late_is_stopped(site):
    site.release("v1")
    site.hold("v1", "import")
    site.launch("--start-timeout", "0.3")
    assert site.finish() == 1
    assert "was not running after 0.3s: it has not called run() yet" in site.log
