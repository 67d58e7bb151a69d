"""Odd and bad addresses, and listeners that break."""

import errno
import os
import socket
import uuid

import pytest
import trio
import trio.testing

import trio_lifecycle as tl
from trio_lifecycle.adapters import asgi_server, tcp_server

from ...helpers import steady
from .apps import Site, answer_ok, hosting, make_server, running, until, url_of
from .clients import OK, PLAIN
from .test_sockets import failure_of

needs_ipv6 = pytest.mark.skipif(not socket.has_dualstack_ipv6(), reason="needs IPv6")


async def ask_unix(path):
    async with PLAIN.speak(await trio.open_unix_socket(path)) as connection:
        return await connection.ask()


@pytest.mark.parametrize(
    "bind",
    ["127.0.0.1:http", "127.0.0.1:65536", "127.0.0.1:", "fd://-1", "unix:/" + "x" * 200],
    ids=lambda bind: bind[:20],
)
async def test_a_bad_address_is_named(bind):
    site = Site()
    error = await failure_of(asgi_server(site, PLAIN.config(bind=bind)))
    assert (isinstance(error, OSError), site.lifespan) == (True, [])
    assert f"cannot listen on {bind}: " in str(error)
    assert "None" not in str(error)


@pytest.mark.parametrize("bind", ["127.0.0.1", pytest.param("[::1]", marks=needs_ipv6)])
async def test_a_host_alone_gets_hypercorns_port(bind, monkeypatch):
    # The real port may be another program's, so the test takes a free one in its place.
    asked, real = [], socket.socket.bind

    def bind_elsewhere(sock, address):
        asked.append(address[:2])
        real(sock, (address[0], 0))

    monkeypatch.setattr(socket.socket, "bind", bind_elsewhere)
    async with hosting(Site(), PLAIN.config(bind=bind)) as (_, url):
        reply = await PLAIN.ask(url)
    assert (asked, reply.outcome) == ([(bind.strip("[]"), 8000)], OK)


class BothFamilies(trio.abc.HostnameResolver):
    async def getaddrinfo(self, *_):
        return [
            (socket.AF_INET6, socket.SOCK_STREAM, 0, "", ("::1", 0, 0, 0)),
            (socket.AF_INET, socket.SOCK_STREAM, 0, "", ("127.0.0.1", 0)),
        ]

    async def getnameinfo(self, *_):
        raise NotImplementedError


@pytest.mark.parametrize("has_ipv6", [pytest.param(True, marks=needs_ipv6), False])
async def test_a_tcp_server_listens_on_each_family_that_the_machine_has(has_ipv6, monkeypatch):
    real = socket.socket.__init__

    def without_ipv6(sock, family=-1, *arguments, **keywords):
        if family == socket.AF_INET6:
            raise OSError(errno.EAFNOSUPPORT, os.strerror(errno.EAFNOSUPPORT))
        real(sock, family, *arguments, **keywords)

    if not has_ipv6:
        monkeypatch.setattr(socket.socket, "__init__", without_ipv6)
    server = tcp_server(answer_ok, host="both.test", port=0)
    trio.socket.set_custom_hostname_resolver(BothFamilies())
    async with running(server) as app:
        trio.socket.set_custom_hostname_resolver(None)
        replies = {}
        for listener in app.value(server):
            host, port, *_ = listener.socket.getsockname()
            async with PLAIN.speak(await trio.open_tcp_stream(host, port)) as connection:
                replies[host] = (await connection.ask()).outcome
    assert replies == ({"127.0.0.1": OK, "::1": OK} if has_ipv6 else {"127.0.0.1": OK})


async def test_an_abstract_unix_name_is_served():
    name = f"\0{uuid.uuid4()}"
    async with hosting(Site(), PLAIN.config(bind=f"unix:{name}")) as (_, url):
        reply = await ask_unix(name)
    assert (reply.outcome, url) == (OK, f"http://unix:{name}")


