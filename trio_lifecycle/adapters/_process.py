"""A child process as a service."""

import logging
import os
import signal
import subprocess
from collections.abc import Mapping, Sequence
from typing import IO, Any, Unpack

import trio

from .. import Service, StopToken, current_controller
from .._base import _arguments
from .._base._log import log
from .._data._service import Options
from ._common import named
from ._process_group import Group, open_group
from ._systemd import VARIABLES

_Redirect = int | IO[Any] | None

_POLL = 0.02
# The kill comes this much before the token's deadline, or a tenth of the turn if that is less.
_TIME_TO_KILL = 0.25


def process(
    command: Sequence[str | os.PathLike[str]],
    *,
    kill_after: float = 5.0,
    signal_group: bool = True,
    orphan_grace: float = 0.0,
    pass_fds: Sequence[int] = (),
    cwd: str | os.PathLike[str] | None = None,
    env: Mapping[str, str] | None = None,
    stdin: _Redirect = subprocess.DEVNULL,
    stdout: _Redirect = None,
    stderr: _Redirect = None,
    **options: Unpack[Options],
) -> Service[trio.Process]:
    """Run a command in a process group of its own. Its value is the :class:`trio.Process`.

    At its turn the whole group gets SIGTERM, and SIGKILL after ``kill_after`` seconds or just
    before its deadline; needing the kill counts as cut short. An exit that nobody asked for
    fails with :exc:`subprocess.CalledProcessError`, unless it is ``main`` and the status is 0.
    The group is killed even if this process dies without warning: at once, or with
    ``orphan_grace``, that many seconds after a SIGTERM to the command's own process.
    POSIX only.

    With ``signal_group=False``, SIGTERM goes to the command's own process alone, so that it can
    stop its workers itself. SIGKILL still goes to the whole group.

    ``pass_fds``, ``cwd``, ``env`` and the three streams are as for :class:`subprocess.Popen`.
    The options are those of :class:`~trio_lifecycle.Service`.
    """
    if os.name != "posix":
        raise NotImplementedError("process() needs POSIX process groups, which Windows lacks")
    if isinstance(command, (str, bytes)) or not isinstance(command, Sequence):
        raise TypeError(
            f'command must be a list, such as ["sleep", "10"], not {command!r}: '
            "split a command line with shlex.split()"
        )
    if not command:
        raise ValueError("command is empty: it needs at least the program to run")
    arguments = [os.fspath(argument) for argument in command]
    _arguments.seconds("kill_after", kill_after)
    _arguments.instance("signal_group", signal_group, bool)
    _arguments.seconds("orphan_grace", orphan_grace)
    pass_fds = _arguments.several("pass_fds", pass_fds, int)
    name = named(options, "process")

    async def run(
        *, task_status: trio.TaskStatus[trio.Process], stop_token: StopToken, **needs: object
    ) -> None:
        # A child with these variables could tell systemd that we are ready, or stopping.
        ours = {key: value for key, value in os.environ.items() if key not in VARIABLES}
        popen: dict[str, Any] = {"cwd": cwd, "stdin": stdin, "stdout": stdout, "stderr": stderr}
        popen |= {"env": ours if env is None else env, "pass_fds": pass_fds}
        async with open_group(arguments, orphan_grace, **popen) as group:
            try:
                task_status.started(group.leader)
                with stop_token.scope():
                    await group.leader.wait()
                unasked = group.leader.poll() is not None
                stopping = stop_token.cancelled or current_controller().token.cancelled
            finally:
                send = group.signal if signal_group else group.signal_leader
                send(signal.SIGTERM)
                group.signal(signal.SIGCONT)  # a stopped process cannot act on SIGTERM
                if not await _ends_in_time(group, kill_after, stop_token):
                    stop_token.note_cut_short("its process group had to be killed")
        status = await group.leader.wait()
        obeyed = status in (0, -signal.SIGTERM, 128 + signal.SIGTERM)
        if unasked and not (obeyed if stopping else status == 0 and options.get("main")):
            error = subprocess.CalledProcessError(status, arguments)
            error.add_note("nobody asked it to exit; if it is meant to, with 0, pass main=True")
            raise error
        if not obeyed and status != -signal.SIGKILL:
            text = "%r exited with status %d when it was asked to stop"
            log(logging.WARNING, name, "process_status", text, name, status)

    return Service(run, **options)


async def _ends_in_time(group: Group, kill_after: float, token: StopToken) -> bool:
    """Wait until the group is gone or it is time to kill it, and tell whether it is gone."""
    began = trio.current_time()

    def kill_at() -> float:
        margin = min(_TIME_TO_KILL, (token.deadline - began) / 10)
        return min(began + kill_after, token.deadline - margin)

    # Shielded, so that a process that is merely cancelled still gets its time. That calls for
    # polling the deadline, which may shrink; so do the others in its group, who are not ours.
    while (leading := group.leader.poll() is None) or await group.is_alive():
        if trio.current_time() >= kill_at():
            return False
        with trio.move_on_after(_POLL, shield=True):
            if leading:
                await group.leader.wait()
            else:
                await trio.sleep_forever()
    return True
