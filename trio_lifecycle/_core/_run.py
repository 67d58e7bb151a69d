"""One run of a service: its task, and how its function is called."""

import inspect
from collections.abc import Awaitable, Mapping
from contextlib import AbstractAsyncContextManager
from types import CoroutineType, MappingProxyType
from typing import Any, NamedTuple, Protocol
from weakref import WeakSet

import trio
from trio.lowlevel import Task, disable_ki_protection, enable_ki_protection

from .._base._cancelled import split_cancelled
from .._base._errors import without
from .._base._settings import Settings
from .._data._service import Spec
from .._data._token import Reader, StopToken
from .._runtime._backlog import Backlog
from .._runtime._runtime import Owner
from ._draining import Drains
from ._live import Users
from ._turn import Turn


class Subtree(Protocol):
    """A lifecycle inside a run, as its host sees it. `Nest` is the other side of this seam."""

    def expect_end(self) -> None: ...
    def follow_host(self) -> None: ...
    @property
    def as_part(self) -> Any: ...
    @property
    def guest(self) -> Any: ...


class Launcher(Protocol):
    """Whoever launched a run, and must hear from it."""

    spec: Spec

    @property
    def name(self) -> str: ...
    def on_ready(self, run: "Run", value: object) -> None: ...
    def note_cut_short(self, why: str) -> None: ...
    def watch_drain(self, channel: trio.MemoryReceiveChannel[Any]) -> Reader | None: ...


class End(NamedTuple):
    """How a function of the user's ended."""

    result: object = None
    #: Whether the cancellation that ended it was ours.
    was_cancelled: bool = False
    error: BaseException | None = None


_PLAINLY_CANCELLED = End(was_cancelled=True)
_NO_SUBTREES: Mapping[Subtree, None] = MappingProxyType({})


