"""Servers that end by themselves, and apps and clients that fail at a bad moment."""

import logging

import pytest
import trio
import trio.testing
from hypercorn.logging import Logger

import trio_lifecycle as tl
from trio_lifecycle.adapters import asgi_server

from ...helpers import logged, steady
from ..web import respond
from .apps import (
    Site,
    assert_not_held,
    begin,
    begin_turn,
    hosting,
    outlast_the_linger,
    refused,
    until,
)
from .clients import OK, PLAIN, WebSocket, offer, only


@only("http1", "h2")
async def test_a_main_server_at_max_requests_drains_as_at_a_stop_and_returns(wire):
    site = Site()
    async with hosting(site, wire.config(max_requests=1), main=True) as (app, url):
        first = await wire.ask(url)
        async with wire.connect(url) as connection:
            last = await connection.start("/held")
            await site.has_seen("/held")
            # A client who got in now would wait for as long as the slowest request.
            with trio.fail_after(5):
                while not await refused(url):  # noqa: ASYNC110
                    await trio.sleep(0.05)
            site.go_on.set()
            await connection.finish(last)
        await until(lambda: app.state is tl.State.STOPPED)
    assert (first.outcome, last.outcome, site.lifespan) == (OK, OK, ["startup", "shutdown"])
    assert (app.report.clean, app.report.errors) == (True, ())


def fragile(site, broken):
    """An app whose first lifespan fails once `broken` is set."""

    async def app(scope, receive, send):
        if scope["type"] != "lifespan" or broken.is_set():
            return await site(scope, receive, send)
        await receive()
        await send({"type": "lifespan.startup.complete"})
        await broken.wait()
        raise KeyError("a background task")

    return app


@pytest.mark.parametrize("when", ["serving", "draining"])
async def test_a_lifespan_that_fails_later_fails_the_server_and_clients_are_answered(when):
    site, broken, replies = Site(), trio.Event(), []
    server = asgi_server(fragile(site, broken), PLAIN.config())
    app = tl.lifecycle(server, shutdown_timeout=12, drain_delay=0)

    async def run(task_status):
        with pytest.RaisesGroup(KeyError):
            await app.run(task_status=task_status)

    async with trio.open_nursery() as nursery:
        await nursery.start(run)
        async with PLAIN.connect(app.value(server)[0]) as connection:
            held = await connection.start("/held")
            await site.has_seen("/held")
            if when == "draining":
                await begin_turn(app)
            broken.set()
            await until(lambda: app.statistics().services["asgi_server"].last_error)
            site.go_on.set()
            replies.append(await connection.finish(held))
    assert (replies[0].outcome, app.report.cut_short) == (OK, ())


async def test_it_can_be_restarted_on_the_same_port():
    site, broken = Site(), trio.Event()
    async with hosting(fragile(site, broken), PLAIN.config(), restart=steady(0)) as (app, url):
        broken.set()
        await until(lambda: site.lifespan)
        reply = await PLAIN.ask(url)
    assert (reply.outcome, site.lifespan) == (OK, ["startup", "shutdown"])
    assert_not_held(app)


async def test_an_app_that_takes_the_lifespan_for_a_request_has_none():
    async def naive(scope, receive, send):
        await respond(send)

    async with hosting(naive, PLAIN.config()) as (app, url):
        reply = await PLAIN.ask(url)
    assert reply.outcome == OK
    assert_not_held(app)


async def test_handlers_that_fail_because_their_clients_left_are_logged_at_a_bounded_rate(caplog):
    failed = []

    async def site(scope, receive, send):
        if scope["type"] == "http":
            await begin(send, b"o")
            while (await receive())["type"] != "http.disconnect":
                pass
            failed.append(True)
            raise ValueError("the client has left")

    async with hosting(site, PLAIN.config(errorlog=logging.getLogger("errors"))) as (app, url):
        for _ in range(25):
            async with PLAIN.connect(url) as connection:
                reply = await connection.start()
                await connection.until(lambda reply=reply: reply.body)
        await until(lambda: len(failed) == 25)
    assert 10 <= sum(bool(r.exc_info) for r in caplog.records if r.name == "errors") < 25
    assert logged(caplog, "errors_not_logged")
    assert_not_held(app)


class BrokenLog(Logger):
    async def access(self, request, response, request_time):
        if request["path"] != "/":
            raise OSError("the disk is full")


