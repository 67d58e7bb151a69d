"""What the master keeps for all its workers: listening sockets, control sockets, and polls."""

import json
import os
from collections.abc import Awaitable, Callable, Collection
from contextlib import suppress
from dataclasses import dataclass, field, fields
from typing import Any

import trio

from ... import Address, Group, Service
from ..._base._traffic import Traffic
from ..._base._wire import Message
from ...adapters._listen import Endpoint
from ...adapters._listen._sources import obtain


@dataclass
class _Item:
    close: Callable[[], Awaitable[object]]
    endpoints: list[Endpoint] = field(default_factory=list)
    users: set[object] = field(default_factory=set)


class Shared:
    """Opens each thing once, and keeps it while any user has it.

    A user is a worker, or stands for one that is to come.
    """

    #: The group in which the control sockets run.
    controls: Group

    def __init__(self, make_control: Callable[[str, str], Service[Any]]) -> None:
        self._make_control = make_control
        self._items: dict[str, _Item] = {}
        self._lock = trio.Lock()
        #: The polls of `/readyz` that any worker has had, those of earlier sets included.
        self.traffic = Traffic()
        #: After SIGTERM to the master, how long a worker must have had no request before it stops.
        self.silence_needed = 0.0

    async def lend(self, users: Collection[object], request: Message) -> tuple[str, list[int]]:
        """Return the key of what was asked for, and its descriptors."""
        async with self._lock:
            with trio.CancelScope(shield=True):
                if "control" in request:
                    key = json.dumps(request["control"])
                    item = self._items.get(key) or await self._open_control(key, request)
                else:
                    known = {each.name for each in fields(Address)}
                    address = Address(**{k: v for k, v in request["address"].items() if k in known})
                    key = _key(address, request["asker"])
                    item = self._items.get(key) or await self._listen(address, users)
            self._items[key] = item
            item.users.update(users)
            return key, [endpoint.socket.fileno() for endpoint in item.endpoints]

    def hand_over(self, user: object, heir: object) -> None:
        for item in self._items.values():
            if user in item.users:
                item.users.remove(user)
                item.users.add(heir)

    async def take_back(self, *users: object, only: str | None = None) -> None:
        """Close what nobody else uses, of all that these have, or of the one with this key."""
        with trio.CancelScope(shield=True):
            async with self._lock:
                for key, item in list(self._items.items()):
                    if only in (None, key):
                        item.users.difference_update(users)
                    if not item.users:
                        del self._items[key]
                        await item.close()

    async def _listen(self, address: Address, users: Collection[object]) -> _Item:
        theirs = (item for item in self._items.values() if not item.users.isdisjoint(users))
        held = [endpoint for item in theirs for endpoint in item.endpoints]
        endpoints = await obtain(address, held, "")

        async def close() -> None:
            for endpoint in endpoints:
                endpoint.close()

        return _Item(close, endpoints)

    async def _open_control(self, key: str, request: Message) -> _Item:
        path: str = request["control"]
        # A socket's path has a limit, which a relative one is less likely to reach.
        label: str = request.get("label", path)
        with suppress(FileNotFoundError):  # our working directory was that of an old release
            path = label if os.path.abspath(label) == path else path
        await self.controls.add(self._make_control(path, key))

        async def close() -> None:
            try:
                await self.controls.remove(key)
            except RuntimeError:  # the master is stopping, and it must answer until the end
                return

        return _Item(close)


def _key(address: Address, asker: str) -> str:
    """Port 0 is one port for each server that asks for it. Any other address is its own key."""
    is_any_port = address.host is not None and address.port == 0
    where = [address.host, address.port, address.path, address.fd, address.datagram]
    return json.dumps([*where, asker if is_any_port else None])