class Run:
    """One call of a service's function, and all that belongs to it. It is also its `task_status`.

    It is made before its launch, and kept after its end for its times, its stop callback and any
    subtree that has yet to unwind.
    """

    __slots__ = (
        "_has_announced", "_launcher", "_may_leave", "drains", "error", "held",
        "holders_error", "is_cut_short", "is_lent", "is_subtree", "lent_backlogs", "ready_at",
        "result", "scope", "start_timeout", "started_at", "stopped_at", "stopping_at", "subtrees",
        "task", "token", "trouble", "turn", "users", "was_cancelled",
    )  # fmt: skip

    scope: trio.CancelScope

    def __init__(self, launcher: Launcher) -> None:
        self._launcher = launcher
        self._has_announced = self.is_cut_short = self.was_cancelled = False
        self.start_timeout = launcher.spec.start_timeout
        #: The body of the lifecycle has read its value, and so counts as a holder.
        self.is_lent = False
        #: It is a resource that has got ready, and is a lifecycle.
        self.is_subtree = False
        #: What a resource is left with, since one of its holders failed or was cut short.
        self.holders_error: BaseException | None = None
        self.drains: Drains | None = None
        #: The providers that it was launched with, once a reload has put others in their place.
        self.held: Mapping[str, Any] | None = None
        #: The channels that its holders have drained, of which its value may be one.
        self.lent_backlogs: WeakSet[Backlog] | None = None
        #: What a reloadable job returned, as it was then.
        self.result: Settings | None = None
        self._may_leave: trio.Event | None = None
        #: This exists only while the function runs.
        self.task: Task | None = None
        self.token: StopToken | None = None
        self.turn: Turn | None = None
        #: The first error that it failed with.
        self.error: BaseException | None = None
        #: The `use()` blocks on its value, if anybody has a `Live` for that.
        self.users: Users | None = None
        #: Why it is degraded, though it is up.
        self.trouble: str | None = None
        self.subtrees = _NO_SUBTREES
        self.started_at: float | None = None
        self.ready_at: float | None = None
        self.stopping_at: float | None = None
        self.stopped_at: float | None = None

    def __repr__(self) -> str:
        return f"<task status of service {self._launcher.name!r}>"

    @property
    def is_busy(self) -> bool:
        """Whether its function or its stop callback is running."""
        return self.task is not None or (
            self.turn is not None and self.turn.callback_scope is not None
        )

    @property
    def tasks(self) -> list[Task]:
        tasks = (self.turn and self.turn.callback_task, self.task)
        return [task for task in tasks if isinstance(task, Task)]

    def begin(self, now: float) -> Task:
        """Make the current task this run's, inside its scope, and return it."""
        launcher = self._launcher
        self.task = trio.lowlevel.current_task()
        self.scope = trio.CancelScope().__enter__()
        self.started_at = now
        if launcher.spec.takes_token:
            self.token = StopToken(launcher)
        if launcher.spec.kind == "resource":
            self._may_leave = trio.Event()
        return self.task

    def end(self) -> RuntimeError | None:
        """Undo `begin`. Return Trio's complaint, if the function left a cancel scope open."""
        self.task = None
        try:
            self.scope.__exit__(None, None, None)
        except RuntimeError as misnested:
            return misnested
        return None

    @enable_ki_protection
    def started(self, value: object = None) -> None:
        if self._has_announced:
            raise RuntimeError("task_status.started() was called twice")
        self._has_announced = True
        if self.task is not None:
            self._launcher.on_ready(self, value)

    def let_leave(self) -> None:
        """Let a resource close. Its token fires sooner, while a callback may still use it."""
        if self._may_leave is not None:
            self._may_leave.set()

    def add_subtree(self, subtree: Subtree) -> None:
        if not isinstance(self.subtrees, dict):
            self.subtrees = {}
        self.subtrees[subtree] = None

    def remove_subtree(self, subtree: Subtree) -> None:
        assert isinstance(self.subtrees, dict)
        del self.subtrees[subtree]

    # These three turn off the protection from Ctrl-C, which would pass down into the service.

    @disable_ki_protection
    def call(self, needs: Mapping[str, object]) -> Awaitable[object]:
        """Call the function, and return what to await."""
        spec = self._launcher.spec
        arguments: dict[str, object] = {"task_status": self} if spec.takes_status else {}
        if self.token is not None:
            arguments["stop_token"] = self.token
        if needs:
            arguments.update(needs)
        running = spec.fn(**arguments)
        if self._may_leave is not None:
            if not hasattr(running, "__aenter__"):
                raise TypeError(
                    f"resource {spec.name!r} needs an async context manager, but got {running!r}"
                )
            return self._hold(running, self._may_leave)
        if type(running) is not CoroutineType and not inspect.isawaitable(running):
            hint = "use resource()" if hasattr(running, "__aenter__") else "write `async def`"
            raise TypeError(
                f"{spec.name!r} is not an async function, it returned {running!r}: {hint}, "
                "or for blocking code use adapters.thread()"
            )
        return self._await(running)

    @disable_ki_protection
    async def _hold(self, manager: AbstractAsyncContextManager[object], until: trio.Event) -> None:
        given = None
        try:
            async with manager as value:
                self.is_subtree = bool(self.subtrees)
                self.started(value)
                await until.wait()
                if (given := self.holders_error) is not None:
                    traceback = given.__traceback__
                    raise given
        except BaseException as raised:
            # That error is its holder's, and has been reported. Any other is the resource's own.
            own = raised if given is None else without(raised, given)
            if own is raised:
                raise
            if own is not None:
                raise own from None
        finally:
            if given is not None:
                BaseException.with_traceback(given, traceback)

    @staticmethod
    @disable_ki_protection
    async def _await(running: Awaitable[object]) -> object:
        return await running


def sift(raised: BaseException, scope: trio.CancelScope, owner: Owner) -> End:
    """Tell whether we cancelled the code that `raised`, and find its real error if it has one."""
    if type(raised) is trio.Cancelled and raised.__context__ is None and scope.cancel_called:
        return _PLAINLY_CANCELLED  # the usual way to end
    cancelled, error = split_cancelled(raised)
    if cancelled is None:
        return End(error=error)
    owner.runtime.record.displaced(owner.name, cancelled)
    if error is None and not scope.cancel_called:
        error = RuntimeError(f"{owner.name!r} raised a Cancelled that was not meant for it")
        error.__cause__ = cancelled
    return End(was_cancelled=scope.cancel_called, error=error)


def returned_early(name: str, spec: Spec) -> RuntimeError:
    message = (
        f"service {name!r} returned before it was asked to stop. If it is meant to end, "
        "make it a job(), or pass main=True to end the lifecycle with it"
    )
    if spec.needs:
        message += (
            ". If it returned because something that it needs went down, end it with "
            "`await trio.sleep_forever()` instead, and it will be restarted along with that"
        )
    return RuntimeError(message)


def not_ready_in_time(name: str, run: Run, spec: Spec, where: str) -> TimeoutError:
    if spec.has_start_timeout:
        limit = f"its start_timeout of {run.start_timeout:g}s"
    else:
        limit = f"{run.start_timeout:g}s of its restart (give it a start_timeout to change that)"
    return TimeoutError(f"service {name!r} was not ready within {limit}; it was waiting at {where}")
