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
from dataclasses import asdict, replace
from functools import partial
from math import inf
from typing import Any

import trio
from trio.lowlevel import RunVar

from .._base import _arguments, _forks
from .._base._errors import leaves
from .._base._log import log, logger
from .._base._wire import BadMessage, Message, Wire
from .._data._states import State
from .._data._statistics import Event
from .._engine._controller import Controller
from ._address import Address
from ._commands import Commands, explain
from ._environment import NUMBER
from ._questions import Questions

#: The master sends this for our stacks. Few programs use it, and by default it does nothing.
STACKS = signal.SIGURG

# A worker lets the others accept first once it has this many connections more than they have.
_MORE_THAN_PEERS = 4
_ANSWER_WITHIN = 1.0
_STDERR = 2

_CURRENT: "RunVar[Worker | None]" = RunVar("trio_lifecycle worker", default=None)

Program = Callable[[], Awaitable[str | int | None]]


class Refused(OSError):
    """The master could not do what a worker asked. Its traceback would say nothing more."""


def current_worker() -> "Worker | None":
    """Return this program's link to its master, or ``None`` unless it runs under ``serve``."""
    return _CURRENT.get() if trio.lowlevel.in_trio_run() else None


def as_worker(program: Program, app: Controller, link: int, stderr: int) -> Program:
    """Return a function that runs `program` with the link to the master beside it."""
    return partial(Worker(app, link, stderr)._run, program)


