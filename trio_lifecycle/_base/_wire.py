"""Messages between processes: lines of JSON on a Unix socket, which may carry descriptors.

The two ends may be different releases of this library. So each message has a version, which
changes only if old readers would misread it, and readers ignore what they do not know.
"""

import array
import json
import os
import socket
from collections import deque
from collections.abc import Sequence
from math import inf
from typing import Any

import trio

VERSION = 1

Message = dict[str, Any]

_READ_SIZE = 2**16
_DESCRIPTORS_AT_ONCE = 64


class BadMessage(Exception):
    """The other end has said something that cannot be understood."""


def encode(**fields: object) -> bytes:
    return json.dumps({"version": VERSION, **fields}).encode() + b"\n"


def decode(line: bytes | bytearray) -> Message:
    try:
        message = json.loads(line)
    except (ValueError, RecursionError) as error:
        raise BadMessage(f"a message is not JSON: {error}") from None
    if not isinstance(message, dict):
        raise BadMessage("a message is not a JSON object")
    if message.get("version") != VERSION:
        raise BadMessage(
            f"one end speaks version {message.get('version')!r} of trio_lifecycle's messages, "
            f"and the other version {VERSION}: use releases that match"
        )
    return message


class Wire:
    """One end of a connection. A message's descriptors are in its field `fds`."""

    def __init__(self, sock: trio.socket.SocketType, *, limit: float = inf, fds: bool = True):
        self.socket = sock
        self._limit = limit
        self._room = socket.CMSG_SPACE(4 * _DESCRIPTORS_AT_ONCE) if fds else 0
        self._buffer = bytearray()
        self._descriptors: deque[int] = deque()
        self._sending = trio.StrictFIFOLock()

    async def send(self, fds: Sequence[int] = (), **fields: object) -> None:
        data = memoryview(encode(**fields, **({"fds": len(fds)} if fds else {})))
        rights = [(socket.SOL_SOCKET, socket.SCM_RIGHTS, array.array("i", fds))] if fds else []
        async with self._sending:
            while data:
                data, rights = data[await self.socket.sendmsg([data], rights) :], []

    async def receive(self) -> Message | None:
        """Return the next message, or None once the other end has gone."""
        searched = 0
        while (end := self._buffer.find(b"\n", searched)) == -1:
            searched = len(self._buffer)
            if searched > self._limit:
                break
            try:
                data, extras, _, _ = await self.socket.recvmsg(_READ_SIZE, self._room)
            except ConnectionError:
                return None
            for _, _, packed in extras:
                for fd in array.array("i", packed):
                    os.set_inheritable(fd, False)
                    self._descriptors.append(fd)
            if not data:
                return None
            self._buffer += data
        if end == -1 or end > self._limit:
            raise BadMessage(f"a message is longer than {self._limit:,} bytes")
        message = decode(self._buffer[:end])
        del self._buffer[: end + 1]
        sent = message["fds"] if type(message.get("fds")) is int else 0
        count = min(sent, len(self._descriptors))
        message["fds"] = [self._descriptors.popleft() for _ in range(count)]
        if count < sent:  # the system drops those for which this process has no room
            message["lost_fds"] = sent - count
        return message

    def close(self) -> None:
        while self._descriptors:
            os.close(self._descriptors.pop())
        self.socket.close()
