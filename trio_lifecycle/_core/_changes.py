"""Carrying out a change to a running lifecycle, and waiting for one.

A change is written as a generator, which the agenda drives. Where it must wait, it yields the
runner or the other change that it waits for, in a loop that tests its condition. So a change needs
no task, cancelling its caller cannot reach it, and all that it does between two waits is one step.
"""

from collections.abc import Generator, Iterable
from typing import Any, Generic, TypeVar

import trio

from .._base._stacks import ancestry
from .._data._states import State
from .._data._unavailable import Unavailable
from .._rules._reachable import reachable
from .._runtime._runtime import Mover, Runtime, current_owners
from ._countdown import Countdown
from ._runner import Runner
from ._standing import DOWN, PENDING

T = TypeVar("T")

Steps = Generator["Runner | Change[Any]", None, T]


class Changes:
    """The changes that are under way in one lifecycle."""

    def __init__(self, runtime: Runtime, countdown: Countdown) -> None:
        self.runtime = runtime
        self.countdown = countdown
        self.pending: dict[Change[Any], None] = {}
        #: The runners whose values are read through a `Live`.
        self.lived: dict[Runner, None] = {}
        #: The runners that are on trial, and the changes that will decide on them.
        self.on_trial: dict[Runner, Change[Any]] = {}
        self._alarms_rung = 0

    def check_allowed(self, what: str) -> None:
        if self.countdown.is_ending:
            raise Unavailable(f"cannot {what}: the lifecycle is shutting down, or has stopped")
        if not hasattr(self.runtime, "nursery"):
            why = (
                "has not started" if self.runtime.record.state is State.NEW else "is just starting"
            )
            raise Unavailable(f"cannot {what}: the lifecycle {why}")

    def begin(self, what: str, steps: Steps[T]) -> "Change[T]":
        """Put a change on the agenda. `what` completes the words "cannot ..."."""
        change = Change(self, what, steps)
        self.pending[change] = None
        self.runtime.agenda.append(change)
        return change

    def overtake(self) -> None:
        """The shutdown has begun. This may be called in mid-step, so it only sets an alarm."""
        if self.pending:
            self.runtime.alarms.set(self, self.runtime.now())

    def one_step(self, runner: Runner) -> Steps[None]:
        """Let a run that was ready at its launch take its first step, in which it may raise."""
        seen = self._alarms_rung
        self.runtime.alarms.set(self, self.runtime.now())
        while self._alarms_rung == seen:
            yield runner

    def on_alarm(self) -> None:
        self._alarms_rung += 1
        self.runtime.settle(*self.pending)


class Change(Generic[T]):
    """One change, from when it is asked for until it has a result or an error."""

    __slots__ = (
        "_steps", "awaited", "changes", "error", "is_done", "result", "runtimes",
        "watchers", "what",
    )  # fmt: skip

    def __init__(self, changes: Changes, what: str, steps: Steps[T]) -> None:
        self.changes = changes
        self.what = what
        self._steps = steps
        self.awaited: Runner | Change[Any] | None = None
        self.watchers: dict[Mover, None] | None = None
        self.is_done = False
        self.result: T | None = None
        self.error: BaseException | None = None
        #: Those of the subtrees that it reaches into.
        self.runtimes: Iterable[Runtime] = ()

    def advance(self) -> None:
        if self.is_done:
            return
        before, changes = self.awaited, self.changes
        try:
            self.awaited = next(self._steps)
            if changes.countdown.is_ending:
                self._steps.throw(Unavailable(f"cannot {self.what}: a shutdown has overtaken that"))
        except StopIteration as end:
            self.result = end.value
            self._end()
        except BaseException as error:
            self.error = error
            self._end()
        if self.awaited is not before:
            if before is not None:
                _unwatch(before, self)
            if self.awaited is not None:
                watch(self.awaited, self)
        if self.watchers:
            changes.runtime.agenda += self.watchers
        if self.runtimes:  # it may have been woken by the agenda of any of them
            for runtime in [*self.runtimes, changes.runtime]:
                runtime.settle()

    def on_alarm(self) -> None:
        self.changes.runtime.settle(self)

    def _end(self) -> None:
        self.is_done, self.awaited = True, None
        del self.changes.pending[self]

    async def outcome(self) -> T | None:
        """Let it begin, and wait for it. Return None early if it must wait for the caller."""
        self.changes.runtime.settle()
        if self.is_done:
            await trio.lowlevel.cancel_shielded_checkpoint()
        else:
            await _Caller(self).wait()
        if self.error is not None:
            raise self.error
        return self.result


