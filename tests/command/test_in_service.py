"""A worker is in service from when its set takes over until it is replaced."""

import pytest

from ..program.scripts import linux_only
from .harness import ask

pytestmark = [linux_only, pytest.mark.timeout(180)]


def test_timers_and_leaders_wait_until_their_set_takes_over(site):
    site.release("v1", timers=True)
    site.start()
    site.expect("tick", "v1", 2)
    site.expect("leading", "v1")
    # One new worker is running, so its wait has not held up its start.
    pending = site.deploy_until("start", timers=True)
    assert site.begin("status")()["ok"]
    assert site.events("tick", "v2") == site.events("leading", "v2") == []
    site.let_go()
    assert pending()["ok"]
    site.expect("tick", "v2", 2)
    site.expect("leading", "v2")
    site.stop()
    assert [each.detail for each in site.events("in-service-at-turn", "v1")] == ["False"] * 2
    assert "True" in [each.detail for each in site.events("in-service-at-turn", "v2")]


def test_a_replacement_starts_and_comes_into_service(site):
    site.release("v1", timers=True)
    site.start()
    site.expect("tick", "v1", 2)
    site.mark("crash")
    assert len({each.pid for each in site.expect("tick", "v1", 3)}) == 3
    site.until_ready()
    site.stop()


def test_a_worker_that_reloads_before_it_is_in_service_keeps_its_socket(site):
    site.release("v1")
    site.start()
    site.hold("v2", "import", 1)
    site.release("v2", reloads=True)
    site.hold("v2", "reload", 1)
    pending = site.begin("reload")
    site.expect("reloaded", "v2")
    (site.folder / "hold-v2-1-import").unlink()
    assert pending()["ok"]
    site.wait_until(lambda: ask(site.port())[:2] == ("v2", 0))
    site.let_go()
    site.expect("reloaded", "v2", 2)
    site.stop()
