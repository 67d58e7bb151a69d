"""Who waits for whom. Services are numbered in the order listed.

A service without `after` is *stacked*: it waits for everything before it. That is
never spelled out as edges, whose number would be quadratic.
"""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

from .._data._check import Check
from .._data._service import Service


class Graph:
    def __init__(self, services: Sequence[Service[Any]], checks: Iterable[Check]) -> None:
        self.index: dict[Service[Any], int] = {}
        self.stacked: list[bool] = []
        # The longest chain below each service: the turns that must follow its own.
        self.depths: list[int] = []
        self.levels = 0
        # Sparse, since most services name no other.
        self.named: dict[int, list[int]] = {}
        self.named_by: dict[int, list[int]] = {}
        self.holders: dict[int, list[int]] = {}
        self._names: set[str] = set()
        for service in services:
            self._add(service)
        for check in checks:
            self._claim(check.name)
            if check._takes_value:
                raise TypeError(
                    f"the probe of check {check.name!r} asks for a service's value, but the check "
                    "is the lifecycle's: move it to that service's checks=[...]"
                )
        self._names.clear()

    def _add(self, service: Service[Any]) -> None:
        if not isinstance(service, Service):
            hint = "wrap it in Service(), resource() or job()"
            if isinstance(service, (list, tuple)):
                hint = "unpack it, as in lifecycle(*services) or run(*services)"
            raise TypeError(f"a lifecycle is made of services, not {service!r}: {hint}")
        spec = service._spec
        self._claim(spec.name)
        for check in spec.checks:
            self._claim(check.name)
        me = len(self.depths)
        depth = self.levels if spec.after is None else 0
        if spec.needs or spec.after:
            held = [self._find(spec.name, other) for other in spec.needs.values()]
            waited = [self._find(spec.name, other) for other in spec.after or ()]
            self.named[me] = list(dict.fromkeys(held + waited))
            for other in self.named[me]:
                self.named_by.setdefault(other, []).append(me)
                depth = max(depth, self.depths[other] + 1)
            for other in dict.fromkeys(held):
                self.holders.setdefault(other, []).append(me)
        self.index[service] = me
        self.stacked.append(spec.after is None)
        self.depths.append(depth)
        if depth == self.levels:
            self.levels += 1

    def _claim(self, name: str) -> None:
        if name in self._names:
            raise ValueError(
                f"duplicate name {name!r}: give each service and check its own, with name=..."
            )
        self._names.add(name)

    def _find(self, name: str, other: Service[Any]) -> int:
        if other not in self.index:
            raise ValueError(
                f"{name!r} waits for {other.name!r}, which is not listed before it: "
                f"put {other.name!r} among the services, ahead of {name!r}"
            )
        return self.index[other]

    def edges(self) -> Iterator[tuple[int, int]]:
        """Yield (earlier, later) pairs: enough to imply the whole order."""
        loose: dict[int, None] = {}  # services that nobody waits for yet
        for later, stacked in enumerate(self.stacked):
            earlier = dict.fromkeys([*self.named.get(later, ()), *(loose if stacked else ())])
            for other in earlier:
                loose.pop(other, None)
                yield other, later
            loose[later] = None

    def start_gates(self) -> "Gates":
        """Gates in which a service holds up those that wait for it."""
        return Gates(self.named_by, [True] * len(self.stacked), self.stacked, step=1)

    def stop_gates(self) -> "Gates":
        """Gates in which a service holds up those that it waited for."""
        return Gates(self.named, self.stacked, [True] * len(self.stacked), step=-1)


class Gates:
    """Who may go, in one direction through the graph.

    While a service is *held*, its `followers` may not go. If it is one of the `walls`,
    neither may any of the `walled` that lie beyond it in the direction of `step`.
    """

    def __init__(
        self,
        followers: Mapping[int, Sequence[int]],
        walls: Sequence[bool],
        walled: Sequence[bool],
        *,
        step: int,
    ) -> None:
        self._followers = followers
        self._walls = walls
        self._walled = walled
        self._step = step
        self._is_held = bytearray(len(walls))
        self._blockers = [0] * len(walls)
        self._end = len(walls) if step > 0 else -1
        self._front = self._end  # the first wall that is held
        self.held = 0

    def is_free(self, i: int) -> bool:
        return not self._blockers[i] and (
            not self._walled[i] or (i - self._front) * self._step <= 0
        )

    def hold(self, i: int) -> None:
        if self._is_held[i]:
            return
        self._is_held[i] = True
        self.held += 1
        for follower in self._followers.get(i, ()):
            self._blockers[follower] += 1
        if self._walls[i] and (i - self._front) * self._step < 0:
            self._front = i

    def release(self, i: int) -> Sequence[int]:
        """Stop holding, and return the services that this may have set free."""
        if not self._is_held[i]:
            return ()
        self._is_held[i] = False
        self.held -= 1
        freed = []
        for follower in self._followers.get(i, ()):
            self._blockers[follower] -= 1
            if not self._blockers[follower]:
                freed.append(follower)
        if i == self._front:
            while (i := i + self._step) != self._end:
                if self._walled[i]:
                    freed.append(i)
                if self._is_held[i] and self._walls[i]:
                    break
            self._front = i
        return freed
