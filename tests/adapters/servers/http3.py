"""An HTTP/3 client: aioquic's state machines on a Trio socket."""

import re

import trio
from aioquic.h3.connection import H3_ALPN, H3Connection
from aioquic.h3.events import HeadersReceived
from aioquic.quic.configuration import QuicConfiguration
from aioquic.quic.connection import QuicConnection
from aioquic.quic.events import ConnectionTerminated

from .clients import AUTHORITY, Connection, Reply, Wire


async def quic_address(urls):
    """Learn the UDP port as a browser does."""
    reply = await Wire("http1", tls=True).ask(urls[0])
    return "127.0.0.1", int(re.search(rb'=":(\d+)"', reply.headers[b"alt-svc"])[1])


class Http3(Connection):
    def __init__(self, address):
        super().__init__(None)
        self.socket = trio.socket.socket(type=trio.socket.SOCK_DGRAM)
        config = QuicConfiguration(alpn_protocols=H3_ALPN, server_name="localhost")
        config.load_verify_locations(cadata=AUTHORITY.cert_pem.bytes())
        self.quic = QuicConnection(configuration=config)
        self.quic.connect(address, now=trio.current_time())
        self.h3 = H3Connection(self.quic)
        self.replies = {}

    async def __aenter__(self):
        await self.socket.bind(("127.0.0.1", 0))
        return self

    async def __aexit__(self, *_):
        self.socket.close()

    async def flush(self):
        for data, address in self.quic.datagrams_to_send(now=trio.current_time()):
            await self.socket.sendto(data, address)

    async def start(self, path="/", method=b"GET"):
        reply = Reply(self.quic.get_next_available_stream_id())
        self.replies[reply.id] = reply
        head = [(b":method", method), (b":scheme", b"https"), (b":authority", b"localhost")]
        self.h3.send_headers(reply.id, [*head, (b":path", path.encode())], method == b"GET")
        await self.flush()
        return reply

    async def until(self, condition):
        with trio.fail_after(20):
            await super().until(condition)

    async def read(self):
        with trio.move_on_at(self.quic.get_timer()) as timer:
            data, address = await self.socket.recvfrom(65536)
            self.quic.receive_datagram(data, address, now=trio.current_time())
        if timer.cancelled_caught:
            self.quic.handle_timer(now=trio.current_time())
        while event := self.quic.next_event():
            self.closed |= isinstance(event, ConnectionTerminated)
            for part in self.h3.handle_event(event):
                reply = self.replies[part.stream_id]
                if isinstance(part, HeadersReceived):
                    reply.headers = dict(part.headers)
                    reply.status = int(reply.headers[b":status"])
                else:
                    reply.body += part.data
                reply.whole = part.stream_ended
        await self.flush()
