"""Forwarding a lifecycle's news to its subscribers, and to the deep ones of those around it."""

from dataclasses import replace
from typing import Generic, TypeVar

import trio

from .._data._statistics import Event, Failure
from ._broadcast import Broadcast

T = TypeVar("T", Event, Failure)

# Subtrees come later than the subscription, so their size is not known.
_ROOM_FOR_SUBTREES = 4096


class Feed(Generic[T]):
    """The events, or the errors, of one lifecycle."""

    def __init__(self, capacity: int) -> None:
        self.own: Broadcast[T] = Broadcast(capacity)
        self.deep: Broadcast[T] = Broadcast(capacity + _ROOM_FOR_SUBTREES)
        #: While this is false, an item is not worth making.
        self.may_be_heard = False
        self._outer: Feed[T] | None = None
        self._host = ""

    @property
    def dropped(self) -> int:
        return self.own.dropped + self.deep.dropped

    def nest_in(self, outer: "Feed[T]", host: str) -> None:
        self._outer, self._host, self.may_be_heard = outer, host, True

    def subscribe(self, *, deep: bool) -> trio.MemoryReceiveChannel[T]:
        self.may_be_heard = True
        return (self.deep if deep else self.own).subscribe()

    def send(self, item: T) -> None:
        if self.own.subscriptions:
            self.own.send(item)
        if self.deep.subscriptions:
            self.deep.send(item)
        feed, name = self, item.service
        while feed._outer is not None:
            name = feed._host if name is None else f"{feed._host}/{name}"
            feed = feed._outer
            if feed.deep.subscriptions:
                feed.deep.send(replace(item, service=name))

    def close(self) -> None:
        self.own.close()
        self.deep.close()
