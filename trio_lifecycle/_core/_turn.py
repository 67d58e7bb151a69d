"""One service's turn to stop: token, callback, graceful wait, cancellation, unwinding."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from math import inf
from typing import TYPE_CHECKING

import outcome
import trio
from trio.lowlevel import Task, enable_ki_protection

from .._base._call_back import call_back
from .._base._stacks import position, stacks
from .._data._states import Shutdown
from .._rules._budget import Budget
from ._attempt import OWNER

if TYPE_CHECKING:
    from ._supervisor import Supervisor

_REASON = "its turn to stop has come"
_LEFT_BEHIND = "the others had to go on without it"


class Turn:
    __slots__ = (
        "_cancel_at",
        "_graceful",
        "_move_on_at",
        "_patient",
        "_supervisor",
        "callback_scope",
        "callback_task",
        "cause",
        "overdue",
    )

    def __init__(self, supervisor: Supervisor, cause: Shutdown, *, graceful: bool) -> None:
        self._supervisor = supervisor
        self._graceful = graceful
        # True while the callback and the graceful wait still have time.
        self._patient = graceful
        self._cancel_at = self._move_on_at = inf
        self.cause = cause
        self.callback_scope: trio.CancelScope | None = None  # only while the callback runs
        self.callback_task: Task | None = None
        # Its time is used up, so others need not wait for it.
        self.overdue = False

    @property
    def deadline(self) -> float:
        return self._cancel_at if self._patient else self._move_on_at

    def begin(self, now: float, callback: Callable[..., object] | None) -> None:
        supervisor = self._supervisor
        crew = supervisor.crew
        attempt = supervisor.attempt
        simple = not (self._graceful or callback or supervisor.subtrees)
        if simple and attempt and not attempt.token and crew.has_time(now):
            # Most end within a step. The crew gives deadlines to any that are left at the reserve.
            attempt.scope.cancel(_REASON)
            return
        if crew.budget is not None:
            cancel_at, self._move_on_at = crew.budget.slot(now, supervisor.depth)
        else:  # a planned restart, with a budget of its own
            cancel_at, self._move_on_at = Budget(now, now + crew.timeout, 1).slot(now, 0)
        self._cancel_at = min(cancel_at, now + supervisor.spec.stop_timeout)
        if callback is not None:
            self._patient = True
            self.callback_scope = trio.CancelScope(shield=True)
            name = f"{supervisor.name} (stop callback)"
            if supervisor.spec.stop_takes_value:
                callback = partial(callback, supervisor.value)
            crew.spawn(self._call_back, callback, self.callback_scope, name=name)
        self._announce()
        if callback is None:
            self._after_callback()

    def tighten(self, cancel_at: float, move_on_at: float) -> None:
        self._cancel_at = min(self._cancel_at, cancel_at)
        self._move_on_at = min(self._move_on_at, move_on_at)
        if not self.overdue:
            self._announce()

    def on_alarm(self) -> None:
        supervisor = self._supervisor
        if self._patient:
            what = "graceful wait" if self.callback_scope is None else "stop callback"
            supervisor.cut_short(f"its {what} ran out of time at {position(supervisor.tasks)}")
            self._lose_patience()
            return
        self.overdue = True
        budget = supervisor.crew.budget
        if budget is None:
            why = "it ignores cancellation, and cannot restart until it has ended"
            supervisor.note_cut_short(why, stacks(supervisor.tasks))
        elif self._move_on_at < budget.deadline:
            supervisor.note_cut_short(_LEFT_BEHIND, stacks(supervisor.tasks))
        elif supervisor.depth > 0:  # if it is really stuck, its stack is about to be logged
            supervisor.cut_short(_LEFT_BEHIND)
        supervisor.crew.settle(supervisor.index)

    def _announce(self) -> None:
        """Give the deadlines to all who go by them."""
        supervisor = self._supervisor
        if supervisor.attempt is not None and supervisor.attempt.token is not None:
            supervisor.attempt.token._fire(self.cause, self._cancel_at)
        if self.callback_scope is not None:
            self.callback_scope.deadline = self._cancel_at
        supervisor.crew.alarms.set(self, self.deadline)
        for subtree in supervisor.subtrees:
            subtree.follow_host()

    def _after_callback(self) -> None:
        attempt = self._supervisor.attempt
        if attempt is None:
            return
        if self._graceful:
            attempt.let_leave()
        else:
            self._lose_patience()

    def _lose_patience(self) -> None:
        if self._supervisor.attempt is not None:
            self._supervisor.attempt.scope.cancel(_REASON)
        if self._patient:
            self._patient = False
            self._supervisor.crew.alarms.set(self, self._move_on_at)

    @enable_ki_protection
    async def _call_back(self, callback: Callable[..., object], scope: trio.CancelScope) -> None:
        supervisor = self._supervisor
        OWNER.set(supervisor)
        self.callback_task = trio.lowlevel.current_task()
        with scope:
            result = await outcome.acapture(call_back, callback)
        self.callback_scope = self.callback_task = None
        cancelled, error = False, None
        if isinstance(result, outcome.Error):
            cancelled, error = supervisor.sift(result.error, scope)
        if cancelled:
            supervisor.cut_short("its stop callback ran out of time")
            self._lose_patience()
        elif self._patient:
            self._after_callback()
        supervisor.on_callback_ended(error)
