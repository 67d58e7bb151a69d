"""What Linux can tell about a connection. Elsewhere, each answer is that there is no news."""

import select
import sys

from trio.socket import SocketType

if sys.platform == "linux":
    import fcntl
    import termios

    def unread(sock: SocketType) -> int:
        return _count(sock, termios.FIONREAD)

    def undelivered(sock: SocketType) -> int:
        return _count(sock, termios.TIOCOUTQ)

    def has_hung_up(sock: SocketType) -> bool:
        return _poll(sock, select.POLLRDHUP)

    def is_full(sock: SocketType) -> bool:
        return not _poll(sock, select.POLLOUT)

    def _poll(sock: SocketType, event: int) -> bool:
        poll = select.poll()
        poll.register(sock.fileno(), event)
        return bool(poll.poll(0))

    def _count(sock: SocketType, request: int) -> int:
        return int.from_bytes(fcntl.ioctl(sock.fileno(), request, bytes(4)), sys.byteorder)

else:  # pragma: no cover

    def unread(sock: SocketType) -> int:
        return 0

    undelivered = unread

    def has_hung_up(sock: SocketType) -> bool:
        return False

    is_full = has_hung_up
