"""HTTP/3 clients that leave, flood or outlast the turn."""

import socket
import sys

import trio
import trio.testing
from hypercorn.config import Config, Sockets

from trio_lifecycle.adapters import asgi_server

from ...helpers import logged
from ..web import respond
from .apps import Site, assert_not_held, begin, hosting, stop, until
from .clients import OK, PLAIN, Wire
from .http3 import Http3, quic_address
from .test_sockets import failure_of


def with_quic(certificate):
    return PLAIN.config(quic_bind="127.0.0.1:0", **certificate)


async def test_a_handler_hears_that_its_client_has_closed(certificate):
    site = Site()
    async with (
        hosting(site, with_quic(certificate)) as (app, url),
        Http3(await quic_address([url])) as client,
    ):
        reply = await client.start("/events")
        await client.until(lambda: reply.body)
        client.quic.close()
        await client.flush()
        await until(lambda: site.disconnects)
    assert site.disconnects == ["http"]
    assert_not_held(app)


async def test_a_request_that_hypercorn_cannot_read_costs_a_log_line(certificate, caplog):
    async with hosting(Site(), with_quic(certificate)) as (app, url):
        address = await quic_address([url])
        async with Http3(address) as bad, Http3(address) as good:
            await bad.ask()
            await bad.start(method=b"\xff")
            await until(lambda: logged(caplog, "client_error"))
            replies = [await good.ask(), await bad.ask()]
    assert [reply.outcome for reply in replies] == [OK] * 2
    assert_not_held(app)


async def test_an_upload_that_nobody_reads_is_disconnected(certificate, monkeypatch):
    # The real limit would take aioquic many seconds to reach.
    monkeypatch.setattr("trio_lifecycle.adapters._asgi._hypercorn._UNREAD_ON_QUIC", 20_000)
    go_on, heard = trio.Event(), []

    async def site(scope, receive, send):
        if scope.get("path") == "/":
            await respond(send)
        elif scope["type"] == "http":
            await go_on.wait()
            while "body" in (message := await receive()):
                heard.append(message["body"])
            heard.append(None)

    async with (
        hosting(site, with_quic(certificate)) as (app, url),
        Http3(await quic_address([url])) as client,
    ):
        reply = await client.start("/unread", method=b"POST")
        client.h3.send_data(reply.id, b"x" * 60_000, end_stream=False)
        # Streams take turns, so each of these lets at least one packet of the upload through.
        others = [await client.ask() for _ in range(40)]
        go_on.set()
        await until(lambda: None in heard)
    assert 20_000 < len(b"".join(heard[:-1])) < 60_000
    assert {other.outcome for other in others} == {OK}
    assert_not_held(app)


async def test_a_download_that_outlasts_the_turn_is_counted(certificate):
    async def site(scope, receive, send):
        if scope.get("path") == "/":
            await respond(send)
        elif scope["type"] == "http":
            await begin(send, b"x")
            while True:
                await send({"type": "http.response.body", "body": b"x" * 1000, "more_body": True})
                await trio.sleep(0.005)

    async with (
        hosting(site, with_quic(certificate), stop_timeout=0.8) as (app, url),
        Http3(await quic_address([url])) as client,
    ):
        reply = await client.start("/endless")
        await client.until(lambda: reply.body)
        async with trio.open_nursery() as nursery:
            nursery.start_soon(client.finish, reply)
            await stop(app)
            nursery.cancel_scope.cancel()
    assert (reply.whole, app.report.cut_short) == (False, ("asgi_server",))


async def test_a_socket_that_the_program_closes_is_read_no_more(certificate, caplog):
    udp = socket.socket(type=socket.SOCK_DGRAM)
    udp.bind(("127.0.0.1", 0))

    class Own(Config):
        def create_sockets(self):
            return Sockets([socket.create_server(("127.0.0.1", 0))], [], [udp])

    async with hosting(Site(), Own.from_mapping(errorlog=None, **certificate)) as (app, url):
        await trio.testing.wait_all_tasks_blocked()
        trio.socket.from_stdlib_socket(udp).close()
        reply = await Wire("http1", tls=True).ask(url)
    assert (reply.outcome, len(logged(caplog, "client_error"))) == (OK, 1)
    assert_not_held(app)


async def test_without_aioquic_the_start_fails_and_says_what_to_install(certificate, monkeypatch):
    monkeypatch.setitem(sys.modules, "hypercorn.protocol.quic", None)
    site = Site()
    error = await failure_of(asgi_server(site, with_quic(certificate)))
    assert (type(error), "hypercorn[h3]" in str(error), site.lifespan) == (ImportError, True, [])
