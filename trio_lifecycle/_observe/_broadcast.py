"""Forwarding to subscribers without ever blocking."""

from typing import Generic, TypeVar

import trio

T = TypeVar("T")


class Broadcast(Generic[T]):
    def __init__(self, capacity: int) -> None:
        self._capacity = capacity
        self._closed = False
        # Each has a receiving end of our own, with which to drop the oldest item.
        self.channels: list[tuple[trio.MemorySendChannel[T], trio.MemoryReceiveChannel[T]]] = []
        self.dropped = 0

    def subscribe(self) -> trio.MemoryReceiveChannel[T]:
        send, receive = trio.open_memory_channel[T](self._capacity)
        if self._closed:
            send.close()
        else:
            self._forget_the_departed()
            self.channels.append((send, receive.clone()))
        return receive

    def send(self, item: T) -> None:
        if self._closed:
            return
        self._forget_the_departed()
        for send, receive in self.channels:
            try:
                send.send_nowait(item)
            except trio.WouldBlock:
                receive.receive_nowait()
                send.send_nowait(item)
                self.dropped += 1

    def close(self) -> None:
        self._closed = True
        for send, receive in self.channels:
            send.close()
            receive.close()

    def _forget_the_departed(self) -> None:
        self.channels = [
            (send, receive)
            for send, receive in self.channels
            if send.statistics().open_receive_channels > 1
        ]
