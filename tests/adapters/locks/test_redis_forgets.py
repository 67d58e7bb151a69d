"""Redis loses the lease while its holder still leads, and nobody else begins too soon."""

import pytest
import trio

import trio_lifecycle as tl
from trio_lifecycle.adapters import redis_lock

from ...program.scripts import linux_only
from ...redis_server import needs_redis
from .candidate import Candidate, until
from .contest import FOREVER, ask, microseconds

pytestmark = [linux_only, needs_redis, pytest.mark.timeout(180)]

TTL = 3


def restart(redis):
    redis.kill()
    redis.start()


def evict(redis, policy):
    ask(redis, "config", "set", "maxmemory-policy", policy, "maxmemory", "1")
    ask(redis, "set", "filler", "1")
    ask(redis, "config", "set", "maxmemory", "0")
    assert "evicted_keys:0" not in ask(redis, "info", "stats")


LOSSES = {
    "empty restart": restart,
    "snapshot": restart,
    "flush": lambda redis: ask(redis, "flushall"),
    "lease evicted": lambda redis: evict(redis, "volatile-lru"),
    "all evicted": lambda redis: evict(redis, "allkeys-lru"),
    "lease deleted": lambda redis: ask(redis, "del", "sweep"),
}


@pytest.mark.parametrize("loss", LOSSES)
async def test_a_newcomer_waits_out_the_lease_that_was_lost(forgetful, loss):
    if loss == "snapshot":
        ask(forgetful, "save")  # of a lock that was released in order
    holder, newcomer = (Candidate(redis_lock(forgetful.url, "sweep", ttl=FOREVER)) for _ in "ab")
    async with tl.lifecycle(holder.service):
        await holder.term()
        LOSSES[loss](forgetful)
        assert ask(forgetful, "exists", "sweep") == "0"
        async with tl.lifecycle(newcomer.service) as app:
            await until(lambda: ask(forgetful, "exists", "sweep") == "1")
            health = await app.health()
        assert ask(forgetful, "get", "sweep") == "unknown"
        assert int(ask(forgetful, "ttl", "sweep")) > FOREVER - 180
    assert newcomer.numbers == []
    assert health.results["leader"].status is tl.CheckStatus.OK


@pytest.mark.parametrize("loss", ["snapshot", "lease evicted", "flush"])
@pytest.mark.parametrize("was_watching", [False, True])
async def test_it_waits_out_the_lost_lease_of_a_holder_that_keeps_no_notes(
    forgetful, loss, was_watching
):
    ask(forgetful, "del", "sweep:notes")
    ask(forgetful, "save")
    ask(forgetful, "set", "sweep", "0" * 32, "ex", str(FOREVER))
    candidate = Candidate(redis_lock(forgetful.url, "sweep", ttl=FOREVER))
    if not was_watching:
        LOSSES[loss](forgetful)
    async with tl.lifecycle(candidate.service):
        if was_watching:
            await until(lambda: ask(forgetful, "exists", "sweep:notes") == "1")
            LOSSES[loss](forgetful)
        await until(lambda: candidate.numbers or ask(forgetful, "get", "sweep") == "unknown")
    assert candidate.numbers == []


async def test_a_stale_lease_from_a_snapshot_does_not_shorten_the_wait(forgetful):
    ask(forgetful, "set", "sweep", "0" * 32, "ex", str(FOREVER))
    ask(forgetful, "save")
    restart(forgetful)
    ask(forgetful, "pexpire", "sweep", "1000")
    candidate = Candidate(redis_lock(forgetful.url, "sweep", ttl=FOREVER))
    async with tl.lifecycle(candidate.service):
        await until(lambda: candidate.numbers or ask(forgetful, "get", "sweep") == "unknown")
    assert candidate.numbers == []


async def test_the_first_use_of_a_key_waits_and_says_so(forgetful, caplog):
    caplog.set_level("INFO", "trio_lifecycle")
    before, began = microseconds(), trio.current_time()
    candidate = Candidate(redis_lock(forgetful.url, "new", ttl=1.5))
    async with tl.lifecycle(candidate.service):
        assert await candidate.term() >= before
        assert trio.current_time() - began > 1.4
    assert "lock_waiting" in [record.lifecycle_event for record in caplog.records]


@pytest.mark.parametrize("loss", ["empty restart", "snapshot", "lease evicted"])
def test_no_two_processes_lead_and_the_numbers_grow(contest, forgetful, loss):
    if loss == "snapshot":
        ask(forgetful, "save")
    first = contest.start(forgetful.url, TTL, count=2)
    LOSSES[loss](forgetful)
    contest.start(forgetful.url, TTL, count=1)
    contest.successor(first)
    contest.stop()
    contest.check()
