"""A server's listening sockets, which outlive its runs so that clients wait and are not refused."""

import socket
from collections.abc import Awaitable, Callable, Hashable, Iterable

import trio

from ..._core._inside import Inside
from ._address import Address
from ._sources import Lease, obtain


class Listeners:
    """The sockets of one service. They are closed when the last `Claim` on them is."""

    def __init__(self, leases: list[Lease]) -> None:
        self.leases = leases
        self.claims: list[Claim] = []
        #: Only one run may wait for clients at a time. The next one cancels its scope.
        self.accepting = trio.Lock()
        self.acceptor = trio.CancelScope()

    @property
    def is_whole(self) -> bool:
        """Whether none has broken, or been closed by the program."""
        return all(lease.socket.fileno() != -1 for lease in self.leases)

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


class Claim:
    """One runner's share in some listeners. In a reload, the old and the new each have one."""

    def __init__(self, inside: Inside, key: Hashable, listeners: Listeners) -> None:
        self.inside = inside
        self.listeners = listeners
        self._key = key
        self._is_left_over = False
        listeners.claims.append(self)
        inside.shared[key] = listeners
        inside.kept = self

    @classmethod
    async def make(
        cls, inside: Inside, wanted: Hashable, open: Callable[[], Awaitable[Listeners]]
    ) -> "Claim":
        """Take the sockets that another run of this service has for `wanted`, or `open` them."""
        if isinstance(kept := inside.kept, cls):
            if kept.listeners.is_whole:
                return kept
            kept._give_up()
        key = inside.name, wanted
        found: Listeners | None = inside.shared.get(key)
        # Two servers in two subtrees may have the same name and both ask for port 0.
        is_free = found is not None and all(claim._is_left_over for claim in found.claims)
        if found is not None and found.is_whole and (inside.is_on_trial or is_free):
            return cls(inside, key, found)
        return cls(inside, key, await open())

    @property
    def is_last(self) -> bool:
        """Whether no other run will take the clients in the backlog."""
        others = (claim for claim in self.listeners.claims if claim is not self)
        has_heir = any(claim.inside.is_in_service and not claim._is_left_over for claim in others)
        return self.inside.is_last_run and not has_heir

    def close(self) -> str | None:
        self._is_left_over = True
        return None if self.inside.leave_with_host(self) else self._give_up()

    def _give_up(self) -> str | None:
        if self not in self.listeners.claims:
            return None
        self.listeners.claims.remove(self)
        if self.listeners.claims:
            return None
        if self.inside.shared.get(self._key) is self.listeners:
            del self.inside.shared[self._key]
        return self.listeners.close()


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
