"""A server's listening sockets, which outlive its runs so that clients wait and are not refused."""

import socket
from collections.abc import Awaitable, Callable, Iterable

import trio

from ..._core._inside import Inside
from ._address import Address
from ._sources import Lease, obtain


class Listeners:
    """The sockets of one service. The lifecycle closes them once it will have no further run."""

    def __init__(self, leases: list[Lease]) -> None:
        self.leases = leases

    @classmethod
    async def of(cls, inside: Inside, open: Callable[[], Awaitable["Listeners"]]) -> "Listeners":
        """Return those that an earlier run has left, or else `open` them."""
        kept = inside.kept
        if isinstance(kept, cls):
            if all(lease.socket.fileno() != -1 for lease in kept.leases):
                return kept
            kept.close()  # one has broken, or the program has closed it
        inside.kept = listeners = await open()
        return listeners

    @classmethod
    async def open(cls, addresses: Iterable[Address]) -> "Listeners":
        listeners = cls([])
        try:
            for address in addresses:
                listeners.leases += await obtain(address, listeners.leases)
        except BaseException:
            listeners.close()
            raise
        return listeners

    def close(self) -> str | None:
        """Close them all. Tell if that hung up on clients who were waiting."""
        dropped = 0
        for lease in self.leases:
            if lease.socket.fileno() != -1 and lease.inherited_from is None:
                dropped += 0 if lease.address.datagram else _empty_backlog(lease)
            lease.close()
        return f"clients left waiting to be accepted: {dropped}" if dropped else None


def _empty_backlog(lease: Lease) -> int:
    """Hang up on the clients in the backlog, and count those who had not left by themselves."""
    dropped = 0
    for _ in range(lease.address.backlog + 1):
        try:
            client, _ = lease.socket.accept()
        except BlockingIOError:
            break
        except OSError:  # with no descriptor to look with, we can only tell if anyone is there
            return dropped + trio.socket.from_stdlib_socket(lease.socket).is_readable()
        with client:
            dropped += _is_still_there(client)
    return dropped


def _is_still_there(client: socket.socket) -> bool:
    if client.getsockopt(socket.SOL_SOCKET, socket.SO_ERROR):  # what it sent would hide a reset
        return False
    client.setblocking(False)
    try:
        return bool(client.recv(1, socket.MSG_PEEK))
    except OSError as error:
        return isinstance(error, BlockingIOError)
