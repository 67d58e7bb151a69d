"""The master of `trio-lifecycle serve`: a lifecycle whose reload is a deploy.

Its one reloadable service is a set of workers. So a reload starts a whole new set beside the old,
and drops it if any of them fails. A job that holds the set then runs again, and puts it in service.
"""

import logging
import os
import signal
from collections.abc import AsyncIterator, Iterator
from contextlib import asynccontextmanager
from math import inf

import trio

from ... import (
    Controller,
    Ending,
    Group,
    Service,
    State,
    Unavailable,
    group,
    job,
    lifecycle,
    resource,
)
from ..._base._errors import describe, leaves
from ..._base._text import one_line
from ...adapters import systemd
from ...adapters._control import serve_commands
from ...adapters._listen import Server
from .._commands import CommandResult, Commands, WorkerStatus, status_result
from ._child import Child
from ._settings import Settings, WorkerFailed, logger
from ._shared import Shared
from ._worker_set import WorkerSet

_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)
_SAME_SIGNAL_WITHIN = 0.5
_STATUS_WITHIN = 8.0
_PROGRESS_EVERY = 3.0


def serve(settings: Settings) -> int:
    """Run the workers until they are stopped, and return the exit status."""
    handler = logging.StreamHandler()
    handler.setFormatter(logging.Formatter("%(asctime)s %(levelname)s master: %(message)s"))
    logger.addHandler(handler)
    logger.setLevel(logging.INFO)
    # The master says in its own words all that the user needs of its lifecycle.
    logging.getLogger("trio_lifecycle").disabled = True
    Server.prepare()
    for number in _SIGNALS:  # Trio hands a signal that comes too late back to this handler
        signal.signal(number, lambda *_: None)
    status: int = trio.run(Master(settings).run)
    for number in _SIGNALS:
        signal.signal(number, signal.SIG_IGN)
    return status


