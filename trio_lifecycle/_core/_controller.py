"""The public face of a lifecycle, and the sequence of its life."""

from __future__ import annotations

from types import MappingProxyType, TracebackType
from typing import Any, Self, TypeVar, cast

import trio
from trio.lowlevel import currently_ki_protected, enable_ki_protection

from .._base import _arguments
from .._base._cancelled import split_cancelled
from .._base._stacks import is_inside
from .._data._check import Check, Health
from .._data._report import Event, Failure, Interrupted, Report, Statistics
from .._data._service import Service
from .._data._states import Shutdown, State, Trigger
from .._data._token import StopToken
from .._health import _answer
from .._observe._diagram import diagram
from .._observe._ledger import BODY
from .._rules._budget import Budget
from ._attempt import OWNER
from ._body import Body
from ._conductor import Conductor
from ._crew import Crew
from ._remote import Remote, SignalHandler, in_signal_handler

T = TypeVar("T")


def current_controller() -> Controller:
    """Return the innermost controller, from any task of a service, callback or probe."""
    owner = OWNER.get()
    if owner is None:
        raise RuntimeError(
            "current_controller() was called outside any service; "
            "in the body of a block, write `async with lifecycle(...) as app`"
        )
    return owner.crew.controller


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
        _timeout: float,
        _drain_delay: float,
        _signals: SignalHandler,
        /,
    ) -> None:
        self._crew = Crew(self, _services, _checks, _timeout, self._on_deadline)
        self._body = Body()
        self._signals = _signals
        self._conductor = Conductor(self._crew, self._body, _drain_delay, self._signals.restore)
        self._remote = Remote(self._crew)

    def __repr__(self) -> str:
        return f"<Controller of {len(self._crew.supervisors)} services, {self.state.value}>"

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
        if isinstance(raised, GeneratorExit):  # an async generator's way to leave a block
            raised = None
        await self._finish(raised, interrupted=False, cancelled_by_us=by_us)

    @enable_ki_protection
    async def run(
        self, *, task_status: trio.TaskStatus[Controller] = trio.TASK_STATUS_IGNORED
    ) -> Report:
        """Run until shutdown, and return the report, even after an interrupted start.

        ``await nursery.start(app.run)`` returns this controller once the start is over.
        Later calls join the first, which alone raises the services' errors.
        """
        if self.state is not State.NEW:
            self._refuse_insiders("run")
            await self._crew.start_is_over.wait()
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
        # Under protection we may be a log handler that has cut into our own bookkeeping.
        cuts_in = currently_ki_protected() or in_signal_handler()
        self._stop(Shutdown(Trigger.STOP, str(reason)), cuts_in=cuts_in)

    @enable_ki_protection
    def _stop(self, cause: Shutdown, *, cuts_in: bool) -> None:
        if self._remote.is_on_the_loop():
            self._body.note_stop_call()
            if not cuts_in:
                self._body.update()
                self._crew.trigger(cause)
        self._remote.stop_soon(cause)

    @enable_ki_protection
    async def wait(self) -> Report:
        """Wait until ``STOPPED``, and return the report.

        Raises:
            RuntimeError: If called from one of its own services, callbacks or probes.
        """
        self._refuse_insiders("wait")
        with self._body.waiting():
            await self._conductor.stopped.wait()
        return cast(Report, self.report)

    async def wait_unwound(self) -> Report:
        """Like :meth:`wait`, but also wait for abandoned work, however long that takes."""
        report = await self.wait()
        await self._crew.unwound.wait()
        return report

    @property
    def state(self) -> State:
        """Where it is."""
        return self._crew.state

    @property
    def token(self) -> StopToken:
        """A token that fires the moment shutdown is triggered."""
        return self._crew.token

    @property
    def report(self) -> Report | None:
        """The report; ``None`` until ``STOPPED``."""
        return self._conductor.report

    def value(self, service: Service[T]) -> T:
        """Return the current value of a service. A job keeps its result after the end.

        Raises:
            LookupError: If the service is not one of this lifecycle's.
            RuntimeError: If it has no value now.
        """
        _arguments.instance("the argument of value()", service, Service)
        if service not in self._crew.graph.index:
            raise LookupError(f"{service.name!r} is not one of this lifecycle's services")
        supervisor = self._crew.supervisors[self._crew.graph.index[service]]
        if not (supervisor.finished or (supervisor.busy and supervisor.ready_at is not None)):
            raise RuntimeError(f"{service.name!r} has no value: it is {supervisor.state.value}")
        return cast(T, supervisor.value)

    @enable_ki_protection
    def errors(self) -> trio.MemoryReceiveChannel[Failure]:
        """Return a new channel of errors from now on. It closes when the shutdown completes."""
        return self._crew.ledger.failures.subscribe()

    @enable_ki_protection
    def events(self) -> trio.MemoryReceiveChannel[Event]:
        """Return a new channel of state changes from now on. It closes like :meth:`errors`."""
        return self._crew.ledger.events.subscribe()

    def statistics(self) -> Statistics:
        """Return a snapshot. It may be taken from any thread."""
        crew = self._crew
        checks = {m.name: result for m in crew.monitors if (result := m.result())}
        dropped = crew.ledger.events.dropped + crew.ledger.failures.dropped
        return Statistics(crew.state, crew.statistics(), MappingProxyType(checks), dropped)

    def diagram(self) -> str:
        """Return the order graph, with each service's state, as a Mermaid flowchart."""
        return diagram(self._crew)

    @enable_ki_protection
    async def readiness(self) -> Health:
        """Tell whether to send it work: it is running, and critical services and checks pass."""
        return await _answer.ask(self._crew, "readiness")

    @enable_ki_protection
    async def liveness(self) -> Health:
        """Tell whether to let the process live: only a ``liveness=True`` check says no."""
        return await _answer.ask(self._crew, "liveness")

    @enable_ki_protection
    async def health(self) -> Health:
        """Return the full view: every service and every check."""
        return await _answer.ask(self._crew, "health")

    async def _start(self) -> bool:
        """Start the services, and enter the body if they all get ready."""
        crew = self._crew
        if crew.state is not State.NEW:
            raise RuntimeError(
                "a controller runs once: call lifecycle(...) again, with the same services "
                "if you like, or join this one with `await app.wait()`"
            )
        self._signals.check()
        crew.enter()
        self._remote.connect()
        self._signals.install(self._remote)
        self._nursery_manager = trio.open_nursery()
        nursery = await self._nursery_manager.__aenter__()
        nursery.start_soon(self._conductor.conduct, nursery, name="trio_lifecycle conductor")
        try:
            await crew.start_is_over.wait()
        except BaseException as raised:
            await self._finish(raised, interrupted=True)
        if crew.cause is not None and crew.cause.trigger is not Trigger.COMPLETED:
            return False
        self._body.enter()
        return True

    async def _finish(
        self, raised: BaseException | None, *, interrupted: bool, cancelled_by_us: bool = False
    ) -> None:
        """See the shutdown through, and raise what the block must raise."""
        crew, conductor = self._crew, self._conductor
        cancelled, error = split_cancelled(raised)
        if cancelled is not None:
            crew.ledger.displaced(BODY, cancelled)
        if error is not None:
            conductor.body_failed(error)
        conductor.complete()
        while not conductor.stopped.is_set():
            try:
                with trio.CancelScope(shield=True):
                    await conductor.stopped.wait()
            except KeyboardInterrupt as interrupt:  # Trio delivers it through any shield
                conductor.interrupted(interrupt)
        try:
            await self._nursery_manager.__aexit__(None, None, None)
        except BaseExceptionGroup as group:
            conductor.body_failed(group)
        if (to_raise := crew.ledger.exception()) is not None:
            if to_raise is raised:
                raise raised
            raise to_raise from to_raise.__cause__
        if cancelled is not None and not cancelled_by_us:
            raise cancelled
        await trio.lowlevel.checkpoint_if_cancelled()
        if interrupted or cancelled is not None:
            raise Interrupted(cast(Report, self.report)) from cancelled

    def _refuse_insiders(self, method: str) -> None:
        owner = OWNER.get()
        if owner is None or self._crew not in owner.crew.lineage():
            return
        # A task that a service put in someone else's nursery is not waited for.
        if any(is_inside(trio.lowlevel.current_task(), task) for task in owner.tasks):
            raise RuntimeError(
                f"{owner.name!r} called {method}() on a lifecycle that is waiting for it: "
                "use `await stop_token.wait()` or `await app.token.wait()` instead"
            )

    def _on_deadline(self, budget: Budget) -> None:
        self._remote.on_deadline(budget.deadline - self._crew.now())
        self._conductor.follow(budget)