async def test_a_unix_path_on_which_a_server_answers_is_refused(short_path):
    config = PLAIN.config(bind=f"unix:{short_path}")
    async with hosting(Site(), config) as (app, _):
        error = await failure_of(asgi_server(Site(), config))
        reply = await ask_unix(short_path)
    assert f"unix:{short_path}: another program is answering on it" in str(error)
    assert (reply.outcome, app.report.clean) == (OK, True)
    assert not await trio.Path(short_path).exists()


async def test_so_is_one_whose_program_is_too_busy_to_accept(short_path):
    with socket.socket(socket.AF_UNIX) as busy, socket.socket(socket.AF_UNIX) as waiting:
        busy.bind(short_path)
        busy.listen(0)
        waiting.connect(short_path)
        before = os.stat(short_path)
        error = await failure_of(asgi_server(Site(), PLAIN.config(bind=f"unix:{short_path}")))
    assert error.errno == errno.EADDRINUSE
    assert os.path.samestat(before, os.stat(short_path))


async def test_a_socket_file_that_was_left_behind_is_replaced_and_outlasts_a_restart(short_path):
    with socket.socket(socket.AF_UNIX) as dead:
        dead.bind(short_path)
    async with hosting(Site(), PLAIN.config(bind=f"unix:{short_path}")) as (app, _):
        first = await ask_unix(short_path)
        await app.restart("asgi_server")
        second = await ask_unix(short_path)
    assert (first.outcome, second.outcome) == (OK, OK)


async def test_a_server_leaves_a_socket_file_that_is_no_longer_its_own(short_path):
    old, new, config = Site(), Site(), PLAIN.config(bind=f"unix:{short_path}")
    async with hosting(old, config) as (older, _):
        os.unlink(short_path)
        async with hosting(new, config):
            older.stop()
            await until(lambda: older.state is tl.State.STOPPED)
            reply = await ask_unix(short_path)
    assert (reply.outcome, old.paths, new.paths) == (OK, [], ["/"])
    assert not await trio.Path(short_path).exists()


async def test_a_descriptor_need_not_listen_yet_and_serves_one_server_at_a_time():
    with socket.socket() as ours:
        ours.bind(("127.0.0.1", 0))
        config = PLAIN.config(bind=f"fd://{ours.fileno()}")
        async with hosting(Site(), config) as (_, url):
            error = await failure_of(asgi_server(Site(), config))
            reply = await PLAIN.ask(url)
    assert (reply.outcome, error.errno) == (OK, errno.EADDRINUSE)
    assert "another server has descriptor" in str(error)


async def test_two_servers_cannot_share_a_quic_port_by_accident(certificate):
    with socket.socket(type=socket.SOCK_DGRAM) as taken:
        # Hypercorn sets this, and Linux lets datagram sockets that all have it share a port.
        taken.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, True)
        taken.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{taken.getsockname()[1]}"
        error = await failure_of(
            asgi_server(Site(), PLAIN.config(quic_bind=address, **certificate))
        )
    assert (error.errno, address in str(error)) == (errno.EADDRINUSE, True)


@pytest.mark.parametrize("how", ["closed", "shut down"])
async def test_a_listener_that_the_program_breaks_is_replaced_at_the_restart(how):
    server = make_server("tcp_server", restart=steady(0, limit=1))
    async with running(server) as app:
        (listener,) = app.value(server)
        await trio.testing.wait_all_tasks_blocked()
        if how == "closed":
            await listener.aclose()
        else:
            listener.socket.shutdown(socket.SHUT_RDWR)

        def is_back():
            status = app.statistics().services["tcp_server"]
            return status.restarts and status.state is tl.ServiceState.RUNNING

        await until(is_back)
        reply = await PLAIN.ask(url_of(app, server))
    assert reply.outcome == OK


async def test_a_broken_listener_fails_the_server_and_the_lifespan_still_ends():
    site = Site()
    with socket.create_server(("127.0.0.1", 0)) as ours:
        app = tl.lifecycle(asgi_server(site, PLAIN.config(bind=f"fd://{ours.fileno()}")))
        with pytest.RaisesGroup(OSError, flatten_subgroups=True), trio.fail_after(20):
            async with app:
                ours.shutdown(socket.SHUT_RDWR)
                await app.wait()
    assert site.lifespan == ["startup", "shutdown"]
