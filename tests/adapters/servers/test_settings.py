"""Each attribute of Hypercorn's `Config` takes effect, or gets a warning."""

import logging
import socket
import ssl

import hypercorn.logging
import pytest
import trio
from h2.errors import ErrorCodes
from hypercorn import Config

import trio_lifecycle as tl
from trio_lifecycle.adapters import asgi_server

from ...helpers import logged
from ..web import loopback, respond, serving
from .clients import (
    AUTHORITY,
    OK,
    PLAIN,
    WebSocket,
    address_of,
    direct,
    http1,
    only,
    receive_all,
)
from .test_tls import FOR_TLS

IGNORED = {
    "application_path": "app:app",
    "daemon": False,
    "debug": True,
    "graceful_timeout": 1,
    "pid_path": "pid",
    "use_reloader": True,
    "worker_class": "uvloop",
    "workers": 2,
    "wsgi_max_body_size": 1,
}
IGNORED_ALONE = {
    "dogstatsd_tags": "a:b",
    "group": 0,
    "max_requests_jitter": 1,
    "statsd_prefix": "p",
    "umask": 0o077,
    "user": 0,
}
EFFECTIVE = {
    *("access_log_format", "accesslog", "alt_svc_headers", "backlog", "bind", "cert_reqs"),
    "certfile",
    *("errorlog", "h11_max_incomplete_size", "h11_pass_raw_headers", "h2_max_concurrent_streams"),
    *("h2_max_header_list_size", "h2_max_inbound_frame_size", "include_date_header"),
    *("include_server_header", "keep_alive_max_requests", "keep_alive_timeout", "logconfig"),
    *("logconfig_dict", "logger_class", "loglevel", "max_app_queue_size", "max_requests"),
    *("read_timeout", "root_path", "server_names", "shutdown_timeout", "startup_timeout"),
    *("statsd_host", "websocket_max_message_size", "websocket_ping_interval"),
}


async def ok(scope, receive, send):
    await respond(send)


def test_every_setting_is_accounted_for():
    names = {*dir(Config), *Config.__annotations__} - {"log", "ssl_enabled"}
    settings = {n for n in names if n[0] != "_" and not callable(getattr(Config, n, None))}
    assert settings | {"logger_class"} == {*IGNORED, *IGNORED_ALONE, *FOR_TLS, *EFFECTIVE}


@pytest.mark.parametrize(("name", "value"), [*IGNORED.items(), *IGNORED_ALONE.items()])
async def test_a_setting_with_no_effect_gets_a_warning(name, value, caplog):
    async with serving(ok, config=loopback(**{name: value})):
        pass
    (record,) = logged(caplog, "ignored_setting", logging.WARNING)
    assert f"setting {name}:" in record.message


async def test_an_owner_needs_a_group(short_path, caplog):
    async with serving(ok, config=loopback(bind=f"unix:{short_path}", user=0, worker_class="trio")):
        pass
    (record,) = logged(caplog, "ignored_setting")
    assert "set both user and group" in record.message


@direct
async def test_settings_that_shape_a_request_and_its_answer(wire):
    scopes = []

    async def note(scope, receive, send):
        scopes.append(scope)
        await respond(send)

    quiet = {"include_date_header": False, "include_server_header": False}
    config = wire.config(root_path="/api", alt_svc_headers=["clear"], **quiet)
    async with serving(note, config=config) as (_, urls):
        reply = await wire.ask(urls[0])
    assert {b"date", b"server"}.isdisjoint(reply.headers)
    assert (reply.headers[b"alt-svc"], scopes[0]["root_path"]) == (b"clear", "/api")


async def test_a_wrong_server_name_gets_404_and_holds_nothing(wire):
    async with serving(ok, config=wire.config(server_names=["other"])) as (app, urls):
        async with wire.speak(await wire.dial(urls[0])) as connection:
            reply = await connection.ask()
            app.stop()
            await connection.until_closed()
    assert (reply.status, app.report.clean) == (404, True)


@direct
@pytest.mark.parametrize("setting", ["keep_alive_timeout", "read_timeout"])
async def test_an_idle_connection_is_closed(wire, setting):
    async with serving(ok, config=wire.config(**{setting: 0.3})) as (_, urls):
        async with wire.connect(urls[0]) as connection:
            reply = await connection.ask()
            await connection.until_closed()
    assert reply.outcome == OK


@only("http1-tls")
async def test_a_slow_handshake_is_given_up(wire):
    async with serving(ok, config=wire.config(ssl_handshake_timeout=0.05)) as (_, urls):
        async with await PLAIN.dial(urls[0]) as stream:
            data = await receive_all(stream)
    assert data == b""


async def test_trickling_does_not_stretch_the_idle_time():
    async with serving(ok, config=loopback(keep_alive_timeout=0.2)) as (_, urls):
        async with await PLAIN.dial(urls[0]) as stream, trio.open_nursery() as nursery:

            async def trickle():
                await stream.send_all(b"GET /")
                while True:
                    await stream.send_all(b"x")

            nursery.start_soon(trickle)
            data = await receive_all(stream)
            nursery.cancel_scope.cancel()
    assert data == b"" or data.startswith(b"HTTP/1.1 431")


@direct
async def test_the_last_request_that_a_connection_may_make_is_answered(wire):
    async with serving(ok, config=wire.config(keep_alive_max_requests=2)) as (_, urls):
        async with wire.connect(urls[0]) as connection:
            replies = [await connection.ask(), await connection.ask()]
            await connection.until_closed()
    assert [reply.outcome for reply in replies] == [OK, OK]


