"""Clients that keep to their protocol, and stay for their answers."""

from contextlib import suppress
from dataclasses import dataclass

import h2.connection
import h2.errors
import h2.events
import h11
import trio
import wsproto
from wsproto import events as ws

from .app import answer

GONE = trio.BrokenResourceError, ConnectionError
GOAWAY = 7
UPLOAD = bytes(300_000)


@dataclass
class Exchange:
    """One request, as its client saw it."""

    protocol: str
    action: str
    token: str
    quiet_since: float  # when the connection was made, or last gave an answer
    sent_at: float | None = None
    status: int | None = None
    body: bytes = b""
    ended: bool = False
    refused: bool = False

    @property
    def path(self):
        return f"/{self.action}/{self.token}"

    @property
    def whole(self):
        return self.ended and (self.status, self.body) == (200, answer(self.token))


@dataclass
class Conversation:
    """One WebSocket, as its client saw it."""

    token: str
    sent: dict  # when each message went
    echoes: list
    close_code: int | None = None
    rejected: bool = False


async def send(stream, data):
    # A failed write is no verdict, since the answer may have come already.
    with suppress(*GONE):
        await stream.send_all(data)


async def receive(stream):
    with suppress(*GONE):
        return await stream.receive_some()
    return b""


def plan(case, rng, protocol, quiet_since):
    action = rng.choice(["plain", "plain", "slow", "stream", "ignore"])
    exchange = Exchange(protocol, action, f"{rng.getrandbits(64):016x}", quiet_since)
    case.exchanges.append(exchange)
    return exchange, UPLOAD if action == "ignore" else bytes(rng.choice([0, 10, 20_000]))


async def http1(case, rng):
    async with case.connect("http/1.1") as (stream, quiet_since):
        connection = h11.Connection(h11.CLIENT)
        for _ in range(rng.randint(1, 5)):
            await trio.sleep(rng.choice([0, 0, 0.05]))
            exchange, body = plan(case, rng, "HTTP/1", quiet_since)
            headers = [("host", "test"), ("content-length", str(len(body)))]
            head = h11.Request(method="POST", target=exchange.path, headers=headers)
            parts = [connection.send(e) for e in (head, h11.Data(body), h11.EndOfMessage())]
            await send(stream, parts[0])
            exchange.sent_at = trio.current_time()
            async with trio.open_nursery() as nursery:
                nursery.start_soon(send, stream, b"".join(parts[1:]))
                await read_http1(stream, connection, exchange)
                nursery.cancel_scope.cancel()
            # An upload may have been cut by its answer, which leaves the connection unusable.
            if connection.their_state is not h11.DONE or exchange.action == "ignore":
                return
            connection.start_next_cycle()
            quiet_since = case.app.ended.get(exchange.token, exchange.sent_at)


async def read_http1(stream, connection, exchange):
    with suppress(h11.RemoteProtocolError):
        while not exchange.ended:
            match connection.next_event():
                case h11.NEED_DATA:
                    connection.receive_data(await receive(stream))
                case h11.Response(status_code=status):
                    exchange.status = status
                case h11.Data(data=data):
                    exchange.body += data
                case h11.EndOfMessage():
                    exchange.ended = True
                case _:
                    return


def http2_headers(path):
    return [(":method", "POST"), (":scheme", "http"), (":authority", "test"), (":path", path)]


class Http2:
    """An HTTP/2 client that keeps GOAWAY from h2, which would fail the streams in flight."""

    def __init__(self, stream):
        self.stream, self.buffer = stream, b""
        self.h2 = h2.connection.H2Connection()
        self.h2.initiate_connection()
        self.waiting, self.uploads = {}, {}
        self.going_away = False

    def request(self, exchange, body):
        number = self.h2.get_next_available_stream_id()
        self.h2.send_headers(number, http2_headers(exchange.path), end_stream=not body)
        self.waiting[number] = exchange
        self.uploads[number] = body

    async def flush(self):
        for number, body in self.uploads.items():
            while body and (room := min(self.h2.local_flow_control_window(number), 2**14)):
                self.h2.send_data(number, body[:room], end_stream=len(body) <= room)
                self.uploads[number] = body = body[room:]
        await send(self.stream, self.h2.data_to_send())

    async def read(self):
        """Take in what comes next. Return whether the connection is still open."""
        data = await receive(self.stream)
        self.buffer += data
        while len(self.buffer) >= (size := 9 + int.from_bytes(self.buffer[:3])):
            frame, self.buffer = self.buffer[:size], self.buffer[size:]
            if frame[3] == GOAWAY:
                self.going_away = True
                for number in [n for n in self.waiting if n > int.from_bytes(frame[9:13])]:
                    self.waiting.pop(number).refused = True
                    self.uploads.pop(number, None)
            else:
                for event in self.h2.receive_data(frame):
                    self.note(event)
        return bool(data)

    def note(self, event):
        match event:
            case h2.events.ResponseReceived():
                self.waiting[event.stream_id].status = int(dict(event.headers)[b":status"])
            case h2.events.DataReceived():
                self.waiting[event.stream_id].body += event.data
            case h2.events.StreamEnded():
                self.waiting.pop(event.stream_id).ended = True
            case h2.events.StreamReset():
                self.uploads.pop(event.stream_id, None)
                if exchange := self.waiting.pop(event.stream_id, None):
                    exchange.refused = event.error_code == h2.errors.ErrorCodes.REFUSED_STREAM


async def http2(case, rng):
    async with case.connect("h2") as (stream, quiet_since):
        client = Http2(stream)
        for _ in range(rng.randint(1, 4)):
            await trio.sleep(rng.choice([0, 0, 0.05]))
            batch = [plan(case, rng, "HTTP/2", quiet_since) for _ in range(rng.randint(1, 4))]
            for exchange, body in batch:
                client.request(exchange, body)
            await client.flush()
            for exchange, _ in batch:
                exchange.sent_at = quiet_since = trio.current_time()
            while client.waiting:
                if not await client.read():
                    return
                if client.waiting:
                    await client.flush()
            if client.going_away:
                return


async def websocket(case, rng):
    """Send some messages, and listen until the server closes."""
    talk = Conversation(f"{rng.getrandbits(64):016x}", {}, [])
    pauses = [rng.choice([0, 0, 0, 0.05]) for _ in range(rng.randint(0, 10))]
    connection = wsproto.WSConnection(wsproto.ConnectionType.CLIENT)
    case.conversations.append(talk)
    async with case.connect("http/1.1") as (stream, _):
        await send(stream, connection.send(ws.Request("test", f"/echo/{talk.token}")))
        while data := await receive(stream):
            connection.receive_data(data)
            for event in connection.events():
                match event:
                    case ws.AcceptConnection() if connection.state.name == "OPEN":
                        for number, pause in enumerate(pauses):
                            await trio.sleep(pause)
                            await send(stream, connection.send(ws.TextMessage(str(number))))
                            talk.sent[str(number)] = trio.current_time()
                    case ws.TextMessage():
                        talk.echoes.append(event.data)
                    case ws.RejectConnection():
                        talk.rejected = True
                        return
                    case ws.CloseConnection():
                        talk.close_code = event.code
                        await send(stream, connection.send(event.response()))
                        return
