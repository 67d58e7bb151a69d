"""One turn to stop: token, callback, graceful wait, cancellation, unwinding."""

from collections.abc import Callable, Collection, Sequence
from math import inf
from typing import Any, NamedTuple, Protocol

import outcome
import trio
from trio.lowlevel import Task, enable_ki_protection

from .._base._call_back import call_back
from .._base._cancelled import split_cancelled
from .._base._stacks import position, stacks
from .._data._service import Spec
from .._data._states import Shutdown
from .._data._token import StopToken
from .._rules._budget import Budget
from .._rules._order import Node
from .._runtime._runtime import Runtime
from ._countdown import Countdown
from ._live import Users

_REASON = "its turn to stop has come"
_LEFT_BEHIND = "the others had to go on without it"


class Stoppable(Protocol):
    """The run that a turn stops. It may have ended already, and be owed only its callback."""

    task: Task | None
    scope: trio.CancelScope
    token: StopToken | None

    @property
    def subtrees(self) -> Collection[Any]: ...
    def let_leave(self) -> None: ...


class Taker(Protocol):
    """The service whose turn it is."""

    runtime: Runtime
    countdown: Countdown
    spec: Spec
    node: Node
    is_leaving: bool

    @property
    def name(self) -> str: ...
    @property
    def tasks(self) -> Sequence[Task]: ...
    def advance(self) -> None: ...
    def cut_short(self, why: str, stacks: str = "", *, again: bool = False) -> None: ...
    def on_callback_ended(self, raised: BaseException | None, scope: trio.CancelScope) -> None: ...


class Limits(NamedTuple):
    cancel_at: float
    move_on_at: float


def limits_for(taker: Taker, now: float, at_most: Limits | None) -> Limits:
    """Return the deadlines of a turn that begins now."""
    if (budget := taker.countdown.budget) is not None:
        cancel_at, move_on_at = budget.slot(now, taker.node.depth)
    else:  # a planned stop has a budget of its own
        cancel_at, move_on_at = Budget(now, now + taker.countdown.timeout, 1).slot(now, 0)
    cancel_at = min(cancel_at, now + taker.spec.stop_timeout)
    if at_most is None:
        return Limits(cancel_at, move_on_at)
    return Limits(min(cancel_at, at_most.cancel_at), min(move_on_at, at_most.move_on_at))


