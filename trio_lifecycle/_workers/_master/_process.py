"""The process of one worker: its launch, its link, its early output and its size."""

import mmap
import os
import socket
import subprocess
from collections import deque
from collections.abc import AsyncIterator
from contextlib import ExitStack, asynccontextmanager, closing, suppress
from math import inf

import trio

from ..._base._text import one_line
from ..._base._wire import Wire
from ...adapters._process_group import POLL, ProcessGroup, open_process_group
from ...adapters._systemd import VARIABLES
from .._environment import LINK, LOG_JSON, NUMBER
from ._release import Release
from ._settings import logger

_NOT_FOR_WORKERS = (*VARIABLES, "LISTEN_PID", "LISTEN_FDS", "LISTEN_FDNAMES")
_LONGEST_LINE = 2**16
_TIME_FOR_LEFTOVERS = 0.5
TIME_TO_PRINT = 0.2


class WorkerProcess:
    def __init__(self, group: ProcessGroup, wire: Wire, stderr_inode: int) -> None:
        self._group = group
        self.wire = wire
        self.stderr_inode = stderr_inode
        self.pid = group.leader.pid
        self.wait = group.leader.wait
        self.send_signal = group.leader.send_signal
        #: The last line that it wrote to stderr before it called `run`.
        self.last_words: deque[str] = deque(maxlen=1)

    def terminate(self) -> None:
        """Send SIGTERM to it alone, since it stops its own children, each in its turn."""
        self._group.ask_to_stop(whole=False)

    def memory(self) -> int | None:
        return memory_of(self.pid)


def memory_of(pid: int) -> int | None:
    """Return its resident size in bytes, or None if this system has no /proc to tell it."""
    with suppress(OSError), open(f"/proc/{pid}/statm") as sizes:
        return int(sizes.read().split()[1]) * mmap.PAGESIZE
    return None


@asynccontextmanager
async def launch(release: Release, number: int, *, logs_json: bool) -> AsyncIterator[WorkerProcess]:
    """Start a worker, which must have exited by the end of the block."""
    with ExitStack() as ours, ExitStack() as theirs:
        near, far = socket.socketpair()
        wire = ours.enter_context(closing(Wire(trio.socket.from_stdlib_socket(near))))
        theirs.enter_context(far)
        read, write = os.pipe()
        output = ours.enter_context(closing(trio.lowlevel.FdStream(read)))
        theirs.callback(os.close, write)
        theirs.callback(os.close, our_stderr := os.dup(2))
        env = {key: value for key, value in os.environ.items() if key not in _NOT_FOR_WORKERS}
        env |= release.env | {NUMBER: str(number)}
        env[LINK] = f"{os.getpid()} {far.fileno()} {our_stderr} {LOG_JSON if logs_json else ''}"
        popen = {"cwd": release.cwd, "env": env, "stdin": subprocess.DEVNULL, "stderr": write}
        popen["pass_fds"] = far.fileno(), our_stderr
        # If the master is killed, a worker's own budget bounds its stop.
        async with open_process_group(release.command, inf, False, (), **popen) as group:
            process = WorkerProcess(group, wire, os.fstat(write).st_ino)
            theirs.close()
            async with trio.open_nursery() as nursery:
                nursery.start_soon(_relay, output, number, process.last_words)
                yield process
                # Something that it started may keep the pipe open, so its end may never come.
                nursery.cancel_scope.deadline = trio.current_time() + TIME_TO_PRINT
            group.ask_to_stop(whole=True)
            with trio.move_on_after(_TIME_FOR_LEFTOVERS):
                while await group.is_alive():  # noqa: ASYNC110  (they are not our children)
                    await trio.sleep(POLL)


async def _relay(output: trio.lowlevel.FdStream, number: int, last_words: deque[str]) -> None:
    """Pass on what it writes to stderr before it calls `run`."""

    def pass_on(line: bytes) -> None:
        text = line.decode(errors="backslashreplace").rstrip("\r")
        if text.strip():
            last_words.append(text.strip())
        logger.warning("worker %d: %s", number, one_line(text), extra={"worker": number})

    rest = b""
    async for chunk in output:
        *lines, rest = (rest + chunk).split(b"\n")
        if len(rest) > _LONGEST_LINE:
            lines, rest = [*lines, rest], b""
        for line in lines:
            pass_on(line)
    if rest:
        pass_on(rest)
