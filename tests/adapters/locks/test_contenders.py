"""Three contenders in real processes. By their own records, no two lead at once."""

import signal
import time

import pytest

from ...program.scripts import is_gone, linux_only
from ...redis_server import needs_redis
from .contest import FOREVER, PATIENCE, wait_until
from .proxy import Proxy

pytestmark = [linux_only, pytest.mark.timeout(180)]

#: A third of it is how long a leader may stall before its lease and its belief part ways.
TTL = 3


@pytest.fixture(params=["file", pytest.param("redis", marks=needs_redis)])
def lock(request, tmp_path):
    """A function from a ttl to the arguments of a contender."""
    if request.param == "file":
        return lambda ttl: [tmp_path / "lock"]
    url = request.getfixturevalue("redis").url
    return lambda ttl: [url, ttl]


def test_a_stopped_leader_drains_and_then_hands_over_even_if_it_has_forked(contest, lock):
    first = contest.start(*lock(FOREVER))
    contest.stop(first.pid)
    second = contest.successor(first)
    contest.ask_for_forks()
    (child,) = wait_until(lambda: contest.children(second))
    contest.stop(second.pid)
    third = contest.successor(second)
    assert not is_gone(child)
    contest.stop()
    contest.check()
    assert [r.pid for r in contest.records("drained")] == [first.pid, second.pid, third.pid]
    assert {record.detail for record in contest.records("health")} == {"ok"}
    assert "Traceback" not in contest.log.read_text()


def test_a_killed_leader_is_replaced_even_if_it_has_forked(contest, lock):
    contest.start(*lock(1.5))
    first = contest.pause_leader()
    contest.kill(first.pid)
    contest.successor(first)
    second = contest.pause_leader(forked=True)
    (child,) = contest.children(second)
    contest.kill(second.pid)
    contest.successor(second)
    assert not is_gone(child)
    contest.stop()
    contest.check()


def test_a_deploy_passes_the_lock_to_a_new_worker(contest, lock):
    serve = ["-m", "trio_lifecycle", "serve", "--workers", "3"]
    master = contest.launch(*lock(FOREVER), command=serve)
    wait_until(lambda: len(contest.health()) == 3 and contest.terms())
    old = set(contest.health())
    contest.send(master, signal.SIGHUP)
    wait_until(lambda: "the deploy is done" in contest.log.read_text())
    wait_until(lambda: contest.terms()[-1].pid not in old)
    contest.stop()
    contest.check()
    assert all(term.ended for term in contest.terms())
    assert "Traceback" not in contest.log.read_text()


def test_a_missing_folder_fails_the_program(contest, tmp_path):
    pid = contest.launch(tmp_path / "run" / "lock")
    assert contest.processes[pid].wait(PATIENCE) == 1
    assert "make its folder" in contest.log.read_text()


def test_a_new_worker_that_cannot_use_the_lock_fails_the_deploy(contest, tmp_path):
    (tmp_path / "run").mkdir()
    serve = ["-m", "trio_lifecycle", "serve", "--workers", "1"]
    master = contest.launch(tmp_path / "run" / "lock", command=serve)
    first = wait_until(contest.terms)[0]
    (tmp_path / "run" / "lock").write_text("port = 80\n")
    contest.send(master, signal.SIGHUP)
    wait_until(lambda: "deploy failed" in contest.log.read_text())
    assert "no lock file" in contest.log.read_text()
    assert [(term.pid, term.ended) for term in contest.terms()] == [(first.pid, False)]
    contest.stop()


def test_a_paused_leader_keeps_a_file_lock_even_if_the_file_is_deleted(contest, tmp_path):
    contest.start(tmp_path / "lock", count=2)
    first = contest.pause_leader()
    (tmp_path / "lock").unlink()
    contest.start(tmp_path / "lock", count=1)
    time.sleep(1)
    contest.send(first.pid, signal.SIGCONT)
    contest.successor(first)
    contest.stop()
    contest.check()


def test_a_paused_leader_keeps_a_file_lock(contest, tmp_path):
    contest.start(tmp_path / "lock")
    first = contest.pause_leader()
    time.sleep(0.5)
    contest.send(first.pid, signal.SIGCONT)
    resumed = time.monotonic()
    wait_until(lambda: contest.terms()[0].last > resumed)
    assert [term.ended for term in contest.terms()] == [False]
    contest.stop()
    contest.check()


@needs_redis
def test_a_leader_paused_past_its_lease_has_the_lower_number_and_steps_down(contest, redis):
    contest.start(redis.url, 1.5)
    first = contest.pause_leader()
    second = contest.successor(first)
    contest.send(first.pid, signal.SIGCONT)
    contest.expect_end(first)
    assert first.number < second.number
    assert contest.records("drained") == []
    contest.stop(*contest.processes.keys() - {first.pid})
    wait_until(lambda: [t for t in contest.terms() if t.pid == first.pid and not t.ended])
    contest.stop()
    contest.check(paused=first)


@needs_redis
def test_the_numbers_go_on_growing_after_a_crash_of_a_persistent_redis(contest, redis):
    contest.start(redis.url, TTL)
    # Briefly: the lease is still there afterwards, and keeps the standbys out.
    redis.kill()
    redis.start()
    time.sleep(TTL / 3)
    redis.kill()
    contest.expect_health("degraded", contest.processes)
    last = contest.expect_end(contest.terms()[-1])
    redis.start()
    contest.successor(last)
    contest.stop()
    contest.check()


@needs_redis
@pytest.mark.parametrize("mode", ["refusing", "silent"])
def test_a_leader_that_is_cut_off_steps_down_before_another_begins(contest, redis, mode):
    with Proxy(redis.port) as proxy:
        first = contest.start(proxy.url, TTL, count=1)
        contest.start(redis.url, TTL, count=2)
        others = contest.processes.keys() - {first.pid}
        proxy.mode = mode
        wait_until(lambda: contest.terms()[-1].pid in others)
        contest.expect_health("degraded", [first.pid])
        proxy.mode = "open"
        contest.stop(*others)
        wait_until(lambda: contest.terms()[-1].pid == first.pid)
        contest.expect_health("ok", [first.pid])
        contest.stop()
    contest.check()
