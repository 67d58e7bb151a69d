"""A release that breaks a moment after the switch is undone, and the old one serves again."""

import http.client
import os
import signal
import time
from contextlib import closing

import pytest

from ..program.scripts import is_gone, linux_only
from .harness import PATIENCE, Load, ask, ask_web, parse

pytestmark = [linux_only, pytest.mark.timeout(180)]

WEB = {"web": ["127.0.0.1:0"]}
#: A probation that ends only in a failure.
ENDLESS = "--probation", "600"


def on_probation(site, **settings):
    site.release("v2", **settings)
    pending = site.begin("reload")
    site.wait_until(lambda: ask(site.port()).release == "v2")
    return pending


@pytest.mark.parametrize(
    ("point", "why"), [("work", "a crash"), ("check", "is not ready: 'able': the probe returned")]
)
def test_the_old_workers_come_back_and_no_request_fails(site, point, why):
    site.release("v1", **WEB)
    site.start(*ENDLESS)
    old, before = site.expect_serving("v1"), site.footprint()
    with Load(ask, site.port()) as raw, Load(ask_web, site.port("web")) as web:
        pending = on_probation(site, **WEB)
        web.more()
        site.fail("v2", point, 1)
        result = pending()
    assert (result["ok"], why in result["text"]) == (False, True), result
    assert result["text"].startswith("worker 1 ")
    assert raw.replies[-1].release == web.replies[-1].release == "v1"
    assert "v2" in web.releases
    assert site.expect_serving("v1") == old
    site.expect_footprint(before)
    site.stop()


def test_files_that_are_overwritten_in_place_can_be_rolled_back(site):
    site.release("v1")
    site.start(*ENDLESS, program=["v1/program.py"])
    old = site.expect_serving("v1")
    pending = site.begin("reload")
    site.wait_until(lambda: ask(site.port()).pid not in old)
    os.kill(ask(site.port()).pid, signal.SIGKILL)
    assert "was ended by signal 9" in pending()["text"]
    assert site.expect_serving("v1") == old
    site.stop()


def test_a_service_that_is_down_for_an_instant_fails_it(site):
    site.release("v1")
    site.start(*ENDLESS, workers=1)
    site.mark("flicker-v2")
    site.release("v2", flickers=True)
    assert "is not ready: 'flicker'" in site.begin("reload")()["text"]
    site.stop()


def test_with_no_probation_readiness_is_not_judged(site):
    site.release("v1")
    site.start(workers=1)
    site.fail("v2", "check")
    site.deploy("v2")
    assert ask(site.port()).release == "v2"
    site.stop()


def test_a_new_worker_that_blocks_fails_it(site):
    site.release("v1")
    site.start(*ENDLESS, "--stall-timeout", "4", workers=1)
    pending = on_probation(site, budget=0.2)
    os.kill(ask(site.port()).pid, signal.SIGSTOP)
    assert "has been blocked" in pending()["text"]
    assert ask(site.port()).release == "v1"
    site.send(signal.SIGTERM)
    site.finish()  # a busy machine may miss so short a budget


def test_old_workers_see_their_clients_off_and_keep_new_ones_when_they_are_back(site):
    def connect():
        return closing(http.client.HTTPConnection("127.0.0.1", site.port("web"), timeout=PATIENCE))

    def get(connection):
        connection.request("GET", "/")
        response = connection.getresponse()
        return parse(response.read()).release, response.will_close

    site.release("v1", **WEB)
    site.start(*ENDLESS, workers=1)
    with connect() as kept, connect() as events:
        events.request("GET", "/events")
        stream = events.getresponse()
        with Load(lambda: get(kept)) as load:
            pending = on_probation(site, **WEB)
            assert parse(stream.read()).release == "v1"
            site.wait_until(lambda: load.replies[-1] == ("v2", False))
            site.fail("v2", "work")
            assert not pending()["ok"]
    assert load.replies.count(("v1", True)) == 1
    assert load.replies[-1] == ("v1", False)
    site.stop()


def test_a_bug_under_a_leader_fails_the_deploy_and_the_old_release_leads_again(site):
    site.release("v1", led=True)
    site.start("--probation", "0.1")
    site.expect("leading", "v1")
    old = site.expect_serving("v1")
    with Load(ask, site.port()), Load(ask, site.port("led")) as led:
        site.hold("v2", "chore")
        site.fail("v2", "chore")
        site.release("v2", led=True)
        pending = site.begin("reload")
        site.expect("chore", "v2")
        site.expect("has-led", "v1")
        beats = len(site.events("beat", "v1"))
        time.sleep(1.5)  # far longer than the probation, which must wait for the job
        assert len(site.events("beat", "v1")) == beats
        site.let_go()
        result = pending()
        site.expect("leading", "v1", 2)
    assert (result["ok"], "v2 is broken at chore" in result["text"]) == (False, True), result
    assert led.replies[-1].release == "v1"
    site.expect("beat", "v1", beats + 1)
    assert site.expect_serving("v1") == old
    site.stop()


