"""Serving on after a SIGTERM, until a load balancer has noticed."""

import logging
from contextvars import ContextVar

import trio
from trio.lowlevel import RunVar

from ... import Controller, current_worker
from ..._base._log import log
from ..._base._traffic import Traffic

# Signals belong to the process, so all its servers have one record of traffic.
_traffic: RunVar[Traffic] = RunVar("trio_lifecycle traffic")
#: Where and when the request that this task serves was noted.
_request: ContextVar[tuple[Traffic, float] | None] = ContextVar("request", default=None)


def traffic_of(app: Controller) -> Traffic:
    """Return the record of traffic, and have `app` wait for its end after a SIGTERM."""
    if (traffic := _traffic.get(None)) is None:  # type: ignore[arg-type]
        _traffic.set(traffic := Traffic())
        traffic.master = current_worker()
    app.delay_shutdown(_until_requests_stop)
    return traffic


async def _until_requests_stop() -> None:
    traffic, began = _traffic.get(), trio.current_time()
    at_most = trio.current_effective_deadline() - began
    silence = traffic.silence_needed(began)
    if traffic.master is not None:
        silence = await traffic.master.silence_needed(silence)
    if silence:
        text = "lifecycle keeps serving until requests stop coming, for %.3gs at most"
        log(logging.INFO, None, "draining", text, at_most)
    while silence:
        since = traffic.silent_since(began)
        await trio.sleep_until(since + silence)
        if traffic.silent_since(began) <= since:
            return


def note_request(traffic: Traffic) -> None:
    """Call this in the task that serves the request."""
    now = trio.current_time()
    traffic.note_request(now)
    _request.set((traffic, now))


def note_probe(app: Controller, *, is_for_readiness: bool) -> None:
    """The current request is a probe. Those never stop coming, so they are no traffic."""
    if (request := _request.get()) is not None:
        traffic, noted_at = request
        traffic.forget_request(noted_at)
    if is_for_readiness:
        traffic_of(app).note_poll(trio.current_time())
