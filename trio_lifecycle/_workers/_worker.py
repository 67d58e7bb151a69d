"""A worker's side of the link to its master, under `trio-lifecycle serve`."""

import errno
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

import trio
from trio.lowlevel import RunVar

from .._base import _arguments, _forks
from .._base._errors import leaves
from .._base._log import log, logger
from .._base._text import text_of
from .._base._wire import BadMessage, Message, Wire
from .._engine._changes._restart import find
from .._engine._controller import Controller
from .._engine._lifecycle import Lifecycle
from .._engine._subtree import current_owners
from . import _log_files, _news
from ._address import Address
from ._commands import Commands
from ._conduct import Conduct
from ._environment import NUMBER, Inheritance
from ._link import Link

#: The master sends this for our stacks. Few programs use it, and by default it does nothing.
STACKS = signal.SIGURG

# A worker lets the others accept first once it has this many connections more than they have.
_MORE_THAN_PEERS = 4
_ANSWER_WITHIN = 1.0
_FAREWELL_WITHIN = 0.2
_STDERR = 2

_CURRENT: "RunVar[Worker | None]" = RunVar("trio_lifecycle worker", default=None)

Program = Callable[[], Awaitable[str | int | None]]


class Refused(OSError):
    """The master could not do what a worker asked. Its traceback would say nothing more."""


def current_worker() -> "Worker | None":
    """Return this program's link to its master, or ``None`` unless it runs under ``serve``."""
    return _CURRENT.get() if trio.lowlevel.in_trio_run() else None


def as_worker(
    program: Program, app: Controller, inherited: Inheritance, hurry: Callable[[], None]
) -> Program:
    """Return a function that runs `program` with the link to the master beside it."""
    return partial(Worker(app, inherited, hurry)._run, program)


