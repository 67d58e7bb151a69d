"""One run of a service: how its function is called."""

from __future__ import annotations

import inspect
from contextvars import ContextVar
from typing import TYPE_CHECKING, Any

import trio
from trio.lowlevel import disable_ki_protection, enable_ki_protection

from .._data._service import Spec
from .._data._token import StopToken

if TYPE_CHECKING:
    from .._health._monitor import Monitor
    from ._supervisor import Supervisor

# On whose behalf the current task runs.
OWNER: ContextVar[Supervisor | Monitor | None] = ContextVar("trio_lifecycle", default=None)


class Attempt:
    """One run of a service. It is also that run's `task_status`."""

    __slots__ = ("_announced", "_may_leave", "_supervisor", "scope", "stale", "task", "token")

    def __init__(self, supervisor: Supervisor) -> None:
        self._supervisor = supervisor
        self._announced = False
        self._may_leave = trio.Event() if supervisor.spec.kind == "resource" else None
        self.scope = trio.CancelScope()
        self.stale = False  # it has failed, or a value that it holds is gone
        self.task = trio.lowlevel.current_task()
        self.token = StopToken(supervisor.note_cut_short) if supervisor.spec.takes_token else None

    def __repr__(self) -> str:
        return f"<task status of service {self._supervisor.name!r}>"

    @enable_ki_protection
    def started(self, value: object = None) -> None:
        if self._announced:
            raise RuntimeError("task_status.started() was called twice")
        self._announced = True
        self._supervisor.on_ready(self, value)

    def let_leave(self) -> None:
        """Let a resource close. Its token fires sooner, while a callback may still use it."""
        if self._may_leave is not None:
            self._may_leave.set()

    @disable_ki_protection  # or protection from Ctrl-C would pass down into the service
    async def call(self) -> object:
        spec = self._supervisor.spec
        if self._may_leave is not None:
            manager = spec.fn(**self._arguments())
            if not hasattr(manager, "__aenter__"):
                raise TypeError(
                    f"resource {spec.name!r} needs an async context manager, but got {manager!r}"
                )
            async with manager as value:
                self.started(value)
                await self._may_leave.wait()
            return None
        running = spec.fn(**self._arguments())
        if not inspect.isawaitable(running):
            hint = "use resource()" if hasattr(running, "__aenter__") else "write `async def`"
            raise TypeError(
                f"{spec.name!r} is not an async function, it returned {running!r}: {hint}, "
                "or for blocking code use adapters.thread()"
            )
        return await running

    def _arguments(self) -> dict[str, Any]:
        arguments: dict[str, Any] = {}
        if self._supervisor.spec.takes_status:
            arguments["task_status"] = self
        if self.token is not None:
            arguments["stop_token"] = self.token
        for keyword, provider in self._supervisor.providers.items():
            arguments[keyword] = provider.value
        return arguments


def returned_early(spec: Spec) -> RuntimeError:
    message = (
        f"service {spec.name!r} returned before it was asked to stop. If it is meant to end, "
        "make it a job(), or pass main=True to end the lifecycle with it"
    )
    if spec.needs:
        message += (
            ". If it returned because something that it needs went down, end it with "
            "`await trio.sleep_forever()` instead, and it will be restarted along with that"
        )
    return RuntimeError(message)


def not_ready_in_time(spec: Spec, where: str) -> TimeoutError:
    return TimeoutError(
        f"service {spec.name!r} was not ready within its start_timeout of "
        f"{spec.start_timeout:g}s; it was waiting at {where}"
    )
