import contextlib
import gc
import itertools
import logging
import socket

import httpx
import pytest
import trio
import trio_websocket
from starlette.applications import Starlette
from starlette.responses import PlainTextResponse
from starlette.routing import Route, WebSocketRoute

import trio_lifecycle as tl
from trio_lifecycle.adapters import asgi_server
from trio_lifecycle.testing import fake

from ..helpers import logged, steady
from .web import (
    client,
    get,
    loopback,
    open_websocket,
    port_of,
    read_to_end,
    respond,
    serving,
    until_refused,
)


async def ok(scope, receive, send):
    await respond(send, headers=[(b"Connection", b"keep-alive")])


async def test_a_factory_gets_its_needs_the_lifespan_runs_and_the_config_is_kept():
    steps = []

    async def make_app(greeting):
        @contextlib.asynccontextmanager
        async def lifespan(app):
            steps.append("startup")
            yield
            await trio.sleep(0.01)
            steps.append("shutdown")

        return Starlette(routes=[Route("/", PlainTextResponse(greeting))], lifespan=lifespan)

    config, source = loopback(), fake("source", value="hello")
    before = dict(vars(config))
    server = asgi_server(make_app, config, needs={"greeting": source})
    async with tl.lifecycle(source, server) as app, client(app.value(server)) as http:
        response = await http.get("/")
    assert (response.text, steps, vars(config)) == ("hello", ["startup", "shutdown"], before)
    assert app.report.clean
    assert list(app.report.services) == ["source", "asgi_server"]


async def test_new_connections_are_refused_and_a_request_in_flight_outlives_hypercorns_grace():
    arrived, go_on = trio.Event(), trio.Event()

    async def slow(scope, receive, send):
        arrived.set()
        await go_on.wait()
        await respond(send)

    async with serving(slow, config=loopback(graceful_timeout=0.01)) as (app, urls):
        stream = await get(port_of(urls))
        await arrived.wait()
        app.stop()
        await until_refused(port_of(urls))
        await trio.sleep(0.1)
        go_on.set()
        reply = await read_to_end(stream)
    assert reply.startswith(b"HTTP/1.1 200")
    assert b"connection: close" in reply
    assert app.report.clean


async def test_connection_close_is_sent_from_the_start_of_shutdown():
    async with serving(ok, drain_delay=1) as (app, urls), client(urls) as http:
        before = await http.get("/")
        app.stop()
        during = await http.get("/")
    assert before.headers["connection"] == "keep-alive"
    assert (during.status_code, during.headers["connection"]) == (200, "close")


async def test_http2_gets_no_connection_header():
    async def plain(scope, receive, send):
        await respond(send)

    async with serving(plain, drain_delay=1) as (app, urls):
        app.stop()
        async with client(urls, http1=False, http2=True) as http:
            response = await http.get("/")
    assert (response.http_version, response.status_code) == ("HTTP/2", 200)


@pytest.mark.parametrize("attempt", range(5))
async def test_under_keep_alive_load_no_request_runs_unanswered(attempt):
    ran, answered = [], []
    numbers = itertools.count()

    async def note(scope, receive, send):
        ran.append(scope["path"])
        await trio.sleep(0.001)
        await respond(send)

    async def keep_asking(port):
        with contextlib.suppress(OSError, trio.BrokenResourceError):
            while True:
                async with await trio.open_tcp_stream("127.0.0.1", port) as stream:
                    reply = b"ok"
                    while reply.endswith(b"ok") and b"connection: close" not in reply:
                        path, reply = f"/{next(numbers)}", b""
                        await stream.send_all(f"GET {path} HTTP/1.1\r\nhost: t\r\n\r\n".encode())
                        while not reply.endswith(b"ok") and (chunk := await stream.receive_some()):
                            reply += chunk
                        answered.extend([path] * reply.endswith(b"ok"))

    async with trio.open_nursery() as nursery, serving(note) as (app, urls):
        for _ in range(20):
            nursery.start_soon(keep_asking, port_of(urls))
        while len(ran) < 100:  # noqa: ASYNC110
            await trio.sleep(0.01)
    assert sorted(ran) == sorted(answered)
    assert app.report.clean


