"""Handing a child's output to a function, line by line."""

import codecs
from collections import deque
from collections.abc import Awaitable, Callable

from ._process_pipe import Pipe

# A longer line comes in pieces, so that a child that never ends one cannot use up our memory.
_LONGEST = 2**24


class Lines:
    def __init__(self, pipe: Pipe) -> None:
        self.pipe = pipe
        self._decoder = codecs.getincrementaldecoder("utf-8")("backslashreplace")
        # A line stays here until its call is over, so that one that is cancelled is counted.
        self._whole: deque[str] = deque()
        self._parts: list[str] = []
        self._length = 0

    async def hand_to(self, call: Callable[[str], Awaitable[None]]) -> None:
        has_ended = False
        while not has_ended:
            chunk = await self.pipe.receive_some()
            has_ended = not chunk
            self._split(self._decoder.decode(chunk, final=has_ended))
            if has_ended and self._length:
                self._end_line()
            while self._whole:
                await call(self._whole[0])
                self._whole.popleft()

    def count_left(self) -> int:
        held = self.pipe.held
        has_unended = not held.endswith(b"\n") if held else self._length > 0
        return len(self._whole) + held.count(b"\n") + has_unended

    def _split(self, text: str) -> None:
        *ends, rest = text.split("\n")
        for end in ends:
            self._parts.append(end)
            self._end_line()
        self._parts.append(rest)
        self._length += len(rest)
        if self._length > _LONGEST + 1:  # the one more may be the first half of a CRLF
            line = "".join(self._parts)
            self._whole.append(line[:_LONGEST])
            self._parts, self._length = [line[_LONGEST:]], len(line) - _LONGEST

    def _end_line(self) -> None:
        self._whole.append("".join(self._parts).removesuffix("\r"))
        self._parts, self._length = [], 0
