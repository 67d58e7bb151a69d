import threading

import pytest
import trio

import trio_lifecycle as tl
from trio_lifecycle.adapters import thread
from trio_lifecycle.testing import fake

from ..helpers import logged, steady


@pytest.mark.parametrize("graceful", [True, False])
async def test_it_gets_its_needs_and_its_event_and_takes_no_limiter_token(graceful, caplog):
    got, running = [], threading.Event()

    def work(stop, db):
        running.set()
        got.append((db, stop.wait(20)))

    db = fake("db", value="pool")
    async with tl.lifecycle(db, thread(work, needs={"db": db}, graceful=graceful)) as app:
        await trio.to_thread.run_sync(running.wait)
        borrowed = trio.to_thread.current_default_thread_limiter().borrowed_tokens
    assert (got, borrowed, app.report.clean, caplog.records) == ([("pool", True)], 0, True, [])


async def test_its_error_is_the_services_failure():
    errors = [OSError(1), OSError(2)]
    raising = iter(errors)

    def work(stop):
        raise next(raising)

    with pytest.raises(ExceptionGroup) as caught:
        await tl.lifecycle(thread(work, restart=steady(0, limit=1))).run()
    assert caught.value.exceptions == (errors[1],)


async def test_an_error_after_cancellation_is_not_lost():
    running = threading.Event()

    def work(stop):
        running.set()
        stop.wait(20)
        raise OSError

    with pytest.RaisesGroup(OSError):
        async with tl.lifecycle(thread(work, graceful=False)):
            await trio.to_thread.run_sync(running.wait)


async def test_one_that_ignores_its_event_is_abandoned_with_its_stack(caplog):
    release, running = threading.Event(), threading.Event()

    def deaf(stop):
        running.set()
        release.wait(20)
        raise ValueError("too late")

    db = fake("db")
    async with tl.lifecycle(db, thread(deaf), shutdown_timeout=1) as app:
        await trio.to_thread.run_sync(running.wait)
    release.set()
    await app.wait_unwound()
    assert app.report.abandoned == ("thread",)
    assert "release.wait(20)" in logged(caplog, "thread_stuck")[0].message
    assert "too late" in logged(caplog, "error")[0].message
