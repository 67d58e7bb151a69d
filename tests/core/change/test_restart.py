"""`app.restart`."""

import pytest
import trio

import trio_lifecycle as tl
from trio_lifecycle import Trigger

from ...helpers import explored, hang, logged, steady
from .parts import calls, now, numbered, outcome, states, subtree


@pytest.mark.parametrize("by_name", [False, True])
@explored(5)
async def test_it_takes_its_holders_along_and_nothing_else(by_name, caplog):
    caplog.set_level("INFO")
    db = numbered("db", start=1, stop_time=2)
    holder = numbered("holder", stop_time=1, needs={"db": db})
    other = numbered("other")
    async with tl.lifecycle(db, holder, other) as app:
        await app.restart("db" if by_name else db)
        seen = now(), app.value(db)
        await trio.sleep(1)
    assert seen == (5, 2)
    assert (holder.times("asked")[1], db.times("asked")[1]) == (1, 2)
    assert holder.given == [{"db": 1}, {"db": 2}]
    assert db.triggers == holder.triggers == [Trigger.RESTART, Trigger.COMPLETED]
    assert len(other.given) == 1
    assert app.report.clean and app.report.services["db"].restarts == 1
    assert len(logged(caplog, "restart_requested")) == 1


@explored(5)
async def test_each_run_gets_its_stop_callback():
    closed = []
    a = numbered("a", stop=lambda value: closed.append(value))
    async with tl.lifecycle(a) as app:
        await app.restart(a)
    assert closed == [1, 2]


@explored(5)
async def test_it_counts_towards_no_limit():
    a = numbered("a", dies={4: 1}, restart=steady(limit=1))
    async with tl.lifecycle(a) as app:
        for _ in range(3):
            await app.restart(a)
        await trio.sleep(5)
    assert a.times("launched") == {1: 0, 2: 0, 3: 0, 4: 0, 5: 2}


@explored(5)
async def test_the_error_of_the_new_run_is_raised_and_then_retried():
    a = numbered("a", bad={2}, restart=steady())
    async with tl.lifecycle(a) as app:
        error = await outcome(app.restart, a)
        await trio.sleep(5)
    assert error.args == ("a 2",)
    assert a.times("ready") == {1: 0, 3: 1}
    assert app.report.errors == ()


@explored(5)
async def test_the_error_of_a_critical_new_run_ends_the_lifecycle():
    a = numbered("a", bad={2})
    with pytest.RaisesGroup(OSError):
        async with calls() as call:
            app = tl.lifecycle(a)
            restart = call(app.restart, a, after=1)
            ended = await outcome(app.run)
        raise ended
    assert restart.result is ended.exceptions[0]


@explored(5)
async def test_a_start_timeout_of_the_new_run_is_raised():
    a = numbered("a", slow={2}, start_timeout=3, critical=False)
    async with tl.lifecycle(a) as app:
        error = await outcome(app.restart, a)
    assert isinstance(error, TimeoutError)


@explored(5)
async def test_an_error_of_the_old_runs_stop_is_raised():
    def close():
        raise KeyError("close")

    a = numbered("a", stop=close, critical=False)
    async with tl.lifecycle(a) as app:
        error = await outcome(app.restart, a)
    assert isinstance(error, KeyError) and error in app.report.errors


@explored(5)
async def test_it_cuts_a_backoff_short():
    a = numbered("a", dies={1: 1}, restart=steady(30))
    async with tl.lifecycle(a) as app:
        await trio.sleep(2)
        await app.restart(a)
        await trio.sleep(100)
    assert a.times("launched") == {1: 0, 2: 2}


@explored(5)
async def test_it_runs_a_job_again():
    async def clock():
        return now()

    job = tl.job(clock)
    holder = numbered("holder", needs={"time": job})
    async with tl.lifecycle(job, holder) as app:
        await trio.sleep(3)
        await app.restart(job)
        await trio.sleep(1)
    assert holder.given == [{"time": 0}, {"time": 3}]


@explored(5)
async def test_it_revives_a_service_that_gave_up_and_its_holders():
    a = numbered("a", dies={1: 1}, critical=False)
    holder = numbered("holder", needs={"a": a}, critical=False)
    async with tl.lifecycle(a, holder) as app:
        await trio.sleep(2)
        before = states(app)
        refused = await outcome(app.restart, holder)
        await app.restart(a)
        await trio.sleep(1)
        after = states(app)
    assert before == {"a": "failed", "holder": "failed"}
    assert isinstance(refused, RuntimeError) and "'a'" in str(refused)
    assert after == {"a": "running", "holder": "running"}
    assert holder.triggers[-1] is Trigger.COMPLETED


@explored(5)
async def test_a_revived_service_keeps_its_place_in_the_shutdown():
    first, last = numbered("first"), numbered("last", stop_time=1)
    a = numbered("a", dies={1: 1}, stop_time=1, critical=False)
    async with tl.lifecycle(first, a, last) as app:
        await trio.sleep(2)
        await app.restart(a)
    assert (a.times("asked"), first.times("asked")) == ({2: 3}, {1: 4})


@explored(5)
async def test_it_waits_for_a_provider_that_is_down():
    db = numbered("db", dies={1: 1}, restart=steady(5))
    holder = numbered("holder", needs={"db": db})
    async with tl.lifecycle(db, holder) as app:
        await trio.sleep(2)
        await app.restart(holder)
        returned = now()
    assert returned == 6 and holder.given[-1] == {"db": 2}


