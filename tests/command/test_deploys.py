"""A deploy replaces all workers with no failed request, or else changes nothing."""

import os
import re
import signal
import socket
from pathlib import Path

import pytest

from ..program.scripts import is_gone, linux_only
from .harness import Load, ask, ask_on, ask_web, connect, get, listening
from .in_process import command

pytestmark = [linux_only, pytest.mark.timeout(180)]

DEPLOYS = int(os.environ.get("DEPLOYS", "10"))


def test_a_deploy_fails_no_request_and_port_0_stays_one_port_for_each_server(site):
    site.release("v1", web=["127.0.0.1:0"])
    site.start()
    with Load(ask, site.port()) as raw, Load(ask_web, site.port("web")) as web:
        site.release("v2", web=["127.0.0.1:0"])
        site.send(signal.SIGHUP)
        site.expect_log("the deploy is done")
    assert raw.releases == web.releases == {"v1", "v2"}
    assert raw.replies[-1].release == web.replies[-1].release == "v2"
    for name in "tcp", "web":
        assert [int(e.detail) for e in site.events(f"port-{name}")] == [site.port(name)] * 4
    assert site.pids("closed") == site.pids("start", "v1")
    site.expect_serving("v2")
    site.stop()
    assert "Traceback" not in site.log


def test_no_client_sees_broken_code_and_the_old_workers_go_on(site):
    site.release("v1")
    site.start()
    old, before = site.expect_serving("v1"), site.footprint()
    with Load(ask, site.port()) as load:
        site.fail("early", "import")
        site.release("early")
        result = site.begin("reload")()
        assert not result["ok"]
        assert "early is broken at import" in result["text"]
        assert site.expect_serving("v1") == old

        # One new worker is running, and the other fails after it has begun to listen.
        pending = site.deploy_until("start")
        load.more(30)
        site.fail("v2", "start", 1)
        site.let_go()
        result = pending()
        assert not result["ok"]
        assert "v2 is broken at start" in result["text"]
        assert site.expect_serving("v1") == old
        assert site.pids("closed", "v2") == site.pids("start", "v2")

        (site.folder / "current").unlink()
        assert not site.begin("reload")()["ok"]
        assert site.expect_serving("v1") == old
    assert load.releases == {"v1"}
    site.expect_footprint(before)
    site.deploy("v3")
    assert ask(site.port()).release == "v3"
    site.stop()


def test_the_status_shows_new_workers_that_are_still_importing(site):
    site.release("v1")
    site.start()
    pending = site.deploy_until("import")
    shown = command("status", str(site.folder / "control.sock")).stdout
    site.let_go()
    assert pending()["ok"]
    site.stop()
    assert shown.count("it has not called run() yet") == shown.count("new worker") == 2


def test_an_old_worker_keeps_its_client_but_takes_no_new_one(site):
    site.release("v1")
    site.start()
    with connect(site.port()) as sock:
        first = ask_on(sock)
        pending = site.deploy_until("drain")
        assert {ask(site.port()).release for _ in range(30)} == {"v2"}
        site.let_go()
        site.expect("closed", "v1")
        assert ask_on(sock) == first
    assert pending()["ok"]
    site.expect_serving("v2")
    site.stop()


@pytest.mark.parametrize("how", ["never drains", "is frozen"])
def test_an_old_worker_cannot_outstay_its_budget(site, how):
    site.release("v1", budget=0.2)
    site.start(workers=1)
    [old] = site.until_ready()
    if how == "never drains":
        site.hold("v1", "drain")
    else:
        os.kill(old, signal.SIGSTOP)
    site.release("v2")
    result = site.begin("reload")()
    assert is_gone(old)
    site.expect_serving("v2")
    assert result["text"].startswith("deployed")
    assert how == "is frozen" or "'gate' was cut short" in result["text"]
    site.send(signal.SIGTERM)
    assert site.finish() == (not result["ok"])


def test_the_shared_probe_port_says_ready_all_through_a_deploy(site):
    site.release("v1", probes=True)
    site.start()
    with Load(get, site.port("probes"), "/readyz") as load:
        site.hold("v1", "drain")
        pending = site.deploy_until("start", probes=True)
        load.more(30)
        (site.folder / "hold-v2-1-start").unlink()
        site.expect("drain", "v1", 2)
        load.more(30)
        site.let_go()
        assert pending()["ok"]
    assert {status for status, _ in load.replies} == {200}
    site.stop()


def test_a_deploy_may_add_and_drop_addresses(site):
    site.release("v1", tcp={"kept": 0, "dropped": 0}, web=["unix:old.sock"])
    site.start(workers=1)
    dropped = site.wait_until(lambda: listening(site.port("dropped")))
    with Load(ask, site.port("kept")):
        site.hold("v1", "drain")
        site.release("v2", tcp={"added": 0, "kept": 0}, web=["unix:new.sock"])
        pending = site.begin("reload")
        site.expect("drain", "v1")
        assert ask(site.port("added")).release == "v2"
        assert (site.folder / "old.sock").is_socket()
        site.let_go()
        assert pending()["ok"]
    assert not dropped & listening()
    assert not (site.folder / "old.sock").exists()
    assert (site.folder / "new.sock").is_socket()
    site.stop()


def test_a_deploy_to_a_port_in_use_fails_and_gives_back_what_it_had_bound(site):
    site.release("v1")
    site.start(workers=1)
    with socket.create_server(("127.0.0.1", 0)) as taken:
        before = site.footprint()
        site.release("v2", tcp={"tcp": 0, "added": 0, "taken": taken.getsockname()[1]})
        result = site.begin("reload")()
    assert not result["ok"]
    assert "in use" in result["text"]
    site.expect_footprint(before)
    assert ask(site.port()).release == "v1"
    site.stop()


def test_a_queue_worker_with_no_socket_does_each_job_once_across_a_deploy(site):
    jobs = []

    def add_job():
        jobs.append(f"{len(jobs):06}")
        site.mark(f"queue/{jobs[-1]}")
        site.wait_until(lambda: len(os.listdir(site.folder / "queue")) < 5)

    site.release("v1", tcp={})
    site.start()
    with Load(add_job):
        site.expect("job", "v1")
        site.deploy("v2", tcp={})
    site.wait_until(lambda: not os.listdir(site.folder / "queue"))
    site.stop()
    assert sorted(event.detail for event in site.events("job")) == jobs
    assert site.events("job", "v2")


@pytest.mark.timeout(180 + 10 * DEPLOYS)
def test_many_deploys_leave_the_masters_memory_and_descriptors_flat(site):
    def kilobytes():
        status = Path(f"/proc/{site.master.pid}/status").read_text()
        return int(re.search(r"RssAnon:\s*(\d+)", status)[1])

    site.release("v1")
    site.start(workers=1)
    before = site.footprint()
    for number in range(3):  # the first ones fill caches
        site.deploy(f"warm{number}")
    memory = kilobytes()
    for number in range(DEPLOYS):
        site.deploy(f"r{number}")
    growth = kilobytes() - memory
    print(f"{DEPLOYS} deploys: {memory} kB and {growth} kB more")
    # Garbage waits for the collector, so the allowance is fixed, whatever the number of deploys.
    assert growth < 4000
    site.expect_footprint(before)
    assert ask(site.port()).release == f"r{DEPLOYS - 1}"
    site.stop()
