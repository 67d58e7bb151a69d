"""The commands that a running program takes, and what they do to a lifecycle in this process."""

import os
from collections.abc import Awaitable, Iterator, Mapping
from typing import Any, Literal, NamedTuple, TypedDict

import trio

from .._base import _arguments
from .._base._errors import describe, leaves
from .._base._text import one_line, text_of
from .._base._wire import VERSION
from .._data._states import ServiceState
from .._data._statistics import Fact
from .._engine._controller import Controller
from .._engine._views import snapshot
from .._observe._snapshot import Snapshot

# A wedged check must not keep the status from the one who is looking for it.
_READINESS_WITHIN = 6.0
_NAMED = 3


class Command(NamedTuple):
    #: For the help of the command line.
    about: str
    #: The field of the request that it needs, if any.
    argument: Literal["name", "workers", None] = None


#: Each is carried out by the method of `Commands` that has its name.
COMMANDS = {
    "status": Command("show the state of each service; exit with 0 if the program is ready"),
    "restart": Command("restart one service, with those that hold its value", "name"),
    "reload": Command("reload the reloadable services; under serve, deploy new code"),
    "stop": Command("stop the program; exit with 0 if its report is clean"),
    "scale": Command("under serve, change the number of workers", "workers"),
}


class WorkerStatus(TypedDict):
    number: int
    pid: int | None
    role: str
    ready: bool
    lifecycle: Snapshot | None
    release: str
    age: float | None
    memory: int | None


class Status(TypedDict):
    version: int
    pid: int
    ready: bool
    lifecycle: Snapshot | None
    workers: list[WorkerStatus]
    losses: list[str]


class CommandResult(TypedDict, total=False):
    """The outcome of a command, as a dict that can go through JSON."""

    #: Whether it succeeded, and lost nothing. For ``status``, whether the program is ready.
    ok: bool
    #: The outcome in words. A ``status`` that could be taken has none.
    text: str
    #: What ``trio-lifecycle status --json`` prints.
    status: Mapping[str, Any]


class Commands:
    """The commands of ``trio-lifecycle``, for an adapter that takes them from outside.

    Each returns once it has an outcome.
    """

    def __init__(self, app: Controller) -> None:
        _arguments.instance("the argument of Commands()", app, Controller)
        #: The lifecycle that they act on.
        self.app = app

    async def obey(
        self, command: object, name: object = None, workers: object = None
    ) -> CommandResult:
        """Carry out a command as it came from outside. Any error becomes the result."""
        if not isinstance(command, str) or command not in COMMANDS:
            text = f"there is no command {command!r}; there are {', '.join(COMMANDS)}"
            return {"ok": False, "text": text}
        argument = COMMANDS[command].argument
        if argument == "name" and not isinstance(name, str):
            return {"ok": False, "text": f"{command} needs the name of a service"}
        if argument == "workers" and not (type(workers) is int and workers > 0):
            return {"ok": False, "text": f"{command} needs a number of workers, from 1 up"}
        arguments = {"name": [name], "workers": [workers], None: []}[argument]
        try:
            result: CommandResult = await getattr(self, command)(*arguments)
        except Exception as error:
            return {"ok": False, "text": explain(error)}
        return result

    async def status(self) -> CommandResult:
        """Ask for readiness, and take a snapshot of the whole tree."""
        ready = False
        with trio.move_on_after(_READINESS_WITHIN):
            ready = (await self.app.readiness()).healthy
        return status_result(ready, snapshot(self.app._lifecycle), [], [])

    async def restart(self, name: str) -> CommandResult:
        """Restart one service, and name what that has cut short."""
        return await self._outcome(self.app.restart(name), f"{name!r} has restarted")

    async def reload(self) -> CommandResult:
        """Reload, and name what that has cut short. It fails if nothing is reloadable."""
        if not self.app._lifecycle.has_reloadable:
            return {"ok": False, "text": "nothing to reload: no service has reloadable=True"}
        return await self._outcome(self.app.reload(), "reloaded")

    async def stop(self) -> CommandResult:
        """Stop, and wait for the report. Only a task outside the lifecycle can wait for that."""
        self.app.stop("the stop command")
        await self.app.wait()
        return self.stopped()

    async def scale(self, workers: int) -> CommandResult:
        """Fail, since only the master of ``trio-lifecycle serve`` has workers."""
        await trio.lowlevel.checkpoint()
        return {"ok": False, "text": "it has no workers: run the program with trio-lifecycle serve"}

    async def _outcome(self, change: Awaitable[None], done: str) -> CommandResult:
        lost: list[Fact] = []
        with self.app.watch(lambda fact: lost.append(fact) if fact.kind == "cut_short" else None):
            await change
        done += "".join(
            f", but {each.service!r} {each.text.splitlines()[0]}" for each in lost[:_NAMED]
        )
        more = f", and {len(lost) - _NAMED:,} more" if len(lost) > _NAMED else ""
        return {"ok": not lost, "text": done + more}

    def stopped(self) -> CommandResult:
        """Return the outcome of a stop, which must be over."""
        if self.app.report is None:
            raise RuntimeError("the lifecycle has not stopped: `await app.wait()` first")
        return {"ok": self.app.report.clean, "text": str(self.app.report)}

    def progress(self) -> str:
        """Say in one line what a slow command may be waiting for."""
        slow = list(self._slow())
        more = f", and {len(slow) - _NAMED:,} more" if len(slow) > _NAMED else ""
        return one_line(", ".join(slow[:_NAMED]) + more)

    def _slow(self) -> Iterator[str]:
        for runner in self.app._lifecycle.entry_runners:
            state = runner.entry.state
            if state in (ServiceState.STARTING, ServiceState.STOPPING, ServiceState.RESTARTING):
                yield f"{runner.name!r} is {state.value}"
            for other in runner.entry.others:
                if other.is_leaving or not other.is_up:
                    run = "old run is stopping" if other.is_leaving else "new run is starting"
                    yield f"{runner.name!r}: its {run}"


def status_result(
    ready: bool, lifecycle: Snapshot | None, workers: list[WorkerStatus], losses: list[str]
) -> CommandResult:
    status = Status(
        version=VERSION,
        pid=os.getpid(),
        ready=ready,
        lifecycle=lifecycle,
        workers=workers,
        losses=losses,
    )
    return {"ok": ready, "status": status}


def explain(error: BaseException) -> str:
    """Return an error's message, and its notes, which name its service."""
    notes = [note for leaf in leaves(error) for note in vars(leaf).get("__notes__", ())]
    return describe(error) + "".join(f" ({text_of(note)})" for note in dict.fromkeys(notes))
