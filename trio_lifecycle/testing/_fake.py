"""A scripted service."""

from math import inf
from typing import Any, Unpack

import trio

from .. import Service, StopToken
from .._base import _arguments
from .._data._service import Options


class Fake(Service[Any]):
    """A service that records what happens to it. Make one with :func:`fake`."""

    #: ``(time, what)`` pairs, over all its runs. ``what`` is ``"launched"``, ``"ready"``,
    #: ``"asked"`` (to stop), ``"returned"``, ``"failed"``, ``"cancelled"`` or ``"unwound"``.
    history: list[tuple[float, str]]

    def times(self, what: str) -> list[float]:
        """Return the times at which ``what`` happened."""
        if what not in _HAPPENINGS:
            raise ValueError(f"a fake records {', '.join(_HAPPENINGS)}; not {what!r}")
        return [time for time, happening in self.history if happening == what]


_HAPPENINGS = ("launched", "ready", "asked", "returned", "failed", "cancelled", "unwound")


def fake(
    name: str,
    /,
    *,
    value: object = None,
    start_time: float = 0.0,
    stop_time: float = 0.0,
    hang_time: float = 0.0,
    fail_after: float = inf,
    failures: int | None = None,
    error: BaseException | None = None,
    **options: Unpack[Options],
) -> Fake:
    """Make a scripted service. It takes the options of :class:`~trio_lifecycle.Service`.

    Args:
        name: Its name.
        value: Its value.
        start_time: Seconds from its launch until it is ready.
        stop_time: Seconds from being asked to stop until it returns.
        hang_time: Seconds for which it ignores cancellation, behind a shield. This must be
            finite, since Trio waits for it even after it is abandoned.
        fail_after: Seconds from its launch until it raises, whatever it is doing by then.
        failures: How many of its runs do so. Default: all.
        error: What it raises. Default: a new :exc:`RuntimeError`.
    """
    _arguments.seconds("start_time", start_time)
    _arguments.seconds("stop_time", stop_time)
    _arguments.seconds("hang_time", hang_time, forever=False)
    _arguments.seconds("fail_after", fail_after)
    _arguments.count("failures", failures, least=0)
    if fail_after == inf and (failures is not None or error is not None):
        raise ValueError("failures and error do nothing unless fail_after says when to fail")

    def note(what: str) -> None:
        service.history.append((trio.current_time(), what))

    async def live(task_status: trio.TaskStatus[object], stop_token: StopToken) -> None:
        if start_time:
            await trio.sleep(start_time)
        note("ready")
        task_status.started(value)
        await stop_token.wait()
        note("asked")
        await trio.sleep(stop_time)

    async def run(
        *, task_status: trio.TaskStatus[object], stop_token: StopToken, **needs: object
    ) -> None:
        fails = failures is None or len(service.times("launched")) < failures
        note("launched")
        try:
            with trio.move_on_after(fail_after if fails else inf):
                await live(task_status, stop_token)
                note("returned")
                return
        except trio.Cancelled:
            note("cancelled")
            with trio.CancelScope(shield=True):
                await trio.sleep(hang_time)
            note("unwound")
            raise
        note("failed")
        raise RuntimeError(f"{name} failed, as scripted") if error is None else error

    options["name"] = name
    service = Fake(run, **options)
    service.history = []
    return service