@only("http1", "h2")
@pytest.mark.parametrize("path", ["/broken", "/events"])
async def test_an_access_log_that_fails_harms_nobody_and_holds_nothing(wire, path, caplog):
    site = Site()
    async with hosting(site, wire.config(logger_class=BrokenLog)) as (app, url):
        async with wire.connect(url) as connection:
            reply = await connection.start(path)
            await connection.until(lambda: reply.status)
            other = await wire.ask(url)
            app.stop()
            await connection.finish(reply)
    assert (reply.whole, other.outcome) == (True, OK)
    assert "the disk is full" in logged(caplog, "client_error")[0].message
    assert_not_held(app)


@only("http1", "h2")
async def test_an_event_stream_sent_all_at_once_during_the_turn_is_left_whole(wire):
    asked, go_on = trio.Event(), trio.Event()

    async def site(scope, receive, send):
        if scope["type"] == "http":
            asked.set()
            await go_on.wait()
            headers = [(b"content-type", b"text/event-stream")]
            await send({"type": "http.response.start", "status": 200, "headers": headers})
            await send({"type": "http.response.body", "body": b"ok"})

    async with hosting(site, wire.config()) as (app, url), wire.connect(url) as connection:
        reply = await connection.start()
        await until(asked.is_set)
        await begin_turn(app)
        go_on.set()
        await connection.finish(reply)
    assert reply.outcome == OK
    assert_not_held(app)


@only("h2")
async def test_a_client_may_reset_an_upload_that_has_been_answered(wire):
    async with hosting(Site(), wire.config()) as (app, url), wire.connect(url) as connection:
        denied = await connection.finish(await connection.start("/denied", length=10))
        await connection.ask()  # by now the first handler has returned
        connection.h2.reset_stream(denied.id)
        reply = await connection.ask()
    assert (denied.status, reply.outcome) == (401, OK)
    assert_not_held(app)


@only("h2")
async def test_a_client_that_says_goodbye_while_it_is_being_sent_away_harms_no_other(wire):
    site, config = Site(), wire.config(keep_alive_max_requests=1)
    async with hosting(site, config) as (app, url), wire.connect(url) as connection:
        held = await connection.start("/held")
        await site.has_seen("/held")
        await outlast_the_linger()
        # The server would answer this PING's acknowledgement, but the GOAWAY forbids that.
        connection.h2.send_headers(3, connection.head("GET", "/late"), end_stream=True)
        pong = b"\0\0\x08\x06\x01\0\0\0\0" + held.id.to_bytes(8)
        goaway = b"\0\0\x08\x07\0\0\0\0\0" + bytes(8)
        await offer(connection.stream, connection.h2.data_to_send() + pong + goaway)
        await connection.until_closed()
        site.go_on.set()
        other = await wire.ask(url)
    assert (other.outcome, site.paths) == (OK, ["/held", "/"])
    assert_not_held(app)


@only("h2")
async def test_a_handler_that_is_cut_off_may_still_read_its_upload_as_it_cleans_up(wire):
    heard = []

    async def site(scope, receive, send):
        if scope.get("path") == "/":
            await respond(send)
        elif scope["type"] == "http":
            try:
                await trio.sleep_forever()
            finally:
                with trio.CancelScope(shield=True):
                    await trio.testing.wait_all_tasks_blocked()
                    heard.extend([await receive(), await receive()])

    config = wire.config(max_app_queue_size=1)
    async with (
        hosting(site, config, stop_timeout=0.3) as (app, url),
        wire.connect(url) as connection,
    ):
        reply = await connection.start("/unread", length=10)
        await connection.upload(reply, b"x", end=False)
        await connection.ask()  # by now the server has the upload
        app.stop()
        await connection.until_closed()
    assert [message.get("body") for message in heard] == [b"x", None]
    assert (reply.whole, app.report.cut_short) == (False, ("asgi_server",))


@only("http1")
async def test_messages_that_cross_the_close_wait_for_a_slow_handler(wire):
    heard = []

    async def site(scope, receive, send):
        if scope["type"] == "websocket":
            await receive()
            await send({"type": "websocket.accept"})
            while (message := await receive())["type"] == "websocket.receive":
                heard.append(message["text"])
                if len(heard) == 1:
                    await outlast_the_linger()

    texts = [str(number) for number in range(30)]
    async with hosting(site, wire.config()) as (app, url), wire.connect(url) as connection:
        websocket = await WebSocket.open(connection)
        app.stop()
        with trio.fail_after(20):
            await connection.stream.socket.recv(1, trio.socket.MSG_PEEK)  # the close, left unread
        await websocket.send(*texts)
        await until(lambda: app.state is tl.State.STOPPED)
    assert heard == texts
    assert_not_held(app)