class Worker:
    """What a server needs of the master of ``serve``. Get it with :func:`current_worker`."""

    def __init__(self, _app: Controller, _link: int, _stderr: int, /) -> None:
        self._app = _app
        self._commands = Commands(_app)
        self._number = int(os.environ.get(NUMBER, 0))
        os.set_inheritable(_link, False)
        self._socket = socket.socket(fileno=_link)
        _forks.keep_from_children(self._socket)
        self._masters_stderr = _stderr
        #: What the master has said last. Until it has spoken, the answer is no.
        self._is_put_in_service = False
        self._is_replaced = False
        #: All workers are stopping, so this one serves to its end, and then empties the backlog.
        self._is_last = False
        self._counts: memoryview | None = None
        self._connections = 0
        self._is_telling_of_poll = False

    async def _run(self, program: Program) -> str | int | None:
        """Shake hands with the master, and then run the program with the link beside it."""
        self._wire = Wire(trio.socket.from_stdlib_socket(self._socket))
        self._questions = Questions(self._wire)
        faulthandler.register(STACKS, file=_STDERR)
        budget = self._app._lifecycle.shutdown.timeout
        await self._send(type="hello", budget=budget if budget < inf else None)
        try:
            welcome = await self._wire.receive()
        except BadMessage as error:
            return f"this worker cannot run under its master: {error}"
        if welcome is None:
            return "the master has gone"
        self._settle_in(welcome)
        _CURRENT.set(self)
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
            _CURRENT.set(None)
            logger.removeFilter(self._mark)
            self._socket.detach()

    def _settle_in(self, welcome: Message) -> None:
        self._is_put_in_service = welcome["in_service"]
        for fd in welcome["fds"]:
            self._counts = memoryview(mmap.mmap(fd, 0)).cast("i")
            os.close(fd)
        self._update_service()
        # Until now the master has read our stderr, so that it could quote an error in an import.
        if os.fstat(_STDERR).st_ino == welcome["stderr_inode"]:
            sys.stderr.flush()
            os.dup2(self._masters_stderr, _STDERR)
        os.close(self._masters_stderr)

    def _mark(self, record: logging.LogRecord) -> bool:
        record.worker = self._number
        record.msg = f"worker {self._number}: {record.msg}"
        error = record.exc_info[1] if record.exc_info else None
        if error is not None and all(type(leaf) is Refused for leaf in leaves(error)):
            record.exc_info = None
        return True

    @property
    def number(self) -> int:
        """Its number in its set, from 0."""
        return self._number

    @property
    def is_replaced(self) -> bool:
        """Whether the master is stopping it, and leaves the waiting clients to other workers."""
        return self._is_replaced

    # Sockets

    @property
    def may_accept(self) -> bool:
        """Whether it may take a client from a socket that it shares with other workers.

        It must be in service, and not be stopping while they go on.
        """
        # One that stops for a reason of its own would tell the load balancer that all have.
        stops_alone = self._app.token.cancelled and not self._is_last
        return not (self._app._lifecycle.is_out_of_service or stops_alone)

    async def until_may_accept(self) -> None:
        """Wait until :attr:`may_accept`. That may never be, so use ``stop_token.scope()``."""
        await trio.lowlevel.checkpoint_if_cancelled()
        while not self.may_accept:
            await self._app._lifecycle.in_service_changed.wait()

    @property
    def is_last(self) -> bool:
        """Whether all workers are stopping, so that nobody is left to take the waiting clients."""
        return self._is_last

    def count_connections(self, change: int) -> None:
        """Count a connection in with 1, or out with -1, for :attr:`is_busier_than_peers`."""
        self._connections += change
        self._publish()

    @property
    def is_busier_than_peers(self) -> bool:
        """Whether it has so many more connections than another that it should let that accept."""
        counts = self._counts
        if counts is None or self._connections <= _MORE_THAN_PEERS:
            return False
        return self._connections > min(filter(None, counts), default=inf) + _MORE_THAN_PEERS

    async def borrow_sockets(
        self, address: Address, asker: str
    ) -> tuple[list[socket.socket], Callable[[], None]]:
        """Have the master listen on ``address``, once for all workers.

        It returns non-blocking sockets, and a function to call when they have been closed. Never
        shut them down, which would end them for all. Port 0 is one port for each ``asker``.

        Raises:
            OSError: If the master cannot listen there, or has gone.
        """
        _arguments.instance("address", address, Address)
        _arguments.instance("asker", asker, str)
        if address.path is not None and not address.path.startswith("\0"):
            # The master may have another working directory.
            address = replace(address, path=os.path.abspath(address.path))
        answer = await self._borrow(address=asdict(address), asker=asker)
        sockets = [socket.socket(fileno=fd) for fd in answer["fds"]]
        for sock in sockets:
            sock.setblocking(False)
        return sockets, partial(self._give_back, answer["key"])

    async def open_control_socket(self, path: str) -> Callable[[], None]:
        """Have the master take commands at ``path``, until the function that it returns is called.

        Raises:
            OSError: If the master cannot listen there, or has gone.
        """
        answer = await self._borrow(control=os.path.abspath(path), label=path)
        return partial(self._give_back, answer["key"])

    async def _borrow(self, **what: object) -> Message:
        answer = await self._questions.ask(type="borrow", **what)
        if answer is None:
            raise Refused("the master has gone")
        if "error" in answer:
            raise Refused(answer["error"])
        return answer

    def _give_back(self, key: str) -> None:
        # What a failing worker had is kept for its replacement.
        if current_worker() is self and (self._is_last or not self._app.token.cancelled):
            with suppress(RuntimeError):  # the program is over, and the master will see that
                self._nursery.start_soon(lambda: self._send(type="give_back", key=key))

    # What the drain delay asks

    def note_poll(self) -> None:
        """Tell the master that a load balancer has asked for readiness."""

        async def tell() -> None:
            await self._send(type="poll")
            self._is_telling_of_poll = False

        if not self._is_telling_of_poll:  # or they would pile up while the master is paused
            self._is_telling_of_poll = True
            with suppress(RuntimeError):  # the program is over
                self._nursery.start_soon(tell)

    async def silence_needed(self, own_guess: float) -> float:
        """Return how many seconds with no request show, after a SIGTERM, that traffic has ended.

        Only the master has seen all polls, and knows why this worker got the signal. If all
        workers are stopping and it does not answer, the result is ``own_guess``.
        """
        if self._is_replaced:
            return 0
        with trio.move_on_after(_ANSWER_WITHIN):
            answer = await self._questions.ask(type="traffic")
            return 0 if answer is None else float(answer["silence"])
        return own_guess if self._is_last else 0

    # The link

    def _update_service(self) -> None:
        lifecycle = self._app._lifecycle
        lifecycle.is_out_of_service = self._is_replaced or not self._is_put_in_service
        lifecycle.wake_those_out_of_service()
        self._publish()

    def _publish(self) -> None:
        if self._counts is not None:  # 0 stands for a worker that does not accept
            self._counts[self._number] = self._connections + 1 if self.may_accept else 0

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
                self._is_put_in_service = message["value"]
            case "replaced":
                self._is_replaced = True
            case "stop":
                self._is_last = not self._is_replaced
            case "stalled":
                log(logging.WARNING, None, "stalled", "has stalled:\n%s", self._app.status())
        self._update_service()

    async def _obey(self, message: Message) -> None:
        result = await self._commands.obey(message.get("command"), message.get("name"))
        await self._send(type="answer", id=message["id"], **result)

    async def _report(self, events: trio.MemoryReceiveChannel[Event], beat_every: float) -> None:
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
