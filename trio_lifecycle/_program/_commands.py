"""What the commands of the control socket do to a lifecycle in this process."""

import os
from collections.abc import Awaitable, Iterator
from typing import Any, TypedDict

import trio

from .._base._errors import describe, leaves
from .._base._text import one_line, text_of
from .._base._wire import VERSION
from .._data._states import ServiceState
from .._data._statistics import Fact
from .._engine._controller import Controller
from .._engine._views import snapshot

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
        lifecycle = snapshot(self.app._lifecycle)
        status = {"version": VERSION, "pid": os.getpid(), "ready": ready}
        return {"ok": ready, "status": {**status, "lifecycle": lifecycle, "workers": []}}

    async def restart(self, name: str) -> Result:
        return await self._outcome(self.app.restart(name), f"{name!r} has restarted")

    async def reload(self) -> Result:
        if not self.app._lifecycle.has_reloadable:
            return {"ok": False, "text": "nothing to reload: no service has reloadable=True"}
        return await self._outcome(self.app.reload(), "reloaded")

    async def _outcome(self, change: Awaitable[None], done: str) -> Result:
        lost: list[Fact] = []
        with self.app.watch(lambda fact: lost.append(fact) if fact.kind == "cut_short" else None):
            await change
        done += "".join(
            f", but {each.service!r} {each.text.splitlines()[0]}" for each in lost[:_NAMED]
        )
        more = f", and {len(lost) - _NAMED:,} more" if len(lost) > _NAMED else ""
        return {"ok": not lost, "text": done + more}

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
        for runner in self.app._lifecycle.services:
            state = runner.entry.state
            if state in (ServiceState.STARTING, ServiceState.STOPPING, ServiceState.RESTARTING):
                yield f"{runner.name!r} is {state.value}"
            for other in runner.entry.others:
                if other.is_leaving or not other.is_up:
                    run = "old run is stopping" if other.is_leaving else "new run is starting"
                    yield f"{runner.name!r}: its {run}"


def explain(error: BaseException) -> str:
    """Return an error's message, and its notes, which name its service."""
    notes = [note for leaf in leaves(error) for note in vars(leaf).get("__notes__", ())]
    return describe(error) + "".join(f" ({text_of(note)})" for note in dict.fromkeys(notes))
