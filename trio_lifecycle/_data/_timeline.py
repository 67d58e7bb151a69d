"""Drawing a report as text."""

from __future__ import annotations

import textwrap
from collections.abc import Iterator
from typing import TYPE_CHECKING

from .._base._columns import columns, fit
from .._base._errors import describe
from .._base._text import one_line
from ._loss import Kind
from ._states import ServiceState
from ._statistics import ServiceStatistics

if TYPE_CHECKING:
    from ._report import Report

_WIDTH = 80
_NAME = 18
_BAR = 12
_MAX_ROWS = 30
_MAX_NOTES = 12

_Span = tuple[float, float] | None


def timeline(report: Report) -> str:
    verdict = "clean" if report.clean else "NOT CLEAN"
    head = (
        f"{report.ending.value.capitalize()}, {verdict}; "
        f"shutdown took {_duration(report.duration)}; cause: {report.cause}"
    )
    return "\n".join([*_wrap(head), *_table(report), *_notes(report)])


def _table(report: Report) -> Iterator[str]:
    if not report.services:
        return
    trigger = report._triggered_at
    end = trigger + report.duration
    starts = {name: _start(s, end) for name, s in report.services.items()}
    stops = {name: _stop(s, end) for name, s in report.services.items()}
    # A restart can come days after startup; on the axis it would flatten every other bar.
    startup = [starts[name] for name, s in report.services.items() if not s.restarts]
    start_axis = (report._started_at, max((s[1] for s in startup if s), default=trigger))
    troubled = {*report.cut_short, *report.abandoned}

    def interest(name: str) -> tuple[bool, bool, float]:
        service = report.services[name]
        lost = name in troubled or service.state is ServiceState.FAILED
        return lost, service.restarts > 0, _length(starts[name]) + _length(stops[name])

    shown = set(sorted(report.services, key=interest, reverse=True)[:_MAX_ROWS])
    width = min(_NAME, max(len("service"), *(columns(one_line(name)) for name in shown)))
    yield f"{'service':{width}} {'start':{_BAR + 9}} {'stop':{_BAR + 9}} outcome"
    for name, service in report.services.items():
        if name in shown:
            outcome = service.state.value
            if name in report.abandoned:
                outcome = "ABANDONED"
            elif service.state is ServiceState.FAILED:
                outcome = "FAILED"
            elif name in troubled:
                outcome = "CUT SHORT"
            elif name in report._cancelled:
                outcome = "cancelled"
            start, stop = _bar(starts[name], start_axis), _bar(stops[name], (trigger, end))
            yield f"{fit(one_line(name), width)} {start} {stop} {outcome}"
            if service.restarts:
                times = "restart" if service.restarts == 1 else "restarts"
                yield f"{'':{width}} {service.restarts:,} {times}; the bars are of the last run"
    if hidden := len(report.services) - len(shown):
        yield f"... and {hidden:,} more; the troubled and the slowest are shown"


def _notes(report: Report) -> Iterator[str]:
    owners = {id(s.last_error): name for name, s in report.services.items()}
    errors = [
        (f"{owners[id(error)]}: " if id(error) in owners else "") + describe(error)
        for error in report.errors
    ]
    cuts = [f"{name}: {why}" for name, why, kind, _ in report._losses if kind is not Kind.ABANDONED]
    for label, notes in ("error", errors), ("cut short", cuts), ("abandoned", report.abandoned):
        for note in notes[:_MAX_NOTES]:
            yield from _wrap(f"{label}: {one_line(note)}")
        if len(notes) > _MAX_NOTES:
            yield f"{label}: ... and {len(notes) - _MAX_NOTES:,} more"
    if report.omitted:
        yield f"{report.omitted:,} more errors and losses from before the shutdown were left out"


def _start(service: ServiceStatistics, end: float) -> _Span:
    if service.started_at is None:
        return None
    moments = (service.ready_at, service.stopping_at, service.stopped_at, end)
    return service.started_at, next(moment for moment in moments if moment is not None)


def _stop(service: ServiceStatistics, end: float) -> _Span:
    if service.stopping_at is None:
        return None
    return service.stopping_at, end if service.stopped_at is None else service.stopped_at


def _length(span: _Span) -> float:
    return span[1] - span[0] if span else 0.0


def _bar(span: _Span, axis: tuple[float, float]) -> str:
    if span is None:
        return f"|{'':{_BAR}}|{'-':>7}"
    scale = _BAR / (_length(axis) or 1)
    first = min(max(round((span[0] - axis[0]) * scale), 0), _BAR - 1)
    last = min(round((span[1] - axis[0]) * scale), _BAR)
    return f"|{' ' * first + ('#' * (last - first) or '.'):{_BAR}}|{_duration(_length(span)):>7}"


def _duration(seconds: float) -> str:
    if seconds < 0.9995:
        return f"{seconds * 1000:.0f}ms"
    if seconds < 1000:
        return f"{seconds:.1f}s"
    return f"{seconds / 3600:.1f}h"


def _wrap(text: str) -> list[str]:
    return textwrap.wrap(text, _WIDTH, subsequent_indent="    ", max_lines=4, placeholder=" ...")
