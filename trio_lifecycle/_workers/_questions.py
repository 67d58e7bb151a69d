"""Questions and their answers, on the link between a worker and its master."""

import os
from typing import Any

import trio

from .._base._wire import Message, Wire


class Questions:
    """Sends messages that want an answer, and matches the answers to them."""

    def __init__(self, wire: Wire) -> None:
        self._wire = wire
        self._count = 0
        self._waiting: dict[int, trio.MemorySendChannel[Message]] = {}
        self._is_closed = False

    async def ask(self, **fields: Any) -> Message | None:
        """Return the answer, or None if the other end has gone."""
        self._count += 1
        number = self._count
        self._waiting[number], answers = trio.open_memory_channel[Message](1)
        try:
            if not self._is_closed:
                await self._wire.send(id=number, **fields)
                return await answers.receive()
        except (OSError, trio.EndOfChannel, trio.ClosedResourceError):
            pass
        finally:
            del self._waiting[number]
        return None

    def take_answer(self, message: Message) -> None:
        if (waiting := self._waiting.get(message.get("id", 0))) is not None:
            waiting.send_nowait(message)
        else:
            for fd in message["fds"]:
                os.close(fd)

    def close(self) -> None:
        self._is_closed = True
        for waiting in self._waiting.values():
            waiting.close()
