"""Saying what a slow start or stop is waiting for."""

import logging
from collections.abc import Callable, Sequence
from math import inf

import trio
from trio.lowlevel import Task

from .._base._log import logger
from .._base._stacks import position
from .._data._states import ServiceState
from ._supervisor import Supervisor

_EVERY = 3.0
_MAX_LINES = 5
_SLOW = (ServiceState.STARTING, ServiceState.STOPPING, ServiceState.RESTARTING)


async def narrate(event: trio.Event, log_progress: Callable[[], None]) -> None:
    """Wait for `event`, and say every few seconds what keeps it."""
    while not event.is_set():
        with trio.move_on_after(_EVERY if logger.isEnabledFor(logging.INFO) else inf):
            await event.wait()
        if not event.is_set():
            log_progress()


def log_progress(supervisor: Supervisor) -> None:
    runners, record = supervisor.roster.runners, supervisor.record
    awaited: list[tuple[str, Sequence[Task]]]
    if supervisor.countdown.cause is None:
        doing, since = "start", supervisor.started_at
        awaited = [(r.name, r.tasks) for r in runners if r.place.state in _SLOW]
    else:
        doing, since = "stop", supervisor.stopper.triggered_at
        awaited = [(r.name, r.tasks) for r in runners if r.run.turn and not r.run.turn.is_overdue]
        awaited = awaited or list(supervisor.stopper.still_running())
    for name, tasks in awaited[:_MAX_LINES]:
        where = f"at {position(tasks)}" if tasks else "awaiting a restart"
        text = f"holds up the {doing} ({record.now() - since:.0f}s so far), {where}"
        record.log_service(logging.INFO, name, "waiting", text)
    if len(awaited) > _MAX_LINES:
        more = len(awaited) - _MAX_LINES
        record.log_lifecycle(logging.INFO, "waiting", f"also waits for {more} more")
