"""Clients that show what is on the wire, and do nothing unless they are asked."""

import contextlib
import shutil
import ssl
from dataclasses import dataclass, field, replace
from urllib.parse import urlsplit

import h2.config
import h2.connection
import h2.events
import h11
import pytest
import trio
import trustme
import wsproto
import wsproto.events

from ..web import loopback

AUTHORITY = trustme.CA()
GOAWAY = 7
WEBSOCKET_UPGRADE = (
    b"GET / HTTP/1.1\r\nhost: test\r\nconnection: upgrade\r\nupgrade: websocket\r\n"
    b"sec-websocket-version: 13\r\nsec-websocket-key: dGhlIHNhbXBsZSBub25jZQ==\r\n\r\n"
)


def only(*names):
    """Run a test on some values of the `wire` fixture."""
    return pytest.mark.parametrize("wire", names, indirect=True)


http1 = only("http1", "http1-tls")
http2 = only("h2", "h2-tls", "h2c-upgrade")
direct = only("http1", "http1-tls", "h2", "h2-tls")


def needs_program(name):
    return pytest.mark.skipif(shutil.which(name) is None, reason=f"{name} is not installed")


def trusting(*alpn):
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    AUTHORITY.configure_trust(context)
    context.set_alpn_protocols(alpn)
    return context


def address_of(url):
    parts = urlsplit(url)
    return parts.hostname, parts.port


@dataclass(frozen=True)
class Wire:
    """A protocol, with or without TLS."""

    protocol: str
    tls: bool
    settings: dict = field(default_factory=dict)

    def using(self, certificate):
        return replace(self, settings=certificate if self.tls else {})

    def config(self, **settings):
        # Hypercorn's own idle timeout would hide a connection that holds the turn.
        return loopback(**{"keep_alive_timeout": 1000, **self.settings, **settings})

    def secure(self, stream):
        if not self.tls:
            return stream
        context = trusting("h2" if self.protocol == "h2" else "http/1.1")
        return trio.SSLStream(stream, context, server_hostname="localhost", https_compatible=True)

    async def dial(self, url):
        return self.secure(await trio.open_tcp_stream(*address_of(url)))

    def speak(self, stream):
        return Http1(stream) if self.protocol == "http1" else Http2(stream, self)

    @contextlib.asynccontextmanager
    async def connect(self, url):
        async with self.speak(await self.dial(url)) as connection:
            if self.protocol == "h2c":
                # The request that upgrades is special, so tests get the streams after it.
                assert (await connection.ask("/upgrade")).whole
            yield connection

    async def ask(self, url, path="/"):
        async with self.speak(await self.dial(url)) as connection:
            return await connection.ask(path)

    def curl(self, *arguments):
        version = {"http1": "--http1.1", "h2": "--http2-prior-knowledge", "h2c": "--http2"}
        options = ["-q", "-sS", "--insecure", "--noproxy", "*", "--max-time", "20"]
        return ["curl", *options, version[self.protocol], *arguments]


PLAIN = Wire("http1", tls=False)


async def receive(stream):
    """Return the next bytes, or none if the connection has ended in any way."""
    try:
        with trio.fail_after(20):
            return await stream.receive_some()
    except trio.BrokenResourceError:
        return b""


async def receive_all(stream):
    data = b""
    while chunk := await receive(stream):
        data += chunk
    return data


async def offer(stream, data):
    """Send to a server that is free to hang up."""
    with contextlib.suppress(trio.BrokenResourceError), trio.fail_after(20):
        await stream.send_all(data)


@dataclass
class Reply:
    id: int = 0
    status: int | None = None
    headers: dict = field(default_factory=dict)
    body: bytes = b""
    #: Whether the protocol marked its end.
    whole: bool = False
    reset: int | None = None

    @property
    def outcome(self):
        return self.status, self.body, self.whole


OK = (200, b"ok", True)


class Connection:
    def __init__(self, stream):
        self.stream = stream
        self.closed = False

    async def __aenter__(self):
        return self

    async def __aexit__(self, *_):
        await trio.aclose_forcefully(self.stream)

    async def until(self, condition):
        while not (condition() or self.closed):
            await self.read()

    async def until_closed(self):
        await self.until(lambda: False)

    async def finish(self, reply):
        await self.until(lambda: reply.whole or reply.reset is not None)
        return reply

    async def ask(self, path="/", body=None):
        if body is None:
            return await self.finish(await self.start(path))
        reply = await self.start(path, length=len(body))
        await self.upload(reply, body)
        return await self.finish(reply)


class Http1(Connection):
    async def start(self, path="/", length=None):
        """Send the head of a GET, or of a POST if there is a length."""
        method, headers = "GET", [("host", "test")]
        if length is not None:
            method, headers = "POST", [*headers, ("content-length", str(length))]
        self.parser, self.reply = h11.Connection(h11.CLIENT), Reply()
        request = h11.Request(method=method, target=path, headers=headers)
        await offer(self.stream, self.parser.send(request))
        return self.reply

    async def upload(self, reply, data, end=True):
        await offer(self.stream, data)

    async def read(self):
        data = await receive(self.stream)
        self.closed = not data
        self.parser.receive_data(data)
        with contextlib.suppress(h11.RemoteProtocolError):  # the reply stays incomplete
            while not self.reply.whole:
                match self.parser.next_event():
                    case h11.Response(status_code=status, headers=headers):
                        self.reply.status, self.reply.headers = status, dict(headers)
                    case h11.Data(data=chunk):
                        self.reply.body += chunk
                    case h11.EndOfMessage():
                        self.reply.whole = True
                    case _:
                        break