class Turn:
    """Takes a run through the steps of a stop, against two deadlines.

    Until the first it is *patient*: the wait for `use()` blocks, the callback and the graceful
    wait may go on. Then the run is
    cancelled. At the second the turn is *overdue*, and the other services stop waiting for it.
    """

    __slots__ = (
        "_cancel_at", "_graceful", "_move_on_at", "_run", "_taker", "_users", "callback_scope",
        "callback_task", "cause", "has_asked", "is_overdue", "is_patient",
    )  # fmt: skip

    def __init__(self, taker: Taker, run: Stoppable, cause: Shutdown, graceful: bool) -> None:
        self._taker = taker
        self._run = run
        self._graceful = self.is_patient = graceful
        self._cancel_at = self._move_on_at = inf
        self._users: Users | None = None  # while it waits for `use()` blocks
        self.cause = cause
        #: This exists only while the callback runs.
        self.callback_scope: trio.CancelScope | None = None
        self.callback_task: Task | None = None
        self.is_overdue = False
        #: Whether the run can tell that its turn has come, other than by being cancelled.
        self.has_asked = (
            run.token is not None or taker.spec.stop is not None or taker.spec.kind == "resource"
        )

    @property
    def deadline(self) -> float:
        return self._cancel_at if self.is_patient else self._move_on_at

    def begin(
        self,
        now: float,
        callback: Callable[[], object] | None,
        users: Users | None,
        at_most: Limits | None,
    ) -> None:
        taker, run = self._taker, self._run
        budget = taker.countdown.budget
        is_plain = not (
            self._graceful or callback is not None or run.subtrees or run.token or users
        )
        if is_plain and budget is not None and not budget.reserve_starts <= now < budget.deadline:
            # Such a run nearly always ends within a step, so it is spared the cost of an alarm.
            # If it is still there when the reserve starts, `tighten` gives it its deadlines.
            # Nor are they any use once the budget is over, since `run_out` comes next.
            run.scope.cancel(_REASON)
            return
        self._cancel_at, self._move_on_at = limits_for(taker, now, at_most)
        self._users = users
        self.call_back(callback)
        self._announce()
        if self.callback_scope is None:
            self._after_callback()

    def call_back(self, callback: Callable[[], object] | None) -> None:
        """Run the stop callback, after any wait for `use()` blocks, in a task of its own."""
        if callback is not None or self._users is not None:
            self.is_patient = True
            self.callback_scope = trio.CancelScope(shield=True, deadline=self._cancel_at)
            name = f"{self._taker.name} (stop callback)"
            self._taker.runtime.spawn(self._call_back, callback, self.callback_scope, name=name)

    def tighten(self, cancel_at: float, move_on_at: float) -> None:
        self._cancel_at = min(self._cancel_at, cancel_at)
        self._move_on_at = min(self._move_on_at, move_on_at)
        if not self.is_overdue:
            self._announce()

    def end(self) -> None:
        if self._move_on_at < inf or self._cancel_at < inf:
            self._taker.runtime.alarms.clear(self)

    def run_out(self) -> None:
        """Pass both deadlines at once, since the budget is over."""
        if self.is_patient:
            self._lose_patience_at_deadline()
        if not self.is_overdue:
            self._become_overdue()

    def on_alarm(self) -> None:
        if self.is_patient:
            self._lose_patience_at_deadline()
        elif not self.is_overdue:
            self._become_overdue()
            self._taker.runtime.settle(self._taker)

    def _lose_patience_at_deadline(self) -> None:
        taker = self._taker
        what = "graceful wait" if self.callback_scope is None else "stop callback"
        what = what if self._users is None else "wait for use() blocks"
        where = f" at {position(taker.tasks)}" if taker.runtime.record.will_log("cut_short") else ""
        taker.cut_short(f"its {what} ran out of time{where}. {self._advice()}")
        self._lose_patience()

    def _advice(self) -> str:
        is_capped = self._taker.spec.stop_timeout < self._taker.countdown.timeout
        return f"To give it longer, raise {'its stop_timeout' if is_capped else 'shutdown_timeout'}"

    def _become_overdue(self) -> None:
        self.is_overdue = True
        taker = self._taker
        budget = taker.countdown.budget
        if budget is None:
            why = "it ignores cancellation"
            why += "" if taker.is_leaving else ", and cannot restart until it has ended"
            taker.cut_short(why, stacks(taker.tasks), again=True)
        elif self._move_on_at < budget.deadline:
            is_logged = taker.runtime.record.will_log("cut_short")
            taker.cut_short(_LEFT_BEHIND, stacks(taker.tasks) if is_logged else "", again=True)
        elif taker.node.depth > 0:  # if it is really stuck, its stack is about to be logged
            taker.cut_short(_LEFT_BEHIND)

    def _announce(self) -> None:
        """Give the deadlines to all who go by them."""
        run = self._run
        if run.token is not None and run.task is not None and self._users is None:
            run.token._fire(self.cause, self._cancel_at)
        if self.callback_scope is not None:
            self.callback_scope.deadline = self._cancel_at
        self._set_alarm()
        for subtree in list(run.subtrees):
            subtree.follow_host()

    def _set_alarm(self) -> None:
        # At the end of the budget all turns run out together, which needs no alarm for each.
        budget = self._taker.countdown.budget
        if self.deadline < (inf if budget is None else budget.deadline):
            self._taker.runtime.alarms.set(self, self.deadline)
        else:
            self._taker.runtime.alarms.clear(self)

    def _after_callback(self) -> None:
        if self._run.task is None:
            return
        if self._graceful:
            self._run.let_leave()
        else:
            self._lose_patience()

    def _lose_patience(self) -> None:
        if self._run.task is not None:
            self._run.scope.cancel(_REASON)
        if self.is_patient:
            self.is_patient = False
            self._set_alarm()

    @enable_ki_protection
    async def _call_back(
        self, callback: Callable[[], object] | None, scope: trio.CancelScope
    ) -> None:
        self.callback_task = task = trio.lowlevel.current_task()
        self._taker.runtime.owners[task] = self._taker
        with scope:
            if self._users is not None:
                # If this runs out of time, the callback still gets to do what needs no waiting.
                await outcome.acapture(self._users.wait_until_none)
                if self._users.open:
                    self._taker.cut_short("its wait for use() blocks ran out of time")
                self._users = None
                self._announce()
            result = await outcome.acapture(
                call_back, (lambda: None) if callback is None else callback
            )
        del self._taker.runtime.owners[task]
        self.callback_scope = self.callback_task = None
        raised = result.error if isinstance(result, outcome.Error) else None
        if raised is not None and scope.cancel_called and split_cancelled(raised)[0] is not None:
            self._taker.cut_short("its stop callback ran out of time")
            self._lose_patience()
        elif self.is_patient:
            self._after_callback()
        self._taker.on_callback_ended(raised, scope)
