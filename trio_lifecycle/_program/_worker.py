"""A worker's side of the link to its master, under `trio-lifecycle serve`."""

import faulthandler
import logging
import mmap
import os
import signal
import socket
import sys
from collections.abc import Awaitable, Callable
from contextlib import suppress
from math import inf
from typing import Any

import trio

from .._base import _forks
from .._base._errors import leaves
from .._base._log import log, logger
from .._base._wire import BadMessage, Message, Questions, Wire
from .._data._states import State
from .._engine._controller import Controller
from . import _role
from ._commands import Commands, Result, explain
from ._output import STDERR

#: The master sends this for our stacks. Few programs use it, and by default it does nothing.
STACKS = signal.SIGURG

# A worker lets the others accept first once it has this many connections more than they have.
_MORE_THAN_PEERS = 4
_ANSWER_WITHIN = 1.0


class Refused(OSError):
    """The master could not do what a worker asked. Its traceback would say nothing more."""


class Worker:
    """Tells the master how this program is doing, and does what the master asks."""

    def __init__(self, app: Controller, link: int, stderr: int, budget: float) -> None:
        self._app = app
        self._commands = Commands(app)
        self._budget = budget
        self.number = int(os.environ.get(_role.NUMBER, 0))
        os.set_inheritable(link, False)
        self._socket = socket.socket(fileno=link)
        _forks.keep_from_children(self._socket)
        self._masters_stderr = stderr
        self._is_in_service = False
        #: New workers have taken over, and will take the clients who are waiting.
        self.is_replaced = False
        #: All workers are stopping, so this one serves to its end, and then empties the backlog.
        self.is_last = False
        self._changed = trio.Event()
        self._counts: memoryview | None = None
        self._connections = 0
        self._is_telling_of_poll = False

    async def run(self, program: Callable[[], Awaitable[Any]]) -> Any:
        """Shake hands with the master, and then run the program with the link beside it."""
        self._wire = Wire(trio.socket.from_stdlib_socket(self._socket))
        self._questions = Questions(self._wire)
        faulthandler.register(STACKS, file=STDERR)
        await self._send(type="hello", budget=self._budget if self._budget < inf else None)
        try:
            welcome = await self._wire.receive()
        except BadMessage as error:
            return f"this worker cannot run under its master: {error}"
        if welcome is None:
            return "the master has gone"
        self._settle_in(welcome)
        _role.worker = self
        logger.addFilter(self._mark)
        try:
            async with trio.open_nursery() as self._nursery:
                self._nursery.start_soon(self._listen)
                self._nursery.start_soon(self._report, self._app.events(), welcome["beat_every"])
                status = await program()
                self._nursery.cancel_scope.cancel()
            report = self._app.report
            assert report is not None
            why = "; ".join(map(explain, report.errors)) or f"it stopped: {report.cause}"
            with trio.move_on_after(0.2):
                await self._send(type="stopped", clean=report.clean, why=why, report=str(report))
            return status
        finally:
            # The link stays open, since its end tells the master that this process has gone.
            _role.worker = None
            logger.removeFilter(self._mark)
            self._socket.detach()

    def _settle_in(self, welcome: Message) -> None:
        self._is_in_service = welcome["in_service"]
        for fd in welcome["fds"]:
            self._counts = memoryview(mmap.mmap(fd, 0)).cast("i")
            os.close(fd)
        self._publish()
        # Until now the master has read our stderr, so that it could quote an error in an import.
        if os.fstat(STDERR).st_ino == welcome["stderr_inode"]:
            sys.stderr.flush()
            os.dup2(self._masters_stderr, STDERR)
        os.close(self._masters_stderr)

    def _mark(self, record: logging.LogRecord) -> bool:
        record.worker = self.number
        record.msg = f"worker {self.number}: {record.msg}"
        error = record.exc_info[1] if record.exc_info else None
        if error is not None and all(type(leaf) is Refused for leaf in leaves(error)):
            record.exc_info = None
        return True

    # What servers and the control socket ask

    @property
    def may_accept(self) -> bool:
        # One that stops for a reason of its own would tell the load balancer that all have.
        is_leaving = self.is_replaced or (self._app.token.cancelled and not self.is_last)
        return self._is_in_service and not is_leaving

    async def until_may_accept(self) -> None:
        while not self.may_accept:
            await self._changed.wait()

    def count_connections(self, change: int) -> None:
        self._connections += change
        self._publish()

    @property
    def is_busier_than_peers(self) -> bool:
        counts = self._counts
        if counts is None or self._connections <= _MORE_THAN_PEERS:
            return False
        return self._connections > min(filter(None, counts), default=inf) + _MORE_THAN_PEERS

    async def borrow(self, **what: Any) -> Message:
        """Have the master provide something that all workers share."""
        answer = await self._questions.ask(type="borrow", **what)
        if answer is None:
            raise Refused("the master has gone")
        if "error" in answer:
            raise Refused(answer["error"])
        return answer

    def give_back(self, key: str) -> None:
        # What a failing worker had is kept for its replacement.
        if _role.worker is self and (self.is_last or not self._app.token.cancelled):
            with suppress(RuntimeError):  # the program is over, and the master will see that
                self._nursery.start_soon(lambda: self._send(type="give_back", key=key))

    # What the drain delay asks

    def note_poll(self) -> None:
        async def tell() -> None:
            await self._send(type="poll")
            self._is_telling_of_poll = False

        if not self._is_telling_of_poll:  # or they would pile up while the master is paused
            self._is_telling_of_poll = True
            with suppress(RuntimeError):  # the program is over
                self._nursery.start_soon(tell)

    async def silence_needed(self, own_guess: float) -> float:
        """Ask the master, which alone knows why this worker got SIGTERM."""
        if self.is_replaced:
            return 0
        with trio.move_on_after(_ANSWER_WITHIN):
            answer = await self._questions.ask(type="traffic")
            return 0 if answer is None else float(answer["silence"])
        return own_guess if self.is_last else 0

    # The link

    def _publish(self) -> None:
        if self._counts is not None:  # 0 stands for a worker that does not accept
            self._counts[self.number] = self._connections + 1 if self.may_accept else 0

    async def _send(self, **fields: Any) -> None:
        with suppress(OSError):
            await self._wire.send(**fields)

    async def _listen(self) -> None:
        with suppress(BadMessage):
            while (message := await self._wire.receive()) is not None:
                self._heed(message)
        self._questions.close()
        self._heed({"type": "stop"})
        self._app.stop("the master has gone")

    def _heed(self, message: Message) -> None:
        match message.get("type"):
            case "answer":
                self._questions.take_answer(message)
            case "command":
                self._nursery.start_soon(self._obey, message)
            case "in_service":
                self._is_in_service = message["value"]
            case "replaced":
                self.is_replaced = True
            case "stop":
                self.is_last = not self.is_replaced
            case "stalled":
                log(logging.WARNING, None, "stalled", "has stalled:\n%s", self._app.status())
        self._publish()
        self._changed.set()
        self._changed = trio.Event()

    async def _obey(self, message: Message) -> None:
        result: Result
        try:
            match message.get("command"):
                case "status":
                    result = await self._commands.status()
                case "restart":
                    result = await self._commands.restart(message["name"])
                case other:
                    result = {"ok": False, "text": f"this worker has no command {other!r}"}
        except Exception as error:
            result = {"ok": False, "text": explain(error)}
        await self._send(type="answer", id=message["id"], **result)

    async def _report(self, events: trio.MemoryReceiveChannel[Any], beat_every: float) -> None:
        with events:
            while self._app.state in (State.NEW, State.STARTING):
                with trio.move_on_after(beat_every) as waiting:
                    while self._app.state in (State.NEW, State.STARTING):
                        await events.receive()
                if waiting.cancelled_caught:
                    await self._send(type="progress", text=self._commands.progress())
        if self._app.state is State.RUNNING:
            await self._send(type="running")
        # From the loop, and not from a thread, so that a blocked loop is noticed.
        while not self._app.token.cancelled:
            if (await self._app.liveness()).healthy:
                await self._send(type="beat")
            with self._app.token.scope():
                await trio.sleep(beat_every)
        self._publish()
        await self._send(type="stopping")
        while True:
            await trio.sleep(beat_every)
            await self._send(type="progress", text=self._commands.progress())
