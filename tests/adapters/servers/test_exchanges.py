"""What one call of the app gets, and what is said of its errors."""

import dataclasses
import logging
import multiprocessing
import time
import traceback

import pytest
import trio

from trio_lifecycle._base import _forks
from trio_lifecycle.adapters import asgi_server, tcp_server

from ...helpers import logged
from ..web import respond, serving
from .apps import assert_not_held, begin, begin_turn, hosting, running, url_of
from .clients import PLAIN, WEBSOCKET_UPGRADE, direct, http1, offer, receive_all


def streaming(go_on):
    async def site(scope, receive, send):
        if scope["type"] == "http":
            await begin(send, b"data: 1\n\n", b"text/event-stream")
            await go_on.wait()
            await send({"type": "http.response.body", "body": b"data: 2\n\n"})

    return site


@direct
async def test_an_event_stream_that_answers_a_post_is_a_request_in_flight(wire):
    go_on = trio.Event()
    async with hosting(streaming(go_on), wire.config()) as (app, url):
        async with wire.connect(url) as connection:
            reply = await connection.start(length=1)
            await connection.upload(reply, b"?")
            await connection.until(lambda: reply.body)
            await begin_turn(app)
            await trio.sleep(0.2)
            go_on.set()
            await connection.finish(reply)
    assert reply.outcome == (200, b"data: 1\n\ndata: 2\n\n", True)
    assert_not_held(app)


@direct
async def test_one_that_outlasts_the_turn_is_counted_and_does_not_look_whole(wire):
    async with hosting(streaming(trio.Event()), wire.config(), stop_timeout=0.3) as (app, url):
        async with wire.connect(url) as connection:
            reply = await connection.start(length=1)
            await connection.upload(reply, b"?")
            await connection.until(lambda: reply.body)
            app.stop()
            await connection.finish(reply)
    assert (reply.whole, app.report.cut_short) == (False, ("asgi_server",))


@http1
@pytest.mark.parametrize("version", [b"1.1", b"2.0", b"3.0"])
@pytest.mark.parametrize("kind", ["http", "websocket"])
async def test_a_sender_is_slowed_down_whatever_version_it_claims(wire, version, kind):
    go_on, versions, sent = trio.Event(), [], 0

    async def busy(scope, receive, send):
        versions.append(scope["http_version"])
        if kind == "websocket":
            await send({"type": "websocket.accept"})
        await go_on.wait()

    head = b"POST / HTTP/1.1\r\nhost: t\r\ncontent-length: 999999999\r\n\r\n"
    piece = bytes(2**16)
    if kind == "websocket":
        head, piece = WEBSOCKET_UPGRADE, b"\x82\xfe\xff\xff" + bytes(4 + 0xFFFF)
    async with serving(busy, config=wire.config()) as (_, urls):
        stream = await wire.dial(urls[0])
        await stream.send_all(head.replace(b"1.1", version))
        if kind == "websocket":
            await stream.receive_some()
        with trio.CancelScope() as blocked:
            while sent < 2**26:
                blocked.deadline = trio.current_time() + 0.3
                await offer(stream, piece)
                sent += len(piece)
        go_on.set()
        await trio.aclose_forcefully(stream)
    if kind == "websocket" and version != b"1.1":
        assert versions in ([], ["1.1"])  # the handshake may be refused
    else:
        assert versions == ["1.1"]
    assert sent < 2**25


@dataclasses.dataclass(frozen=True)
class Frozen(Exception):
    pass


@direct
@pytest.mark.parametrize("kind", [ValueError, Frozen])
async def test_a_routes_error_is_logged_with_the_one_that_it_was_handling(wire, kind, caplog):
    async def route(scope, receive, send):
        try:
            {}["price"]
        except KeyError:
            raise kind()  # noqa: B904

    config = wire.config(errorlog=logging.getLogger("test.errors"))
    async with serving(route, config=config) as (_, urls):
        reply = await wire.ask(urls[0])
    (record,) = [each for each in caplog.records if each.exc_info]
    text = "".join(traceback.format_exception(record.exc_info[1]))
    assert (reply.status, record.exc_info[0]) == (500, kind)
    assert "KeyError: 'price'" in text
    assert "ExceptionGroup" not in text


async def test_an_error_at_the_start_of_a_lifespan_is_logged(caplog):
    error = OSError("no database")

    async def site(scope, receive, send):
        if scope["type"] == "lifespan":
            await receive()
            raise error
        await respond(send)

    async with hosting(site, PLAIN.config()) as (_, url):
        reply = await PLAIN.ask(url)
    (record,) = logged(caplog, "no_lifespan", logging.WARNING)
    assert (reply.status, record.exc_info[1]) == (200, error)
    assert "OSError: no database" in record.message


@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
@pytest.mark.parametrize("kind", ["tcp_server", "asgi_server"])
async def test_a_client_sees_the_close_though_a_child_was_forked_meanwhile(kind):
    child = multiprocessing.get_context("fork").Process(target=time.sleep, args=[60])

    async def handler(stream):
        await stream.receive_some()
        child.start()
        await stream.send_all(b"ok")

    async def site(scope, receive, send):
        if scope["type"] == "http":
            child.start()
            await respond(send)

    server = tcp_server(handler, host="127.0.0.1", port=0)
    if kind == "asgi_server":
        server = asgi_server(site, PLAIN.config(keep_alive_timeout=0.2))
    before = set(_forks._private)
    try:
        async with running(server) as app, await PLAIN.dial(url_of(app, server)) as stream:
            await stream.send_all(b"GET / HTTP/1.1\r\nhost: t\r\n\r\n")
            data = await receive_all(stream)
            was_alive = child.is_alive()
    finally:
        child.kill()
        child.join()
    assert (data[-2:], was_alive) == (b"ok", True)
    assert _forks._private == before
