"""What the commands of the control socket do to a lifecycle in this process."""

import os
from collections.abc import Iterator
from typing import Any, TypedDict

import trio

from .._base._errors import describe, leaves
from .._base._text import one_line, text_of
from .._base._wire import VERSION
from .._core._controller import Controller
from .._core._snapshots import snapshot
from .._data._loss import Loss
from .._data._states import ServiceState

# A wedged check must not keep the status from the one who is looking for it.
_READINESS_WITHIN = 6.0
_NAMED = 3


class Result(TypedDict, total=False):
    ok: bool
    text: str
    status: dict[str, Any]


class Commands:
    """Each method returns once it has an outcome. The master of workers has its own version."""

    def __init__(self, app: Controller) -> None:
        self.app = app

    async def status(self) -> Result:
        ready = False
        with trio.move_on_after(_READINESS_WITHIN):
            ready = (await self.app.readiness()).healthy
        lifecycle = snapshot(self.app._supervisor)
        status = {"version": VERSION, "pid": os.getpid(), "ready": ready}
        return {"ok": ready, "status": {**status, "lifecycle": lifecycle, "workers": []}}

    async def restart(self, name: str) -> Result:
        with self.app._record.watching_losses() as lost:
            await self.app.restart(name)
        return _outcome(f"{name!r} has restarted", lost.losses)

    async def reload(self) -> Result:
        if not self.app._remote.has_reloadable:
            return {"ok": False, "text": "nothing to reload: no service has reloadable=True"}
        with self.app._record.watching_losses() as lost:
            await self.app.reload()
        return _outcome("reloaded", lost.losses)

    def stopped(self) -> Result:
        """Return the outcome of a stop, which must be over."""
        assert self.app.report is not None
        return {"ok": self.app.report.clean, "text": str(self.app.report)}

    def progress(self) -> str:
        """Say in one line what a slow command may be waiting for."""
        slow = list(self._slow())
        more = f", and {len(slow) - _NAMED:,} more" if len(slow) > _NAMED else ""
        return one_line(", ".join(slow[:_NAMED]) + more)

    def _slow(self) -> Iterator[str]:
        for runner in self.app._supervisor.services:
            state = runner.place.state
            if state in (ServiceState.STARTING, ServiceState.STOPPING, ServiceState.RESTARTING):
                yield f"{runner.name!r} is {state.value}"
            for other in runner.place.others:
                if other.is_leaving or not other.is_up:
                    run = "old run is stopping" if other.is_leaving else "new run is starting"
                    yield f"{runner.name!r}: its {run}"


def _outcome(done: str, losses: list[Loss]) -> Result:
    lost = [f", but {loss.name!r} was cut short: {loss.why}" for loss in losses[:_NAMED]]
    more = f", and {len(losses) - _NAMED:,} more" if len(losses) > _NAMED else ""
    return {"ok": not losses, "text": done + "".join(lost) + more}


def explain(error: BaseException) -> str:
    """Return an error's message, and its notes, which name its service."""
    notes = [note for leaf in leaves(error) for note in vars(leaf).get("__notes__", ())]
    return describe(error) + "".join(f" ({text_of(note)})" for note in dict.fromkeys(notes))
