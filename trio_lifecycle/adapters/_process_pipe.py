"""Our end of a pipe that a child process writes to."""

import os
from math import inf

import trio

_CHUNK = 2**16
# A child that is stopping may get this far ahead of its reader, so that it can finish in time.
_ROOM_AT_A_STOP = 2**24
# No pipe holds more than this many chunks, unless the system's limit has been raised.
_LAST_CHUNKS = 16


class Pipe(trio.abc.ReceiveStream):
    """Stands between the child and its reader, and so knows what was never read."""

    def __init__(self, name: str, fd: int) -> None:
        os.set_blocking(fd, False)
        self.name = name
        self.fd = fd
        #: What the child has written, and the reader has yet to take.
        self.held = bytearray()
        #: How many bytes were thrown away, since nobody was reading.
        self.dropped = 0
        #: When the reader last took something, or else when the pipe was ended.
        self.moved_at = -inf
        self._room = _CHUNK
        self._patience = inf
        self._is_dropping = self._is_closed = self._has_ended = False
        self._changed = trio.Event()
        self._filling = trio.CancelScope()

    # For the reader

    async def receive_some(self, max_bytes: int | None = None) -> bytes:
        if max_bytes is not None and max_bytes < 1:
            raise ValueError(f"max_bytes must be at least 1, not {max_bytes}")
        await trio.lowlevel.checkpoint()
        while not (self.held or self._has_ended or self._is_closed):
            await self._changed.wait()
        if self._is_closed:
            raise trio.ClosedResourceError(f"the child's {self.name} has been closed")
        chunk = bytes(self.held[: max_bytes or _CHUNK])
        del self.held[: len(chunk)]
        self.moved_at = trio.current_time()
        self._wake()
        return chunk

    async def aclose(self) -> None:
        self._is_closed = self._is_dropping = True
        self.dropped += len(self.held)
        self.held.clear()
        self._wake()
        await trio.lowlevel.checkpoint()

    # For the service

    async def fill(self) -> None:
        """Take what the child writes, as fast as there is room for it, until the end."""
        with self._filling:
            while not self._has_ended:
                if len(self.held) < self._room or self._is_dropping:
                    await trio.lowlevel.wait_readable(self.fd)
                    self._take()
                    continue
                with trio.move_on_after(self._patience) as waiting:
                    await self._changed.wait()
                self._is_dropping |= waiting.cancelled_caught

    def make_room(self, patience: float) -> None:
        """Let the child run ahead, and give up on a reader that then holds it up for this long."""
        self._room, self._patience = _ROOM_AT_A_STOP, patience
        self._wake()

    def end(self) -> None:
        """Take the last of it. A daemon that has left the group could keep it open for ever."""
        for _ in range(_LAST_CHUNKS):
            self._take()
        self._has_ended, self.moved_at = True, trio.current_time()
        self._filling.cancel()
        self._wake()

    def _take(self) -> None:
        if self._has_ended:
            return
        try:
            chunk = os.read(self.fd, _CHUNK)
        except BlockingIOError:
            return
        if self._is_dropping:
            self.dropped += len(chunk)
        else:
            self.held += chunk
        self._has_ended = not chunk
        self._wake()

    def _wake(self) -> None:
        self._changed.set()
        self._changed = trio.Event()
