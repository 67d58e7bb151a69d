"""A signal handler may run between any two instructions, so its stop() must wake nobody itself."""

import signal

import pytest
import trio

import trio_lifecycle as tl
from trio_lifecycle.testing import fake


@pytest.mark.parametrize("shape", ["named", "starred"])
async def test_a_handlers_stop_waits_for_the_loop(shape, autojump_clock):
    handlers = {"named": lambda number, frame: app.stop(), "starred": lambda *_: app.stop()}
    app = tl.lifecycle(fake("a"))
    original = signal.signal(signal.SIGUSR1, handlers[shape])
    try:
        async with app:
            signal.raise_signal(signal.SIGUSR1)
            at_once = app.token.cancelled
            await trio.sleep(1)
    finally:
        signal.signal(signal.SIGUSR1, original)
    assert (at_once, app.report.cause.trigger) == (False, tl.Trigger.STOP)
