"""Forwarding to subscribers without ever blocking."""

import weakref
from typing import Any, Generic, TypeVar

import trio

T = TypeVar("T")

#: The channels that have been given out. What they hold is news, and not work to be done.
SUBSCRIBED: "weakref.WeakSet[trio.MemoryReceiveChannel[Any]]" = weakref.WeakSet()


# Of the subscriptions that may have been dropped, this many are kept until they are full.
_MAX_IN_DOUBT = 100


class _Subscription(Generic[T]):
    def __init__(self, send: trio.MemorySendChannel[T], given: trio.MemoryReceiveChannel[T]):
        self.send = send
        # A receiving end of our own, with which to drop the oldest item.
        self.receive = given.clone()
        self._given = weakref.ref(given)

    @property
    def is_in_doubt(self) -> bool:
        """Whether the one other open end may be the one that we gave out, which is gone.

        Trio does not close a channel that is dropped, so it may as well be a clone of that one.
        """
        return self._given() is None and self.send.statistics().open_receive_channels == 2

    @property
    def is_wanted(self) -> bool:
        now = self.send.statistics()
        is_full = now.current_buffer_used == now.max_buffer_size
        return now.open_receive_channels > 1 and not (is_full and self.is_in_doubt)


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
        departed = {each for each in self.subscriptions if not each.is_wanted}
        departed.update([each for each in self.subscriptions if each.is_in_doubt][:-_MAX_IN_DOUBT])
        for each in departed:
            each.send.close()
        self.subscriptions = [each for each in self.subscriptions if each not in departed]
        # Waiting until the list has doubled keeps many subscribers from costing their square.
        self._tidy_at = 2 * len(self.subscriptions) + 1