@http1
async def test_a_head_that_is_too_long_gets_431(wire):
    async with serving(ok, config=wire.config(h11_max_incomplete_size=100)) as (_, urls):
        async with await wire.dial(urls[0]) as stream:
            await stream.send_all(b"GET /" + b"x" * 200)
            data = await receive_all(stream)
    assert data.startswith(b"HTTP/1.1 431")


@only("h2")
async def test_http2_limits_are_announced_and_applied(wire):
    limits = {"h2_max_header_list_size": 500, "h2_max_inbound_frame_size": 20_000}
    async with serving(ok, config=wire.config(h2_max_concurrent_streams=7, **limits)) as (_, urls):
        async with wire.connect(urls[0]) as connection:
            small, large = await connection.ask(), await connection.ask("/" + "x" * 600)
    told = connection.h2.remote_settings
    assert (told.max_concurrent_streams, told.max_frame_size) == (7, 20_000)
    assert (small.outcome, large.status) == (OK, None)
    assert connection.goaway[1] == ErrorCodes.ENHANCE_YOUR_CALM


@only("h2")
async def test_resetting_streams_does_not_get_round_their_limit(wire):
    go_on, calls = trio.Event(), []

    async def slow(scope, receive, send):
        calls.append(scope["path"])
        await go_on.wait()

    async with serving(slow, config=wire.config(h2_max_concurrent_streams=2)) as (_, urls):
        async with wire.connect(urls[0]) as connection:
            for _ in range(2):
                connection.h2.reset_stream((await connection.start()).id)
            third = await connection.ask()
            go_on.set()
    assert (third.reset, len(calls)) == (ErrorCodes.REFUSED_STREAM, 2)


@only("h2")
@pytest.mark.parametrize("body", [b"short", b"far too long"])
async def test_a_body_of_the_wrong_length_never_passes_for_whole(wire, body):
    async def last_word(scope, receive, send):
        while (message := await receive()).get("more_body"):
            pass
        await respond(send, message["type"].encode())

    async with serving(last_word, config=wire.config()) as (_, urls):
        async with wire.connect(urls[0]) as connection:
            wrong = await connection.start(length=8)
            await connection.upload(wrong, body)
            await connection.finish(wrong)
            right = await connection.ask(body=body)
    assert (wrong.body, right.body) == (b"http.disconnect", b"http.request")


@only("h2")
async def test_a_client_that_grants_no_credit_slows_the_handler_down(wire):
    sent = []

    async def endless(scope, receive, send):
        if scope["path"] == "/":
            await respond(send, b"")
            return
        await send({"type": "http.response.start", "status": 200})
        for _ in range(1000):
            await send({"type": "http.response.body", "body": bytes(10_000), "more_body": True})
            sent.append(1)

    async with serving(endless, config=wire.config()) as (_, urls):
        async with wire.connect(urls[0]) as connection:
            connection.h2.acknowledge_received_data = lambda *_: None
            await connection.start("/endless")
            for _ in range(50):
                await connection.ask()
            while_stalled = len(sent)
    assert 0 < while_stalled < 20


@direct
async def test_a_message_that_is_too_big_ends_its_websocket(wire):
    heard = []

    async def listen(scope, receive, send):
        await receive()
        await send({"type": "websocket.accept"})
        heard.append((await receive())["type"])

    async with serving(listen, config=wire.config(websocket_max_message_size=5)) as (_, urls):
        async with wire.connect(urls[0]) as connection:
            websocket = await WebSocket.open(connection)
            await websocket.send("far too long")
            code = await websocket.receive()
    assert (code, heard) == (1009, ["websocket.disconnect"])


@pytest.mark.parametrize("phase", ["startup", "shutdown"])
async def test_a_slow_lifespan_fails_and_names_its_setting(phase):
    async def app(scope, receive, send):
        while (kind := (await receive())["type"]) != f"lifespan.{phase}":
            await send({"type": f"{kind}.complete"})
        await trio.sleep_forever()

    with pytest.RaisesGroup(pytest.RaisesExc(TimeoutError, match=f"{phase}_timeout of 0.2s")):
        async with tl.lifecycle(asgi_server(app, loopback(**{f"{phase}_timeout": 0.2}))):
            pass


@only("http1-tls")
async def test_a_client_without_a_certificate_is_turned_away(wire, tmp_path):
    AUTHORITY.cert_pem.write_to_path(tmp_path / "ca.pem")
    config = wire.config(ca_certs=str(tmp_path / "ca.pem"), verify_mode=ssl.CERT_REQUIRED)
    async with serving(pytest.fail, config=config) as (app, urls):
        reply = await wire.ask(urls[0])
    assert (reply.status, app.report.clean) == (None, True)


async def test_statsd_and_a_logger_class_hear_of_requests():
    heard = []

    class Noting(hypercorn.logging.Logger):
        async def access(self, request, response, seconds):
            heard.append(response["status"])

    with trio.socket.socket(type=socket.SOCK_DGRAM) as statsd:
        await statsd.bind(("127.0.0.1", 0))
        address = "{}:{}".format(*statsd.getsockname())
        for settings in {"statsd_host": address, "statsd_prefix": "p"}, {"logger_class": Noting}:
            async with serving(ok, config=loopback(**settings)) as (_, urls):
                await PLAIN.ask(urls[0])
        with trio.fail_after(20):
            metric = await statsd.recv(1000)
    assert (metric.startswith(b"p.hypercorn.request"), heard) == (True, [200])


async def test_a_config_may_make_its_own_sockets():
    class Own(Config):
        errorlog = None

        def create_sockets(self):
            return hypercorn.config.Sockets([], [sock], [])

    sock = socket.create_server(("127.0.0.1", 0))
    address = sock.getsockname()
    async with serving(ok, config=Own()) as (_, urls):
        reply = await PLAIN.ask(urls[0])
    assert (reply.outcome, address_of(urls[0]), sock.fileno()) == (OK, address, -1)
