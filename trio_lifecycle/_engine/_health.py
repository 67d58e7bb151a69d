"""Putting services, checks and subtrees together into one answer."""

from collections.abc import Iterator
from types import MappingProxyType
from typing import Literal

import trio

from .._base._errors import describe
from .._base._text import unique_names
from .._data._check import Check, CheckResult, Health
from .._data._states import CheckStatus, State
from ._lifecycle import Lifecycle
from ._prober import OK, Prober
from ._runner import Runner

View = Literal["readiness", "liveness", "health"]


async def ask(app: Lifecycle, view: View) -> Health:
    await trio.lowlevel.checkpoint()
    if app.state is State.RUNNING:
        answers = [prober.ask() for prober in list(_probers(app)) if _counts(prober, view)]
        with app.shutdown.token.scope():  # a subtree's probes outlive our trigger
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


def _parts(service: Runner) -> list[Lifecycle]:
    return [each for each in service.run.subtrees if each.host and each.host.counts_for_health]


def _counts(prober: Prober, view: View) -> bool:
    check = prober.check
    return view == "health" or (_is_for_readiness(check) if view == "readiness" else check.liveness)


def _is_for_readiness(check: Check) -> bool:
    return check.readiness is None or check.readiness


def _may_fail(check: Check, service: Runner | None, view: View) -> bool:
    """Tell whether a failure of this check is an error, and not only `DEGRADED`."""
    if service is None or service.is_critical:
        return True
    if service.entry.group is not None:
        return False
    return bool(check.readiness) or (check.liveness and view != "readiness")


def _probers(app: Lifecycle) -> Iterator[Prober]:
    yield from app.all_probers()
    for service in app.services:
        for subtree in _parts(service):
            yield from _probers(subtree)


def _results(app: Lifecycle, view: View, running: bool) -> Iterator[tuple[str, CheckResult]]:
    for service in app.services:
        yield service.entry.name, _of_service(service, view)
        for subtree in _parts(service):
            for name, result in _results(subtree, view, running):
                if result.status is CheckStatus.ERROR and not service.is_critical:
                    result = CheckResult(CheckStatus.DEGRADED, result.detail)
                yield f"{service.entry.name}/{name}", result
    running = running and app.state is State.RUNNING
    for prober in app.all_probers():
        owner = prober.runner
        if _counts(prober, view):
            result = _of_check(prober, owner, view, running)
            if result.status is CheckStatus.ERROR and not _may_fail(prober.check, owner, view):
                result = CheckResult(CheckStatus.DEGRADED, result.detail)
            yield prober.name, result


def _absent(detail: str, view: View, *, needed: bool) -> CheckResult:
    """Return the result of something that is not up, which is no reason to kill the process."""
    fails = needed and view != "liveness"
    return CheckResult(CheckStatus.ERROR if fails else CheckStatus.DEGRADED, detail)


def _of_service(service: Runner, view: View) -> CheckResult:
    if not service.is_up:
        detail = service.entry.state.value
        if service.entry.last_error is not None:
            detail += f"; its last error was {describe(service.entry.last_error)}"
        return _absent(detail, view, needed=service.is_critical)
    for subtree in _parts(service):
        if subtree.state is not State.RUNNING:
            detail = f"its subtree is {subtree.state.value}"
            return _absent(detail, view, needed=service.is_critical)
    trouble = service.run.trouble
    return OK if trouble is None else CheckResult(CheckStatus.DEGRADED, trouble)


def _of_check(prober: Prober, service: Runner | None, view: View, running: bool) -> CheckResult:
    if not running:
        detail = "not run: the lifecycle is not running"
    elif prober.is_active:
        if result := prober.result():
            return result
        detail = "no result yet"
    elif service is not None and service.is_up:
        return CheckResult(CheckStatus.OK, "not run: its service has finished")
    else:
        detail = "not run: its service is down"
    optional = service is not None and not service.is_critical and not service.is_up
    return _absent(detail, view, needed=_is_for_readiness(prober.check) and not optional)
