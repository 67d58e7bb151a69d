"""Walking a graph that may have circles, and may be too deep for recursion."""

from collections.abc import Callable, Iterable, Iterator
from typing import TypeVar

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
