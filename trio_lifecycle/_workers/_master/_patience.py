"""A timeout that is not held against a worker for the time when the master itself stood still."""

from math import inf

import trio

_SHORTEST_PAUSE = 0.25


class Patience:
    def __init__(self, tick: float) -> None:
        """It looks at the clock once in `tick` seconds. After a pause, its time begins again."""
        self._tick = tick
        self._seconds = self._deadline = self._looked_at = inf
        self._nap = trio.CancelScope()

    def reset(self, seconds: float) -> None:
        self._seconds, self._looked_at = seconds, trio.current_time()
        self._deadline = self._looked_at + seconds
        if self._deadline < self._nap.deadline:
            self._nap.deadline = self._deadline

    def shorten(self, seconds: float) -> None:
        if trio.current_time() + seconds < self._deadline:
            self.reset(seconds)

    async def run_out(self) -> None:
        while True:
            now = trio.current_time()
            if now > self._looked_at + self._tick + max(self._tick, _SHORTEST_PAUSE):
                self.reset(self._seconds)
            if now >= self._deadline:
                return
            self._looked_at = now
            with trio.move_on_at(min(self._deadline, now + self._tick)) as self._nap:
                await trio.sleep_forever()
