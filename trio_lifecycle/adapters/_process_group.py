"""A process group that cannot outlive us."""

import math
import os
import signal
import subprocess
import sys
from collections.abc import AsyncIterator, Sequence
from contextlib import ExitStack, asynccontextmanager, suppress
from typing import Any

import trio

from .._base._forks import keep_from_children, no_fork, release
from ._process_table import find_living, lives_in

POLL = 0.02
#: The kill comes this much before the token's deadline, or a tenth of the turn if that is less.
TIME_TO_KILL = 0.25

# A hard exit runs none of our code, but it does close our end of this shell's input.
# Its arguments are the grace, in tenths of a second, and "-" if SIGTERM is for the whole group.
# In place of stdout and stderr it gets our ends of the child's pipes, and empties them once we have
# gone, or an orphan would die of SIGPIPE at its first word.
_GUARD = r"""
trap "" HUP INT TERM; exec 3<&1 4<&2 >/dev/null 2>&1
read -r group || exit
read -r asked && read -r _
left=$1 whole=$2
until cat <&3; do sleep 0.05; done &
until cat <&4; do sleep 0.05; done &
lives() {
  kill -s 0 -- "$whole$group" || return
  [ -e "/proc/$$/stat" ] || return 0
  grep -q ") [^Z] " "/proc/$group/stat" && return
  [ "$whole" ] || return
  grep -q ") [^Z] [0-9]* $group " /proc/[0-9]*/stat; [ $? != 1 ]
}
[ "$left" -gt 0 ] && [ -z "$asked" ] && kill -s TERM -- "$whole$group" && kill -s CONT -- "-$group"
while [ "$left" -gt 0 ] && lives; do sleep 0.1; left=$((left - 1)); done
kill -s KILL -- "-$group"
kill -s KILL -- "-$$"
"""


class ProcessGroup:
    def __init__(self, leader: trio.Process, to_guard: int) -> None:
        self.leader = leader
        self._to_guard = to_guard
        # The member last seen alive, which spares us a scan while it lasts. None if all are dead.
        self._witness: int | None = leader.pid

    def signal(self, number: int) -> bool:
        """Tell whether anyone was there to get it."""
        try:
            os.killpg(self.leader.pid, number)
        except (ProcessLookupError, PermissionError):  # macOS gives the latter for zombies
            return False
        return True

    def ask_to_stop(self, *, whole: bool) -> None:
        if whole:
            self.signal(signal.SIGTERM)
        else:
            with suppress(PermissionError):  # it has changed its user
                self.leader.terminate()
        self.signal(signal.SIGCONT)  # a stopped process cannot act on SIGTERM
        # Many programs take a second SIGTERM as an order to drop their work.
        with suppress(BrokenPipeError):
            os.write(self._to_guard, b"asked\n")

    async def is_alive(self, *, if_unknown: bool = True) -> bool:
        """Tell whether it has a member that is no zombie. This cannot be cancelled."""
        if self.leader.poll() is None:
            return True
        if self._witness is None or not self.signal(0):
            return False
        # Zombies take signals too, and in a container there may be no init to reap them.
        try:
            if sys.platform != "linux" or lives_in(self._witness, self.leader.pid):
                return True
            self._witness = await find_living(self.leader.pid)
        except OSError:  # there is no descriptor left, or no /proc
            return if_unknown
        return self._witness is not None

    async def kill(self) -> None:
        with trio.CancelScope(shield=True):
            # The signal comes first, so that it does not depend on what a scan saw.
            while self.signal(signal.SIGKILL):
                if not await self.is_alive(if_unknown=False):
                    break
                await trio.sleep(0.005)
            await self.leader.wait()


@asynccontextmanager
async def open_process_group(
    command: list[str], grace: float, whole: bool, pipes: Sequence[int], **popen: Any
) -> AsyncIterator[ProcessGroup]:
    """Start `command` in a session of its own, and on leaving, kill what is left of its group.

    If we die first, it gets SIGTERM, with its `whole` group or alone, and `grace` seconds.
    """
    tenths = math.ceil(min(grace * 10, 2**31 - 1))
    first, second, *_ = *pipes, subprocess.DEVNULL, subprocess.DEVNULL
    with ExitStack() as write_end:
        with ExitStack() as read_end:
            theirs, ours = open_pipe(read_end, write_end)
            guard = await trio.lowlevel.open_process(
                ["/bin/sh", "-c", _GUARD, "guard", str(tenths), "-" if whole else ""],
                stdin=theirs,
                stdout=first,
                stderr=second,
                start_new_session=True,
            )
        try:
            leader = await trio.lowlevel.open_process(command, start_new_session=True, **popen)
            process_group = ProcessGroup(leader, ours)
            try:
                os.write(ours, b"%d\n" % leader.pid)  # the pipe is empty, so this cannot block
                yield process_group
            finally:
                await process_group.kill()
        finally:
            guard.kill()
            with trio.CancelScope(shield=True):
                await guard.wait()


def open_pipe(read_end: ExitStack, write_end: ExitStack) -> tuple[int, int]:
    """Open a pipe that no fork holds. Each end is closed with its stack."""
    with no_fork():
        ends = os.pipe()
        for fd, stack in zip(ends, (read_end, write_end), strict=True):
            keep_from_children(fd)
            stack.callback(_close, fd)
    return ends


def _close(fd: int) -> None:
    with no_fork():
        release(fd)
        os.close(fd)
