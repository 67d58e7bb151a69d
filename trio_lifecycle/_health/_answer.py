"""Putting services, checks and subtrees together into one answer."""

from collections.abc import Iterator
from types import MappingProxyType
from typing import Literal

import trio

from .._base._errors import describe
from .._core._crew import Crew
from .._core._supervisor import Supervisor
from .._data._check import Check, CheckResult, Health
from .._data._states import CheckStatus, State
from ._monitor import OK, Monitor

View = Literal["readiness", "liveness", "health"]


async def ask(crew: Crew, view: View) -> Health:
    await trio.lowlevel.checkpoint()
    if crew.state is State.RUNNING:
        answers = [monitor.ask() for monitor in _monitors(crew, view)]
        with crew.token.scope():  # a subtree's probes outlive our trigger
            for answer in answers:
                if answer is not None:
                    await answer.wait()
    running = crew.state is State.RUNNING
    results = dict(_results(crew, view, running))
    if running:
        healthy = all(result.status is not CheckStatus.ERROR for result in results.values())
    else:
        healthy = view == "liveness" and crew.state is not State.STOPPED
    return Health(healthy, crew.state, MappingProxyType(results))


def _counts(check: Check, view: View) -> bool:
    return view == "health" or (check.readiness if view == "readiness" else check.liveness)


def _subtrees(service: Supervisor) -> list[Crew]:
    return [c for c in service.subtrees if c.counts_for_host_health and c.state != State.STOPPED]


def _monitors(crew: Crew, view: View) -> Iterator[Monitor]:
    yield from (monitor for monitor in crew.monitors if _counts(monitor.check, view))
    for service in crew.supervisors:
        for subtree in _subtrees(service):
            yield from _monitors(subtree, view)


def _results(crew: Crew, view: View, running: bool) -> Iterator[tuple[str, CheckResult]]:
    for service in crew.supervisors:
        subtrees = _subtrees(service)
        yield service.name, _of_service(service, subtrees, view)
        for subtree in subtrees:
            for name, result in _results(subtree, view, running):
                if result.status is CheckStatus.ERROR and not service.spec.critical:
                    result = CheckResult(CheckStatus.DEGRADED, result.detail)
                yield f"{service.name}/{name}", result
    for monitor in crew.monitors:
        if _counts(monitor.check, view):
            yield monitor.name, _of_check(monitor, view, running)


def _absent(detail: str, view: View, *, needed: bool) -> CheckResult:
    """Return the result of something that is not up, which is no reason to kill the process."""
    fails = needed and view != "liveness"
    return CheckResult(CheckStatus.ERROR if fails else CheckStatus.DEGRADED, detail)


def _of_service(service: Supervisor, subtrees: list[Crew], view: View) -> CheckResult:
    if not service.up:
        detail = service.state.value
        if service.last_error is not None:
            detail += f"; its last error was {describe(service.last_error)}"
        return _absent(detail, view, needed=service.spec.critical)
    for subtree in subtrees:
        if subtree.state is not State.RUNNING:
            detail = f"its subtree is {subtree.state.value}"
            return _absent(detail, view, needed=service.spec.critical)
    return OK


def _of_check(monitor: Monitor, view: View, running: bool) -> CheckResult:
    service = monitor.service
    if not running or monitor.crew.state is not State.RUNNING:
        detail = "not run: the lifecycle is not running"
    elif monitor.active:
        if result := monitor.result():
            return result
        detail = "no result yet"
    elif service is not None and service.up:
        return CheckResult(CheckStatus.OK, "not run: its service has finished")
    else:
        detail = "not run: its service is down"
    optional = service is not None and not service.spec.critical and not service.up
    return _absent(detail, view, needed=monitor.check.readiness and not optional)
