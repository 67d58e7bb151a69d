"""A process group that cannot outlive us."""

import os
import signal
import subprocess
import sys
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from pathlib import Path
from typing import Any

import trio

# A hard exit runs none of our code, but it does close our end of this shell's input.
_GUARD = 'trap "" HUP INT TERM; read -r group || exit; read -r _; kill -s KILL -- "-$group"'


class Group:
    def __init__(self, leader: trio.Process) -> None:
        self.leader = leader

    def signal(self, number: int) -> bool:
        """Tell whether anyone was there to get it."""
        try:
            os.killpg(self.leader.pid, number)
        except (ProcessLookupError, PermissionError):  # macOS gives the latter for zombies
            return False
        return True

    def is_alive(self) -> bool:
        if self.leader.poll() is None:
            return True
        return self.signal(0) and (sys.platform != "linux" or self._has_more_than_zombies())

    def _has_more_than_zombies(self) -> bool:
        # In a container there may be no init to reap the orphans.
        for path in Path("/proc").glob("[0-9]*"):
            with suppress(OSError, ValueError):  # it has just gone
                state, _, group, *_ = (path / "stat").read_bytes().rpartition(b")")[2].split()
                if int(group) == self.leader.pid and state != b"Z":
                    return True
        return False


@asynccontextmanager
async def open_group(command: list[str], **popen: Any) -> AsyncIterator[Group]:
    """Start `command` in a session of its own, and on leaving, kill what is left of its group."""
    guard = await trio.lowlevel.open_process(
        ["/bin/sh", "-c", _GUARD],
        stdin=subprocess.PIPE,
        stderr=subprocess.DEVNULL,
        start_new_session=True,
    )
    assert guard.stdin is not None
    try:
        group = Group(await trio.lowlevel.open_process(command, start_new_session=True, **popen))
        try:
            with trio.CancelScope(shield=True):
                await guard.stdin.send_all(b"%d\n" % group.leader.pid)
            yield group
        finally:
            while group.is_alive():
                group.signal(signal.SIGKILL)
                with trio.CancelScope(shield=True):
                    await trio.sleep(0.005)
    finally:
        guard.kill()
        with trio.CancelScope(shield=True):
            await guard.wait()
            await guard.stdin.aclose()
