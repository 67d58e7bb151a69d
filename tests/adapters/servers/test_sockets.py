"""Listening sockets outlive runs, and a bad one is named."""

import gc
import os
import socket
import subprocess
import sys
from contextlib import suppress

import pytest
import trio

import trio_lifecycle as tl
from trio_lifecycle.adapters import asgi_server

from ...children import run
from ...helpers import steady
from .apps import (
    KINDS,
    Database,
    Site,
    answered,
    assert_not_held,
    begin_turn,
    hosting,
    make_server,
    refused,
    running,
    stop,
    until,
    url_of,
)
from .clients import OK, PLAIN, address_of, only
from .http3 import Http3, quic_address


def holder(kind, db, wire=PLAIN, **options):
    """A server that is stopped whenever the database is down."""
    options["needs"] = {"db": db.service}
    if kind == "asgi_server":
        return asgi_server(lambda db: Site(), wire.config(), **options)
    return make_server(kind, **options)


async def take_down(app, db, name="asgi_server"):
    db.fail()
    await until(lambda: app.statistics().services[name].stopped_at is not None)


async def bring_back(app, db, name="asgi_server"):
    db.repair()
    await until(lambda: app.statistics().services[name].state is tl.ServiceState.RUNNING)


async def failure_of(server):
    with pytest.raises(ExceptionGroup) as caught:
        async with tl.lifecycle(server):
            pass
    (error,) = caught.value.exceptions
    return error


@pytest.mark.parametrize(
    ("kind", "wire"),
    [*[(kind, "http1") for kind in KINDS], ("asgi_server", "h2-tls"), ("probe_server", "h2")],
    indirect=["wire"],
)
async def test_while_a_need_is_down_clients_wait_on_the_same_port(kind, wire):
    db, replies = Database(), []
    server = holder(kind, db, wire)

    async def ask(stream):
        async with wire.speak(stream) as connection:
            replies.append(await connection.ask("/livez"))

    async with running(db.service, server) as app:
        urls = [url_of(app, server)]
        for _ in range(2):
            await take_down(app, db, kind)
            async with trio.open_nursery() as nursery:
                for _ in range(10):
                    nursery.start_soon(ask, await wire.dial(urls[0]))
                await bring_back(app, db, kind)
            urls.append(url_of(app, server))
    assert [answered(reply) for reply in replies] == [True] * 20
    assert urls == urls[:1] * 3
    assert await refused(urls[0])
    assert_not_held(app)


@only("http1", "h2-tls")
async def test_no_client_is_refused_or_dropped_across_restarts(wire):
    db, replies, done = Database(), [], trio.Event()
    server = holder("asgi_server", db, wire)

    async def keep_asking(url):
        while not done.is_set():
            replies.append(await wire.ask(url))

    async with running(db.service, server) as app, trio.open_nursery() as nursery:
        for _ in range(4):
            nursery.start_soon(keep_asking, url_of(app, server))
        for _ in range(3):
            await until(lambda goal=len(replies) + 10: len(replies) >= goal)  # noqa: B008
            await take_down(app, db)
            await bring_back(app, db)
        done.set()
    assert {reply.outcome for reply in replies} == {OK}
    assert_not_held(app)


async def test_the_port_is_kept_through_a_run_whose_lifespan_fails():
    db, site, starts = Database(), Site(), []

    async def fails_once(scope, receive, send):
        if scope["type"] == "lifespan":
            starts.append(True)
            if len(starts) == 2:
                await receive()
                return await send({"type": "lifespan.startup.failed", "message": "not yet"})
        await site(scope, receive, send)

    needs = {"db": db.service}
    server = asgi_server(lambda db: fails_once, PLAIN.config(), needs=needs, restart=steady(0))
    async with running(db.service, server) as app:
        url = url_of(app, server)
        await take_down(app, db)
        async with PLAIN.connect(url) as connection:
            db.repair()
            reply = await connection.ask()
    assert (reply.outcome, len(starts)) == (OK, 3)


async def test_unix_and_quic_sockets_are_kept_too(certificate, short_path):
    db, binds = Database(), ["127.0.0.1:0", f"unix:{short_path}"]
    config = PLAIN.config(bind=binds[0], insecure_bind=binds[1], quic_bind=binds[0], **certificate)
    server = asgi_server(lambda db: Site(), config, needs={"db": db.service})
    async with running(db.service, server) as app:
        address = await quic_address(app.value(server))
        await take_down(app, db)
        async with PLAIN.speak(await trio.open_unix_socket(short_path)) as connection:
            await bring_back(app, db)
            replies = [await connection.ask()]
        async with Http3(address) as client:
            replies.append(await client.ask())
    assert [reply.outcome for reply in replies] == [OK] * 2


