"""Nothing blocks the master or makes it misjudge a worker, and its account is whole."""

import os
import signal
import time
from contextlib import suppress

import pytest

from ..program.scripts import linux_only
from .harness import PROGRAM, ask
from .in_process import command

pytestmark = [linux_only, pytest.mark.timeout(180)]


def test_what_an_old_worker_loses_is_in_the_reload_the_status_and_the_stop(site):
    site.release("v1")
    site.start(workers=1)
    site.fail("v1", "drain")
    site.release("v2")
    result = site.begin("reload")()
    shown = command("status", str(site.folder / "control.sock"))
    stopped = site.begin("stop")()
    assert site.finish() == 1
    assert (result["ok"], shown.returncode, stopped["ok"]) == (False, 0, False)
    assert result["text"].startswith("deployed to 1 worker, but old worker 0 ")
    for text in result["text"], shown.stdout, stopped["text"]:
        assert "v1 is broken at drain" in text


def test_a_stop_during_a_deploy_tells_of_the_old_workers_too(site):
    site.release("v1")
    site.start()
    pending = site.deploy_until("drain")
    stopping = site.begin("stop")
    site.expect("closed", "v2", 2)
    site.fail("v1", "drain", 1)
    site.let_go()
    assert site.finish() == 1
    assert (pending()["ok"], "v1 is broken at drain" in stopping()["text"]) == (False, True)


def test_new_workers_that_fail_alike_are_no_loss(site):
    site.release("v1")
    site.start("--probation", "600")
    site.release("v2")
    site.fail("v2", "drain")
    pending = site.begin("reload")
    site.expect_log("in service", 2)
    site.fail("v2", "work", 0)
    assert "a crash" in pending()["text"]
    site.stop()


def test_a_deploy_may_move_the_control_socket_that_asked_for_it(site):
    site.release("v1")
    site.start(workers=1)
    site.deploy("v2", control="other.sock")
    assert not (site.folder / "control.sock").exists()
    site.release("v3")
    assert site.begin("reload", at="other.sock")()["ok"]
    site.expect_serving("v3")
    site.stop()


@pytest.mark.parametrize("fails", [False, True])
def test_a_reload_during_the_first_start_waits_for_that(site, fails):
    site.release("v1")
    site.hold("v1", "start")
    site.launch(workers=1)
    site.expect("start")
    site.release("v2")
    pending = site.begin("reload")
    assert not site.begin("status")()["ok"]
    if fails:
        site.fail("v1", "start")
    site.let_go()
    assert pending()["ok"] != fails
    if not fails:
        site.expect_serving("v2")
        site.send(signal.SIGTERM)
    assert site.finish() == fails


def test_one_sigterm_does_not_hurry_a_worker_that_is_stopping_already(site):
    site.release("v1")
    site.hold("v1", "drain")
    site.start(workers=1)
    os.kill(site.until_ready()[0], signal.SIGHUP)
    site.expect("drain")
    time.sleep(0.7)  # signals that come closer together count as one anyway
    site.send(signal.SIGTERM)
    site.expect_log("stops, because of SIGTERM")
    time.sleep(0.5)  # only time can show that nothing happens
    site.let_go()
    assert site.finish() == 0


def test_a_pause_of_the_master_is_not_held_against_its_workers(site):
    site.release("v1")
    site.start("--stall-timeout", "3")
    before = site.expect_serving("v1")
    site.send(signal.SIGSTOP)
    time.sleep(3.5)
    assert ask(site.port()).pid in before
    site.send(signal.SIGCONT)
    assert site.expect_serving("v1") == before
    site.stop()
    assert "blocked" not in site.log


def test_a_master_whose_stderr_is_full_still_deploys_and_stops(site):
    # The workers log nothing, so that it is the master alone that finds the pipe full.
    quiet = "import logging; logging.disable()\n" + PROGRAM
    read, write = os.pipe()
    try:
        os.set_blocking(write, False)
        with suppress(BlockingIOError):
            while True:
                os.write(write, b"x")
        os.set_blocking(write, True)
        site.release("v1", quiet)
        site.start(workers=1, stderr=write)
        site.deploy("v2", code=quiet)
        site.stop()
    finally:
        os.close(read)
        os.close(write)