@pytest.mark.parametrize("graceful", [True, False])
async def test_a_request_that_is_cut_off_counts_as_cut_short(caplog, graceful):
    arrived = trio.Event()

    async def endless(scope, receive, send):
        arrived.set()
        await trio.sleep_forever()

    async with serving(endless, timeout=1, graceful=graceful) as (app, urls):
        stream = await get(port_of(urls))
        await arrived.wait()
    await stream.aclose()
    assert app.report.cut_short == ("asgi_server",)
    assert any("cut off: 1;" in record.message for record in logged(caplog, "cut_short"))


async def test_an_error_in_a_request_is_no_loss():
    async with serving(lambda *_: trio.sleep(-1)) as (app, urls), client(urls) as http:
        response = await http.get("/")
    assert (response.status_code, app.report.clean) == (500, True)


@pytest.mark.parametrize("graceful", [True, False])
async def test_a_client_that_stops_reading_is_hung_up_on(graceful):
    sending = trio.Event()

    async def flood(scope, receive, send):
        sending.set()
        await respond(send, b"x" * 50_000_000)

    db = fake("db")
    async with serving(flood, db, timeout=2, graceful=graceful) as (app, urls):
        stream = await get(port_of(urls))
        await sending.wait()
        await trio.sleep(0.1)
    await stream.aclose()
    assert (app.report.cut_short, app.report.abandoned) == (("asgi_server",), ())
    assert db.times("returned")


async def test_so_is_one_whose_reply_begins_after_its_cancellation():
    arrived = trio.Event()

    async def stubborn(scope, receive, send):
        arrived.set()
        try:
            await trio.sleep_forever()
        finally:
            with trio.CancelScope(shield=True):
                await trio.sleep(0.1)
                await respond(send, b"x" * 50_000_000)

    async with serving(stubborn, timeout=5, graceful=False) as (app, urls):
        stream = await get(port_of(urls))
        await arrived.wait()
    await stream.aclose()
    assert (app.report.cut_short, app.report.abandoned) == (("asgi_server",), ())


async def test_a_failed_bind_fails_the_start_with_the_address_and_runs_no_lifespan():
    with socket.create_server(("127.0.0.1", 0)) as taken:
        address = f"127.0.0.1:{taken.getsockname()[1]}"
        server = asgi_server(
            lambda *_: pytest.fail("it ran"), loopback(bind=["127.0.0.1:0", address])
        )
        with pytest.RaisesGroup(pytest.RaisesExc(OSError, match=f"{address}: Address already")):
            await tl.lifecycle(server).run()
    gc.collect()  # a leaked socket would warn here


@pytest.mark.parametrize("phase", ["startup", "shutdown"])
async def test_a_lifespans_error_is_the_services_failure(phase):
    error, entered = OSError(phase), []

    @contextlib.asynccontextmanager
    async def lifespan(app):
        if phase == "shutdown":
            yield
        raise error

    with pytest.raises(ExceptionGroup) as caught:
        async with tl.lifecycle(asgi_server(Starlette(lifespan=lifespan), loopback())):
            entered.append(True)
    assert (caught.value.exceptions, bool(entered)) == ((error,), phase == "shutdown")


async def test_a_lifespan_that_we_cancel_has_not_failed():
    async with tl.lifecycle(asgi_server(Starlette(), loopback(), graceful=False)) as app:
        pass
    assert app.report.clean


async def test_a_lifespan_that_only_says_it_failed():
    async def broken(scope, receive, send):
        await receive()
        await send({"type": "lifespan.startup.failed", "message": "no licence"})

    with pytest.RaisesGroup(pytest.RaisesExc(RuntimeError, match="startup.failed: no licence")):
        await tl.lifecycle(asgi_server(broken, loopback())).run()