@pytest.mark.parametrize("kind", KINDS)
async def test_the_port_closes_when_the_need_gives_up(kind):
    db = Database(limit=0)
    server = holder(kind, db, critical=False)
    async with running(db.service, server) as app:
        url = url_of(app, server)
        await take_down(app, db, kind)
        with trio.fail_after(10):
            while not await refused(url):  # noqa: ASYNC110
                await trio.sleep(0.05)
        state = app.state
    assert state is tl.State.RUNNING


async def test_the_port_closes_when_the_server_gives_up():
    options = {"critical": False, "restart": steady(0, limit=1)}
    async with hosting(Site(), PLAIN.config(max_requests=0), **options) as (app, url):
        replies = [await PLAIN.ask(url)]
        await until(lambda: app.statistics().services["asgi_server"].restarts)
        replies.append(await PLAIN.ask(url))
        await until(
            lambda: app.statistics().services["asgi_server"].state is tl.ServiceState.FAILED
        )
        closed, state = await refused(url), app.state
    assert [reply.outcome for reply in replies] == [OK] * 2
    assert (closed, state) == (True, tl.State.RUNNING)


@pytest.mark.parametrize("kind", KINDS)
async def test_the_port_closes_at_a_stop_that_finds_the_server_down(kind):
    db = Database()
    server = holder(kind, db)
    async with running(db.service, server) as app:
        url = url_of(app, server)
        await take_down(app, db, kind)
    assert await refused(url)


@pytest.mark.parametrize("kind", KINDS)
async def test_one_service_may_run_in_two_lifecycles_at_once(kind):
    server = make_server(kind)
    async with running(server) as first, running(server) as second:
        urls = [url_of(app, server) for app in (first, second)]
        await stop(first)
        closed, reply = await refused(urls[0]), await PLAIN.ask(urls[1], "/livez")
    assert (closed, answered(reply)) == (True, True)


@pytest.mark.parametrize("kind", KINDS)
async def test_a_port_that_has_just_served_can_be_bound_again(kind):
    server = make_server(kind)
    async with running(server) as app, PLAIN.connect(url := url_of(app, server)) as connection:
        await begin_turn(app, kind)
        await connection.ask("/livez")
        await connection.until_closed()  # the side that closes first is left in TIME_WAIT
    async with running(make_server(kind, port=address_of(url)[1])):
        reply = await PLAIN.ask(url, "/livez")
    assert answered(reply)


@pytest.mark.parametrize("kind", KINDS)
async def test_a_child_process_does_not_keep_the_port_open(kind):
    server = make_server(kind)
    async with running(server) as app:
        url = url_of(app, server)
        command = [sys.executable, "-c", "import sys; print(flush=True); sys.stdin.read()"]
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
        with subprocess.Popen(command, close_fds=False, **pipes) as process:  # noqa: ASYNC220
            process.stdout.readline()
            await stop(app)
            closed = await refused(url)
    assert closed


@only("http1", "h2-tls")
async def test_a_given_descriptor_survives_restarts_and_is_not_shut_down(wire):
    db = Database()
    with socket.create_server(("127.0.0.1", 0)) as ours:
        config = wire.config(bind=f"fd://{(given := os.dup(ours.fileno()))}")
        server = asgi_server(lambda db: Site(), config, needs={"db": db.service})
        async with running(db.service, server) as app:
            url = url_of(app, server)
            await take_down(app, db)
            # If the server had closed the descriptor, one of these would now take its number.
            with socket.socket() as one, socket.socket() as two:
                await bring_back(app, db)
                reply = await wire.ask(url)
                await stop(app)
                kinds = [s.getsockopt(socket.SOL_SOCKET, socket.SO_TYPE) for s in (one, two)]
        still_listens = not await refused(url)
        close_if_same(given, ours)
        assert address_of(url) == ours.getsockname()
    assert (reply.outcome, kinds, still_listens) == (OK, [socket.SOCK_STREAM] * 2, True)
    assert_not_held(app)


