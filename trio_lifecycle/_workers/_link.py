"""The messages between a worker and its master, which neither ever has to wait to send."""

import os
from collections.abc import Sequence
from contextlib import suppress
from math import inf
from typing import Any

import trio

from .._base._wire import Message, Wire


class Link:
    """Sends messages in order, and matches answers to the questions that they are for."""

    def __init__(self) -> None:
        self._outbox, self._unsent = trio.open_memory_channel[Message | trio.Event](inf)
        self._count = 0
        self._waiting: dict[int, trio.MemorySendChannel[Message]] = {}
        self._is_closed = False

    def tell(self, fds: Sequence[int] = (), **fields: Any) -> None:
        if not self._is_closed:
            self._outbox.send_nowait({"fds": fds, **fields})

    async def flush(self) -> None:
        """Wait until all that was told has been sent, or never can be."""
        self._outbox.send_nowait(sent := trio.Event())
        await sent.wait()

    async def ask(self, **fields: Any) -> Message | None:
        """Return the answer, or None if the other end has gone."""
        if self._is_closed:
            await trio.lowlevel.checkpoint()
            return None
        self._count += 1
        number = self._count
        self._waiting[number], answers = trio.open_memory_channel[Message](1)
        self.tell(id=number, **fields)
        try:
            return await answers.receive()
        except trio.EndOfChannel:
            return None
        finally:
            del self._waiting[number]

    async def write(self, wire: Wire) -> None:
        """Send what is told, for ever."""
        async for item in self._unsent:
            if isinstance(item, trio.Event):
                item.set()
            else:
                with suppress(OSError):  # `receive` is what notices that the other end has gone
                    await wire.send(**item)

    async def receive(self, wire: Wire) -> Message | None:
        """Return the next message that is not an answer, or None once the other end has gone."""
        while (message := await wire.receive()) is not None and message.get("type") == "answer":
            if (waiting := self._waiting.get(message.get("id", 0))) is not None:
                waiting.send_nowait(message)
            else:
                for fd in message["fds"]:
                    os.close(fd)
        return message

    def close(self) -> None:
        """Give up on all answers."""
        self._is_closed = True
        for waiting in self._waiting.values():
            waiting.close()
