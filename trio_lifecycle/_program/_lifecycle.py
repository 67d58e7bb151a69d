"""Making a controller, with a signal handler if it asks for one."""

from collections.abc import Iterable
from typing import Any

from .._base import _arguments
from .._core._controller import Controller
from .._data._check import Check
from .._data._service import Service
from .._rules._budget import RESERVE
from ._signals import Signals


def lifecycle(
    *services: Service[Any],
    shutdown_timeout: float = 8.0,
    drain_delay: float = 0.0,
    signals: bool | Iterable[int] = False,
    checks: Iterable[Check] = (),
) -> Controller:
    """Make a controller for these services. Nothing runs until it is entered or run.

    Args:
        services: What to run. By default they start in this order, and stop in reverse.
        shutdown_timeout: The budget: seconds from the trigger to ``STOPPED``.
        drain_delay: How long everything keeps serving after readiness turns false.
            It is part of the budget, and may be four fifths of it at most.
        signals: ``True`` to shut down on SIGINT, SIGTERM and, unless it is ignored or handled
            already, SIGHUP. Or a collection of signals.
        checks: Health checks that belong to no one service.
    """
    _arguments.seconds("shutdown_timeout", shutdown_timeout, zero=False)
    _arguments.seconds("drain_delay", drain_delay, forever=False)
    if drain_delay > shutdown_timeout * (1 - RESERVE) * (1 + 1e-9):  # 2.4 and 3 must pass
        raise ValueError(
            f"drain_delay ({drain_delay:g}) may be four fifths of shutdown_timeout "
            f"({shutdown_timeout:g}) at most, since it is part of that budget: "
            f"raise shutdown_timeout to {drain_delay / (1 - RESERVE):g} or more"
        )
    checks = _arguments.several("checks", checks, Check)
    handler = Signals(signals, None)
    return Controller(services, checks, shutdown_timeout, drain_delay, handler)
