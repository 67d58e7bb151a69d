"""Telling the outermost lifecycle of polls and requests, by which it times its drain delay."""

from contextvars import ContextVar
from typing import cast

import trio

from ... import Controller
from ..._rules._traffic import Traffic

#: Where and when the request that this task serves was noted.
_request: ContextVar[tuple[Traffic, float] | None] = ContextVar("request", default=None)


def traffic_of(controller: Controller) -> Traffic:
    *_, outermost = controller._supervisor.runtime.lineage()
    return cast(Controller, outermost.controller)._supervisor.traffic


def note_request(traffic: Traffic) -> None:
    """Call this in the task that serves the request."""
    now = trio.current_time()
    traffic.note_request(now)
    _request.set((traffic, now))


def note_probe(controller: Controller, *, is_for_readiness: bool) -> None:
    """The current request is a probe. Those never stop coming, so they are no traffic."""
    if (request := _request.get()) is not None:
        traffic, noted_at = request
        traffic.forget_request(noted_at)
    if is_for_readiness:
        traffic_of(controller).note_poll(trio.current_time())
