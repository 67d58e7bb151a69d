"""Clients that wait to be accepted, and servers that have no descriptor to accept them with."""

import gc
import os
import re
import resource
import socket
import struct
from contextlib import ExitStack, contextmanager, suppress

import pytest
import trio
from h2.settings import SettingCodes

import trio_lifecycle as tl
from trio_lifecycle.adapters import probe_server

from ...helpers import logged
from .apps import KINDS, Database, Site, answered, hosting, running, stop, until, url_of
from .clients import OK, PLAIN, Wire, address_of
from .test_sockets import holder, take_down

REQUEST = b"GET / HTTP/1.1\r\nhost: t\r\n\r\n"


def dial(url):
    """Connect without giving the server a chance to run."""
    return socket.create_connection(address_of(url), timeout=20)


def losses(caplog):
    return " ".join(record.message for record in logged(caplog, "cut_short"))


def was_answered(client):
    with suppress(ConnectionResetError):
        return client.recv(1000).startswith(b"HTTP/1.1 200")
    return False


@contextmanager
def descriptors_left(count):
    """Leave this process with one free descriptor, or none."""
    gc.collect()  # a later collection might free some
    os.close(lowest := os.open(os.devnull, os.O_RDONLY))
    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (lowest + count, limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, limits)


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("sent", [b"", REQUEST], ids=["silent", "asking"])
async def test_clients_who_wait_for_a_server_that_is_down_at_the_stop_are_counted(
    kind, sent, caplog
):
    db = Database()
    server = holder(kind, db, critical=False)
    with ExitStack() as stack:
        async with running(db.service, server) as app:
            url = url_of(app, server)
            await take_down(app, db, kind)
            clients = [stack.enter_context(dial(url)) for _ in range(3)]
            for client in clients:
                client.sendall(sent)
        assert not any(map(was_answered, clients))
    assert app.report.cut_short == (kind,)
    assert "clients left waiting to be accepted: 3" in losses(caplog)


@pytest.mark.parametrize("how", ["closes", "resets", "asks and resets"])
async def test_one_who_has_left_is_not(how):
    db = Database()
    server = holder("asgi_server", db, critical=False)
    async with running(db.service, server) as app:
        url = url_of(app, server)
        await take_down(app, db)
        with dial(url) as client:
            if how == "asks and resets":
                client.sendall(REQUEST)
            if how != "closes":
                client.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
    assert app.report.cut_short == ()


async def test_a_full_backlog_is_counted_when_the_server_gives_up():
    site, starts, clients = Site(), [], []

    async def starts_once(scope, receive, send):
        if scope["type"] == "lifespan" and starts:
            # Linux queues one client more than it is asked to.
            clients.extend(stack.enter_context(dial(url)) for _ in range(2))
            return await send({"type": "lifespan.startup.failed"})
        starts.append(True)
        await site(scope, receive, send)

    restart = tl.Restart(backoff=tl.Backoff(0.01, factor=1), limit=1)
    config = PLAIN.config(max_requests=0, backlog=1)
    with ExitStack() as stack:
        async with hosting(starts_once, config, restart=restart, critical=False) as (app, url):
            reply = await PLAIN.ask(url)
            await until(
                lambda: app.statistics().services["asgi_server"].state is tl.ServiceState.FAILED
            )
            told = [was_answered(client) for client in clients]
    assert (reply.outcome, told) == (OK, [False, False])
    assert "clients left waiting to be accepted: 2" in str(app.report)


@pytest.mark.parametrize("waiting", [0, 1])
async def test_with_no_descriptor_to_look_with_only_a_client_who_waits_is_counted(waiting):
    db = Database()
    server = holder("tcp_server", db, critical=False)
    with ExitStack() as stack:
        async with running(db.service, server) as app:
            url = url_of(app, server)
            await take_down(app, db, "tcp_server")
            for _ in range(waiting):
                stack.enter_context(dial(url))
            with descriptors_left(0):
                await stop(app)
    assert app.report.cut_short == ("tcp_server",) * waiting


