"""By when each turn must be over.

The last fifth of a budget is a reserve, cut into one slot for each level of the graph.
A turn may run until its own slot ends, and so never eats the slots of those below it.
"""

from math import inf

RESERVE = 1 / 5
#: With a second for the hard exit, this fits the 10 s that Docker allows by default.
DEFAULT_TIMEOUT = 8.0


def longest_delay(timeout: float) -> float:
    """Return how much of a budget may go to waiting for the traffic to end."""
    return 30.0 if timeout == inf else 3 / 8 * timeout


class Budget:
    def __init__(self, now: float, deadline: float, levels: int) -> None:
        self._levels = levels
        self._reserve = inf
        self.shrink(now, deadline)

    def shrink(self, now: float, deadline: float) -> None:
        self.deadline = deadline
        self._reserve = min(self._reserve, max(deadline - now, 0) * RESERVE)
        self.reserve_starts = inf if deadline == inf else deadline - self._reserve

    def slot(self, now: float, depth: int) -> tuple[float, float]:
        """For a turn with `depth` more to follow: when to cancel it, and when to move on."""
        if self.deadline == inf:
            return inf, inf
        width = self._reserve / self._levels
        # After a blocked loop, less may be left than was planned: share what there is.
        left = self.deadline - now
        if left < width * (depth + 1):
            width = max(left, 0) / (depth + 1)
        move_on = self.deadline - width * depth
        return move_on - width / 2, move_on