def close_if_same(descriptor, sock):
    """Clean up, whether or not the server closes a descriptor that it was given."""
    with suppress(OSError):
        if os.path.sameopenfile(descriptor, sock.fileno()):
            os.close(descriptor)


async def test_a_given_unix_socket_is_not_unlinked(short_path):
    with socket.create_server(short_path, family=socket.AF_UNIX) as ours:
        given = os.dup(ours.fileno())
        async with (
            hosting(Site(), PLAIN.config(bind=f"fd://{given}")),
            PLAIN.speak(await trio.open_unix_socket(short_path)) as connection,
        ):
            reply = await connection.ask()
        await (await trio.open_unix_socket(short_path)).aclose()
        close_if_same(given, ours)
    assert reply.outcome == OK


@pytest.mark.parametrize("what", ["closed", "a file", "a datagram socket", "no number"])
async def test_a_wrong_descriptor_is_named_and_left_alone(what, tmp_path):
    site = Site()
    with (tmp_path / "file").open("w") as file, socket.socket(type=socket.SOCK_DGRAM) as udp:
        numbers = {"closed": 987, "a file": file.fileno(), "a datagram socket": udp.fileno()}
        bind = f"fd://{numbers.get(what, 'x')}"
        error = await failure_of(asgi_server(site, PLAIN.config(bind=["127.0.0.1:0", bind])))
        gc.collect()  # a socket object that was dropped would close its descriptor here
        os.fstat(file.fileno()), os.fstat(udp.fileno())
    assert isinstance(error, OSError | ValueError)
    assert (bind in str(error), site.lifespan) == (True, []), error


@pytest.mark.parametrize("setting", ["bind", "insecure_bind", "quic_bind"])
async def test_an_address_in_use_is_named_before_the_lifespan_runs(certificate, setting):
    site, kind = Site(), socket.SOCK_DGRAM if setting == "quic_bind" else socket.SOCK_STREAM
    with socket.socket(type=kind) as taken:
        taken.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{taken.getsockname()[1]}"
        config = PLAIN.config(**{setting: address}, **certificate)
        error = await failure_of(asgi_server(site, config))
    gc.collect()  # a leaked socket would warn here
    assert (type(error), address in str(error), site.lifespan) == (OSError, True, []), error


async def test_a_unix_path_that_holds_a_file_is_named_and_the_file_is_kept(short_path):
    await (path := trio.Path(short_path)).write_text("precious")
    error = await failure_of(asgi_server(Site(), PLAIN.config(bind=f"unix:{path}")))
    assert (short_path in str(error), await path.read_text()) == (True, "precious"), error


@pytest.mark.parametrize("setting", ["certfile", "keyfile", "ca_certs"])
@pytest.mark.parametrize("fault", ["missing", "not PEM"])
async def test_a_bad_certificate_is_named_before_the_lifespan_runs(
    certificate, tmp_path, setting, fault
):
    site, path = Site(), tmp_path / "bad.pem"
    if fault == "not PEM":
        path.write_text("junk")
    config = PLAIN.config(**{**certificate, setting: str(path)})
    error = await failure_of(asgi_server(site, config))
    gc.collect()  # a leaked socket would warn here
    assert (str(path) in str(error), site.lifespan) == (True, []), error


@pytest.mark.parametrize("kind", KINDS)
def test_with_no_descriptor_left_the_start_fails_with_the_address(kind):
    status, output, errors = run(f"""
        import resource
        from hypercorn import Config
        from trio_lifecycle.adapters import asgi_server, probe_server, tcp_server

        async def site(scope, receive, send):
            say("the lifespan ran")

        async def use_up_descriptors():
            resource.setrlimit(resource.RLIMIT_NOFILE, (32, 32))
            with contextlib.suppress(OSError):
                while True:
                    taken.append(os.dup(1))

        async def main():
            try:
                await tl.lifecycle(tl.job(use_up_descriptors), server).run()
            except* OSError as group:
                say(*group.exceptions)
            finally:
                for descriptor in taken:
                    os.close(descriptor)

        taken = []
        server = {{
            "asgi_server": asgi_server(site, Config.from_mapping(bind="127.0.0.1:0")),
            "probe_server": probe_server(host="127.0.0.1", port=0),
            "tcp_server": tcp_server(trio.sleep, host="127.0.0.1", port=0),
        }}[{kind!r}]
        trio.run(main)
    """)
    assert status == 0, errors
    assert "127.0.0.1:0: Too many open files" in output
    assert "the lifespan ran" not in output
