"""Making a controller, with a signal handler if it asks for one."""

from collections.abc import Iterable, Mapping
from typing import Any

from .._base import _arguments
from .._data._check import Check
from .._data._service import Service, check_overrides
from .._engine._controller import Controller
from .._rules._budget import DEFAULT_TIMEOUT, RESERVE
from ._signals import Signals


def lifecycle(
    *services: Service[Any],
    shutdown_timeout: float | None = None,
    drain_delay: float | None = None,
    signals: bool | Iterable[int] = False,
    checks: Iterable[Check] = (),
    overrides: Mapping[Service[Any], Service[Any]] | None = None,
) -> Controller:
    """Make a controller for these services. Nothing runs until it is entered or run.

    Args:
        services: What to run. By default they start in this order, and stop in reverse.
        shutdown_timeout: The budget: seconds from the trigger to ``STOPPED``. The default is
            8, but then a subtree takes all that its host has, and a lifecycle that ends by
            itself finishes a backlog for as long as that gets shorter.
        drain_delay: How long everything keeps serving after readiness turns false.
            It is part of the budget, and may be four fifths of it at most. By default there
            is a delay only on SIGTERM, and only if ``/readyz`` is being polled.
        signals: ``True`` to shut down on SIGINT, SIGTERM and, unless it is ignored or handled
            already, SIGHUP, which reloads instead if any service is ``reloadable``. Or a
            collection of signals to shut down on.
        checks: Health checks that belong to no one service.
        overrides: ``{real: other}``, for tests. ``other`` takes the place of ``real`` wherever
            that is named, under its name.
    """
    budget = DEFAULT_TIMEOUT if shutdown_timeout is None else shutdown_timeout
    _arguments.seconds("shutdown_timeout", budget, zero=False)
    if drain_delay is not None:
        _arguments.seconds("drain_delay", drain_delay, forever=False)
    # The allowance is for rounding: 2.4 and 3 must pass.
    if drain_delay and drain_delay > budget * (1 - RESERVE) * (1 + 1e-9):
        raise ValueError(
            f"drain_delay ({drain_delay:g}) may be four fifths of shutdown_timeout "
            f"({budget:g}) at most, since it is part of that budget: "
            f"raise shutdown_timeout to {drain_delay / (1 - RESERVE):g} or more"
        )
    checks = _arguments.several("checks", checks, Check)
    overrides = check_overrides(overrides, services)
    handler = Signals(signals, None)
    return Controller(services, checks, shutdown_timeout, drain_delay, handler, overrides)
