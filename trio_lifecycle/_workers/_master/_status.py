"""What the master says of its workers."""

from collections.abc import Iterator

import trio

from ..._base._text import one_line
from .._commands import WorkerStatus
from ._child import Child
from ._phases import SERVING, SOUND, SetPhase, WorkerPhase
from ._worker_set import WorkerSet

_STATUS_WITHIN = 8.0


def _with_roles(sets: list[WorkerSet]) -> Iterator[tuple[str, WorkerSet, Child]]:
    for each in sets:
        for child in dict.fromkeys([*each.workers.values(), *each.children]):
            if each.phase not in SERVING:
                role = "new" if each.phase in (SetPhase.CANDIDATE, SetPhase.REJECTED) else "old"
            elif each.workers.get(child.number) is child:
                role = "current"
            else:
                role = "new" if child.phase in SOUND else "old"
            yield role, each, child


def slow_workers(sets: list[WorkerSet]) -> list[str]:
    return [
        one_line(f"{'' if role == 'current' else role + ' '}worker {c.number}: {c.progress}")
        for role, _, c in _with_roles(sets)
        if c.phase not in (WorkerPhase.RUNNING, WorkerPhase.GONE)
    ]


async def ask_workers(sets: list[WorkerSet]) -> list[WorkerStatus]:
    workers: list[WorkerStatus] = []

    async def ask(child: Child, entry: WorkerStatus) -> None:
        status = (await child.command("status") or {}).get("status", {})
        entry["ready"], entry["lifecycle"] = status.get("ready", False), status.get("lifecycle")

    with trio.move_on_after(_STATUS_WITHIN):
        async with trio.open_nursery() as nursery:
            for role, worker_set, child in _with_roles(sets):
                process = None if child.phase is WorkerPhase.GONE else child.process
                entry = WorkerStatus(
                    number=child.number,
                    pid=process.pid if process else None,
                    role=role,
                    ready=False,
                    lifecycle=None,
                    release=worker_set.release.folder,
                    age=trio.current_time() - child.launched_at if process else None,
                    memory=process.memory() if process else None,
                )
                workers.append(entry)
                nursery.start_soon(ask, child, entry)
    return sorted(workers, key=lambda entry: (entry["role"], entry["number"]))
