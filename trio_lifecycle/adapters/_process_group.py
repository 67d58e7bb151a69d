"""A process group that cannot outlive us."""

import math
import os
import signal
import subprocess
import sys
from collections.abc import AsyncIterator, Iterator
from contextlib import asynccontextmanager, contextmanager, suppress
from typing import Any

import trio

from .._base._forks import keep_from_children, no_fork, release
from ._process_table import find_living, lives_in

# A hard exit runs none of our code, but it does close our end of this shell's input.
# Its argument is the grace, in tenths of a second.
_GUARD = """
trap "" HUP INT TERM; read -r group || exit; read -r _
left=$1
[ "$left" -gt 0 ] && kill -s TERM "$group" && kill -s CONT "$group"
while [ "$left" -gt 0 ] && kill -0 "$group" && ! grep -qs ") Z " "/proc/$group/stat"; do
  sleep 0.1; left=$((left - 1))
done
kill -s KILL -- "-$group"
"""


class Group:
    def __init__(self, leader: trio.Process) -> None:
        self.leader = leader
        # The member last seen alive, which spares us a scan while it lasts. None if all are dead.
        self._witness: int | None = leader.pid

    def signal(self, number: int) -> bool:
        """Tell whether anyone was there to get it."""
        try:
            os.killpg(self.leader.pid, number)
        except (ProcessLookupError, PermissionError):  # macOS gives the latter for zombies
            return False
        return True

    def signal_leader(self, number: int) -> None:
        with suppress(PermissionError):  # it has changed its user
            self.leader.send_signal(number)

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
async def open_group(command: list[str], grace: float, **popen: Any) -> AsyncIterator[Group]:
    """Start `command` in a session of its own, and on leaving, kill what is left of its group."""
    with no_fork():
        theirs, ours = os.pipe()
        keep_from_children(theirs)
        keep_from_children(ours)
    with _closing(ours):
        with _closing(theirs):
            guard = await trio.lowlevel.open_process(
                ["/bin/sh", "-c", _GUARD, "guard", str(math.ceil(min(grace * 10, 2**31 - 1)))],
                stdin=theirs,
                stdout=subprocess.DEVNULL,
                stderr=subprocess.DEVNULL,
                start_new_session=True,
            )
        try:
            leader = await trio.lowlevel.open_process(command, start_new_session=True, **popen)
            group = Group(leader)
            try:
                os.write(ours, b"%d\n" % leader.pid)  # the pipe is empty, so this cannot block
                yield group
            finally:
                await group.kill()
        finally:
            guard.kill()
            with trio.CancelScope(shield=True):
                await guard.wait()


@contextmanager
def _closing(fd: int) -> Iterator[None]:
    try:
        yield
    finally:
        with no_fork():
            release(fd)
            os.close(fd)
