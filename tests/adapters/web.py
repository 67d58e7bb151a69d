"""Clients and servers on loopback."""

from contextlib import asynccontextmanager

import httpx
import trio
import trio_websocket
from hypercorn import Config

import trio_lifecycle as tl
from trio_lifecycle.adapters import asgi_server


def loopback(**settings):
    return Config.from_mapping({"bind": "127.0.0.1:0", "errorlog": None, **settings})


def port_of(urls):
    return int(urls[0].rsplit(":", 1)[1])


def client(urls, **options):
    return httpx.AsyncClient(base_url=urls[0], trust_env=False, verify=False, **options)


async def respond(send, body=b"ok", headers=()):
    headers = [(b"content-length", b"%d" % len(body)), *headers]
    await send({"type": "http.response.start", "status": 200, "headers": headers})
    await send({"type": "http.response.body", "body": body})


@asynccontextmanager
async def serving(handler, *before, config=None, timeout=10, drain_delay=0, **options):
    """Run `handler` as an ASGI app that, like many small ones, just returns on lifespan."""

    async def asgi(scope, receive, send):
        if scope["type"] != "lifespan":
            await handler(scope, receive, send)

    server = asgi_server(asgi, config or loopback(), **options)
    app = tl.lifecycle(*before, server, shutdown_timeout=timeout, drain_delay=drain_delay)
    async with trio.open_nursery() as nursery:
        await nursery.start(app.run)
        yield app, app.value(server)
        app.stop()


@asynccontextmanager
async def open_websocket(urls, path="/"):
    # With a stream of our own, since trio-websocket may leave its own unclosed.
    stream = await trio.open_tcp_stream("127.0.0.1", port_of(urls))
    async with stream, trio.open_nursery() as nursery:
        yield await trio_websocket.wrap_client_stream(nursery, stream, "test", path)
        nursery.cancel_scope.cancel()


async def get(port, path="/"):
    stream = await trio.open_tcp_stream("127.0.0.1", port)
    await stream.send_all(f"GET {path} HTTP/1.1\r\nhost: test\r\n\r\n".encode())
    return stream


async def read_to_end(stream):
    async with stream:
        return b"".join([chunk async for chunk in stream])


async def until_refused(port):
    while True:
        try:
            await (await trio.open_tcp_stream("127.0.0.1", port)).aclose()
        except OSError:
            return
        await trio.sleep(0.01)
