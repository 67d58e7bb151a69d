"""What a worker tells its master unasked: how far it has got, that it lives, and what it lost."""

from collections.abc import Callable

import trio

from .._data._loss import Loss
from .._data._states import Ending, State, Trigger
from .._data._statistics import Fact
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


class Losses:
    """Tells the master of each loss once: as it happens, or in the farewell if it is stopping."""

    def __init__(self, app: Controller, link: Link) -> None:
        self._app, self._link = app, link
        self._told: set[Loss] = set()

    def note(self, fact: Fact) -> None:
        if fact.kind in ("cut_short", "abandoned"):  # the report gets it later in this step
            trio.lowlevel.current_trio_token().run_sync_soon(self._tell, idempotent=True)

    def _tell(self) -> None:
        if not self._app.token.cancelled and (text := self._take()):
            self._link.tell(type="lost", text=text)

    def _take(self) -> str:
        losses = self._app._lifecycle.account.losses
        new = [f"{x.name!r} was cut short: {x.why}" for x in losses if x not in self._told]
        self._told = set(losses)
        if (more := len(new) - _LOSSES_NAMED) > 0:
            new[_LOSSES_NAMED:] = [f"and {more:,} more"]
        return "; ".join(new)

    def say_farewell(self) -> None:
        report = self._app.report
        assert report is not None
        self._link.tell(
            type="stopped",
            clean=report.clean,
            why="; ".join(map(explain, report.errors)) or f"it stopped: {report.cause}",
            report=str(report),
            lost=self._take(),
            is_all_told=not report.clean and report.ending is not Ending.FAILED,
            has_failed_unasked=report.cause.trigger is Trigger.FAILURE,
        )
