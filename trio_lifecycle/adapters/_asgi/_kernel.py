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
        poll = select.poll()
        poll.register(sock.fileno(), select.POLLRDHUP)
        return bool(poll.poll(0))

    def _count(sock: SocketType, request: int) -> int:
        return int.from_bytes(fcntl.ioctl(sock.fileno(), request, bytes(4)), sys.byteorder)

else:  # pragma: no cover

    def unread(sock: SocketType) -> int:
        return 0

    undelivered = unread

    def has_hung_up(sock: SocketType) -> bool:
        return False
