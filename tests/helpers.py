"""Small things that many tests use."""

import functools
import logging
import math

import trio
import trio.testing

import trio_lifecycle as tl
from trio_lifecycle.testing import explore

from .measuring import unmeasured


def explored(schedules=20):
    """Make a plain test of an async one, run on a mock clock under many task orders.

    A hang becomes a failure with a task tree, not a stuck test run.
    """

    def decorate(test):
        @functools.wraps(test)
        def run(*args, **fixtures):
            async def once():
                if "caplog" in fixtures:
                    fixtures["caplog"].clear()
                await test(*args, **fixtures)

            # A loaded machine needs that long.
            some = functools.partial(explore, once, timeout=120)
            # Later orders seldom reach another line, so coverage watches only the first fifth.
            measured = math.ceil(schedules / 5)
            some(schedules=measured)
            if schedules > measured:
                with unmeasured():
                    some(schedules=schedules - measured, seed=measured)

        return run

    return decorate


def steady(delay=1, **options):
    """A restart policy with exact times."""
    return tl.Restart(backoff=tl.Backoff(delay, factor=1, jitter=0), **options)


async def run_for(seconds, app):
    """Run `app`, call stop() after `seconds`, and return the report."""

    async def stop_later():
        with app.token.scope():
            await trio.sleep(seconds)
            app.stop()

    async with trio.open_nursery() as nursery:
        nursery.start_soon(stop_later)
        try:
            return await app.run()
        except BaseException as error:
            raised = error  # kept from the nursery, which would wrap it
    raise raised


async def hang(seconds=1000):
    with trio.CancelScope(shield=True):
        await trio.sleep(seconds)


def all_tasks():
    found, todo = set(), [trio.lowlevel.current_root_task()]
    while todo:
        task = todo.pop()
        found.add(task)
        todo += [child for nursery in task.child_nurseries for child in nursery.child_tasks]
    return found


def read_all(channel):
    """Return what a closed channel holds."""
    items = []
    while True:
        try:
            items.append(channel.receive_nowait())
        except trio.EndOfChannel:
            return items


def logged(caplog, event, level=logging.NOTSET):
    records = [r for r in caplog.records if getattr(r, "lifecycle_event", None) == event]
    return [record for record in records if record.levelno >= level]


class StepCounter(trio.abc.Instrument):
    steps = 0

    def before_task_step(self, task):
        self.steps += 1
