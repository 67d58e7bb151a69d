from math import inf

import pytest
import trio

import trio_lifecycle as tl
from trio_lifecycle import Trigger
from trio_lifecycle.testing import ManualToken

from ..helpers import explored, logged, run_for


@explored()
async def test_firing_wakes_waiters_and_cancels_scopes():
    token, woken = ManualToken(), []
    assert (token.cancelled, token.cause, token.deadline) == (False, None, inf)

    async def by_wait():
        await token.wait()
        woken.append(trio.current_time())

    async def by_scope():
        with token.scope():
            await trio.sleep_forever()
        woken.append(trio.current_time())

    async with trio.open_nursery() as nursery:
        for waiter in [by_wait, by_scope] * 2:
            nursery.start_soon(waiter)
        await trio.sleep(1)
        token.fire(reason="why", within=5)
    with trio.testing.assert_checkpoints():
        await by_wait()
    await by_scope()
    assert woken == [1] * 6
    assert repr(token) == "<StopToken stop (why)>"


@explored(1)
async def test_the_cause_stays_and_the_deadline_only_shrinks():
    token = ManualToken()
    deadlines = []
    for trigger, within in (Trigger.STOP, 5), (Trigger.SIGNAL, 9), (Trigger.PARENT, 2):
        token.fire(trigger, within=within)
        deadlines.append(token.deadline)
    assert (deadlines, token.cause) == ([5, 5, 2], tl.Shutdown(Trigger.STOP, ""))


@pytest.mark.parametrize("trigger", [Trigger.STOP, Trigger.RESTART])
@pytest.mark.parametrize("steps", range(6))
@explored()
async def test_drain_loses_no_item_whenever_the_token_fires(trigger, steps):
    send, receive = trio.open_memory_channel(10)
    token, got, sent = ManualToken(), [], []

    async def consume():
        got.extend([item async for item in token.drain(receive)])

    async with trio.open_nursery() as nursery:
        nursery.start_soon(consume)
        for step in range(steps + 1):
            await trio.lowlevel.checkpoint()
            if step == steps:
                token.fire(trigger)
            if step >= 2:
                for _ in range(3):
                    sent.append(len(sent))
                    send.send_nowait(sent[-1]) if len(sent) <= 10 else sent.pop()
    left = receive.statistics().current_buffer_used
    assert got + [receive.receive_nowait() for _ in range(left)] == sent
    assert left == 0 if trigger is Trigger.STOP else left >= min(len(sent), 1)
    send.send_nowait("nothing was closed")


@pytest.mark.parametrize("closes_at", [0, 1])
@explored()
async def test_drain_ends_when_the_senders_close(closes_at):
    send, receive = trio.open_memory_channel(1)

    async def produce():
        with send:
            send.send_nowait("item")
            await trio.sleep(closes_at)

    async with trio.open_nursery() as nursery:
        nursery.start_soon(produce)
        got = [item async for item in ManualToken().drain(receive)]
    assert got == ["item"]


@explored()
async def test_a_cancelled_drain_takes_no_item():
    send, receive = trio.open_memory_channel(1)
    send.send_nowait("item")
    with trio.move_on_after(0):
        await anext(ManualToken().drain(receive))
    assert receive.receive_nowait() == "item"


@explored()
async def test_note_cut_short_names_its_caller(caplog):
    async def own(stop_token):
        stop_token.note_cut_short("dropped 3\nitems")

    async def shared():
        tl.current_controller().token.note_cut_short("through the app's token")

    app = tl.lifecycle(tl.job(own), tl.job(shared))
    app.token.note_cut_short("from outside")
    report = await run_for(1, app)
    assert (report.cut_short, report.clean) == (("<body>", "own", "shared"), False)
    assert logged(caplog, "cut_short")[1].message == r"'own' was cut short: dropped 3\nitems"
