"""A queue of keyed deadlines."""

from collections.abc import Hashable
from heapq import heapify, heappop, heappush
from math import inf
from typing import Generic, TypeVar

K = TypeVar("K", bound=Hashable)


class Deadlines(Generic[K]):
    """One deadline for each key. Every operation is O(log n), amortised."""

    def __init__(self) -> None:
        # Replaced entries stay in the heap until they surface or outnumber the others.
        self._heap: list[tuple[float, int, K]] = []
        self._current: dict[K, tuple[float, int, K]] = {}
        self._serial = 0  # breaks ties, since keys need not be comparable

    def __len__(self) -> int:
        return len(self._current)

    def get(self, key: K) -> float | None:
        entry = self._current.get(key)
        return None if entry is None else entry[0]

    def set(self, key: K, deadline: float) -> None:
        self._serial += 1
        if key in self._current:
            self.discard(key)
        entry = self._current[key] = (deadline, self._serial, key)
        heappush(self._heap, entry)

    def discard(self, key: K) -> bool:
        """Forget `key`, and tell whether it was there."""
        if self._current.pop(key, None) is None:
            return False
        if len(self._heap) > 2 * len(self._current) + 16:
            self._heap = list(self._current.values())
            heapify(self._heap)
        return True

    def nearest(self) -> float:
        heap = self._heap
        while heap:
            entry = heap[0]
            if self._current.get(entry[2]) is entry:
                return entry[0]
            heappop(heap)
        return inf

    def pop(self) -> K:
        """Remove and return the key with the nearest deadline."""
        self.nearest()
        key = heappop(self._heap)[2]
        del self._current[key]
        return key
