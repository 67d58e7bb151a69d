"""Following the `drain` loops of one run, so that nothing that they drop goes uncounted."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import suppress
from itertools import islice
from typing import Any
from weakref import WeakSet

import trio
from trio.lowlevel import Task

from .._observe._broadcast import SUBSCRIBED
from .._runtime._backlog import Backlog, Channel
from .._runtime._runtime import Runtime

_TIDY_FROM = 64
_PARTS_LOOKED_AT = 100


def backlog_of(channel: Channel, runtime: Runtime, name: str) -> Backlog | None:
    """Have the lifecycles remember a channel that `name` drains, if it can hold any work."""
    if not isinstance(channel, trio.MemoryReceiveChannel) or channel in SUBSCRIBED:
        return None
    *_, outermost = lineage = list(runtime.lineage())
    try:
        backlog = outermost.all_backlogs.of(channel)
    except trio.ClosedResourceError:  # the loop is about to raise this itself
        return None
    backlog.resume(runtime.record.path(name))
    for each in lineage:
        each.backlogs.add(backlog)
    return backlog


class Drains:
    """The loops of one run."""

    def __init__(self) -> None:
        self._backlogs: WeakSet[Backlog] = WeakSet()
        #: The tasks that have taken an item, and have not come back for the next.
        self.in_hand: set[Task] = set()
        self._tidy_at = _TIDY_FROM

    def follow(self, backlog: Backlog, values_going: Callable[[], list[object]]) -> "Loop":
        if backlog not in self._backlogs:
            self._backlogs.add(backlog)
            backlog.readers += 1
        if len(self.in_hand) >= self._tidy_at:  # a loop that ends by `break` does not tell us
            self.in_hand = {task for task in self.in_hand if _is_alive(task)}
            self._tidy_at = 2 * len(self.in_hand) + _TIDY_FROM
        self.in_hand.discard(trio.lowlevel.current_task())
        return Loop(self, backlog, values_going)

    def end(self) -> None:
        for backlog in self._backlogs:
            backlog.readers -= 1
            backlog.look()


class Loop:
    """One `async for` over a channel."""

    def __init__(
        self, drains: Drains, backlog: Backlog, values_going: Callable[[], list[object]]
    ) -> None:
        self._drains = drains
        self._backlog = backlog
        self._values_going = values_going
        self._has_heir: bool | None = None

    def asks(self) -> None:
        self._task = trio.lowlevel.current_task()
        self._drains.in_hand.discard(self._task)

    def took(self, is_stopping: bool) -> None:
        self._drains.in_hand.add(self._task)
        self._backlog.took(is_stopping)

    def ended(self, is_empty: bool) -> None:
        self._backlog.ended(is_empty)

    def has_heir(self) -> bool:
        if self._has_heir is None:
            ends = (end for value in self._values_going() for end in _channels_in(value))
            self._has_heir = not self._backlog.is_one_of(ends)
        return self._has_heir


def _is_alive(task: Task) -> bool:
    return any(True for _ in task.iter_await_frames())


def _channels_in(value: Any) -> Iterator[Channel | trio.MemorySendChannel[Any]]:
    """Yield the value, or its items or attributes, if they are ends of a channel."""
    with suppress(Exception):  # it is the user's object
        parts: Iterable[object] = value
        if not isinstance(value, tuple | list):
            parts = (
                value if isinstance(value, Mapping) else getattr(value, "__dict__", {})
            ).values()
        for part in value, *islice(parts, _PARTS_LOOKED_AT):
            if isinstance(part, trio.MemoryReceiveChannel | trio.MemorySendChannel):
                yield part