class _Caller:
    """A task that waits for a change, and is let go if the change comes to wait for that task."""

    __slots__ = ("_change", "_inside", "_released", "_task", "_watched")

    def __init__(self, change: Change[Any]) -> None:
        self._change = change
        self._task = trio.lowlevel.current_task()
        self._inside = [owner for owner in current_owners() if isinstance(owner, Runner)]
        self._released = trio.Event()
        self._watched: dict[Runner | Change[Any], None] = {}

    async def wait(self) -> None:
        self._watch(self._change)
        for runner in self._inside:
            self._watch(runner)
        try:
            self.advance()
            await self._released.wait()
        finally:
            for each in self._watched:
                _unwatch(each, self)
            self._released.set()  # it may still be on an agenda, and must watch nothing more

    def _watch(self, what: Runner | Change[Any]) -> None:
        self._watched[what] = None
        watch(what, self)

    def advance(self) -> None:
        if not self._released.is_set() and (self._change.is_done or self._is_in_the_way()):
            self._released.set()

    def _is_in_the_way(self) -> bool:
        if not (self._inside or self._change.changes.lived or self._change.runtimes):
            return False
        target: Runner | Change[Any] | None = self._change
        seen = set()
        while target is not None and target not in seen:
            seen.add(target)
            if isinstance(target, Change):
                target = target.awaited
            elif self._holds_up(target):
                return True
            # A run on trial stays there for as long as its own change waits for anything.
            elif (target := target.overseer.changes.on_trial.get(target)) is not None:
                self._watch(target)
        return False

    def _holds_up(self, target: Runner) -> bool:
        for mine in self._inside:
            if _waits_for(target, mine):
                return True
        for used in target.overseer.changes.lived:
            if used.waves and _waits_for(target, used) and self._is_using(used):
                return True
        return False

    def _is_using(self, runner: Runner) -> bool:
        tasks = set(ancestry(self._task))
        users = runner.run.users
        return users is not None and any(use.task in tasks for use in list(users.open))


def _waits_for(target: Runner, other: Runner) -> bool:
    """Tell whether `target` may be unable to move on until `other` has started or stopped."""
    if other is target or _stops_after(target, other):
        return True
    if other.runtime is not target.runtime or (other.is_up and not other.waves):
        return False
    if target.phase not in (PENDING, DOWN) or target.is_spawned:
        return False
    # A stop that is under way may hold up a provider of the target, or anything before it.
    return other.node.rank < target.node.rank or bool(other.waves)


def _stops_after(target: Runner, other: Runner) -> bool:
    """Tell whether they are in one wave, or in waves that are linked by shared runners."""
    if not other.waves:
        return False
    linked = reachable(target.waves, lambda wave: (w for each in wave.left for w in each.waves))
    return any(other in wave.left for wave in linked)


def watch(what: Runner | Change[Any], watcher: Mover) -> None:
    watched = what if isinstance(what, Change) else what.place
    if watched.watchers is None:
        watched.watchers = {}
    watched.watchers[watcher] = None


def _unwatch(what: Runner | Change[Any], watcher: Mover) -> None:
    watched = what if isinstance(what, Change) else what.place
    assert watched.watchers is not None
    del watched.watchers[watcher]
