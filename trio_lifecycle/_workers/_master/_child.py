"""One worker process, as its master sees it, from its launch to its exit."""

import os
import signal
import socket
import sys
from collections import deque
from collections.abc import Sequence
from contextlib import ExitStack, closing, suppress
from math import inf
from typing import Any, Protocol

import trio

from ... import Service, StopToken, Unavailable, lifecycle
from ..._base._text import one_line
from ..._base._wire import BadMessage, Message, Wire
from ...adapters import process
from ...adapters._systemd import VARIABLES
from .._environment import LINK, NUMBER
from .._questions import Questions
from .._worker import STACKS
from ._counts import Counts
from ._settings import Settings, WorkerFailed, logger
from ._shared import Shared

# Past its own budget a worker ends itself within a second. This allows for a slow machine too.
_KILL_AFTER_BUDGET = 2.0
_TIME_TO_PRINT = 0.2
_LAST_LINES = 40
_NOT_FOR_WORKERS = (*VARIABLES, "LISTEN_PID", "LISTEN_FDS", "LISTEN_FDNAMES")


class Peers(Protocol):
    """What a child needs of the set that it is in."""

    settings: Settings
    shared: Shared
    counts: Counts

    @property
    def is_last(self) -> bool: ...
    def should_accept(self, child: "Child") -> bool: ...
    async def review(self) -> None: ...


