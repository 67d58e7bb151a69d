"""The sockets that systemd passes to a program that it has activated."""

import os
import socket
from contextlib import suppress
from functools import cache

from ... import Address

_FIRST_DESCRIPTOR = 3
_ANY_HOST = ("0.0.0.0", "::")


@cache
def activated() -> range:
    """Return systemd's descriptors. From the first call on, no child inherits them."""
    count = os.environ.get("LISTEN_FDS", "")
    if os.environ.get("LISTEN_PID") != str(os.getpid()) or not count.isdecimal():
        return range(0)
    descriptors = range(_FIRST_DESCRIPTOR, _FIRST_DESCRIPTOR + int(count))
    for fd in descriptors:
        with suppress(OSError):  # the program may have closed it
            os.set_inheritable(fd, False)
    return descriptors


def activated_for(address: Address) -> list[int]:
    """Return the descriptors bound to `address`, or else those that it overlaps.

    `ListenStream=8000` is one socket for every host, so it must serve `0.0.0.0:8000` too.
    """
    exact, overlapping = [], []
    for fd in activated():
        try:
            sock = socket.socket(fileno=fd)
        except OSError:  # systemd can pass other things than sockets
            continue
        try:
            if sock.type != address.type:
                continue
            name = sock.getsockname()
            if not isinstance(name, tuple):
                if address.path is not None and _same_path(os.fsdecode(name), address.path):
                    exact.append(fd)
            elif address.host is not None and name[1] == address.port:
                if name[0] == address.host:
                    exact.append(fd)
                elif _overlaps(sock, name[0], address.host):
                    overlapping.append(fd)
        finally:
            sock.detach()
    return exact or overlapping


def _same_path(one: str, other: str) -> bool:
    if "\0" in one + other:
        return one == other
    return os.path.realpath(one) == os.path.realpath(other)


def _overlaps(sock: socket.socket, bound: str, wanted: str) -> bool:
    if wanted == "::" or (":" in bound) == (":" in wanted):
        return bound in _ANY_HOST or wanted in _ANY_HOST
    return bound == "::" and not sock.getsockopt(socket.IPPROTO_IPV6, socket.IPV6_V6ONLY)
