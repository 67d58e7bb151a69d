"""Telling whether a load balancer may still be sending requests."""

from collections import deque
from itertools import pairwise
from math import inf

#: The most of a budget that goes to waiting for the traffic to end.
SHARE = 3 / 8

_POLLS_KEPT = 8
_STEADY_POLLS = 3
# A balancer commonly wants two bad answers, and the first may be a whole interval away.
_INTERVALS_TO_NOTICE = 2.25
_SHORTEST_SILENCE = 0.5


class Traffic:
    """When a program was last asked whether it is ready, and when it last got a request."""

    def __init__(self) -> None:
        self._polls: deque[float] = deque(maxlen=_POLLS_KEPT)
        self._last_request = -inf

    def note_poll(self, now: float) -> None:
        self._polls.append(now)

    def note_request(self, now: float) -> None:
        self._last_request = now

    def silence_needed(self, now: float) -> float:
        """Return how long a silence shows that the traffic has ended, or 0 if nobody polls."""
        if len(self._polls) < _STEADY_POLLS:
            return 0
        interval = max(later - earlier for earlier, later in pairwise(self._polls))
        if now - self._polls[-1] > _INTERVALS_TO_NOTICE * interval:
            return 0
        return max(_INTERVALS_TO_NOTICE * interval, _SHORTEST_SILENCE)

    def silent_since(self, triggered_at: float) -> float:
        return max(self._last_request, triggered_at)
