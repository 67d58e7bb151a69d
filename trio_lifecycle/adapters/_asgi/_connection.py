"""One client's TCP connection: reading, writing, waiting for it, and closing without loss."""

import ssl
from collections.abc import Awaitable, Callable, Iterator
from contextlib import suppress
from math import inf

import trio

from .._listen import STALLED, UNSENT, Wait, _kernel
from ._app_run import CUT_OFF, AppRun
from ._hypercorn import Session
from ._tasks import Tasks

_READ_SIZE = 2**16
# A long answer is written in parts, so that its progress shows.
_WRITE_SIZE = 2**18
# A client that trickles bytes, but has no request in hand, gets this many lingers at most.
_LINGERS_AT_MOST = 4
_LAST_READ = 0.1
_GONE = (trio.BrokenResourceError, trio.ClosedResourceError)


class _Silent(trio.BrokenResourceError):
    """The client has been silent for too long."""


class _TimedStream(trio.abc.Stream):
    """Puts the wait for a client beneath TLS, since a cancelled handshake cannot be resumed."""

    def __init__(self, stream: trio.SocketStream, receive: Callable[[], Awaitable[bytes]]) -> None:
        self._stream, self._receive = stream, receive

    async def receive_some(self, max_bytes: int | None = None) -> bytes:
        return await self._receive()

    async def send_all(self, data: bytes | bytearray | memoryview) -> None:
        await self._stream.send_all(data)

    async def wait_send_all_might_not_block(self) -> None:
        await self._stream.wait_send_all_might_not_block()

    async def aclose(self) -> None:
        await self._stream.aclose()


