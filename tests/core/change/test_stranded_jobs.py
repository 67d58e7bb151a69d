"""A finished job outlives a provider that gives up, and is then due to run again."""

import pytest
import trio

import trio_lifecycle as tl

from ...helpers import explored, steady
from .parts import calls, now, numbered, outcome, reader, states


def job_on(*providers, **options):
    """Return a job that needs these, and a list of the values that each of its runs got."""
    runs = []

    async def work(**needs):
        runs.append(tuple(needs.values()))

    return tl.job(work, needs={each.name: each for each in providers}, **options), runs


def fallen(name="cache", **options):
    return numbered(name, dies={1: 1}, critical=False, **options)


@explored(5)
async def test_a_critical_one_fails_the_lifecycle():
    db, cache = numbered("db", dies={1: 2}, restart=steady()), fallen()
    job, runs = job_on(db, cache)
    app = tl.lifecycle(db, cache, job)
    with trio.move_on_after(100):
        await outcome(app.run)
    assert runs == [(1, 1)] and now() == 3
    assert app.report.ending is tl.Ending.FAILED
    assert str(app.report.errors[-1]) == "'work' needs 'cache', which gave up"


@explored(5)
async def test_an_optional_one_fails_and_comes_back_with_its_provider():
    db, cache = numbered("db"), fallen()
    job, runs = job_on(db, cache, critical=False)
    async with tl.lifecycle(db, cache, job) as app:
        await trio.sleep(2)
        seen = [states(app)["work"]]
        for service in db, cache:
            await app.restart(service)
            await trio.sleep(1)
            seen.append(states(app)["work"])
    assert seen == ["finished", "failed", "finished"]
    assert runs == [(1, 1), (2, 2)]


@pytest.mark.parametrize("is_direct", [True, False])
@explored(5)
async def test_it_waits_for_a_provider_that_the_same_restart_revives(is_direct):
    db = numbered("db", critical=False)  # so that the job does not wait for it to be up
    cache = fallen(needs={"db": db})
    index = numbered("index", needs={"cache": cache}, critical=False)
    job, runs = job_on(db, cache if is_direct else index)
    async with tl.lifecycle(db, cache, index, job) as app:
        await trio.sleep(2)
        await app.restart(db)
        await trio.sleep(10)
    assert runs == [(1, 1), (2, 2)]


@explored(5)
async def test_it_fails_if_a_revival_is_refused():
    db, cache = numbered("db"), fallen()
    # It takes a while to stop, so the refusal comes after the job has begun to wait.
    index = numbered("index", stop_time=5, needs={"cache": cache}, critical=False)
    job, runs = job_on(db, index, critical=False)
    async with tl.lifecycle(db, cache, index, job) as app, calls() as call:
        call(app.restart, index, after=2)
        call(app.restart, db, after=3)
        await trio.sleep(10)
        state = states(app)["work"]
    assert state == "failed" and runs == [(1, 1)]


@explored(5)
async def test_a_reload_does_not_wait_for_it():
    settings, cache = reader(1, 2), fallen()
    job, runs = job_on(cache, reloadable=True)
    async with tl.lifecycle(settings, cache, job) as app:
        await trio.sleep(2)
        await app.reload()
        seen = now(), app.value(settings)
    assert seen == (2, 2) and runs == [(1,)]