class Child:
    def __init__(self, worker_set: Peers, number: int) -> None:
        self._set = worker_set
        self.number = number
        #: On whose behalf it borrows. Its replacement takes that over, so that clients only wait.
        self._user = worker_set, number
        self._borrowed: set[str] = set()
        self.process: trio.Process | None = None
        self.has_called_run = self.is_running = self._was_running = self._is_accepting = False
        self.progress = "it has not called run() yet"
        self._budget = 0.0
        self._early_output: deque[str] = deque(maxlen=_LAST_LINES)
        #: The last message that it sent, which has its report.
        self.farewell: Message = {}
        self._fault: str | None = None
        self._watching = trio.CancelScope()
        self._patience = trio.CancelScope()
        self.is_stopping = False

    @property
    def is_alive(self) -> bool:
        return self.process is not None and self.process.returncode is None

    @property
    def was_clean(self) -> bool:
        status = None if self.process is None else self.process.returncode
        # One that had not called `run` yet had no work to lose.
        return status == 0 or (status == -signal.SIGTERM and not self.has_called_run)

    def hurry(self) -> None:
        """Pass on a second signal, which ends its budget."""
        if self.process is not None:
            self.process.terminate()
            self._patience.deadline = min(
                self._patience.deadline, trio.current_time() + _KILL_AFTER_BUDGET
            )

    async def run(self, token: StopToken, task_status: trio.TaskStatus[None]) -> None:
        """Return if it was asked to stop and has. Raise `WorkerFailed` if it ends unasked."""
        self._task_status = task_status
        if token.cancelled:
            return
        # Even a worker whose start is called off gets its time, so only the token is heeded.
        with trio.CancelScope(shield=True), ExitStack() as ours, ExitStack() as theirs:
            near, far = socket.socketpair()
            self._wire = Wire(trio.socket.from_stdlib_socket(near))
            self.questions = Questions(self._wire)
            ours.callback(self._wire.close)
            theirs.enter_context(far)
            read, write = os.pipe()
            self._stderr_inode = os.fstat(write).st_ino
            output = ours.enter_context(closing(trio.lowlevel.FdStream(read)))
            theirs.callback(os.close, write)
            theirs.callback(os.close, stderr := os.dup(2))
            service = self._describe(far.fileno(), stderr, write)
            async with lifecycle(service, shutdown_timeout=inf) as app:
                theirs.close()
                try:
                    child = app.value(service)
                except Unavailable:
                    error = app.statistics().services[service.name].last_error
                    self._fault = f"could not be launched: {error}"
                else:
                    await self._attend(child, token, output)
        if self._fault is not None:
            raise WorkerFailed(f"worker {self.number} {self._fault}")

    def _describe(self, link: int, masters_stderr: int, stderr: int) -> Service[trio.Process]:
        env = {key: value for key, value in os.environ.items() if key not in _NOT_FOR_WORKERS}
        env[NUMBER] = str(self.number)
        env[LINK] = f"{os.getpid()} {link} {masters_stderr}"
        return process(
            [sys.executable, *self._set.settings.program],
            env=env,
            stderr=stderr,
            pass_fds=(link, masters_stderr),
            signal_group=False,  # it stops its own children, each in its turn
            orphan_grace=inf,  # it has a budget of its own
            kill_after=0.5,  # this is for what it leaves behind; we see to the worker itself
            critical=False,
        )

    async def _attend(
        self, child: trio.Process, token: StopToken, output: trio.lowlevel.FdStream
    ) -> None:
        self.process = child
        settings = self._set.settings
        async with trio.open_nursery() as readers:
            readers.start_soon(self._listen)
            readers.start_soon(self._relay, output)
            self._watching.deadline = trio.current_time() + settings.start_timeout
            with token.scope(), self._watching:
                await child.wait()
            was_running, self.is_stopping = self._was_running, True
            has_exited = child.returncode is not None
            if self._watching.cancelled_caught and self._fault is None:
                await self._note_stall(child, was_running)
            if not has_exited:
                await self._stop(child)
            # Something that it started may keep its pipes open, so their ends may never come.
            readers.cancel_scope.deadline = trio.current_time() + _TIME_TO_PRINT
        self.questions.close()
        self.is_running = False
        self._set.counts.clear(self.number)
        if has_exited and self._fault is None:
            self._fault = self._explain_exit(child)
        await self._set.review()

    async def _note_stall(self, child: trio.Process, was_running: bool) -> None:
        settings = self._set.settings
        if was_running:
            self._fault = f"has been blocked, or not live, for {settings.stall_timeout:g}s"
        else:
            self._fault = f"was not running after {settings.start_timeout:g}s: {self.progress}"
        if self.has_called_run:
            logger.warning("worker %d %s; its stacks follow", self.number, one_line(self._fault))
            child.send_signal(STACKS)
            await self._tell(type="stalled")
            await trio.sleep(_TIME_TO_PRINT)

    async def _stop(self, child: trio.Process) -> None:
        is_last = self._set.is_last
        await self._tell(type="stop" if is_last else "replaced")
        self.progress = "it is stopping"
        child.terminate()
        child.send_signal(signal.SIGCONT)
        budget = self._budget
        if budget == inf and not is_last:  # or old workers could pile up
            budget = self._set.settings.stall_timeout
        kill_at = trio.current_time() + budget + _KILL_AFTER_BUDGET
        self._patience.deadline = min(self._patience.deadline, kill_at)
        with self._patience:
            await child.wait()
            return
        logger.warning("worker %d has outlasted its budget, and is killed", self.number)
        child.kill()
        await child.wait()

    def _explain_exit(self, child: trio.Process) -> str:
        status = child.returncode or 0
        how = f"was ended by signal {-status}" if status < 0 else f"exited with status {status}"
        if self.farewell:
            return f"{how}: {self.farewell.get('why')}"
        if self.has_called_run:
            return how
        last_words = [line for line in self._early_output if line.strip()]
        said = f": {last_words[-1].strip()}" if last_words and status else ""
        return f"{how} without calling trio_lifecycle.run(){said}"

    # The link

    async def update_service(self) -> None:
        """Tell it whether to accept, if that has changed."""
        should = self._set.should_accept(self)
        if self.has_called_run and not self.is_stopping and should != self._is_accepting:
            self._is_accepting = should
            await self._tell(type="in_service", value=should)

    async def _tell(self, fds: Sequence[int] = (), **fields: Any) -> None:
        # A worker whose loop is blocked may have let the link fill up.
        with suppress(OSError, trio.ClosedResourceError), trio.move_on_after(1):
            await self._wire.send(fds, **fields)

    async def _listen(self) -> None:
        try:
            while (message := await self._wire.receive()) is not None:
                await self._heed(message)
        except (BadMessage, KeyError, TypeError) as error:
            self._fault = f"cannot run under this master: {error}"
            self._watching.cancel()
        self.questions.close()

    async def _heed(self, message: Message) -> None:
        worker_set, now = self._set, trio.current_time()
        match message.get("type"):
            case "hello":
                await self._welcome(message)
            case "borrow":
                await self._lend(message)
            case "give_back":
                self._borrowed.discard(message["key"])
                await worker_set.shared.take_back(self._user, only=message["key"])
            case "poll":
                worker_set.shared.traffic.note_poll(now)
            case "traffic":
                silence = worker_set.shared.silence_needed if worker_set.is_last else 0
                await self._tell(type="answer", id=message["id"], silence=silence)
            case "progress":
                self.progress = str(message["text"]) or self.progress
            case "running" if not self._was_running and not self.is_stopping:
                self.is_running = self._was_running = True
                self._watching.deadline = now + worker_set.settings.stall_timeout
                await worker_set.shared.take_back(self._user, keep=self._borrowed)
                await worker_set.review()
                self._task_status.started()
            case "beat":
                self._watching.deadline = now + worker_set.settings.stall_timeout
            case "stopping":
                self.is_running, self.progress = False, "it is stopping"
                self._watching.deadline = now + self._budget + _KILL_AFTER_BUDGET
                await worker_set.review()
            case "stopped":
                self.farewell = message
            case "answer":
                self.questions.take_answer(message)

    async def _welcome(self, hello: Message) -> None:
        self._budget = inf if hello.get("budget") is None else float(hello["budget"])
        self.has_called_run, self.progress = True, "its services are starting"
        self._is_accepting = self._set.should_accept(self)
        await self._tell(
            [self._set.counts.fileno],
            type="welcome",
            in_service=self._is_accepting,
            beat_every=min(self._set.settings.stall_timeout / 4, 1),
            stderr_inode=self._stderr_inode,
        )

    async def _lend(self, request: Message) -> None:
        try:
            key, fds = await self._set.shared.lend(self._user, request)
        except (OSError, RuntimeError) as error:
            why = getattr(error, "strerror", None) or str(error)
            await self._tell(type="answer", id=request["id"], error=why)
        else:
            self._borrowed.add(key)
            await self._tell(fds, type="answer", id=request["id"], key=key)

    async def _relay(self, output: trio.lowlevel.FdStream) -> None:
        """Pass on what it writes to stderr before it calls `run`, and remember the end of that."""
        rest = b""
        async for chunk in output:
            *lines, rest = (rest + chunk).split(b"\n")
            if len(rest) > 2**16:
                lines, rest = [*lines, rest], b""
            self._pass_on(lines)
        self._pass_on([rest] if rest else [])

    def _pass_on(self, lines: list[bytes]) -> None:
        for line in lines:
            text = line.decode(errors="backslashreplace").rstrip("\r")
            self._early_output.append(text)
            with suppress(OSError):
                print(f"worker {self.number}: {one_line(text)}", file=sys.stderr, flush=True)
