"""`Restart(during_shutdown=True)`."""

import pytest
import trio

import trio_lifecycle as tl
from trio_lifecycle import Trigger

from ...helpers import explored, run_for, steady
from .parts import now, numbered, outcome, subtree


def saver(saved, *, fails_at=(3,), during_shutdown=True, **options):
    """A worker with a backlog of 50 items, which it starts on when it is asked to stop."""
    backlog, failures = list(range(50)), list(fails_at)

    async def save(stop_token, **needs):
        await stop_token.wait()
        while backlog:
            await trio.sleep(1 / 64)
            if backlog[0] in failures:
                failures.remove(backlog[0])
                raise OSError
            saved.append(backlog.pop(0))

    return tl.Service(save, restart=steady(during_shutdown=during_shutdown), **options)


@explored(10)
async def test_a_passing_error_in_the_drain_loses_nothing():
    saved, closed, db = [], [], numbered("db")
    worker = saver(saved, fails_at=(3, 9), needs={"db": db}, stop=lambda: closed.append(1))
    async with tl.lifecycle(db, worker) as app:
        pass
    assert (len(saved), app.report.errors, app.report.clean) == (50, (), True)
    assert len(closed) == 3  # Each of the three runs had a value to close.
    assert db.times("asked") == {1: 2 + 52 / 64}


@explored(3)
async def test_without_it_the_error_is_final():
    saved = []
    with pytest.RaisesGroup(OSError):
        await run_for(1, tl.lifecycle(saver(saved, during_shutdown=False)))
    assert len(saved) == 3


@explored(10)
async def test_a_backoff_ends_when_its_turn_comes_and_the_token_has_fired():
    a = numbered("a", dies={1: 1}, restart=steady(30, during_shutdown=True))
    report = await run_for(2, tl.lifecycle(a, numbered("later", stop_time=1)))
    assert (a.times("launched"), a.times("asked")) == ({1: 0, 2: 3}, {2: 3})
    assert a.triggers == [Trigger.STOP] and report.clean


@explored(5)
async def test_it_is_retried_before_its_turn_too():
    a = numbered("a", dies={1: 2}, restart=steady(during_shutdown=True))
    report = await run_for(1, tl.lifecycle(a, drain_delay=4))
    assert (a.times("launched"), a.times("asked"), report.clean) == ({1: 0, 2: 3}, {2: 5}, True)


@pytest.mark.parametrize("critical", [False, True])
@explored(5)
async def test_one_that_is_still_down_when_its_turn_runs_out_is_cut_short(critical):
    db = numbered("db")
    async with tl.lifecycle(db, saver([], fails_at=[0] * 99, critical=critical)) as app:
        pass
    assert app.report.cut_short == ("save",) and now() <= 8
    assert db.triggers == [Trigger.COMPLETED]


@explored(5)
async def test_the_limit_still_counts():
    a = numbered(
        "a", dies={1: 1}, bad=range(2, 9), restart=steady(2, limit=2, during_shutdown=True)
    )
    with pytest.RaisesGroup(OSError):
        await run_for(2, tl.lifecycle(a))
    assert len(a.given) == 3


@explored(5)
async def test_the_error_of_a_stop_callback_is_not_retried():
    a = numbered("a", stop=lambda: 1 / 0, restart=steady(during_shutdown=True))
    with pytest.RaisesGroup(ZeroDivisionError):
        await run_for(1, tl.lifecycle(a))
    assert len(a.given) == 1


@explored(5)
async def test_it_is_not_launched_without_its_provider():
    db = numbered("db", dies={1: 1}, restart=steady(30))
    a = numbered("a", needs={"db": db}, restart=steady(during_shutdown=True))
    report = await run_for(2, tl.lifecycle(db, a))
    assert len(a.given) == 1 and set(report.cut_short) == {"a", "db"}


@explored(5)
async def test_one_that_was_never_launched_is_not_launched():
    a = numbered("a", restart=steady(during_shutdown=True))
    await outcome(run_for, 1, tl.lifecycle(numbered("slow", start=5), a))
    assert a.given == []


@explored(5)
async def test_it_works_in_a_subtree():
    saved = []
    report = await run_for(1, tl.lifecycle(subtree(saver(saved))))
    assert len(saved) == 50 and report.clean


@explored(5)
async def test_it_applies_to_a_removal():
    saved = []
    async with tl.lifecycle(g := tl.group()) as app:
        await app.value(g).add(saver(saved))
        report = await app.value(g).remove("save")
    assert len(saved) == 50 and report.clean
