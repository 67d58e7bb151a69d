"""The body of the block, and waiting for the end."""

import contextlib
import signal

import pytest
import trio

import trio_lifecycle as tl
from trio_lifecycle import Ending, State, Trigger
from trio_lifecycle.testing import fake

from ..helpers import explored, hang, logged


def stops_at(seconds):
    async def stopper(stop_token):
        await trio.sleep(seconds)
        tl.current_controller().stop()
        await stop_token.wait()

    return tl.Service(stopper)


def test_building_needs_no_trio_and_does_nothing():
    a = fake("a")
    app = tl.lifecycle(a)
    assert (app.state, app.report, app.token.cancelled) == (State.NEW, None, False)
    assert app.statistics().services["a"].state is tl.ServiceState.PENDING
    assert (repr(app), repr(a)) == ("<Controller of 1 services, new>", "<Service 'a'>")
    with pytest.raises(AttributeError):
        a.name = "b"


def test_stop_after_trio_has_finished():
    app = tl.lifecycle(tl.job(trio.lowlevel.checkpoint, main=True))
    report = trio.run(app.run)
    app.stop()
    assert app.report is report


@explored()
async def test_a_task_of_the_body_cannot_make_a_test_pass_silently():
    async def stop():
        app.stop()

    with pytest.raises(tl.Interrupted) as caught:
        async with tl.lifecycle(fake("a")) as app, trio.open_nursery() as nursery:
            nursery.start_soon(stop)
            await trio.sleep(1)
            pytest.fail("the assertions were reached")
    assert caught.value.report is app.report


@explored()
async def test_the_body_stops_after_the_drain_delay_and_before_the_services():
    a = fake("a")
    with pytest.raises(tl.Interrupted):
        async with tl.lifecycle(a, stops_at(1), drain_delay=2) as app:
            try:
                await trio.sleep_forever()
            finally:
                cancelled_at = trio.current_time()
                app.stop()  # too late to be excused
                with contextlib.suppress(trio.Cancelled):
                    await app.wait()  # nor does a wait count that cannot block
                await hang(1)
    assert (cancelled_at, a.times("asked")) == (3, [4])


@explored()
async def test_a_body_in_wait_is_neither_cancelled_nor_waited_for():
    async with tl.lifecycle(fake("a", stop_time=1), stops_at(1)) as app:
        report = await app.wait()
        ended_at = trio.current_time()
        await trio.sleep(100)
    assert (ended_at, trio.current_time(), report.clean) == (2, 102, True)


@explored()
async def test_a_body_that_gives_up_waiting_has_until_the_budget_ends():
    with pytest.raises(tl.Interrupted):
        async with tl.lifecycle(fake("a", stop_time=5), stops_at(1)) as app:
            with trio.move_on_after(2):
                await app.wait()
            await trio.sleep_forever()
    assert trio.current_time() == 9


@pytest.mark.parametrize("then", ["leaves", "waits", "lingers"])
@explored()
async def test_a_body_that_calls_stop_goes_on(then):
    a = fake("a", stop_time=1)
    with pytest.raises(tl.Interrupted) if then == "lingers" else contextlib.nullcontext():
        async with tl.lifecycle(a) as app:
            app.stop()
            await trio.sleep(3)
            state = app.state
            if then == "waits":
                await app.wait()
            await trio.sleep(0 if then == "leaves" else 100)
    assert (state, a.times("returned")) == (State.STOPPED, [1])
    assert trio.current_time() == {"leaves": 3, "waits": 103, "lingers": 8}[then]


@explored()
async def test_outer_cancellation_reaches_the_body_at_once():
    with trio.move_on_after(1):
        async with tl.lifecycle(fake("a"), drain_delay=3):
            try:
                await trio.sleep_forever()
            finally:
                cancelled_at = trio.current_time()
    assert (cancelled_at, trio.current_time()) == (1, 4)


@explored()
async def test_an_error_that_the_bodys_cancellation_displaces_is_logged(caplog):
    with pytest.raises(tl.Interrupted):
        async with tl.lifecycle(stops_at(1)):
            try:
                raise ValueError("on its way out")
            finally:
                await trio.sleep(5)
    assert "on its way out" in logged(caplog, "displaced_error")[0].message


@explored()
async def test_nursery_start_gives_the_controller_even_after_an_interrupted_start():
    app = tl.lifecycle(stops_at(1), fake("slow", start_time=5))
    async with trio.open_nursery() as nursery:
        assert await nursery.start(app.run) is app
    assert app.report.ending is Ending.TERMINATED


@explored(1)
async def test_closing_an_async_generator_leaves_the_block_normally():
    app = tl.lifecycle(fake("a"))

    async def generate():
        async with app:
            yield

    async with contextlib.aclosing(generate()) as generator:
        await anext(generator)
    assert app.report.ending is Ending.COMPLETED


@pytest.mark.parametrize("method", ["wait", "wait_unwound", "run"])
@pytest.mark.parametrize("place", ["service", "callback", "subtree"])
@explored(1)
async def test_waiting_from_the_inside_is_refused(method, place):
    async def wait():
        await getattr(app, method)()

    service = {
        "service": tl.job(wait),
        "callback": fake("a", stop=wait),
        "subtree": tl.resource(lambda: tl.lifecycle(tl.job(wait))),
    }[place]
    app = tl.lifecycle(service)
    expected = pytest.RaisesExc(RuntimeError, match="waiting for it.*stop_token.wait")
    with pytest.RaisesGroup(expected, flatten_subgroups=True):
        async with app:
            pass


@explored(1)
async def test_there_is_no_current_controller_in_the_body():
    async with tl.lifecycle(fake("a")):
        with pytest.raises(RuntimeError, match="outside any service") as caught:
            tl.current_controller()
    assert caught.value


@explored()
async def test_ctrl_c_while_leaving_is_raised_afterwards_and_a_second_one_forces():
    async def press(*times):
        for time in times:
            await trio.sleep_until(time)
            signal.raise_signal(signal.SIGINT)  # in a system task, so it goes to the main task

    for times, took, clean in ([1], 5, True), ([6, 7], 2, False):
        trio.lowlevel.spawn_system_task(press, *times)
        with pytest.raises(KeyboardInterrupt):
            async with tl.lifecycle(fake("a", stop_time=5)) as app:
                pass
        assert app.report.cause.trigger is Trigger.COMPLETED
        assert app.report.ending is Ending.TERMINATED
        assert (app.report.duration, app.report.clean) == (took, clean)