class Worker:
    """What a service needs of the master of ``serve``. Get it with :func:`current_worker`."""

    def __init__(
        self, _app: Controller, _inherited: Inheritance, _hurry: Callable[[], None], /
    ) -> None:
        self._app = _app
        self._hurry = _hurry
        self._commands = Commands(_app)
        self._conduct = Conduct(_app)
        self._number = int(os.environ.get(NUMBER, 0))
        os.set_inheritable(_inherited.link, False)
        self._socket = socket.socket(fileno=_inherited.link)
        _forks.keep_from_children(self._socket)
        self._link = Link()
        self._masters_stderr = _inherited.stderr
        #: What the master has said last. Until it has spoken, the answer is no.
        self._is_put_in_service = False
        self._is_replaced = False
        #: All workers are stopping, so this one serves to its end, and then empties the backlog.
        self._is_last = False
        self._master_recycles = False
        #: For each address that it has borrowed, the master's key and who has it.
        self._borrowed: dict[object, str] = {}
        self._loggers = {logger: None}
        self._counts: memoryview | None = None
        self._connections = self._published = 0
        self._is_telling_of_poll = False

    async def _run(self, program: Program) -> str | int | None:
        """Shake hands with the master, and then run the program with the link beside it."""
        wire = Wire(trio.socket.from_stdlib_socket(self._socket))
        faulthandler.register(STACKS, file=_STDERR)
        budget = self._app._lifecycle.shutdown.timeout
        with suppress(OSError):
            await wire.send(type="hello", budget=budget if budget < inf else None)
        try:
            welcome = await wire.receive()
        except BadMessage as error:
            return f"this worker cannot run under its master: {error}"
        if welcome is None:
            return "the master has gone"
        self._settle_in(welcome)
        _CURRENT.set(self)
        logger.addFilter(self._mark)
        try:
            async with trio.open_nursery() as self._nursery:
                self._nursery.start_soon(self._link.write, wire)
                self._nursery.start_soon(self._listen, wire)
                news = self._commands, self._link, welcome["beat_every"], self._publish
                self._nursery.start_soon(_news.keep_telling, *news)
                losses = _news.Losses(self._app, self._link)
                with self._app.watch(self._conduct.note), self._app.watch(losses.note):
                    status = await program()
                losses.say_farewell()
                with trio.move_on_after(_FAREWELL_WITHIN):
                    await self._link.flush()
                self._nursery.cancel_scope.cancel()
            return status
        finally:
            # The link stays open, since its end tells the master that this process has gone.
            _CURRENT.set(None)
            logger.removeFilter(self._mark)
            self._socket.detach()

    def _settle_in(self, welcome: Message) -> None:
        self._is_put_in_service = welcome["in_service"]
        self._master_recycles = welcome.get("recycles", False)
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

    def recycle(self, why: str) -> bool:
        """Ask the master to start another worker, and then to stop this one.

        Return false if the master is of a release that cannot.
        """
        self._link.tell(type="recycle", why=text_of(why))
        return self._master_recycles

    def delay_probation(self, why: str, seconds: float = inf) -> Callable[[], None]:
        """Keep a deploy's probation from counting, for ``seconds`` or until the result is called.

        This is for work that begins or ends when a worker is put in service or taken out. The
        master shows ``why``, and waits for ``--start-timeout`` at most.
        """
        return self._conduct.delay(text_of(why), _arguments.seconds("seconds", seconds))

    def reopen_files_of(self, logger: logging.Logger) -> None:
        """Have this logger's files opened anew whenever the master gets SIGUSR1."""
        _arguments.instance("logger", logger, logging.Logger)
        self._loggers[logger] = None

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
            await self._app._lifecycle.until_in_service_changes()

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
            OSError: If the master cannot listen there or has gone, or this worker has it already.
        """
        _arguments.instance("address", address, Address)
        _arguments.instance("asker", asker, str)
        if address.path is not None and not address.path.startswith("\0"):
            # The master may have another working directory.
            address = replace(address, path=os.path.abspath(address.path))
        owner = next(current_owners(), None)
        # Such a subtree, as a leader's is, runs now in this worker and now in another.
        moving = [each for each in owner.lifecycle.lineage() if each.made_by] if owner else []
        answer = await self._borrow(address=asdict(address), asker=asker, for_set=bool(moving))
        sockets = [socket.socket(fileno=fd) for fd in answer["fds"]]
        is_taken = answer["key"] in self._borrowed.values()
        if answer.get("lost_fds") or (is_taken and not address.reuse_port):
            for sock in sockets:
                sock.close()
            if answer.get("lost_fds"):
                raise Refused(errno.EMFILE, f"cannot listen on {address.label}: no descriptor left")
            if address.host is not None and address.port == 0:
                return await self.borrow_sockets(address, f"{asker}'")
            why = f"cannot listen on {address.label}: it is in use by another server of this worker"
            raise Refused(errno.EADDRINUSE, why)
        for sock in sockets:
            sock.setblocking(False)
        return sockets, self._note_loan(answer["key"], moving)

    async def open_control_socket(self, path: str) -> Callable[[], None]:
        """Have the master take commands at ``path``, until the function that it returns is called.

        Raises:
            OSError: If the master cannot listen there, or has gone.
        """
        answer = await self._borrow(control=os.path.abspath(path), label=path)
        return self._note_loan(answer["key"], [])

    async def _borrow(self, **what: object) -> Message:
        answer = await self._link.ask(type="borrow", **what)
        if answer is None:
            raise Refused("the master has gone")
        if "error" in answer:
            raise Refused(answer["error"])
        return answer

    def _note_loan(self, key: str, moving: list[Lifecycle]) -> Callable[[], None]:
        self._borrowed[loan := object()] = key

        def give_back() -> None:
            if self._borrowed.pop(loan, None) is None or key in self._borrowed.values():
                return
            # What a failing worker had is kept for its replacement, and a leader's for the next.
            is_kept = self._app.token.cancelled or any(map(_may_run_elsewhere, moving))
            if current_worker() is self and (self._is_last or not is_kept):
                self._link.tell(type="give_back", key=key)

        return give_back

    # What the drain delay asks

    def note_poll(self) -> None:
        """Tell the master that a load balancer has asked for readiness."""

        async def tell() -> None:
            self._link.tell(type="poll")
            await self._link.flush()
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
            answer = await self._link.ask(type="traffic")
            return 0 if answer is None else float(answer["silence"])
        return own_guess if self._is_last else 0

    # The link

    def _update_service(self) -> None:
        lifecycle = self._app._lifecycle
        lifecycle.is_out_of_service = self._is_replaced or not self._is_put_in_service
        lifecycle.note_in_service_changed()
        self._publish()

    def _publish(self) -> None:
        count = self._connections + 1 if self.may_accept else 0
        # Once it accepts no more, its place in the memory may be that of its replacement.
        if self._counts is not None and count != self._published:
            self._counts[self._number] = self._published = count

    async def _listen(self, wire: Wire) -> None:
        with suppress(BadMessage):
            while (message := await self._link.receive(wire)) is not None:
                self._heed(message)
        self._link.close()
        self._heed({"type": "stop"})
        self._app.stop("the master has gone")

    def _heed(self, message: Message) -> None:
        match message.get("type"):
            case "command":
                self._nursery.start_soon(self._obey, message)
            case "in_service":
                self._is_put_in_service = message["value"]
                self._conduct.begin()
                self._update_service()
            case "replaced":
                self._is_replaced = True
                self._update_service()
            case "stop":
                self._is_last = not self._is_replaced
                self._update_service()
            case "hurry":
                self._hurry()
            case "reopen_logs":
                _log_files.reopen(self._loggers)
            case "stalled":
                log(logging.WARNING, None, "stalled", "has stalled:\n%s", self._app.status())

    async def _obey(self, message: Message) -> None:
        command, name = message.get("command"), message.get("name")
        if command == "conduct":
            result = await self._conduct.answer(with_readiness=message["with_readiness"])
        else:
            result = {**await self._commands.obey(command, name)}
        if command == "restart" and not result["ok"]:
            try:
                find(self._app._lifecycle, str(name))
            except LookupError:
                result["is_unknown"] = True
        self._link.tell(type="answer", id=message["id"], **result)


def _may_run_elsewhere(subtree: Lifecycle) -> bool:
    maker = subtree.made_by
    return maker is not None and subtree.shutdown.is_expected and not maker.is_leaving
