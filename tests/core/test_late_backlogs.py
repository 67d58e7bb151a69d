"""What happens to a backlog once the shutdown is under way."""

import trio

import trio_lifecycle as tl

from ..helpers import explored, steady
from ..losses.places import Queue, ends


@explored(2)
async def test_a_channel_that_fills_after_the_backoff_has_ended_is_drained():
    queue, runs = Queue(), []

    async def worker(stop_token):
        runs.append(None)
        with trio.fail_after(1 if len(runs) == 1 else 100):
            await queue.worker(stop_token)

    async def last_words(stop_token):
        await stop_token.wait()
        await trio.sleep(2)
        queue.fill(5)

    app = tl.lifecycle(tl.Service(worker, restart=steady(2)), tl.Service(last_words))
    report = await ends(app, after=2)
    assert (report.clean, len(queue.saved)) == (True, 5)


@explored(2)
async def test_a_cancellation_after_the_body_has_left_starts_the_budget():
    with trio.move_on_after(20):
        async with tl.lifecycle(tl.Service(Queue(500, pace=0.2).worker)) as app:
            await trio.sleep(1)
    assert 20 < trio.current_time() <= 20 + 8
    assert not app.report.clean
