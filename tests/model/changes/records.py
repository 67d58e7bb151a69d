"""What the stage notes down, and the rules read."""

from dataclasses import dataclass, field
from math import inf
from typing import Any, NamedTuple

from ..stage import Moment
from .cases import Call, Part

NEVER = Moment(inf, inf)


class Scripted(Exception):
    """An error that the program asked for, so that any other stands out."""


class Line(NamedTuple):
    moment: Moment
    path: str | None
    event: str
    error: BaseException | None


@dataclass(eq=False, repr=False)
class Unit:
    """One `Service` object. A member's name may pass from one to another."""

    part: Part
    path: str
    world: Any
    service: Any = None
    is_member: bool = False
    runs: list = field(default_factory=list)
    leases: list = field(default_factory=list)  # of a leader's lock

    def __repr__(self):
        return f"<{self.path}>"

    @property
    def check_path(self):
        return f"{self.path}/{self.part.name}?" if self.is_member else f"{self.path}?"


@dataclass(eq=False)
class Span:
    """A call of a stop callback, or a `use()` block."""

    began: Moment
    ended: Moment = NEVER
    cancelled: bool = False


@dataclass(eq=False)
class Probe:
    run: "Run"
    was_on_offer: bool
    began: Moment
    ended: Moment = NEVER


@dataclass(eq=False)
class Lease:
    """One holding of a leader's lock, and also the lock's value."""

    began: Moment
    lost: Moment = NEVER
    ended: Moment = NEVER


@dataclass(eq=False, repr=False)
class Run:
    """One run of a service, and also its value."""

    unit: Unit
    began: Moment
    token: Any
    holds: list
    beside: "Run | None"  # the run whose value was on offer under its name when it began
    lines_before: int  # in the log; one step can end a reload and begin the next
    ready: Moment = NEVER
    shown: Moment = NEVER  # when `app.value` first gave it; noted only if it is reloadable
    asked: Moment = NEVER
    left: Moment = NEVER  # when a resource was let close
    cancelled: Moment = NEVER
    failed: Moment = NEVER
    sick: Moment = NEVER  # when a check of it that can restart it began to go wrong
    finished: Moment = NEVER  # when a main service returned unasked
    ended: Moment = NEVER
    inner: Any = None
    callbacks: list = field(default_factory=list)
    uses: list = field(default_factory=list)
    viewers: list = field(default_factory=list)

    def __repr__(self):
        return f"<{self.unit.path}, begun at step {self.began.step}, time {self.began.time:g}>"

    @property
    def is_on_trial(self):
        """Whether a reload began it."""
        return self.beside is not None and self.beside.unit is self.unit

    @property
    def is_done(self):
        return self.finished < NEVER or (self.unit.part.is_job and self.ready < NEVER)

    @property
    def stopping(self):
        """The first sign that it was being stopped. One that is done has only its callback."""
        signs = [call.began for call in self.callbacks]
        if not self.is_done:
            signs += [self.asked, self.left, self.cancelled]
        return min(signs, default=NEVER)

    @property
    def closed(self):
        return max([self.ended, *(call.ended for call in self.callbacks)])


@dataclass(frozen=True)
class Constant:
    """The result of a job, equal to that of any other run."""

    run: Run = field(compare=False)


def lineage(run):
    """Yield it, and the runs of the hosts around it."""
    while run:
        yield run
        run = run.unit.world.host


def run_of(value):
    return value.run if isinstance(value, Constant) else value


@dataclass(eq=False)
class Attempt:
    call: Call
    caller: Run | None
    world: Any  # whose controller is called, or None if there is no such
    began: Moment
    ended: Moment = NEVER
    outcome: str | None = None  # "returned", "raised", "cancelled", or "stopped" with its caller
    result: Any = None
    error: BaseException | None = None
    members: dict | None = None  # on return: by name, the run on offer or None
    missing: list | None = None  # when readiness was answered: the critical units not on offer
