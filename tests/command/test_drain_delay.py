"""The default drain delay under a master."""

import os
import signal
import time

import pytest

from .harness import Load, ask, get

DELAY = "keeps serving until requests stop coming"


def poll(port, times=4):
    for _ in range(times):
        time.sleep(0.6)
        get(port, "/readyz")


def test_sigterm_to_the_master_delays_every_worker_though_none_has_seen_the_polls(site):
    site.release("v1", probes=True)
    site.start()
    probes, port = site.port("probes"), site.port()
    # A long interval, so that the polls are still recent after a slow deploy.
    poll(probes, 2)
    time.sleep(3)
    poll(probes, 1)
    site.deploy("v2", probes=True)
    assert DELAY not in site.log
    poll(probes, 1)
    with Load(ask, port) as load:
        site.send(signal.SIGTERM)
        site.expect_log(DELAY, 2)
        status, _ = get(probes, "/readyz")
        load.more(30)
        assert site.events("drain", "v2") == []
    assert (status, site.finish()) == (503, 0)


@pytest.mark.parametrize("how", ["SIGINT", "stop", "SIGTERM to a worker"])
def test_nothing_else_does(site, how):
    site.release("v1", probes=True)
    site.launch(workers=1)
    (pid,) = site.until_ready()
    poll(site.port("probes"))
    if how == "stop":
        assert site.begin("stop")()["ok"]
    else:
        if how == "SIGTERM to a worker":
            os.kill(pid, signal.SIGTERM)
            site.expect("closed")
        site.send(signal.SIGINT)
    assert site.finish() == 0
    assert DELAY not in site.log
