"""The public face of a lifecycle."""

from collections.abc import Mapping
from threading import get_ident
from types import TracebackType
from typing import Any, Self, TypeVar, cast

import trio
from trio.lowlevel import currently_ki_protected, enable_ki_protection

from .._base import _arguments
from .._base._cancelled import split_cancelled
from .._base._errors import without
from .._base._text import text_of
from .._data._check import Check, Health
from .._data._report import Interrupted, Report
from .._data._service import Service
from .._data._states import Shutdown, State, Trigger
from .._data._statistics import Event, Failure, Statistics
from .._data._token import StopToken
from .._data._unavailable import Unavailable
from .._health import _answer
from .._observe._record import BODY
from .._observe._status import render
from .._rules._budget import Budget
from .._rules._reachable import reachable
from .._runtime._runtime import CURRENT, Owner, current_owners
from . import _views
from ._body import Body
from ._course import Course
from ._lookup import find
from ._reload import Reloader
from ._remote import Remote, SignalHandler, in_signal_handler
from ._restart import restart
from ._snapshots import snapshot
from ._supervisor import Supervisor

T = TypeVar("T")


def current_controller() -> "Controller":
    """Return the innermost controller, from any task of a service, callback or probe."""
    runtime = CURRENT.get()
    if runtime is None:
        raise RuntimeError(
            "current_controller() was called outside any service; "
            "in the body of a block, write `async with lifecycle(...) as app`"
        )
    return cast(Controller, runtime.controller)


