"""A contender in the test's own process."""

import os
import traceback

import pytest
import trio

import trio_lifecycle as tl
from trio_lifecycle import adapters

from .contest import PATIENCE


async def until(condition):
    with trio.fail_after(PATIENCE):
        while not condition():  # noqa: ASYNC110
            await trio.sleep(0.01)


async def until_degraded(app):
    """Return the detail of the leader's result."""
    with trio.fail_after(PATIENCE):
        while True:
            result = (await app.health()).results["leader"]
            if result.status is tl.CheckStatus.DEGRADED:
                return result.detail
            await trio.sleep(0.01)


def descriptors():
    return set(os.listdir("/proc/self/fd"))


class Candidate:
    def __init__(self, lock):
        self.numbers = []
        self.leading = False
        work = tl.Service(self.work, needs={"number": lock})
        self.service = adapters.leader(lock, work, name="leader")

    async def work(self, number):
        self.numbers.append(number)
        self.leading = True
        try:
            await trio.sleep_forever()
        finally:
            self.leading = False

    async def term(self, count=1):
        """Wait until it has begun to lead this many times, and return that term's number."""
        await until(lambda: len(self.numbers) >= count)
        return self.numbers[count - 1]


async def start_error(lock):
    """Return the one error with which a leader's start fails."""
    candidate, was_ready = Candidate(lock), False
    with pytest.raises(ExceptionGroup) as caught:
        async with tl.lifecycle(candidate.service):
            was_ready = True
    assert (was_ready, candidate.numbers) == (False, [])
    (error,) = caught.value.exceptions
    return error


def every_text(error):
    """Return all that could be printed of an error, even of the contexts that it hides."""
    if error is None:
        return ""
    linked = [error.__cause__, error.__context__, *getattr(error, "exceptions", ())]
    return "".join([repr(error), *traceback.format_exception(error), *map(every_text, linked)])


async def lead_once(lock):
    candidate = Candidate(lock)
    async with tl.lifecycle(candidate.service) as app:
        number = await candidate.term()
    assert app.report.clean
    assert app.report.errors == ()
    return number
