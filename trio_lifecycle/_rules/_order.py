"""Who waits for whom, and so who may start or stop next.

A service without `after` is *stacked*: it waits for everything listed before it. That is never
spelled out as edges, whose number would be quadratic. Each node has a rank instead.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from heapq import heappop, heappush
from math import inf
from operator import attrgetter
from typing import Generic, Protocol, TypeVar

from .._data._states import Shutdown

T = TypeVar("T")


def reachable(starts: Iterable[T], neighbours: Callable[[T], Iterable[T]]) -> Iterator[T]:
    """Yield the starts and all that they lead to. Nothing is visited twice."""
    todo = list(starts)
    seen = set(todo)
    while todo:
        yield (each := todo.pop())
        further = set(neighbours(each)) - seen
        todo += further
        seen |= further


class Node:
    """A point in the order. Whatever shares a rank starts and stops side by side."""

    __slots__ = ("depth", "is_stacked", "named", "rank")

    def __init__(self, rank: int, is_stacked: bool, named: Sequence["Node"], depth: int) -> None:
        self.rank = rank
        self.is_stacked = is_stacked
        #: The nodes that it waits for by name. All have a lower rank.
        self.named = named
        #: The longest chain below it: how many turns must follow its own.
        self.depth = depth


class Order:
    """Gives out nodes, each of which may wait for those before it."""

    def __init__(self) -> None:
        self._count = 0
        self.levels = 0

    def add(self, named: Sequence[Node], is_stacked: bool) -> Node:
        depth = self.levels if is_stacked else 0
        for other in named:
            depth = max(depth, other.depth + 1)
        self._count += 1
        if depth == self.levels:
            self.levels += 1
        return Node(self._count, is_stacked, named, depth)


def waits_for(later: Node, earlier: Node) -> bool:
    """Tell whether one node waits for another, directly or not."""
    for node in reachable([later], lambda node: node.named):
        if node.rank > earlier.rank and (node.is_stacked or earlier in node.named):
            return True
    return False


def edges(nodes: Iterable[Node]) -> Iterator[tuple[Node, Node]]:
    """Yield (earlier, later) pairs: enough to imply the whole order."""
    loose: dict[Node, None] = {}  # those that nobody waits for yet
    for later in nodes:
        for earlier in dict.fromkeys([*later.named, *(loose if later.is_stacked else ())]):
            loose.pop(earlier, None)
            yield earlier, later
        loose[later] = None


class HasNode(Protocol):
    @property
    def node(self) -> Node: ...


P = TypeVar("P", bound=HasNode)

_rank = attrgetter("node.rank")


class StartGate(Generic[P]):
    """Says who may start. While a node is *closed*, nothing that waits for it may.

    Whoever is turned away is remembered, and handed back when it is worth asking again. So
    closing and opening a node cost nothing for the services that are running anyway.
    """

    def __init__(self) -> None:
        self.closed: set[int] = set()
        # A heap. A rank that has been opened stays in it until it comes to the top.
        self._closed_ranks: list[int] = []
        self._in_heap: set[int] = set()
        self._turned_away: set[P] = set()
        self._stacked: list[tuple[int, int, P]] = []  # a heap, by rank
        self._by_name: dict[int, list[P]] = {}  # by the rank that each is waiting for
        self._still_closed: dict[P, list[Node]] = {}
        self._serial = 0

    def close_all(self, nodes: Iterable[Node]) -> None:
        """Begin with these nodes closed. They must be in order."""
        self._closed_ranks = [node.rank for node in nodes]
        self.closed, self._in_heap = set(self._closed_ranks), set(self._closed_ranks)

    def close(self, node: Node) -> None:
        self.closed.add(node.rank)
        if node.rank not in self._in_heap:
            self._in_heap.add(node.rank)
            heappush(self._closed_ranks, node.rank)

    def open(self, node: Node) -> list[P]:
        """Return those who should ask again."""
        if node.rank not in self.closed:
            return []
        self.closed.remove(node.rank)
        freed = self._by_name.pop(node.rank, [])
        ranks, stacked = self._closed_ranks, self._stacked
        while ranks and ranks[0] not in self.closed:
            self._in_heap.remove(heappop(ranks))
        while stacked and (not ranks or stacked[0][0] <= ranks[0]):
            freed.append(heappop(stacked)[2])
        if freed:
            self._turned_away.difference_update(freed)
        if not ranks:  # an empty set keeps the memory that it once needed
            self.closed, self._in_heap, self._turned_away = set(), set(), set()
        return freed

    def admits(self, asker: P) -> bool:
        node = asker.node
        if asker in self._turned_away:
            return False
        if node.is_stacked:
            if not self._closed_ranks or self._closed_ranks[0] >= node.rank:
                return True
            self._serial += 1
            heappush(self._stacked, (node.rank, self._serial, asker))
        elif node.named and (blocker := self._first_blocker(asker)) is not None:
            self._by_name.setdefault(blocker.rank, []).append(asker)
        else:
            return True
        self._turned_away.add(asker)
        return False

    def _first_blocker(self, asker: P) -> Node | None:
        # Carrying on from the last look keeps a long `after` list from costing its square.
        blockers = self._still_closed.pop(asker, [])
        while blockers and blockers[-1].rank not in self.closed:
            blockers.pop()
        blockers = blockers or [node for node in asker.node.named if node.rank in self.closed]
        if not blockers:
            return None
        self._still_closed[asker] = blockers
        return blockers[-1]


class Wave(Generic[P]):
    """Some services that must stop, and the order in which they get their turns.

    A shutdown is a wave of all services. A restart is a wave of one service and its holders, so
    it waits for nothing that it has no part in.
    """

    def __init__(self, members: Iterable[P], cause: Shutdown, *, is_last: bool) -> None:
        self.cause = cause
        #: Whether these are their last turns.
        self.is_last = is_last
        self.is_open = False
        self._unreached = sorted(members, key=_rank)  # the last one is the next
        #: Those who have yet to pass their turn on.
        self.left = set(self._unreached)
        self._stacked = [each for each in self._unreached if each.node.is_stacked]
        self._floor = inf  # no rank below this is free, since a stacked member waits for it
        self._named: dict[int, int] = {}  # for each rank, how many members wait for it by name
        self._blocked: dict[int, list[P]] = {}
        for member in self._unreached:
            if not member.node.is_stacked:
                for node in member.node.named:
                    self._named[node.rank] = self._named.get(node.rank, 0) + 1

    def open(self) -> list[P]:
        """Let the turns begin. Return those whose turn has come."""
        self.is_open = True
        return self._lower_the_floor()

    def cut_off(self) -> list[P]:
        """Give up on the order. Return those who are left, in the order of their turns."""
        self.is_open, self._floor = True, inf
        self._stacked, self._unreached, self._blocked = [], [], {}
        return sorted(self.left, key=_rank, reverse=True)

    def is_free(self, member: P) -> bool:
        rank = member.node.rank
        return rank >= self._floor and member in self.left and rank not in self._named

    def release(self, member: P) -> list[P]:
        """Note that a member has passed its turn on. Return those whose turn has now come."""
        self.left.remove(member)
        if member.node.is_stacked:
            return self._lower_the_floor() if self._stacked else []
        freed: list[P] = []
        for node in member.node.named:
            self._named[node.rank] -= 1
            if not self._named[node.rank]:
                del self._named[node.rank]
                freed += self._blocked.pop(node.rank, ())
        return freed

    def _lower_the_floor(self) -> list[P]:
        stacked, unreached = self._stacked, self._unreached
        while stacked and stacked[-1] not in self.left:
            stacked.pop()
        self._floor = floor = stacked[-1].node.rank if stacked else 0
        freed = []
        while unreached and (rank := unreached[-1].node.rank) >= floor:
            if rank in self._named:
                self._blocked.setdefault(rank, []).append(unreached.pop())
            else:
                freed.append(unreached.pop())
        return freed