class Controller:
    """Runs a set of services, once. Make one with :func:`lifecycle`.

    ``async with app`` enters once all services are ready, and leaving it stops them.
    If a shutdown cancels the body or keeps it from being entered, and there is no error to
    raise, the block raises :exc:`Interrupted`.
    """

    def __init__(
        self,
        _services: tuple[Service[Any], ...],
        _checks: tuple[Check, ...],
        _timeout: float | None,
        _drain_delay: float | None,
        _signals: SignalHandler,
        _overrides: Mapping[Service[Any], Service[Any]],
        /,
    ) -> None:
        self._supervisor = Supervisor(self, _services, _checks, _timeout, _overrides)
        self._record = self._supervisor.record
        self._stopper = self._supervisor.stopper
        self._stopper.on_deadline = self._on_deadline
        self._body = Body()
        self._signals = _signals
        self._course = Course(self._supervisor, self._body, _drain_delay, self._signals.restore)
        self._reloader = Reloader(self._supervisor)
        self._remote = Remote(self._supervisor, self._reloader)
        self._threads_in_stop: set[int] = set()

    def __repr__(self) -> str:
        return f"<Controller of {len(self._record.entries)} services, {self.state.value}>"

    @enable_ki_protection
    async def __aenter__(self) -> Self:
        if not await self._start():
            await self._finish(None, interrupted=True)
        return self

    @enable_ki_protection
    async def __aexit__(
        self,
        kind: type[BaseException] | None,
        raised: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        by_us = self._body.leave()
        if kind is GeneratorExit:  # an async generator's way to leave a block
            raised = None
        await self._finish(raised, interrupted=False, cancelled_by_us=by_us)

    @enable_ki_protection
    async def run(
        self, *, task_status: trio.TaskStatus["Controller"] = trio.TASK_STATUS_IGNORED
    ) -> Report:
        """Run until shutdown, and return the report, even after an interrupted start.

        ``await nursery.start(app.run)`` returns this controller once the start is over.
        Later calls join the first, which alone raises the services' errors.
        """
        if self.state is not State.NEW:
            self._refuse_insiders("run")
            await self._supervisor.start_is_over.wait()
            task_status.started(self)
            return await self.wait()
        try:
            async with self:
                task_status.started(self)
                return await self.wait()
        except Interrupted as interrupted:
            task_status.started(self)
            return interrupted.report

    def stop(self, reason: str = "") -> None:
        """Trigger the shutdown.

        It never blocks, and is safe at any time, from any thread and from a signal handler.
        """
        # A handler that has cut into this very method leaves the work to the call beneath it.
        # Otherwise a flood of signals would nest calls faster than they could end.
        if (thread := get_ident()) in self._threads_in_stop:
            return
        try:
            self._threads_in_stop.add(thread)
            # Under protection we may be a log handler that has cut into our own bookkeeping.
            cuts_in = currently_ki_protected() or in_signal_handler()
            self._stop(Shutdown(Trigger.STOP, text_of(reason)), cuts_in=cuts_in)
        finally:
            self._threads_in_stop.discard(thread)

    @enable_ki_protection
    def _stop(self, cause: Shutdown, *, cuts_in: bool) -> None:
        if self._remote.is_on_the_loop():
            self._body.note_stop_call()
            if not cuts_in:
                self._body.update()
                self._stopper.trigger(cause)
        self._remote.stop_soon(cause)

    @enable_ki_protection
    async def wait(self) -> Report:
        """Wait until ``STOPPED``, and return the report.

        Raises:
            RuntimeError: If called from one of its own services, callbacks or probes.
        """
        self._refuse_insiders("wait")
        with self._body.waiting():
            await self._course.stopped.wait()
        return cast(Report, self.report)

    async def wait_unwound(self) -> Report:
        """Like :meth:`wait`, but also wait for abandoned work, however long that takes."""
        report = await self.wait()
        await self._supervisor.runtime.unwound.wait()
        return report

    @property
    def state(self) -> State:
        """Where it is."""
        return self._record.state

    @property
    def token(self) -> StopToken:
        """A token that fires the moment shutdown is triggered."""
        return self._stopper.token

    @property
    def report(self) -> Report | None:
        """The report; ``None`` until ``STOPPED``."""
        return self._course.report

    def value(self, service: Service[T]) -> T:
        """Return the current value of a service. A job keeps its result after the end.

        Raises:
            LookupError: If the service is not one of this lifecycle's.
            Unavailable: If it has no value now.
        """
        _arguments.instance("the argument of value()", service, Service)
        place = self._supervisor.roster.find(service)
        if place is None:
            raise LookupError(f"{service.name!r} is not one of this lifecycle's services")
        if not place.runner.has_value:
            raise Unavailable(f"{service.name!r} has no value: it is {place.state.value}")
        if trio.lowlevel.in_trio_task() and not self._insiders():
            # What lies below stays held, even if this service is restarted meanwhile.
            for each in reachable([place.runner], lambda each: each.held):
                each.run.is_lent = True
        return cast(T, place.runner.value)

    @enable_ki_protection
    async def restart(self, service: Service[Any] | str) -> None:
        """Stop a service and its holders as their turns would, and start them again.

        It returns once the service is ready, or raises the error of its new run, which its policy
        then treats as usual. This needs no policy and counts towards no limit. It cuts a backoff
        short, runs a job again, and revives a service that gave up.

        Args:
            service: A service, or its name, such as ``"tenants/acme"`` or ``"host/inner"``.

        Raises:
            LookupError: If there is no such service.
            Unavailable: If a shutdown refuses or overtakes it.
        """
        await trio.lowlevel.checkpoint_if_cancelled()
        supervisor, place = find(self._supervisor, service)
        supervisor.changes.check_allowed(f"restart {place.name!r}")
        await restart(supervisor.changes, place).outcome()

    @enable_ki_protection
    async def reload(self, *, timeout: float = 60) -> None:
        """Start a new run of each ``reloadable`` service beside the old, and switch to them all.

        If a new run fails, its error is raised, and nothing has changed. Calls made during a
        reload share one more after it.

        Raises:
            TimeoutError: If the new runs are not ready after ``timeout`` seconds.
            RuntimeError: If the switch was made, but a holder of a new value did not come back.
            Unavailable: If a shutdown refuses or overtakes it.
        """
        _arguments.seconds("timeout", timeout, zero=False)
        await trio.lowlevel.checkpoint_if_cancelled()
        await self._reloader.request(timeout).outcome()

    @enable_ki_protection
    def errors(self, *, deep: bool = False) -> trio.MemoryReceiveChannel[Failure]:
        """Return a new channel of errors from now on. It closes when the shutdown completes.

        With ``deep``, it has those of subtrees too, as ``host/name``.
        """
        return self._record.failures.subscribe(deep=deep)

    @enable_ki_protection
    def events(self, *, deep: bool = False) -> trio.MemoryReceiveChannel[Event]:
        """Return a new channel of state changes from now on. It is like :meth:`errors`."""
        return self._record.events.subscribe(deep=deep)

    def statistics(self, *, deep: bool = False) -> Statistics:
        """Return a snapshot, with subtrees if ``deep``. It may be taken from any thread."""
        return _views.statistics(self._supervisor, deep)

    def diagram(self, *, deep: bool = False) -> str:
        """Return the order graph as a Mermaid flowchart, with states, and subtrees if ``deep``."""
        return _views.diagram(self._supervisor, deep)

    def status(self) -> str:
        """Return text for people: what each service of the whole tree is doing, and where.

        It runs no probe, and may be called at any time and from any thread.
        """
        return render(snapshot(self._supervisor))

    @enable_ki_protection
    async def readiness(self) -> Health:
        """Tell whether to send it work: it is running, and critical services and checks pass."""
        return await _answer.ask(self._supervisor, self.token, "readiness")

    @enable_ki_protection
    async def liveness(self) -> Health:
        """Tell whether to let the process live: only a ``liveness=True`` check says no."""
        return await _answer.ask(self._supervisor, self.token, "liveness")

    @enable_ki_protection
    async def health(self) -> Health:
        """Return the full view: every service and every check."""
        return await _answer.ask(self._supervisor, self.token, "health")

    async def _start(self) -> bool:
        """Start the services, and enter the body if they all get ready."""
        supervisor = self._supervisor
        if supervisor.state is not State.NEW:
            raise RuntimeError(
                "a controller runs once: call lifecycle(...) again, with the same services "
                "if you like, or join this one with `await app.wait()`"
            )
        self._signals.check()
        supervisor.enter()
        self._remote.connect()
        self._signals.install(self._remote)
        self._nursery_manager = trio.open_nursery()
        nursery = await self._nursery_manager.__aenter__()
        nursery.start_soon(self._course.run, nursery, name="trio_lifecycle course")
        try:
            await supervisor.start_is_over.wait()
        except BaseException as raised:
            await self._finish(raised, interrupted=True)
        if self.token.cause is not None and self.token.cause.trigger is not Trigger.COMPLETED:
            return False
        self._body.enter()
        return True

    async def _finish(
        self, raised: BaseException | None, *, interrupted: bool, cancelled_by_us: bool = False
    ) -> None:
        """See the shutdown through, and raise what the block must raise."""
        course = self._course
        cancelled, error = split_cancelled(raised)
        if cancelled is not None:
            self._record.displaced(BODY, cancelled)
            course.interrupt_what_is_lent("it was cancelled")
        # The error of a holder of our host is only passing through, and is no failure of ours.
        nest, passing = self._supervisor.nest, None
        given = None if nest is None else nest.holders_error
        if error is not None and given is not None and without(error, given) is None:
            error, passing = None, error
            course.pass_to_what_is_lent(given)
        if error is not None:
            course.body_failed(error)
        course.complete()
        while not course.stopped.is_set():
            try:
                with trio.CancelScope(shield=True):
                    await course.stopped.wait()
            except KeyboardInterrupt as interrupt:  # Trio delivers it through any shield
                course.interrupted(interrupt)
        try:
            await self._nursery_manager.__aexit__(None, None, None)
        except BaseExceptionGroup as group:
            course.body_failed(group)
        if (to_raise := self._record.exception()) is not None:
            if to_raise is raised:
                raise raised
            raise to_raise from to_raise.__cause__
        if cancelled is not None and not cancelled_by_us:
            raise cancelled
        if passing is not None:
            raise passing
        await trio.lowlevel.checkpoint_if_cancelled()
        if interrupted or cancelled is not None:
            raise Interrupted(cast(Report, self.report)) from cancelled

    def _insiders(self) -> list[Owner]:
        """Return those whom the current task is part of, if one of them is of this lifecycle."""
        owners = list(current_owners())
        return owners if any(each.runtime is self._supervisor.runtime for each in owners) else []

    def _refuse_insiders(self, method: str) -> None:
        if owners := self._insiders():
            raise RuntimeError(
                f"{owners[0].name!r} called {method}() on a lifecycle that is waiting for it: "
                "use `await stop_token.wait()` or `await app.token.wait()` instead"
            )

    def _on_deadline(self, budget: Budget) -> None:
        self._remote.on_deadline(budget.deadline - self._record.now())
        self._course.follow(budget)
