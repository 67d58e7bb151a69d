"""One seeded run on a mock clock, which ends even if the code under test does not."""

import atexit
import gc
import time
from collections.abc import Awaitable, Callable
from math import inf
from typing import NoReturn

import trio
import trio.testing
from trio.lowlevel import Task

from .._base._stacks import stacks
from ._clock import ClockHolder
from ._seeding import seeded

# Real seconds with nothing to do; the wait leaves room for a thread that we cannot see.
_DEADLOCK_AFTER = 0.25
_TIME_TO_UNWIND = 1.0

_graves: list[object] = []


def run_trial(test: Callable[[], Awaitable[object]], seed: int, timeout: float) -> None:
    if trio.lowlevel.in_trio_run():
        raise RuntimeError(
            "explore() and sweep() start Trio themselves: call them from a plain def"
        )
    clock = trio.testing.MockClock(autojump_threshold=0)
    holder = ClockHolder(clock, patience=1.0)
    guard = _Guard(clock, holder, timeout)
    cause = None
    try:
        with seeded(seed):
            trio.run(guard.run, test, clock=clock, instruments=[holder, guard])
    except BaseException as error:
        if guard.verdict is None:
            raise
        cause = None if guard.broken else error
    if guard.verdict is not None:
        raise AssertionError(guard.verdict) from cause


class _Guard(trio.abc.Instrument):
    """Cancels a run that is stuck, and if that does not end it, breaks its loop."""

    def __init__(self, clock: trio.testing.MockClock, holder: ClockHolder, timeout: float) -> None:
        self._clock = clock
        self._holder = holder
        self._timeout = timeout
        self._scope = trio.CancelScope()
        self._tasks: set[Task] = set()
        self._last_step = time.monotonic()
        self._give_up_at = self._last_step + timeout
        self._stepped = False
        self.verdict: str | None = None
        self.broken = False

    async def run(self, test: Callable[[], Awaitable[object]]) -> None:
        with self._scope:
            await test()

    def task_spawned(self, task: Task) -> None:
        self._tasks.add(task)

    def task_exited(self, task: Task) -> None:
        self._tasks.discard(task)

    def after_task_step(self, task: Task) -> None:
        self._stepped = True

    def after_io_wait(self, timeout: float) -> None:
        now = time.monotonic()
        if self._stepped:
            self._stepped, self._last_step = False, now
        if now > self._give_up_at:
            self._intervene(f"the run is not over after {self._timeout:g}s of real time", now)
        elif now - self._last_step > _DEADLOCK_AFTER and self._nothing_can_happen():
            self._intervene("deadlock: every task is waiting, and no timeout is pending", now)

    def _nothing_can_happen(self) -> bool:
        statistics = trio.lowlevel.current_statistics()
        idle = statistics.seconds_to_next_deadline == inf and not statistics.tasks_runnable
        return idle and not self._holder.at_work

    def _intervene(self, what: str, now: float) -> None:
        if self.verdict is None:
            root = trio.lowlevel.current_root_task()
            tree = stacks(filter(None, [root]), limit=200)
            self.verdict = f"{what}, at mock time {self._clock.current_time():g}:\n{tree}"
            self._last_step, self._give_up_at = now, now + _TIME_TO_UNWIND
            self._scope.cancel()
        else:
            # Trio swallows an instrument's exception, but not one from its clock.
            self.broken = True
            _bury(list(self._tasks))
            vars(self._clock)["current_time"] = _break_the_loop


def _break_the_loop() -> NoReturn:
    raise RuntimeError("tasks that ignore cancellation keep the run from ending")


def _bury(tasks: list[Task]) -> None:
    """Keep the tasks of a broken run for good: freed, they would complain in some later test."""
    grave: list[object] = [tasks]
    grave.append(grave)  # only the cycle collector could free this, and it is stopped at exit
    _graves.append(grave)
    atexit.register(gc.freeze)
