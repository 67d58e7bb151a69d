"""Serving on after the trigger, until a load balancer has noticed."""

import logging

import trio

from .._data._states import Shutdown, Trigger
from .._rules._traffic import longest_delay
from ._supervisor import Supervisor

_SIGTERM = Shutdown(Trigger.SIGNAL, "SIGTERM")


async def keep_serving(supervisor: Supervisor, drain_delay: float | None) -> None:
    """Wait out `drain_delay`, or if that is None, wait until requests have stopped coming."""
    cause, record = supervisor.countdown.cause, supervisor.record
    triggered_at, traffic = supervisor.stopper.triggered_at, supervisor.traffic
    assert cause is not None
    if not supervisor.was_running or cause.trigger is Trigger.FAILURE:
        return
    if drain_delay:
        record.log_lifecycle(logging.INFO, "draining", f"keeps serving for {drain_delay:g}s")
        await trio.sleep_until(triggered_at + drain_delay)
    elif drain_delay is None and cause == _SIGTERM:
        longest = longest_delay(supervisor.countdown.timeout)
        with trio.move_on_at(triggered_at + longest):
            silence = traffic.silence_needed(triggered_at)
            if traffic.master is not None:
                silence = await traffic.master.silence_needed()
            if not silence:
                return
            text = f"keeps serving until requests stop coming, for {longest:g}s at most"
            record.log_lifecycle(logging.INFO, "draining", text)
            while True:
                since = traffic.silent_since(triggered_at)
                await trio.sleep_until(since + silence)
                if traffic.silent_since(triggered_at) <= since:
                    return