class Master(Commands):
    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self._sets: list[WorkerSet] = []
        self._current: WorkerSet | None = None
        self._last: WorkerSet | None = None
        self._shared: Shared | None = None
        controls = group(name="control")
        workers = resource(
            self._open_set, name="workers", needs={"controls": controls}, reloadable=True
        )
        promote = job(self._put_in_service, needs={"worker_set": workers})
        super().__init__(lifecycle(systemd(), controls, workers, promote, shutdown_timeout=inf))

    async def run(self) -> int:
        with trio.open_signal_receiver(*_SIGNALS) as signals:
            async with trio.open_nursery() as nursery:
                nursery.start_soon(self._heed_signals, signals, nursery)
                nursery.start_soon(self._narrate)
                logger.info("process %d starts %s", os.getpid(), _workers(self._settings.workers))
                try:
                    await self.app.run()
                except* Exception as errors:
                    logger.error("cannot start: %s", one_line(_why(errors)))
                nursery.cancel_scope.cancel()
        result = self.stopped()
        if self._current is not None:
            logger.info("has stopped, %s", "clean" if result["ok"] else "NOT CLEAN")
        return 0 if result["ok"] else 1

    # Its services

    @asynccontextmanager
    async def _open_set(self, controls: Group) -> AsyncIterator[WorkerSet]:
        self._shared = self._shared or Shared(controls, self._make_control)
        is_ending = lambda: self.app.token.cancelled  # noqa: E731
        worker_set = WorkerSet(self._settings, self._shared, is_ending, is_first=self._last is None)
        self._last = self._last or worker_set
        self._sets.append(worker_set)
        try:
            async with worker_set.running():
                yield worker_set
        finally:
            self._sets.remove(worker_set)

    async def _put_in_service(self, worker_set: WorkerSet) -> None:
        if self._current is not None:
            self._current.is_in_service = False
        self._current = self._last = worker_set
        worker_set.is_in_service = True
        with trio.CancelScope(shield=True):
            await worker_set.review()
        pids = (child.process.pid for child in worker_set.children.values() if child.process)
        logger.info(
            "%s in service: %s", _workers(len(worker_set.children)), ", ".join(map(str, pids))
        )

    def _make_control(self, path: str, name: str) -> Service[None]:
        return serve_commands(path, self._commands, {"name": name})

    def _commands(self, app: Controller) -> Commands:
        return self

    # Signals and waits

    async def _heed_signals(self, signals: AsyncIterator[int], nursery: trio.Nursery) -> None:
        first_at = inf
        async for number in signals:
            name = signal.Signals(number).name
            if number == signal.SIGHUP:
                nursery.start_soon(self.reload)
            elif first_at == inf:
                first_at = trio.current_time()
                logger.info("stops, because of %s", name)
                is_first_stop = not self.app.token.cancelled
                if number == signal.SIGTERM and is_first_stop and self._shared is not None:
                    self._shared.silence_needed = self._shared.traffic.silence_needed(first_at)
                self.app.stop(name)
            elif trio.current_time() > first_at + _SAME_SIGNAL_WITHIN:
                logger.warning("a second signal (%s) ends the workers' budgets", name)
                for _, child in self._children():
                    child.hurry()

    async def _narrate(self) -> None:
        while True:
            await trio.sleep(_PROGRESS_EVERY)
            if text := self.progress():
                logger.info("waits: %s", text)

    def _children(self) -> Iterator[tuple[str, Child]]:
        role = "old" if self._current in self._sets else "new"
        for worker_set in self._sets:
            is_current = worker_set is self._last
            for child in worker_set.children.values():
                yield "current" if is_current else role, child
            role = "new" if is_current else role

    # The commands of the control socket

    def progress(self) -> str:
        slow = (
            f"{'' if role == 'current' else role + ' '}worker {child.number}: {child.progress}"
            for role, child in self._children()
            if child.is_alive and (child.is_stopping or not child.is_running)
        )
        return one_line("; ".join(slow))

    async def status(self) -> CommandResult:
        workers: list[WorkerStatus] = []

        async def ask(child: Child, entry: WorkerStatus) -> None:
            answer = await child.questions.ask(type="command", command="status") or {}
            status = answer.get("status", {})
            entry["ready"], entry["lifecycle"] = status.get("ready", False), status.get("lifecycle")

        with trio.move_on_after(_STATUS_WITHIN):
            async with trio.open_nursery() as nursery:
                for role, child in self._children():
                    pid = child.process.pid if child.process and child.is_alive else None
                    workers.append(
                        WorkerStatus(
                            number=child.number, pid=pid, role=role, ready=False, lifecycle=None
                        )
                    )
                    if child.is_alive and child.has_called_run:
                        nursery.start_soon(ask, child, workers[-1])
        workers.sort(key=lambda entry: (entry["role"], entry["number"]))
        current = [entry["ready"] for entry in workers if entry["role"] == "current"]
        is_up = self._current is not None and self.app.state is State.RUNNING
        return status_result(is_up and all(current), None, workers)

    async def restart(self, name: str) -> CommandResult:
        """Go through the workers one after another, so that the others go on serving."""
        children = [child for role, child in self._children() if role == "current"]
        for child in sorted(children, key=lambda child: child.number):
            answer = None
            if child.is_running:
                answer = await child.questions.ask(type="command", command="restart", name=name)
            if answer is None or not answer.get("ok"):
                why = "it is not running" if answer is None else answer.get("text")
                return {"ok": False, "text": f"in worker {child.number}: {why}"}
        return {"ok": True, "text": f"{name!r} has restarted in {_workers(len(children))}"}

    async def reload(self) -> CommandResult:
        logger.info("a deploy is asked for")
        try:
            await self.app.reload(timeout=inf)  # each worker has its own start timeout
        except Unavailable:
            text = "the master is stopping"
        except Exception as error:
            text = f"{_why(error)}; the old workers go on"
        else:
            logger.info("the deploy is done")
            return {"ok": True, "text": f"deployed to {_workers(self._settings.workers)}"}
        logger.error("the deploy failed: %s", one_line(text))
        return {"ok": False, "text": text}

    def stopped(self) -> CommandResult:
        report = self.app.report
        children = sorted(self._last.children.items()) if self._last else []
        ok = report is not None and report.ending is not Ending.FAILED
        texts = []
        for number, child in children:
            ok = ok and child.was_clean
            texts.append(f"worker {number}: {child.farewell.get('report', 'it left no report')}")
        return {"ok": ok, "text": "\n".join(texts)}


def _workers(count: int) -> str:
    return f"{count} worker" + "s" * (count != 1)


def _why(error: BaseException) -> str:
    """Workers that run the same code fail alike, so the first says it all."""
    first = next(leaves(error))
    return str(first) if isinstance(first, WorkerFailed) else describe(first)
