"""Putting services, checks and subtrees together into one answer."""

from collections.abc import Iterable, Iterator, Sequence
from types import MappingProxyType
from typing import Literal, Protocol

import trio

from .._base._errors import describe
from .._base._text import unique_names
from .._data._check import Check, CheckResult, Health
from .._data._states import CheckStatus, State
from .._data._token import StopToken
from .._observe._entry import Entry
from ._monitor import OK, Monitor

View = Literal["readiness", "liveness", "health"]


class Subject(Protocol):
    """What health needs to know of a service."""

    @property
    def place(self) -> Entry: ...
    @property
    def is_up(self) -> bool: ...
    @property
    def is_critical(self) -> bool: ...
    @property
    def is_member(self) -> bool: ...
    @property
    def monitors(self) -> Sequence[Monitor]: ...
    @property
    def trouble(self) -> str | None: ...
    @property
    def parts(self) -> Sequence["Lifecycle"]:
        """The subtrees that count as part of it."""


class Lifecycle(Protocol):
    """What health needs to know of a lifecycle."""

    @property
    def state(self) -> State: ...
    @property
    def services(self) -> Iterable[Subject]: ...
    @property
    def monitors(self) -> Sequence[Monitor]:
        """Those of the checks that belong to no one service."""


async def ask(app: Lifecycle, token: StopToken, view: View) -> Health:
    await trio.lowlevel.checkpoint()
    if app.state is State.RUNNING:
        answers = [monitor.ask() for monitor in list(_monitors(app)) if _counts(monitor, view)]
        with token.scope():  # a subtree's probes outlive our trigger
            for answer in answers:
                if answer is not None:
                    await answer.wait()
    running = app.state is State.RUNNING
    results = unique_names(_results(app, view, running))
    if running:
        healthy = all(result.status is not CheckStatus.ERROR for result in results.values())
    else:
        healthy = view == "liveness" and app.state is not State.STOPPED
    return Health(healthy, app.state, MappingProxyType(results))


def checks_of(app: Lifecycle) -> Iterator[tuple[Monitor, Subject | None]]:
    """Yield the checks of this lifecycle alone, each with its service."""
    yield from ((monitor, None) for monitor in app.monitors)
    for service in app.services:
        yield from ((monitor, service) for monitor in service.monitors)


def _counts(monitor: Monitor, view: View) -> bool:
    check = monitor.check
    return view == "health" or (_is_for_readiness(check) if view == "readiness" else check.liveness)


def _is_for_readiness(check: Check) -> bool:
    return check.readiness is None or check.readiness


def _may_fail(check: Check, service: Subject | None, view: View) -> bool:
    """Tell whether a failure of this check is an error, and not only `DEGRADED`."""
    if service is None or service.is_critical:
        return True
    if service.is_member:
        return False
    return bool(check.readiness) or (check.liveness and view != "readiness")


def _monitors(app: Lifecycle) -> Iterator[Monitor]:
    yield from (monitor for monitor, _ in checks_of(app))
    for service in app.services:
        for subtree in service.parts:
            yield from _monitors(subtree)


def _results(app: Lifecycle, view: View, running: bool) -> Iterator[tuple[str, CheckResult]]:
    for service in app.services:
        yield service.place.name, _of_service(service, view)
        for subtree in service.parts:
            for name, result in _results(subtree, view, running):
                if result.status is CheckStatus.ERROR and not service.is_critical:
                    result = CheckResult(CheckStatus.DEGRADED, result.detail)
                yield f"{service.place.name}/{name}", result
    running = running and app.state is State.RUNNING
    for monitor, owner in checks_of(app):
        if _counts(monitor, view):
            result = _of_check(monitor, owner, view, running)
            if result.status is CheckStatus.ERROR and not _may_fail(monitor.check, owner, view):
                result = CheckResult(CheckStatus.DEGRADED, result.detail)
            yield monitor.name, result


def _absent(detail: str, view: View, *, needed: bool) -> CheckResult:
    """Return the result of something that is not up, which is no reason to kill the process."""
    fails = needed and view != "liveness"
    return CheckResult(CheckStatus.ERROR if fails else CheckStatus.DEGRADED, detail)


def _of_service(service: Subject, view: View) -> CheckResult:
    if not service.is_up:
        detail = service.place.state.value
        if service.place.last_error is not None:
            detail += f"; its last error was {describe(service.place.last_error)}"
        return _absent(detail, view, needed=service.is_critical)
    for subtree in service.parts:
        if subtree.state is not State.RUNNING:
            detail = f"its subtree is {subtree.state.value}"
            return _absent(detail, view, needed=service.is_critical)
    return OK if service.trouble is None else CheckResult(CheckStatus.DEGRADED, service.trouble)


def _of_check(monitor: Monitor, service: Subject | None, view: View, running: bool) -> CheckResult:
    if not running:
        detail = "not run: the lifecycle is not running"
    elif monitor.is_active:
        if result := monitor.result():
            return result
        detail = "no result yet"
    elif service is not None and service.is_up:
        return CheckResult(CheckStatus.OK, "not run: its service has finished")
    else:
        detail = "not run: its service is down"
    optional = service is not None and not service.is_critical and not service.is_up
    return _absent(detail, view, needed=_is_for_readiness(monitor.check) and not optional)
