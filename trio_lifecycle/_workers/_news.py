"""What a worker tells its master unasked: how far it has got, that it lives, and how it ended."""

from collections.abc import Callable

import trio

from .._base._wire import Message
from .._data._states import State, Trigger
from .._engine._controller import Controller
from ._commands import Commands, explain
from ._link import Link

_STARTING = (State.NEW, State.STARTING)
_LOSSES_NAMED = 3


async def keep_telling(
    commands: Commands, link: Link, beat_every: float, on_stop: Callable[[], None]
) -> None:
    app = commands.app
    while app.state in _STARTING:
        with trio.move_on_after(beat_every) as waiting:
            await app._lifecycle.start_is_over.wait()
        if waiting.cancelled_caught:
            link.tell(type="progress", text=commands.progress())
    if app.state is State.RUNNING:
        link.tell(type="running")
    # From the loop, and not from a thread, so that a blocked loop is noticed.
    with app.token.scope():
        while True:
            if (await app.liveness()).healthy:
                link.tell(type="beat")
                await link.flush()  # or they would pile up while the master is paused
            await trio.sleep(beat_every)
    on_stop()
    link.tell(type="stopping")
    while True:
        await trio.sleep(beat_every)
        link.tell(type="progress", text=commands.progress())
        if app._lifecycle.shutdown.is_held_back:  # its budget has yet to begin
            link.tell(type="stopping")
        await link.flush()


def farewell(app: Controller) -> Message:
    report = app.report
    assert report is not None
    losses = [f"{loss.name!r} was cut short: {loss.why}" for loss in report._losses]
    if (more := len(losses) - _LOSSES_NAMED) > 0:
        losses[_LOSSES_NAMED:] = [f"and {more:,} more"]
    return {
        "type": "stopped",
        "clean": report.clean,
        "why": "; ".join(map(explain, report.errors)) or f"it stopped: {report.cause}",
        "report": str(report),
        "lost": "; ".join(losses),
        "has_failed_unasked": report.cause.trigger is Trigger.FAILURE,
    }
