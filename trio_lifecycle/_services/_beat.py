"""When the calls of a periodic service are due."""

import math

#: This share of a beat keeps rounding from costing a call of exactly `every` its next beat.
ALLOWANCE = 1e-9


class Beat:
    """Times at a steady distance, each of which is used or skipped once."""

    def __init__(self, first: float, every: float) -> None:
        self._first, self._every = first, every
        self._count = 0

    @property
    def due_at(self) -> float:
        """The time of the first beat that has been neither used nor skipped."""
        return self._first + self._count * self._every

    def use(self, now: float) -> int:
        """Use one call for all the beats that are due. Return how many that skips."""
        latest = math.floor((now - self._first) / self._every + ALLOWANCE)
        skipped = max(latest - self._count, 0)
        self._count += skipped + 1
        return skipped

    def skip_to(self, now: float) -> int:
        """Skip the beats before `now`, and return their number."""
        following = math.ceil((now - self._first) / self._every - ALLOWANCE)
        skipped = max(following - self._count, 0)
        self._count += skipped
        return skipped

    def set_pace(self, every: float, now: float) -> None:
        """Count on from the last beat at another pace. A beat that this puts in the past is now."""
        if every != self._every:
            if self._count:
                self._first, self._count = max(self.due_at - self._every + every, now), 0
            self._every = every
