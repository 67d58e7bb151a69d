"""Forwarding to subscribers without ever blocking."""

import weakref
from typing import Any, Generic, TypeVar

import trio

T = TypeVar("T")

#: The channels that have been given out. What they hold is news, and not work to be done.
SUBSCRIBED: "weakref.WeakSet[trio.MemoryReceiveChannel[Any]]" = weakref.WeakSet()


class _Subscription(Generic[T]):
    def __init__(self, send: trio.MemorySendChannel[T], given: trio.MemoryReceiveChannel[T]):
        self.send = send
        # A receiving end of our own, with which to drop the oldest item.
        self.receive = given.clone()
        self._given = weakref.ref(given)
        # Trio does not close a channel that is dropped. This shares the state of the one that we
        # gave out, without keeping it alive, so that we can close it then. Its clones stay open.
        self._twin = object.__new__(type(given))
        self._twin.__dict__ = given.__dict__

    def is_wanted(self) -> bool:
        if self._given() is None:
            self._twin.close()
        return self.send.statistics().open_receive_channels > 1


class Broadcast(Generic[T]):
    """Bounded channels that all get the same items. A full one loses its oldest."""

    def __init__(self, capacity: int) -> None:
        self.capacity = capacity
        self._closed = False
        self.subscriptions: list[_Subscription[T]] = []
        self._tidy_at = 0
        self.dropped = 0

    def subscribe(self) -> trio.MemoryReceiveChannel[T]:
        send, receive = trio.open_memory_channel[T](self.capacity)
        SUBSCRIBED.add(receive)
        if self._closed:
            send.close()
            return receive
        if len(self.subscriptions) >= self._tidy_at:
            self._forget_the_departed()
        self.subscriptions.append(_Subscription(send, receive))
        return receive

    def send(self, item: T) -> None:
        if self._closed:
            return
        self._forget_the_departed()
        for each in self.subscriptions:
            try:
                each.send.send_nowait(item)
            except trio.WouldBlock:
                each.receive.receive_nowait()
                each.send.send_nowait(item)
                self.dropped += 1

    def close(self) -> None:
        self._closed = True
        for each in self.subscriptions:
            each.send.close()
            each.receive.close()

    def _forget_the_departed(self) -> None:
        self.subscriptions = [each for each in self.subscriptions if each.is_wanted()]
        # Waiting until the list has doubled keeps many subscribers from costing their square.
        self._tidy_at = 2 * len(self.subscriptions) + 1
