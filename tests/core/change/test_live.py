"""`live`, and the `Live` that it passes."""

import threading

import pytest
import trio

import trio_lifecycle as tl

from ...helpers import explored, steady
from .parts import calls, handle, now, numbered, reader, use_for


@explored(5)
async def test_its_user_keeps_running_and_sees_each_value():
    db = numbered("db")
    user = numbered("user", needs={"db": tl.live(db)})
    async with tl.lifecycle(db, user) as app:
        live = user.given[0]["db"]
        seen = [live.get()]
        await app.restart(db)
        seen += [live.get(), await use_for(live, 0)]
    assert isinstance(live, tl.Live) and "db" in repr(live)
    assert (seen, len(user.given)) == ([1, 2, 2], 1)


@explored(5)
async def test_the_order_is_as_with_after():
    db = numbered("db", start=1)
    user = numbered("user", stop_time=2, needs={"db": tl.live(db)}, after=())
    async with tl.lifecycle(db, user):
        pass
    assert (user.times("launched"), db.times("asked")) == ({1: 1}, {1: 3})


@explored(5)
async def test_it_is_unavailable_while_the_provider_is_down_and_after_the_end():
    db = numbered("db", dies={1: 1}, restart=steady(5))
    async with tl.lifecycle(db, it := handle(db)) as app:
        live = app.value(it)
        await trio.sleep(2)
        for ask in live.get, lambda: live.use().__enter__(), lambda: app.value(db):
            with pytest.raises(tl.Unavailable, match="'db'"):
                ask()
        await trio.sleep(5)
        back = live.get()
    assert back == 2 and issubclass(tl.Unavailable, RuntimeError)
    with pytest.raises(tl.Unavailable):
        live.get()


@explored(5)
async def test_its_user_outlives_a_provider_that_gives_up():
    db = numbered("db", dies={1: 1}, critical=False)
    user = numbered("user", needs={"db": tl.live(db)})
    async with tl.lifecycle(db, user):
        await trio.sleep(5)
    assert user.times("asked") == {1: 5}


@explored(5)
async def test_it_works_during_its_users_own_turn():
    seen = []

    async def user(db, stop_token):
        await stop_token.wait()
        seen.append(await use_for(db, 1))

    db = numbered("db")
    async with tl.lifecycle(db, tl.Service(user, needs={"db": tl.live(db)})):
        pass
    assert seen == [1]


@explored(5)
async def test_it_gives_the_result_of_a_job():
    settings = reader("old", "new")
    async with tl.lifecycle(settings, it := handle(settings)) as app:
        live = app.value(it)
        seen = [live.get()]
        await app.reload()
        seen.append(await use_for(live, 1))
    assert seen == ["old", "new"]


@explored(5)
async def test_a_stop_waits_for_the_last_block_and_admits_no_new_one():
    db = numbered("db")
    async with tl.lifecycle(db, it := handle(db)) as app, calls() as call:
        live = app.value(it)
        call(use_for, live, 2)
        call(use_for, live, 4)
        call(app.restart, db, after=1)
        late = call(use_for, live, 1, after=3)
    assert db.times("asked")[1] == 4 and isinstance(late.result, tl.Unavailable)
    assert app.report.clean


@explored(5)
async def test_a_block_that_raises_or_is_cancelled_lets_go():
    db = numbered("db")
    async with tl.lifecycle(db, it := handle(db)) as app:
        live = app.value(it)
        with pytest.raises(KeyError), live.use(), live.use():
            raise KeyError
        with trio.move_on_after(1):
            await use_for(live, 10)
        await app.restart(db)
        returned = now()
    assert (returned, len(db.given)) == (1, 2)


@explored(5)
async def test_a_crash_does_not_wait_and_an_old_block_does_not_hold_the_new_run():
    db = numbered("db", dies={1: 1}, restart=steady())
    async with tl.lifecycle(db, it := handle(db)) as app, calls() as call:
        call(use_for, app.value(it), 6)
        call(app.restart, db, after=3)
    assert db.times("launched") == {1: 0, 2: 2, 3: 3}


@explored(5)
async def test_stop_timeout_bounds_the_wait():
    db = numbered("db", stop_timeout=2)
    async with tl.lifecycle(db, it := handle(db)) as app, calls() as call:
        call(use_for, app.value(it), 50)
        restart = call(app.restart, db, after=1)
    assert (restart.time, app.report.cut_short) == (3, ("db",))


async def test_a_block_in_a_thread_holds_the_stop():
    entered, leave = trio.Event(), threading.Event()

    def work(live):
        with live.use():
            trio.from_thread.run_sync(entered.set)
            leave.wait(30)
            return set(db.open)

    db = numbered("db")
    async with tl.lifecycle(db, it := handle(db), shutdown_timeout=40) as app, calls() as call:
        thread = call(trio.to_thread.run_sync, work, app.value(it))
        await entered.wait()
        call(app.restart, db)
        await trio.testing.wait_all_tasks_blocked()
        leave.set()
    assert (thread.result, len(db.given), app.report.clean) == ({1}, 2, True)


@explored(5)
async def test_a_caller_in_a_block_still_waits_for_an_unrelated_restart():
    db, other = numbered("db"), numbered("other", stop_time=1, after=())
    async with tl.lifecycle(db, other, it := handle(db)) as app:
        with app.value(it).use():
            await app.restart(other)
        returned = now()
    assert returned == 1
