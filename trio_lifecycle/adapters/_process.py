"""A child process as a service."""

import os
import signal
import subprocess
from collections.abc import Awaitable, Callable, Mapping, Sequence
from math import inf
from typing import Any, Unpack
from weakref import WeakKeyDictionary

import trio

from .. import Options, Service, StopToken, current_service
from .._base import _arguments
from .._base._call_back import call_back
from ._common import named
from ._process_group import POLL, TIME_TO_KILL, ProcessGroup, open_process_group
from ._process_output import Output, Redirect
from ._systemd import VARIABLES

# A shell reports the death of its command as 128 plus the signal's number.
_OBEYED = (0, -signal.SIGTERM, 128 + signal.SIGTERM)
# The time of a group that has to end outside any turn, as when its leader has crashed.
_WITH_NO_TURN = 5.0


def process(
    command: Sequence[str | os.PathLike[str]],
    *,
    output: Callable[[str], object] | None = None,
    kill_after: float | None = None,
    signal_group: bool = True,
    orphan_grace: float = 5.0,
    pass_fds: Sequence[int] = (),
    cwd: str | os.PathLike[str] | None = None,
    env: Mapping[str, str] | None = None,
    stdin: Redirect = subprocess.DEVNULL,
    stdout: Redirect = None,
    stderr: Redirect = None,
    **options: Unpack[Options],
) -> Service[trio.Process]:
    """Run a command in a process group of its own. Its value is the :class:`trio.Process`.

    At its turn the whole group gets SIGTERM, and SIGKILL just before its deadline, or after
    ``kill_after`` seconds. Needing the kill counts as cut short, and so does a bad status other
    than for our SIGTERM. An exit that nobody asked for fails with
    :exc:`subprocess.CalledProcessError`, unless it is ``main`` and the status is 0. If this
    process dies without warning, the group gets SIGTERM, and ``orphan_grace`` seconds before it is
    killed. POSIX only.

    ``output(line)``, sync or async, is called with each line of stdout and stderr, to the very
    end. A line is a :class:`str` without its line ending.

    With ``signal_group=False``, SIGTERM goes to the command's own process alone, so that it can
    stop its workers itself. SIGKILL still goes to the whole group.

    ``pass_fds``, ``cwd``, ``env`` and the three streams are as for :class:`subprocess.Popen`.
    What is left unread in a pipe counts as cut short.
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
    if output is not None:
        _check_output(output, stdout, stderr)
    if kill_after is not None:
        _arguments.seconds("kill_after", kill_after)
    _arguments.instance("signal_group", signal_group, bool)
    _arguments.seconds("orphan_grace", orphan_grace)
    pass_fds = _arguments.several("pass_fds", pass_fds, int)
    named(options, "process")
    is_main = bool(options.get("main"))
    # A main child that is done leaves its pipes to their readers, who stop before its own turn.
    uncounted = WeakKeyDictionary[trio.Process, Output]()
    if is_main and subprocess.PIPE in (stdout, stderr):
        options["stop"] = _counting_unread(uncounted, options.get("stop"))

    async def run(
        *, task_status: trio.TaskStatus[trio.Process], stop_token: StopToken, **needs: object
    ) -> None:
        # A child with these variables could tell systemd that we are ready, or stopping.
        ours = {key: value for key, value in os.environ.items() if key not in VARIABLES}
        popen: dict[str, Any] = {"cwd": cwd, "stdin": stdin, "pass_fds": pass_fds}
        popen["env"] = ours if env is None else env
        out = Output(output, stop_token)
        async with out.open(stdout=stdout, stderr=stderr):
            popen |= out.streams
            pipes = [pipe.fd for pipe in out.pipes]
            async with open_process_group(
                arguments, orphan_grace, signal_group, pipes, **popen
            ) as process_group:
                child = process_group.leader
                try:
                    out.attach(child)
                    task_status.started(child)
                    with stop_token.scope(), out.until_error:
                        await child.wait()
                finally:
                    unasked = child.poll() is not None
                    stopping = stop_token.cancelled or current_service().shutting_down
                    out.make_room()
                    # A leader that has gone by itself can no longer stop its workers.
                    process_group.ask_to_stop(whole=signal_group or unasked)
                    await _see_out(process_group, kill_after, stop_token, is_asked=not unasked)
            if is_main and child.returncode == 0 and not stop_token.cancelled and out.error is None:
                out.readers_go_on, uncounted[child] = True, out
        status = child.returncode or 0
        if unasked and not (status in _OBEYED if stopping else status == 0 and is_main):
            error = subprocess.CalledProcessError(status, arguments)
            error.add_note("nobody asked it to exit; if it is meant to, with 0, pass main=True")
            raise error
        if is_main and status != 0:  # to return before its turn would say that its work is done
            await stop_token.wait()

    return Service(run, **options)


def _check_output(output: Callable[[str], object], stdout: Redirect, stderr: Redirect) -> None:
    _arguments.function("output", output)
    _arguments.check_call(output, "output", [], [], leading=1)
    if stdout is not None and stderr is not None:
        raise ValueError(
            "output= would get nothing, since stdout= and stderr= both send their lines elsewhere: "
            "leave out the one whose lines it should get"
        )


def _counting_unread(
    uncounted: WeakKeyDictionary[trio.Process, Output], stop: Callable[..., object] | None
) -> Callable[[trio.Process], Awaitable[None]]:
    """Return a stop callback that calls the program's own, and then counts what nobody read."""
    takes_value = stop is not None and _arguments.takes_value("stop", stop)

    async def count(child: trio.Process) -> None:
        try:
            if stop is not None:
                await call_back(stop, *[child] * takes_value)
        finally:
            if (out := uncounted.pop(child, None)) is not None:
                out.count_unread()

    return count


async def _see_out(
    process_group: ProcessGroup, kill_after: float | None, token: StopToken, *, is_asked: bool
) -> None:
    """Give the group its time, and note what its end has cost."""
    began = trio.current_time()
    if not await _ends_in_time(process_group, kill_after, token):
        took = trio.current_time() - began
        is_turn_over = token.cancelled and (kill_after is None or took < kill_after)
        token.note_cut_short(
            f"its process group had to be killed after {took:.1f}s: have it exit on SIGTERM, "
            f"or raise {'shutdown_timeout' if is_turn_over else 'kill_after'}"
        )
    status = process_group.leader.returncode
    if is_asked and status is not None and status not in _OBEYED:
        how = f"was ended by signal {-status}" if status < 0 else f"exited with status {status}"
        token.note_cut_short(
            f"it {how} when it was asked to stop: if it lost nothing, have it exit with 0"
        )


async def _ends_in_time(
    process_group: ProcessGroup, kill_after: float | None, token: StopToken
) -> bool:
    """Wait until the group is gone or it is time to kill it, and tell whether it is gone."""
    began = trio.current_time()

    def kill_at() -> float:
        margin = min(TIME_TO_KILL, (token.deadline - began) / 10)
        by_default = inf if token.cancelled else _WITH_NO_TURN
        patience = by_default if kill_after is None else kill_after
        return min(began + patience, token.deadline - margin)

    # Shielded, so that a process that is merely cancelled still gets its time. That calls for
    # polling the deadline, which may shrink; so do the others in its group, who are not ours.
    while (leading := process_group.leader.poll() is None) or await process_group.is_alive():
        if trio.current_time() >= kill_at():
            return False
        with trio.move_on_after(POLL, shield=True):
            if leading:
                await process_group.leader.wait()
            else:
                await trio.sleep_forever()
    return True