def test_a_server_under_a_leader_keeps_its_address_as_the_lead_moves(site):
    site.release("v1", led=True)
    site.start()
    with Load(ask, port := site.port("led")) as load:
        site.deploy("v2", led=True)
        assert site.events("leading", "v2")
        # Only one of the two workers has this service.
        assert "in 1 worker" in site.begin("restart", name="leader/lead")()["text"]
        assert "no service" in site.begin("restart", name="leader/nobody")()["text"]
        os.kill(leading := ask(port).pid, signal.SIGHUP)
        site.wait_until(lambda: load.replies[-1].pid != leading)
    assert {event.detail for event in site.events("port-led")} == {str(port)}
    site.until_ready()
    site.stop()


def test_a_set_with_a_worker_that_is_stopping_is_never_put_in_service(site):
    site.release("v1")
    site.start()
    with Load(ask, site.port()) as load:
        site.hold("v2", "drain", 0)
        pending = site.deploy_until("start")
        site.fail("v2", "work", 0)
        site.expect("drain", "v2")
        (site.folder / "hold-v2-1-start").unlink()
        load.more(30)
        site.let_go()
        assert "a crash" in pending()["text"]
    assert load.releases == {"v1"}
    site.stop()


def test_sigterm_on_probation_stops_both_sets(site):
    site.release("v1")
    site.start(*ENDLESS)
    pending = on_probation(site)
    workers = site.begin("status")()["status"]["workers"]
    assert [(each["role"], each["release"][-2:]) for each in workers] == [
        *[("current", "v2")] * 2,
        *[("old", "v1")] * 2,
    ]
    assert not any(is_gone(each["pid"]) for each in workers)
    site.stop()
    assert pending() == {
        "version": 1, "type": "result", "ok": False, "text": "the master is stopping"
    }  # fmt: skip
    assert site.pids("closed") == site.pids("start")


@pytest.mark.parametrize(("point", "passes"), [("lead", False), ("chore", True)])
def test_a_service_under_a_leader_must_start_in_time_but_a_job_may_go_on(site, point, passes):
    site.release("v1", led=True)
    site.start("--probation", "0.1", "--start-timeout", "8", workers=1)
    site.hold("v2", point)
    site.release("v2", led=True)
    result = site.begin("reload")()
    site.let_go()
    assert result["ok"] == passes, result
    assert passes or "after 8s: 'leader/lead' is starting" in result["text"]
    site.stop()


def test_a_new_worker_that_does_not_answer_fails_it_long_before_it_counts_as_stalled(site):
    site.release("v1")
    site.start(*ENDLESS, "--stall-timeout", "600", workers=1)
    pending = on_probation(site)
    os.kill(ask(site.port()).pid, signal.SIGSTOP)
    assert "has not said within 6s that it is ready" in pending()["text"]
    site.stop()


def test_an_old_leader_that_fails_as_it_gives_way_is_a_loss(site):
    site.release("v1", led=True)
    site.start(workers=1)
    site.expect("leading")
    site.fail("v1", "has-led")
    site.release("v2", led=True)
    result = site.begin("reload")()
    site.send(signal.SIGTERM)
    assert (result["ok"], site.finish()) == (False, 1)
    assert result["text"].startswith("deployed")
    assert "v1 is broken at has-led" in result["text"]


def test_what_is_lost_in_a_deploy_that_is_undone_is_told_by_that_deploy_alone(site):
    site.release("v1", led=True)
    site.start(workers=1)
    site.expect("leading")
    site.mark("lose-v1-all-has-led")
    site.fail("v2", "chore")
    site.release("v2", led=True)
    undone = site.begin("reload")()
    [loss] = site.begin("status")()["status"]["losses"]
    (site.folder / "lose-v1-all-has-led").unlink()
    site.deploy("v3", led=True)
    site.send(signal.SIGTERM)
    assert site.finish() == 1
    assert "'leader/lead' was cut short: an item is gone" in loss
    assert undone["text"].endswith(f"the old workers go on, but old {loss}")
