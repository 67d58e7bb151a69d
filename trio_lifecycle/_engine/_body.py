"""The body of an `async with lifecycle(...)` block, which counts as the last service."""

from collections.abc import Iterator
from contextlib import contextmanager
from math import inf

import trio
from trio.lowlevel import Task, current_task, enable_ki_protection


class Body:
    def __init__(self) -> None:
        self.task: Task | None = None  # while it is inside the block
        #: Set once its turn has come and the services need not wait for it any longer.
        self.out_of_the_way = trio.Event()
        self._scope = trio.CancelScope()
        self._deadline = inf
        self._turn_has_come = False
        self._cancelled_at_turn = False
        self._excused = False  # it knows of the shutdown, so it has until the budget ends
        self._waiting = False

    def enter(self) -> None:
        self.task = current_task()
        self._scope.__enter__()

    def leave(self) -> bool:
        """Tell whether we had cancelled it."""
        self.task = None
        cancelled = self._scope.cancel_called
        self.update()
        self._scope.__exit__(None, None, None)
        return cancelled

    def take_turn(self) -> None:
        self._turn_has_come = True
        self.update()

    def set_deadline(self, deadline: float) -> None:
        self._deadline = deadline
        self.update()

    def note_stop_call(self) -> None:
        """This is safe in a signal handler, and takes effect at the next `update`."""
        if current_task() is self.task and not self._cancelled_at_turn:
            self._excused = True

    @contextmanager
    @enable_ki_protection
    def waiting(self) -> Iterator[None]:
        """Surround a wait for the end. Only the body's own wait, if it can block, counts."""
        if current_task() is not self.task or trio.current_effective_deadline() == -inf:
            yield
            return
        self._waiting = True
        self.update()
        try:
            yield
            self._excused, self._deadline = True, inf  # it has seen the end: nothing left to do
        finally:
            self._waiting = False
            self.update()

    def update(self) -> None:
        if self._turn_has_come:
            self._excused |= self._waiting
            if self.task is None or self._excused:
                self.out_of_the_way.set()
            else:
                self._cancelled_at_turn = True
                self._scope.cancel("the lifecycle is shutting down")
        if self._excused:
            self._scope.deadline = inf if self._waiting else self._deadline
