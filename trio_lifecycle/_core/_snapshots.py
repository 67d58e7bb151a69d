"""Taking the snapshot that a status is drawn from. Like the views, it may run in any thread."""

from collections.abc import Container, Sequence

from trio.lowlevel import Task

from .._base._errors import describe
from .._base._stacks import users_lines
from .._data._states import State
from .._health._monitor import Monitor
from .._observe._notable import notable
from .._observe._snapshot import CheckSnapshot, Line, OtherRun, ServiceSnapshot, Snapshot
from .._observe._status import ROWS
from ._place import Place
from ._runner import Runner
from ._supervisor import Supervisor
from ._views import by_group, subtrees_of

# Reading stacks blocks the loop, so in a large tree only about this many services get theirs read.
_TRACED = 200


def snapshot(supervisor: Supervisor) -> Snapshot:
    """Return the whole tree as dicts and lists."""
    taker = _Taker()
    result = taker.lifecycle(supervisor)
    for key, service in (notable(result, _TRACED) | notable(result, ROWS)).items():
        runner, others = taker.runners[key]
        # The services of a subtree have rows of their own.
        inner = {task for guest in subtrees_of(runner) for task in list(guest.runtime.owners)}
        service["waits_at"] = _lines(runner.tasks, inner)
        for run, other in zip(service["other_runs"], others, strict=True):
            run["waits_at"] = _lines(other.tasks, ())
    return result


class _Taker:
    def __init__(self) -> None:
        #: The current runner and the others, by the `id` of their service's snapshot.
        self.runners: dict[int, tuple[Runner, Sequence[Runner]]] = {}

    def lifecycle(self, supervisor: Supervisor) -> Snapshot:
        groups, record = by_group(supervisor), supervisor.record
        state, cause = record.state, supervisor.countdown.cause
        now = None if state is State.NEW else record.now()

        def since(moment: float | None) -> float | None:
            began = supervisor.started_at if now is not None and moment is None else moment
            return None if now is None or began is None else max(now - began, 0)

        def service(runner: Runner) -> ServiceSnapshot:
            place: Place[Runner] = runner.place
            error, others = place.last_error, place.others
            result: ServiceSnapshot = {
                "name": place.name,
                "state": place.state.value,
                "seconds": since(place.since),
                "restarts": place.restarts,
                "last_error": None if error is None else describe(error),
                "waits_at": [],
                "checks": list(map(_check, runner.monitors)),
                "other_runs": list(map(_other_run, others)),
                "members": list(map(service, groups.get(place, ()))),
                "subtrees": list(map(self.lifecycle, subtrees_of(runner))),
            }
            self.runners[id(result)] = runner, others
            return result

        return {
            "state": state.value,
            "seconds": since(record.since),
            "cause": None if cause is None else str(cause),
            "checks": list(map(_check, supervisor.monitors)),
            "services": list(map(service, groups[None])),
        }


def _check(monitor: Monitor) -> CheckSnapshot:
    if (result := monitor.result()) is None:
        return {"name": monitor.name, "status": None, "detail": ""}
    return {"name": monitor.name, "status": result.status.value, "detail": result.detail}


def _other_run(runner: Runner) -> OtherRun:
    return {"role": "leaving" if runner.is_leaving else "on trial", "waits_at": []}


def _lines(tasks: Sequence[Task], skip: Container[Task]) -> list[Line]:
    return [
        {"function": frame.name, "file": frame.filename, "line": frame.lineno or 0}
        for frame in users_lines(tasks, skip)
    ]