class HttpConnection:
    """Carries bytes between a socket and the `Session` that speaks HTTP on it."""

    def __init__(
        self, app_run: AppRun, sock: trio.socket.SocketType, tls: ssl.SSLContext | None
    ) -> None:
        self._app_run = app_run
        self._clock = app_run.server.clock
        self._socket = sock
        self._tls = tls
        self._tasks = Tasks(app_run)
        self._session: Session | None = None
        self._write_lock = trio.StrictFIFOLock()
        self._unwritten: list[bytes] = []
        self._talking = trio.CancelScope()
        self._waiting = trio.CancelScope()  # around each wait for the client
        self._opened_at = self._ready_at = self._heard_at = self._clock.now()
        self._quiet_since: float | None = self._opened_at
        self._leaving_since = inf
        self._last_read_for: float | None = None
        self._is_closing = False
        self._writes_done = 0
        self._received = self._frames_heard = self._fragments = 0

    # What the server asks

    @property
    def idle_since(self) -> float | None:
        # A probe is answered at once, so one whose client stalls must make room like an idle one.
        if self._app_run.server.for_probes and self._is_stalled():
            return self._heard_at
        return None if self._has_unread_request() else self._quiet_since

    def waits(self) -> Iterator[Wait]:
        if self._session is None or self._socket.fileno() == -1:
            return
        if self._write_lock.locked() or self._is_awaiting_delivery():
            moved = _kernel.delivered_and_received(self._socket), _kernel.undelivered(self._socket)
            yield Wait(self, STALLED, (self._writes_done, moved), self.drop)
            # The reader may be held up behind the write, and so cannot hear of other progress.
            if self._socket.fileno() == -1 or _kernel.is_full(self._socket):
                return
        if waits := list(self._session.waits()):
            # On a slow link, bytes move for a long time before a frame or a TLS record is whole.
            _, received = _kernel.delivered_and_received(self._socket)
            if received != self._received and self._session.frames_heard == self._frames_heard:
                self._fragments += 1
            self._received, self._frames_heard = received, self._session.frames_heard
            on_the_wire = {UNSENT: self._fragments, STALLED: _kernel.undelivered(self._socket)}
            for wait in waits:
                yield wait._replace(progress=(wait.progress, on_the_wire[wait.kind]))

    async def run(self) -> None:
        async with trio.open_nursery() as self._tasks.nursery:
            try:
                await self._serve()
            finally:
                self._tasks.end()

    def drain(self) -> None:
        self.leave()
        self._tasks.drain()

    def hang_up(self) -> None:
        if self._socket.fileno() == -1:
            return
        if self._app_run.server.draining.is_set() or self._app_run.server.token.cancelled:
            losses = self._app_run.server.losses
            # What was sent to a client after it had left stays undelivered, and is no loss.
            is_owed = self._is_awaiting_delivery() and not self.has_hung_up()
            if self._write_lock.locked() or is_owed:
                losses[STALLED] += 1
            elif self._has_unread_request():
                losses[CUT_OFF] += 1
        self._socket.close()
        self._talking.cancel()

    # What the session asks

    async def write(self, data: bytes) -> None:
        self._unwritten.append(data)
        # A write that is cancelled half way would corrupt the stream. `hang_up` can end it.
        with trio.CancelScope(shield=True):
            async with self._write_lock:
                # Whoever gets the lock also writes for those who wait behind it.
                pieces, self._unwritten = self._unwritten, []
                try:
                    whole = memoryview(b"".join(pieces))
                    for start in range(0, len(whole), _WRITE_SIZE):
                        await self._stream.send_all(whole[start : start + _WRITE_SIZE])
                        self._writes_done += 1
                except _GONE:
                    self.close()

    def close(self) -> None:
        """Take no more requests, and close once the client has what was written."""
        self._is_closing = True
        self._talking.cancel()

    def drop(self) -> None:
        """Give up a client that has stalled."""
        for exchange in self._tasks.exchanges:
            exchange.drop()
        _kernel.reset(self._socket)
        self.close()

    def leave(self) -> None:
        """End the connection at the first moment when that is safe."""
        self._leaving_since = min(self._leaving_since, self._clock.now())
        self.refresh()

    @property
    def takes_streams(self) -> bool:
        since = max(self._leaving_since, self._ready_at)
        return self._clock.now() < since + self._app_run.server.linger

    def refresh(self) -> None:
        """Take note that work may have begun or ended."""
        if self._session is not None:
            if not self._session.is_idle:
                self._quiet_since = None
            elif self._quiet_since is None:
                self._quiet_since = self._clock.now()
                if self._leaving_since < inf:
                    self._session.confirm_delivery()
        self._waiting.deadline = self._clock.to_trio(self._deadline())

    def has_hung_up(self) -> bool:
        """Tell whether the client has closed its end, without reading what it sent before."""
        return _kernel.has_hung_up(self._socket)

    # Talking

    async def _serve(self) -> None:
        half_closed = silent = False
        try:
            with self._talking:
                if (session := await self._shake_hands()) is None:
                    self._socket.close()
                    return
                await session.start()
                while data := await self._receive():
                    self._heard_at = self._clock.now()
                    await session.receive(data)
                silent = data is None
                half_closed = not silent
                await session.finish(client_has_left=half_closed)
        except* _GONE:
            pass
        except* Exception as errors:
            self._app_run.server.complaints.about_client(errors)
        self._is_closing = True
        if self._session is not None:
            await self._session.close()
        self._tasks.end()
        # An HTTP/1 client that has sent all it has may still be waiting for its answer.
        if not ((half_closed or silent) and self._tasks.exchanges and self._quiet_since is None):
            await self._close_gently(was_silent=silent)

    async def _shake_hands(self) -> Session | None:
        self._stream: trio.abc.Stream
        alpn = None
        try:
            self._stream = self._plain = trio.SocketStream(self._socket)
            ends = self._socket.getpeername(), self._socket.getsockname()
        except OSError:  # it has left already
            return None
        if self._tls is not None:
            timed = _TimedStream(self._plain, self._receive_from_socket)
            self._stream = secure = trio.SSLStream(
                timed, self._tls, server_side=True, https_compatible=True
            )
            try:
                with trio.fail_after(self._app_run.config.ssl_handshake_timeout):
                    await secure.do_handshake()
            except (_Silent, trio.TooSlowError):
                return None
            alpn = secure.selected_alpn_protocol()
            self._quiet_since = self._ready_at = self._heard_at = self._clock.now()
        client, server = (end[:2] if isinstance(end, tuple) else None for end in ends)
        self._session = Session(self, self._tasks, client, server, self._tls is not None, alpn)
        return self._session

    async def _receive(self) -> bytes | None:
        """Return the next bytes, or None if the client has been silent for too long."""
        try:
            if self._tls is None:
                return await self._receive_from_socket()
            return bytes(await self._stream.receive_some(_READ_SIZE))
        except _Silent:
            return None

    async def _receive_from_socket(self) -> bytes:
        while not self._clock.has_reached(deadline := self._deadline()):
            with trio.CancelScope(deadline=self._clock.to_trio(deadline)) as self._waiting:
                return await self._plain.receive_some(_READ_SIZE)
        await trio.lowlevel.checkpoint()
        # It may be we who were slow. A client that trickles gets this favour only once.
        if self._last_read_for != self._quiet_since and self._socket.is_readable():
            self._last_read_for = self._quiet_since
            return await self._plain.receive_some(_READ_SIZE)
        raise _Silent

    def _deadline(self) -> float:
        config, linger = self._app_run.config, self._app_run.server.linger
        if self._session is None:
            leaves_at = max(self._opened_at, self._leaving_since) + 2 * linger
            return min(self._opened_at + config.ssl_handshake_timeout, leaves_at)
        deadline = self._heard_at + (config.read_timeout or inf)
        if self._quiet_since is None:
            return deadline
        if self._session.can_say_goodbye:
            return -inf
        since = max(self._quiet_since, self._leaving_since)
        leaves_at = min(max(since, self._heard_at) + linger, since + _LINGERS_AT_MOST * linger)
        return min(deadline, self._quiet_since + config.keep_alive_timeout, leaves_at)

    # Closing

    async def _close_gently(self, *, was_silent: bool) -> None:
        """Let the client finish sending before we close.

        Bytes that reach a closed socket bring a reset, which destroys what it has yet to read.
        """
        now = self._clock.now()
        linger = self._app_run.server.linger
        self._quiet_since = now
        give_up_at = now + _LINGERS_AT_MOST * linger
        quiet_at = (self._heard_at if was_silent else now) + linger
        with self._socket, suppress(OSError, *_GONE):
            self._socket.shutdown(trio.socket.SHUT_WR)
            while (now := self._clock.now()) < min(quiet_at, give_up_at) or (
                self._is_awaiting_delivery()
            ):
                with trio.move_on_after(max(min(quiet_at, give_up_at) - now, _LAST_READ)):
                    if not await self._socket.recv(_READ_SIZE):
                        return
                    quiet_at = self._clock.now() + linger

    def _is_stalled(self) -> bool:
        if self._session is not None and self._session.lacks_credit:
            return True
        is_writing = self._write_lock.locked() and self._socket.fileno() != -1
        return is_writing and _kernel.is_full(self._socket)

    def _has_unread_request(self) -> bool:
        if self._is_closing or self._quiet_since is None or self._socket.fileno() == -1:
            return False
        return _kernel.unread(self._socket) > 0

    def _is_awaiting_delivery(self) -> bool:
        """Tell whether to hold the socket open until the kernel has sent what it has.

        An HTTP/2 client writes as it reads, so an early close would bring that reset.
        """
        session = self._session
        if not (self._is_closing and session is not None and session.is_http2):
            return False
        return _kernel.undelivered(self._socket) > 1  # the end of file counts as one
