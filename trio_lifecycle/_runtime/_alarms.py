"""Every timeout of a lifecycle, served by one task.

A cancel scope's deadline would not do: it cannot act on a task behind a shield.
"""

from collections.abc import Hashable
from math import inf
from typing import Protocol

import trio

from .._rules._deadlines import Deadlines


class Sleeper(Hashable, Protocol):
    def on_alarm(self) -> None: ...


class Alarms:
    """At most one alarm for each sleeper."""

    def __init__(self) -> None:
        self._deadlines: Deadlines[Sleeper] = Deadlines()
        self._scope = trio.CancelScope()
        self._next = inf
        self._closed = False

    def set(self, sleeper: Sleeper, deadline: float) -> None:
        self._deadlines.set(sleeper, deadline)
        self._aim()

    def clear(self, sleeper: Sleeper) -> None:
        if self._deadlines.discard(sleeper):
            self._aim()

    def ring(self) -> None:
        """Ring all that are due, including any that fall due as a result."""
        now = trio.current_time()
        while self._deadlines.nearest() <= now:
            self._deadlines.pop().on_alarm()

    def close(self) -> None:
        self._closed = True
        self._scope.cancel()

    async def run(self) -> None:
        while not self._closed:
            self._next = self._deadlines.nearest()
            with trio.move_on_at(self._next) as self._scope:
                await trio.sleep_forever()
            # Work that ends at the very moment of its alarm wins, in every schedule.
            await trio.lowlevel.checkpoint()
            self.ring()

    def _aim(self) -> None:
        nearest = self._deadlines.nearest()
        if nearest != self._next:
            self._scope.deadline = self._next = nearest
