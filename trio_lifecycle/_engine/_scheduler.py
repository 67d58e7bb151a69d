"""When the bookkeeping is done: at once, from the agenda, or later, by an alarm.

It is all synchronous, and is done by whichever task has news. That task changes the state, puts
those who are affected on the agenda, and calls `settle`. So there is no lock.
"""

from collections import deque
from collections.abc import Callable
from math import inf

import trio

from .._rules._deadlines import Deadlines

#: It looks at the present state and does whatever is due, so it may be called at any time.
Step = Callable[[], None]


class Agenda:
    """The steps that are due. A lifecycle shares it with all its subtrees."""

    def __init__(self) -> None:
        # A queue takes the place of recursion over the graph, whose chains can be long.
        self.due: deque[Step] = deque()
        #: These wait until nothing else is due.
        self.last: deque[Step] = deque()
        #: Requests to stop. A signal handler or a thread may add one at any moment.
        self.requests: deque[Step] = deque()

    def heed_requests(self) -> None:
        while self.requests:
            self.requests.popleft()()

    def settle(self, *steps: Step) -> None:
        """Do these, and all else that is due or becomes so."""
        if self.requests:
            self.heed_requests()
        due, last = self.due, self.last
        due += steps
        while due or last:
            (due or last).popleft()()


class Alarms:
    """Every timeout of a lifecycle, served by one task. Each step has one alarm at most.

    A cancel scope's deadline would not do: it cannot act on a task behind a shield.
    """

    def __init__(self) -> None:
        self._deadlines: Deadlines[Step] = Deadlines()
        self._scope = trio.CancelScope()
        self._next = inf
        self._is_closed = False

    def set(self, step: Step, deadline: float) -> None:
        self._deadlines.set(step, deadline)
        self._aim()

    def clear(self, step: Step) -> None:
        if self._deadlines.discard(step):
            self._aim()

    def close(self) -> None:
        self._is_closed = True
        self._scope.cancel()

    async def run(self, agenda: Agenda) -> None:
        while not self._is_closed:
            self._next = self._deadlines.nearest()
            with trio.move_on_at(self._next) as self._scope:
                await trio.sleep_forever()
            # Work that ends at the very moment of its alarm wins, in every schedule.
            await trio.lowlevel.checkpoint()
            now = trio.current_time()
            while self._deadlines.nearest() <= now:
                agenda.settle(self._deadlines.pop())

    def _aim(self) -> None:
        nearest = self._deadlines.nearest()
        if nearest != self._next:
            self._scope.deadline = self._next = nearest
