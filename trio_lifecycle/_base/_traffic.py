"""Telling whether a load balancer may still be sending requests."""

from collections import deque
from contextlib import suppress
from itertools import pairwise
from math import inf
from typing import Protocol

_POLLS_KEPT = 16
_STEADY_POLLS = 3
# Polls that are closer than this count as one, so that a burst does not hide the interval.
_SHORTEST_INTERVAL = 0.1
_LONGEST_INTERVAL = 90.0
# The polling is over once this many intervals, and this many seconds, have passed without one.
_MISSED_POLLS = 3
_MISSED_SECONDS = 1.0
# A balancer commonly wants two bad answers, and the first may be a whole interval away.
_INTERVALS_TO_NOTICE = 2.25
_SHORTEST_SILENCE = 0.5
_REQUESTS_KEPT = 64


class Master(Protocol):
    """A worker sees only some of the polls, so its master keeps track of them all."""

    def note_poll(self) -> None: ...
    async def silence_needed(self, own_guess: float) -> float: ...


class Traffic:
    """When a program was last asked whether it is ready, and when it last got a request."""

    def __init__(self) -> None:
        self._polls: deque[float] = deque(maxlen=_POLLS_KEPT)
        # More than the last, since that may yet turn out to be a probe.
        self._requests: deque[float] = deque(maxlen=_REQUESTS_KEPT)
        self.master: Master | None = None

    def note_poll(self, now: float) -> None:
        interval = now - self._polls[-1] if self._polls else inf
        if interval < _SHORTEST_INTERVAL:
            return
        if interval > _LONGEST_INTERVAL:
            self._polls.clear()
        self._polls.append(now)
        if self.master is not None:
            self.master.note_poll()

    def note_request(self, now: float) -> None:
        self._requests.append(now)

    def forget_request(self, noted_at: float) -> None:
        with suppress(ValueError):
            self._requests.remove(noted_at)

    def silence_needed(self, now: float) -> float:
        """Return how long a silence shows that the traffic has ended, or 0 if nobody polls."""
        if len(self._polls) < _STEADY_POLLS:
            return 0
        interval = max(later - earlier for earlier, later in pairwise(self._polls))
        if now - self._polls[-1] > max(_MISSED_POLLS * interval, _MISSED_SECONDS):
            return 0
        return max(_INTERVALS_TO_NOTICE * interval, _SHORTEST_SILENCE)

    def silent_since(self, triggered_at: float) -> float:
        return max([triggered_at, *self._requests])
