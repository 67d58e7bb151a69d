"""A signal handler may run between any two instructions, so its stop() must wake nobody itself."""

import signal
import threading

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
            waiter = app.token.scope()
            signal.raise_signal(signal.SIGUSR1)
            at_once = waiter.cancel_called
            await trio.sleep(1)
    finally:
        signal.signal(signal.SIGUSR1, original)
    assert (at_once, app.report.cause.trigger) == (False, tl.Trigger.STOP)


class Reason:
    """Calls `interrupt` in the middle of the stop() that it is given to, ten times at most."""

    def __init__(self, interrupt):
        self.interrupt, self.looks = interrupt, 0

    def __str__(self):
        self.looks += 1
        if self.looks < 10:
            self.interrupt()
        return "interrupted"


async def test_signals_that_cut_into_stop_do_not_pile_up(autojump_clock):
    app = tl.lifecycle(fake("a"))
    reason = Reason(lambda: signal.raise_signal(signal.SIGUSR1))
    original = signal.signal(signal.SIGUSR1, lambda *_: app.stop(reason))
    try:
        async with app:
            signal.raise_signal(signal.SIGUSR1)
            await trio.sleep(1)
    finally:
        signal.signal(signal.SIGUSR1, original)
    assert (reason.looks, app.report.cause.reason) == (1, "interrupted")


async def test_another_threads_stop_counts_while_one_is_under_way(autojump_clock):
    def stop_from_a_thread():
        thread = threading.Thread(target=app.stop, args=["from a thread"])
        thread.start()
        thread.join(10)

    async with tl.lifecycle(fake("a")) as app:
        app.stop(Reason(stop_from_a_thread))
    assert app.report.cause.reason == "from a thread"