@explored(5)
async def test_it_fails_if_the_provider_that_it_waits_for_gives_up():
    db = numbered("db", dies={1: 1}, bad={2}, restart=steady(5, limit=1), critical=False)
    holder = numbered("holder", needs={"db": db}, critical=False)
    async with tl.lifecycle(db, holder) as app:
        await trio.sleep(2)
        error = await outcome(app.restart, holder)
    assert isinstance(error, Exception)


@explored(10)
async def test_unrelated_restarts_do_not_wait_for_each_other():
    slow, quick = numbered("slow", stop_time=5), numbered("quick", stop_time=1, after=())
    async with tl.lifecycle(slow, quick) as app, calls() as call:
        both = call(app.restart, slow), call(app.restart, quick, after=1)
    assert [each.time for each in both] == [5, 2]


@pytest.mark.parametrize("delay", [0, 0.5, 1, 1.5, 2, 2.5, 3.5])
@explored(3)
async def test_restarts_of_a_provider_and_its_holder_may_overlap(delay):
    db = numbered("db", start=1, stop_time=1)
    holder = numbered("holder", start=1, stop_time=1, needs={"db": db})
    async with tl.lifecycle(db, holder) as app:
        async with calls() as call:
            both = call(app.restart, db), call(app.restart, holder, after=delay)
        await trio.sleep(10)
    assert [each.result for each in both] == [None, None]
    assert holder.given[-1] == {"db": 2} and app.report.clean


@explored(5)
async def test_it_reaches_into_a_subtree():
    inner, sibling = numbered("inner"), numbered("sibling")
    async with tl.lifecycle(subtree(subtree(inner, sibling, name="deep"))) as app:
        await app.restart("host/deep/inner")
        unknown = await outcome(app.restart, "host/deep/other")
        await app.restart("host")
    assert (len(inner.given), len(sibling.given)) == (3, 2)
    assert isinstance(unknown, LookupError) and app.report.clean


@explored(5)
async def test_an_old_run_that_hangs_is_cut_short_and_waited_for():
    a = numbered("a", stuck={1})
    async with tl.lifecycle(a) as app:
        await app.restart(a)
    assert a.times("launched") == {1: 0, 2: 100}
    assert app.report.cut_short == ("a",)


@explored(5)
async def test_a_service_that_is_still_starting_gets_a_later_run():
    a = numbered("a", start=2)
    app = tl.lifecycle(a)
    async with calls() as call:
        restart = call(app.restart, a, after=1)
        async with app:
            await trio.sleep(10)
    assert restart.result is None and restart.time == a.times("ready")[2]


@explored(5)
async def test_a_service_that_has_not_been_launched_yet_is_launched_once():
    a = numbered("a")
    app = tl.lifecycle(numbered("slow", start=2), a)
    async with calls() as call:
        restart = call(app.restart, a, after=1)
        async with app:
            await trio.sleep(10)
    assert (restart.result, restart.time, a.times("launched")) == (None, 2, {1: 2})


@explored(5)
async def test_a_main_service_that_is_restarted_does_not_complete_the_lifecycle():
    a = numbered("a", main=True)
    async with tl.lifecycle(a) as app:
        await app.restart(a)
        await trio.sleep(1)
        state = app.state
    assert state is tl.State.RUNNING


@explored(5)
async def test_a_revived_service_has_its_whole_limit_again():
    a = numbered("a", bad={1, 2, 3}, restart=steady(limit=1), critical=False)
    async with tl.lifecycle(a) as app:
        await trio.sleep(5)
        await outcome(app.restart, a)
        await trio.sleep(5)
    assert a.times("ready") == {4: 6}


@explored(5)
async def test_one_that_has_given_up_is_revived_only_once_it_has_stopped():
    db = numbered("db", dies={1: 1}, critical=False)
    holder = numbered("holder", stop_time=3, needs={"db": db}, critical=False)
    async with tl.lifecycle(db, holder) as app, calls() as call:
        call(app.restart, db, after=2)
        call(app.restart, db, after=2)
        await trio.sleep(20)
        seen = states(app), holder.given[-1] == {"db": app.value(db)}
    assert seen == ({"db": "running", "holder": "running"}, True)
    assert holder.times("launched")[2] >= 4


@pytest.mark.parametrize("verb", ["restart", "add"])
@explored(5)
async def test_a_run_that_gets_ready_only_after_it_was_recalled_is_not_the_outcome(verb):
    async def connect(db, *, task_status):
        await hang(2)  # its provider crashes meanwhile
        task_status.started(db)
        await trio.sleep_forever()

    db = numbered("db", dies={1: 1 if verb == "add" else 3}, restart=steady())
    holder, group = tl.Service(connect, needs={"db": db}), tl.group()
    async with tl.lifecycle(db, group, *[holder] * (verb == "restart")) as app:
        await (app.restart(holder) if verb == "restart" else app.value(group).add(holder))
        value = app.value(holder)
    assert value == 2


@explored(5)
async def test_a_caller_is_let_go_when_the_reload_ahead_of_it_comes_to_wait_for_it():
    returned_at = []

    async def on_stop():
        if not returned_at:
            await app.restart(first)  # the reload has a new run of this on trial
            returned_at.append(now())

    first, second = numbered("first", reloadable=True), numbered("second", start=2, reloadable=True)
    last = numbered("last", reloadable=True, stop=on_stop)
    async with tl.lifecycle(first, second, last) as app, calls() as call:
        call(app.reload)
        call(app.restart, last, after=1)
        await trio.sleep(60)
    assert returned_at == [4] and app.report.clean
    assert len(first.given) == 3