async def test_requests_that_there_was_no_time_to_read_are_counted(caplog):
    with ExitStack() as stack:
        async with hosting(Site(), PLAIN.config(backlog=128), stop_timeout=1e-6) as (app, url):
            clients = [stack.enter_context(dial(url)) for _ in range(120)]
            for client in clients:
                client.sendall(REQUEST)
        all_answered = all(map(was_answered, clients))
    assert (all_answered, app.report.cut_short) == (False, ("asgi_server",))
    # With so little time, it depends on the schedule whether they get as far as being accepted.
    assert re.search("WebSockets cut off: [1-9]|waiting to be accepted: [1-9]", losses(caplog))


async def test_so_is_one_that_arrives_just_as_the_server_is_cancelled(caplog):
    asked = trio.Event()

    async def site(scope, receive, send):
        if scope["type"] == "http":
            asked.set()
            try:
                await trio.sleep_forever()
            finally:
                late.sendall(REQUEST)

    with ExitStack() as stack:
        async with hosting(site, PLAIN.config(), graceful=False) as (_, url):
            late, early = [stack.enter_context(dial(url)) for _ in range(2)]
            early.sendall(REQUEST)
            await until(asked.is_set)
        told = was_answered(late)
    assert (told, "cut off: 2;" in losses(caplog)) == (False, True)


async def test_a_server_that_has_used_its_last_descriptor_is_quiet_while_nobody_waits(caplog):
    async with hosting(Site(), PLAIN.config()) as (app, url):
        with trio.socket.from_stdlib_socket(dial(url)) as client, descriptors_left(1):
            reply = await PLAIN.speak(trio.SocketStream(client)).ask()
    assert (reply.outcome, app.report.clean, logged(caplog, "accept_error")) == (OK, True, [])


async def test_a_stop_takes_a_bounded_number_of_clients_and_leaves_the_rest_to_the_owner():
    with socket.create_server(("127.0.0.1", 0), backlog=128) as ours, ExitStack() as stack:
        config = PLAIN.config(bind=f"fd://{ours.fileno()}", backlog=1)
        async with hosting(Site(), config) as (first, url):
            clients = [stack.enter_context(dial(url)) for _ in range(120)]
            for client in clients:
                client.sendall(REQUEST)
        site = Site()
        async with hosting(site, PLAIN.config(bind=config.bind, backlog=128)) as (second, _):
            pass
        told = [was_answered(client) for client in clients]
    assert (told, bool(site.paths)) == ([True] * 120, True)
    assert (first.report.clean, second.report.clean) == (True, True)


async def test_a_long_want_of_descriptors_is_logged_at_a_bounded_rate(caplog):
    async with hosting(Site(), PLAIN.config()) as (app, url):
        with dial(url) as client:
            client.sendall(REQUEST)
            with descriptors_left(0):
                await until(lambda: len(logged(caplog, "accept_error")) >= 10)
                for _ in range(3):
                    await trio.sleep(0.03)
            told = await trio.to_thread.run_sync(was_answered, client)
    assert (told, app.report.clean) == (True, True)
    assert len(logged(caplog, "errors_not_logged")) == 1


async def stop_reading(stream):
    await stream.send_all(b"GET /healthz HTTP/1.1\r\nhost: t\r\n\r\n" * 900)
    await stream.receive_some(1)


async def grant_no_credit(stream):
    connection = Wire("h2", tls=False).speak(stream)
    connection.h2.update_settings({SettingCodes.INITIAL_WINDOW_SIZE: 0})
    reply = await connection.start("/healthz")
    await connection.until(lambda: reply.status)


@pytest.mark.parametrize("stall", [stop_reading, grant_no_credit])
async def test_a_client_that_stalls_a_probes_answer_makes_room_for_the_next(stall):
    server = probe_server(host="127.0.0.1", port=0)
    # Its name makes each answer large, so that the socket's buffers soon fill.
    wordy = tl.Service(lambda stop_token: stop_token.wait(), name="x" * 20_000)
    async with running(server, wordy) as app:
        address = address_of(url_of(app, server))
        with trio.socket.socket() as one, trio.socket.socket() as two, descriptors_left(1):
            with trio.fail_after(10):
                await one.connect(address)
                await stall(trio.SocketStream(one))
                await two.connect(address)
                reply = await PLAIN.speak(trio.SocketStream(two)).ask("/livez")
    assert answered(reply)
    assert app.report.clean, str(app.report)
