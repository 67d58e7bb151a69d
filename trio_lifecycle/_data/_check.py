"""Health checks and their results, as values."""

import copy
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

from .._base import _arguments
from ._states import CheckStatus, State


class Degraded(Exception):
    """Raise ``Degraded(why)`` from a probe to report a problem and still pass."""


@dataclass(frozen=True, eq=False, init=False)
class Check:
    """A health check, for the ``checks=`` of a service or a lifecycle.

    Args:
        probe: A function, sync or async. It fails by returning ``False``, raising or
            timing out. If it requires one positional parameter, it gets its service's value.
        name: Default: the probe's.
        readiness: Whether it counts for :meth:`Controller.readiness`. By default it does, but
            if its service is not critical, a failure is only ``DEGRADED``.
        liveness: Whether it counts for :meth:`Controller.liveness`.
        timeout: Seconds after which the probe is cancelled and counts as failed.
        interval: Run it in the background this often, and answer from the last result.
            By default it runs when asked.
    """

    probe: Callable[..., object]
    name: str
    readiness: bool | None
    liveness: bool
    timeout: float
    interval: float | None
    _takes_value: bool = field(repr=False)

    def __init__(
        self,
        probe: Callable[..., object],
        *,
        name: str | None = None,
        readiness: bool | None = None,
        liveness: bool = False,
        timeout: float = 5.0,
        interval: float | None = None,
    ) -> None:
        if interval is not None:
            _arguments.seconds("interval", interval, zero=False, forever=False)
        vars(self).update(
            probe=probe,
            _takes_value=_arguments.takes_value("probe", probe),
            name=_arguments.name_for(probe, name),
            readiness=readiness,
            liveness=liveness,
            timeout=_arguments.seconds("timeout", timeout, zero=False),
            interval=interval,
        )

    def _named(self, name: str) -> "Check":
        other = copy.copy(self)
        vars(other)["name"] = name
        return other


@dataclass(frozen=True)
class CheckResult:
    """The health of one service or check."""

    #: Whether it passes.
    status: CheckStatus
    #: Why, for people. It may quote an error, and so hold secrets.
    detail: str = ""


@dataclass(frozen=True)
class Health:
    """The answer to a question about a lifecycle's health."""

    #: The verdict.
    healthy: bool
    #: The lifecycle's state at the time.
    state: State
    #: The result of each service and check, by name.
    results: Mapping[str, CheckResult]

    def to_dict(self) -> dict[str, Any]:
        """Return the same facts, details included, ready for :func:`json.dumps`."""
        return {
            "healthy": self.healthy,
            "state": self.state.value,
            "results": {
                name: {"status": result.status.value, "detail": result.detail}
                for name, result in self.results.items()
            },
        }
