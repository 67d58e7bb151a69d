"""Signals and deaths at each phase of a deploy."""

import os
import signal

import pytest

from ..program.scripts import linux_only
from .harness import PHASES, Load, ask

pytestmark = [linux_only, pytest.mark.timeout(180), pytest.mark.parametrize("phase", PHASES)]


@pytest.fixture
def site(site):
    site.release("v1")
    site.start()
    site.port()
    return site


def test_sigterm_stops_both_sets_in_order(site, phase):
    pending = site.deploy_until(phase)
    site.send(signal.SIGTERM)
    site.expect_log("stops, because of SIGTERM")
    if phase == "drain":
        site.let_go()
    assert site.finish() == 0
    assert site.pids("closed") == site.pids("start")
    result = pending()
    assert result is not None
    assert phase == "drain" or not result["ok"]
    assert "Traceback" not in site.log


def test_sighups_during_a_deploy_share_one_more(site, phase):
    with Load(ask, site.port()):
        pending = site.deploy_until(phase)
        site.release("v3")
        for count in 2, 3:
            site.send(signal.SIGHUP)
            site.expect_log("a deploy is asked for", count)
        assert site.begin("status")() is not None
        assert site.events("import", "v3") == []
        site.let_go()
        assert pending()["ok"]
        site.expect_log("the deploy is done", 3)
    site.expect_serving("v3")
    site.stop()
    assert len(site.events("import")) == 6


def test_a_new_workers_death_fails_the_deploy_unless_it_was_in_service(site, phase):
    old, before = site.expect_serving("v1"), site.footprint()
    pending = site.deploy_until(phase)
    os.kill(site.expect("import", "v2")[0].pid, signal.SIGKILL)
    if phase == "drain":
        site.expect("running", "v2", 3)
        site.let_go()
        assert pending()["ok"]
        site.expect_serving("v2")
    else:
        result = pending()
        assert not result["ok"]
        assert "worker 0 was ended by signal 9" in result["text"]
        assert site.expect_serving("v1") == old
    assert ask(site.port()).release == ("v2" if phase == "drain" else "v1")
    site.expect_footprint(before)
    site.stop()


def test_an_old_workers_death_does_not_harm_the_deploy(site, phase):
    before = site.footprint()
    pending = site.deploy_until(phase)
    os.kill(site.expect("import", "v1")[0].pid, signal.SIGKILL)
    if phase != "drain":
        site.expect_log("it is replaced")
    with Load(ask, site.port()):
        site.let_go()
        result = pending()
    site.expect_serving("v2")
    site.expect_footprint(before)
    # One that dies while it is finishing its work may have lost some.
    assert result["ok"] == (phase != "drain"), result
    site.send(signal.SIGTERM)
    assert site.finish() == (phase == "drain")


def test_if_the_master_is_killed_both_sets_stop_in_order_and_free_the_port(site, phase):
    site.deploy_until(phase)
    site.send(signal.SIGKILL)
    site.master.wait()
    if phase == "drain":
        site.expect("drain", "v2", 2)
        site.let_go()
    assert site.finish() == -signal.SIGKILL
    assert site.pids("closed") == site.pids("start")
    assert "Traceback" not in site.log