class Http2(Connection):
    def __init__(self, stream, wire):
        super().__init__(stream)
        config = h2.config.H2Configuration(validate_outbound_headers=False)
        self.h2 = h2.connection.H2Connection(config)
        self.scheme = "https" if wire.tls else "http"
        self.must_upgrade = wire.protocol == "h2c"
        if not self.must_upgrade:
            self.h2.initiate_connection()
        self.replies = {}
        self.unparsed = b""
        #: The last stream and the error code of a GOAWAY.
        self.goaway = None
        self.open_at_goaway = []

    async def flush(self):
        if data := self.h2.data_to_send():
            await offer(self.stream, data)

    async def start(self, path="/", length=None):
        if self.must_upgrade:
            return await self.upgrade(path)
        if length is None:
            return await self.open(self.head("GET", path), end=True)
        return await self.open([*self.head("POST", path), ("content-length", str(length))])

    def head(self, method, path):
        return [(":method", method), (":scheme", self.scheme), (":authority", "t"), (":path", path)]

    async def open(self, headers, end=False):
        reply = Reply(self.h2.get_next_available_stream_id())
        self.replies[reply.id] = reply
        self.h2.send_headers(reply.id, headers, end_stream=end)
        await self.flush()
        return reply

    async def upgrade(self, path):
        self.must_upgrade = False
        await self.stream.send_all(
            b"GET %s HTTP/1.1\r\nhost: test\r\nconnection: upgrade, http2-settings\r\n"
            b"upgrade: h2c\r\nhttp2-settings: %s\r\n\r\n"
            % (path.encode(), self.h2.initiate_upgrade_connection())
        )
        await expect_switch(self.stream)
        await self.flush()
        self.replies[1] = Reply(1)
        return self.replies[1]

    async def upload(self, reply, data, end=True):
        """Send as flow control allows, and go on after an answer unless the stream is reset."""
        while data:
            await self.until(
                lambda: reply.reset is not None or self.h2.local_flow_control_window(reply.id)
            )
            if self.closed or reply.reset is not None:
                return
            size = min(self.h2.local_flow_control_window(reply.id), 16384)
            chunk, data = data[:size], data[size:]
            self.h2.send_data(reply.id, chunk, end_stream=end and not data)
            await self.flush()

    async def read(self):
        data = await receive(self.stream)
        self.closed = not data
        self.unparsed += data
        while len(self.unparsed) >= (size := 9 + int.from_bytes(self.unparsed[:3])):
            frame, self.unparsed = self.unparsed[:size], self.unparsed[size:]
            if frame[3] == GOAWAY:
                # The h2 library would reject every frame after it, and hide what came.
                self.goaway = int.from_bytes(frame[9:13]), int.from_bytes(frame[13:17])
                self.open_at_goaway += [
                    r.id for r in self.replies.values() if r.status and not r.whole
                ]
            else:
                for event in self.h2.receive_data(frame):
                    self.note(event)
        if not self.closed:
            await self.flush()

    def note(self, event):
        reply = self.replies.get(getattr(event, "stream_id", None))
        match event:
            case h2.events.ResponseReceived():
                reply.headers = dict(event.headers)
                reply.status = int(reply.headers[b":status"])
            case h2.events.DataReceived():
                reply.body += event.data
                self.h2.acknowledge_received_data(event.flow_controlled_length, reply.id)
            case h2.events.StreamEnded():
                reply.whole = True
            case h2.events.StreamReset():
                reply.reset = event.error_code


async def expect_switch(stream):
    # One byte at a time, since what follows belongs to the next protocol.
    head = b""
    with trio.fail_after(20):
        while not head.endswith(b"\r\n\r\n") and (byte := await stream.receive_some(1)):
            head += byte
    assert head.startswith(b"HTTP/1.1 101"), head


class WebSocket:
    """A WebSocket on an HTTP/1 connection, or on one stream of an HTTP/2 connection."""

    @classmethod
    async def open(cls, connection):
        self = cls()
        self.connection, self.reply = connection, None
        self.frames = wsproto.Connection(wsproto.ConnectionType.CLIENT)
        if isinstance(connection, Http1):
            await connection.stream.send_all(WEBSOCKET_UPGRADE)
            await expect_switch(connection.stream)
        else:
            extra = [(":protocol", "websocket"), ("sec-websocket-version", "13")]
            self.reply = await connection.open([*connection.head("CONNECT", "/"), *extra])
            await connection.until(lambda: self.reply.status)
            assert self.reply.status == 200
        return self

    async def send_bytes(self, data):
        if self.reply is None:
            await offer(self.connection.stream, data)
        else:
            await self.connection.upload(self.reply, data, end=False)

    async def send(self, *texts):
        messages = map(wsproto.events.TextMessage, texts)
        await self.send_bytes(b"".join(map(self.frames.send, messages)))

    async def close(self):
        await self.send_bytes(self.frames.send(wsproto.events.CloseConnection(1000)))

    async def receive(self):
        """Return the next text, the close code, or None if it ends with no code."""
        while True:
            for event in self.frames.events():
                if isinstance(event, wsproto.events.TextMessage):
                    return event.data
                if isinstance(event, wsproto.events.CloseConnection):
                    return event.code
            if not (data := await self._receive_bytes()):
                return None
            self.frames.receive_data(data)

    async def _receive_bytes(self):
        if (reply := self.reply) is None:
            return await receive(self.connection.stream)
        await self.connection.until(lambda: reply.body or reply.whole or reply.reset is not None)
        data, reply.body = reply.body, b""
        return data