async def test_an_app_that_raises_on_lifespan_has_none():
    async def http_only(scope, receive, send):
        assert scope["type"] == "http"

    async with tl.lifecycle(asgi_server(http_only, loopback())) as app:
        pass
    assert app.report.clean


async def test_max_requests_is_a_failure_that_can_be_restarted(caplog):
    async with serving(ok, config=loopback(max_requests=0), restart=steady(0)) as (app, urls):
        with app.errors() as failures:
            await (await get(port_of(urls))).aclose()
            failure = await failures.receive()
        while not (await app.readiness()).healthy:  # noqa: ASYNC110
            await trio.sleep(0.01)
    assert failure.will_restart
    assert "max_requests" in str(failure.error)


async def echo(socket):
    await socket.accept()
    while True:
        await socket.send_text(await socket.receive_text())


async def push(socket):
    await socket.accept()
    try:
        while True:
            await socket.send_text("tick")
            await trio.sleep(0.01)
    finally:
        await clean_up()


async def silent(socket):
    await socket.accept()
    await socket.send_text("the only word")
    await trio.sleep_forever()


async def tidy(socket):
    await socket.accept()
    async for text in socket.iter_text():
        await socket.send_text(text)
    await clean_up()


async def clean_up():
    await trio.sleep(1.1)  # longer than a handler that only pushes is given
    logging.getLogger("tidy").warning("cleaned up")


async def late(socket):
    await tl.current_controller().token.wait()
    await trio.sleep(0.1)
    await socket.accept()
    await socket.receive()


@pytest.mark.parametrize("endpoint", [echo, push, silent, tidy])
async def test_websockets_get_close_code_1001(endpoint, caplog):
    starlette = Starlette(routes=[WebSocketRoute("/", endpoint)])
    config = loopback(errorlog=logging.getLogger("server"))
    async with (
        serving(starlette, config=config) as (app, urls),
        open_websocket(urls) as websocket,
    ):
        await websocket.send_message("hello")
        await websocket.get_message()
        app.stop()
        with pytest.raises(trio_websocket.ConnectionClosed) as closed:
            while True:
                await websocket.get_message()
    assert (closed.value.reason.code, app.report.clean) == (1001, True)
    assert caplog.messages == ["cleaned up"] * (endpoint in (push, tidy))


async def test_a_websocket_accepted_late_is_closed_too():
    async def stop_soon():
        await trio.sleep(0.2)
        app.stop()

    starlette = Starlette(routes=[WebSocketRoute("/", late)])
    async with serving(starlette) as (app, urls), trio.open_nursery() as nursery:
        nursery.start_soon(stop_soon)
        async with open_websocket(urls) as websocket:
            with pytest.raises(trio_websocket.ConnectionClosed) as closed:
                await websocket.get_message()
    assert (closed.value.reason.code, app.report.clean) == (1001, True)


async def test_a_handler_may_close_after_the_goodbye_and_its_own_errors_show(caplog):
    async def handler(scope, receive, send):
        await receive()
        await send({"type": "websocket.accept"})
        if scope["path"] == "/closes":
            await send({"type": "websocket.close"})
            await tl.current_controller().token.wait()
            await trio.sleep(0.1)
        else:
            codes.extend([(await receive())["code"], (await receive())["code"]])
            await send({"type": "websocket.close"})
            raise ValueError("my own")

    codes = []
    config = loopback(errorlog=logging.getLogger("server"))
    async with (
        serving(handler, config=config) as (app, urls),
        open_websocket(urls, "/closes"),
        open_websocket(urls),
    ):
        app.stop()
        await app.wait()
    assert codes == [1001, 1001]
    assert "my own" in caplog.text


async def test_after_the_stop_the_port_is_free():
    async with serving(ok) as (_, urls):
        pass
    async with client(urls) as http:
        with pytest.raises(httpx.ConnectError):
            await http.get("/")
