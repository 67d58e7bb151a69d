"""Where a server wants to listen, in the form in which a worker tells its master."""

import socket
from dataclasses import KW_ONLY, dataclass


@dataclass(frozen=True)
class Address:
    """One socket to listen on: a numeric ``host`` and a ``port``, or a ``path``, or an ``fd``."""

    #: As the user wrote it, for messages.
    label: str
    host: str | None = None
    port: int = 0
    _: KW_ONLY
    #: The file of a Unix socket, or an abstract name, which begins with a zero byte.
    path: str | None = None
    #: An inherited descriptor.
    fd: int | None = None
    datagram: bool = False
    #: Whether its clients speak TLS. That is for the server to know, and no matter for the socket.
    tls: bool = False
    backlog: int = 0xFFFF
    #: An IPv6 socket that leaves IPv4 to another, and is skipped if the host has no IPv6.
    v6_only: bool = False
    reuse_port: bool = False
    #: A ``path`` that only its owner may open.
    is_private: bool = False
    #: The mask with which the file is made.
    umask: int | None = None
    #: The file's owner, if ``group`` is given too.
    user: int | None = None
    group: int | None = None

    @property
    def type(self) -> int:
        """``SOCK_STREAM`` or ``SOCK_DGRAM``."""
        return socket.SOCK_DGRAM if self.datagram else socket.SOCK_STREAM
