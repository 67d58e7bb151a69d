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

NO_RESULT = "no result yet"


async def ask(lifecycle: Lifecycle, view: View) -> Health:
    await trio.lowlevel.checkpoint()
    if lifecycle.state is State.RUNNING:
        answers = [prober.ask() for prober in list(_probers(lifecycle)) if _counts(prober, view)]
        with lifecycle.shutdown.token.scope():  # a subtree's probes outlive our trigger
            for answer in answers:
                if answer is not None:
                    await answer.wait()
    running = lifecycle.state is State.RUNNING
    results = unique_names(_results(lifecycle, view, running))
    if running:
        healthy = all(result.status is not CheckStatus.ERROR for result in results.values())
    else:
        healthy = view == "liveness" and lifecycle.state is not State.STOPPED
    return Health(healthy, lifecycle.state, MappingProxyType(results))


def why_unready(lifecycle: Lifecycle) -> list[str]:
    """Say what is amiss in a lifecycle that is running, by what is known. This runs no probe."""
    if lifecycle.state is not State.RUNNING:
        return []
    results = _results(lifecycle, "readiness", running=True)
    return [f"{name!r}: {r.detail}" for name, r in results if r.status is CheckStatus.ERROR]


def _counts(prober: Prober, view: View) -> bool:
    check = prober.check
    return view == "health" or (_is_for_readiness(check) if view == "readiness" else check.liveness)


def _is_for_readiness(check: Check) -> bool:
    return check.readiness is None or check.readiness


def _may_fail(check: Check, runner: Runner | None, view: View) -> bool:
    """Tell whether a failure of this check is an error, and not only `DEGRADED`."""
    if runner is None or runner.is_critical:
        return True
    if runner.entry.group is not None:
        return False
    return bool(check.readiness) or (check.liveness and view != "readiness")


def _probers(lifecycle: Lifecycle) -> Iterator[Prober]:
    yield from lifecycle.all_probers()
    for runner in lifecycle.entry_runners:
        for subtree in runner.run.counted_subtrees:
            yield from _probers(subtree)


def _results(lifecycle: Lifecycle, view: View, running: bool) -> Iterator[tuple[str, CheckResult]]:
    for runner in lifecycle.entry_runners:
        yield runner.entry.name, _of_runner(runner, view)
        for subtree in runner.run.counted_subtrees:
            for name, result in _results(subtree, view, running):
                if result.status is CheckStatus.ERROR and not runner.is_critical:
                    result = CheckResult(CheckStatus.DEGRADED, result.detail)
                yield f"{runner.entry.name}/{name}", result
    running = running and lifecycle.state is State.RUNNING
    for prober in lifecycle.all_probers():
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


def _of_runner(runner: Runner, view: View) -> CheckResult:
    if not runner.is_up:
        detail = runner.entry.state.value
        if runner.entry.last_error is not None:
            detail += f"; its last error was {describe(runner.entry.last_error)}"
        return _absent(detail, view, needed=runner.is_critical)
    for subtree in runner.run.counted_subtrees:
        if subtree.state is not State.RUNNING:
            detail = f"its subtree is {subtree.state.value}"
            return _absent(detail, view, needed=runner.is_critical)
    trouble = runner.run.trouble
    return OK if trouble is None else CheckResult(CheckStatus.DEGRADED, trouble)


def _of_check(prober: Prober, runner: Runner | None, view: View, running: bool) -> CheckResult:
    if not running:
        detail = "not run: the lifecycle is not running"
    elif prober.is_active:
        if result := prober.result():
            return result
        detail = NO_RESULT
    elif runner is not None and runner.is_up:
        return CheckResult(CheckStatus.OK, "not run: its service has finished")
    else:
        detail = "not run: its service is down"
    optional = runner is not None and not runner.is_critical and not runner.is_up
    return _absent(detail, view, needed=_is_for_readiness(prober.check) and not optional)
