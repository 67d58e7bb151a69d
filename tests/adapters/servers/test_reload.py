"""Servers that are reloaded, restarted by name, or replaced as members, while clients call."""

import itertools
import ssl
from contextlib import asynccontextmanager

import pytest
import trio

import trio_lifecycle as tl
from trio_lifecycle.adapters import asgi_server, tcp_server

from ..web import respond
from .apps import (
    KINDS,
    Site,
    answered,
    assert_not_held,
    make_server,
    refused,
    running,
    stop,
    until,
    url_of,
)
from .clients import AUTHORITY, OK, PLAIN, Wire, address_of, direct, only, receive_all
from .http3 import Http3, quic_address

each_kind = pytest.mark.parametrize("kind", KINDS)
over_tls = only("http1-tls", "h2-tls")


class Certificate:
    """A file with a key and a certificate, which a test can renew."""

    def __init__(self, path):
        self.path = path
        self.settings = {"certfile": str(path), "keyfile": str(path)}
        self.renew()

    def renew(self):
        issued = AUTHORITY.issue_cert("localhost")
        issued.private_key_and_cert_chain_pem.write_to_path(self.path)
        self.latest = ssl.PEM_cert_to_DER_cert(issued.cert_chain_pems[0].bytes().decode())


@pytest.fixture
def renewable(tmp_path):
    return Certificate(tmp_path / "certificate.pem")


async def certificate_at(url, wire):
    async with wire.connect(url) as connection:
        assert (await connection.ask()).outcome == OK
        return connection.stream.getpeercert(binary_form=True)


@asynccontextmanager
async def under_load(url, wire=PLAIN, check=answered):
    """Keep clients calling, with no retries. Yield a function that waits for more answers."""
    replies, going = [], True

    async def call():
        while going:
            reply = await wire.ask(url, "/livez")
            assert check(reply), reply
            replies.append(reply)

    async def more():
        goal = len(replies) + 6
        await until(lambda: len(replies) >= goal)

    async with trio.open_nursery() as nursery:
        for _ in range(3):
            nursery.start_soon(call)
        await more()
        yield more
        await more()
        going = False


def numbered(kind="asgi_server", config=None, **options):
    """Return a job that counts its runs, and a server that answers with the count that it holds."""
    counter = itertools.count(1)

    async def count():
        return b"%d" % next(counter)

    def make_app(number):
        async def site(scope, receive, send):
            if scope["type"] == "http":
                await respond(send, number)

        return site

    async def handler(stream, number):
        if await stream.receive_some():
            head = b"HTTP/1.1 200 OK\r\ncontent-length: %d\r\n\r\n" % len(number)
            await stream.send_all(head + number)

    number = tl.job(count, reloadable=True)
    options = {"needs": {"number": number}, "reloadable": True, **options}
    if kind == "tcp_server":
        return number, tcp_server(handler, host="127.0.0.1", port=0, **options)
    return number, asgi_server(make_app, config or PLAIN.config(), **options)


class Gate:
    """A reloadable job that holds a reload open, once the services before it have new runs."""

    def __init__(self):
        self.service = tl.job(self._run, name="gate", reloadable=True)
        self._runs = 0
        self.reached, self._opened = trio.Event(), trio.Event()

    async def _run(self):
        self._runs += 1
        if self._runs == 2:
            self.reached.set()
            await self._opened.wait()
            if self._fails:
                raise ValueError("bad settings")

    @asynccontextmanager
    async def holding(self, app, *, fails):
        async def reload():
            if fails:
                with pytest.raises(ValueError, match="bad settings"):
                    await app.reload()
            else:
                await app.reload()

        self._fails = fails
        async with trio.open_nursery() as nursery:
            nursery.start_soon(reload)
            await until(self.reached.is_set)
            yield
            self._opened.set()


class TestCertificates:
    @over_tls
    async def test_a_new_one_is_taken_with_no_failed_request(self, wire, renewable):
        server = asgi_server(Site(), wire.config(**renewable.settings), reloadable=True)
        async with running(server) as app:
            url = url_of(app, server)
            async with under_load(url, wire) as more:
                for _ in range(4):
                    old = renewable.latest
                    renewable.renew()
                    assert await certificate_at(url, wire) == old
                    await app.reload()
                    assert await certificate_at(url, wire) == renewable.latest
                    assert app.value(server) == [url]
                    await more()
        assert_not_held(app)

    @over_tls
    async def test_a_broken_one_is_named_and_the_old_one_stays(self, wire, renewable):
        site = Site()
        server = asgi_server(site, wire.config(**renewable.settings), reloadable=True)
        async with running(server) as app:
            url = url_of(app, server)
            async with under_load(url, wire):
                renewable.path.write_text("half a file")
                with pytest.raises(ssl.SSLError, match=r"certificate\.pem"):
                    await app.reload()
                assert await certificate_at(url, wire) == renewable.latest
                assert site.lifespan == ["startup"]
                assert app.statistics().services["asgi_server"].restarts == 0
                renewable.renew()
                await app.reload()
                assert await certificate_at(url, wire) == renewable.latest
        assert_not_held(app)
        assert app.report.errors == ()


class TestReload:
    @each_kind
    async def test_no_request_fails_and_the_port_closes_at_the_end(self, kind):
        server = make_server(kind, reloadable=True)
        async with running(server) as app:
            url = url_of(app, server)
            async with under_load(url) as more:
                for _ in range(3):
                    await app.reload()
                    assert url_of(app, server) == url
                    await more()
        assert_not_held(app)
        assert app.report.services[kind].restarts == 3
        assert await refused(url)

    async def test_the_probes_say_ready_throughout(self):
        server, gate = make_server("probe_server", reloadable=True), Gate()
        async with running(server, gate.service) as app:
            url = url_of(app, server)
            async with gate.holding(app, fails=False):
                assert (await PLAIN.ask(url, "/readyz")).status == 200
            assert (await PLAIN.ask(url, "/readyz")).status == 200
        assert_not_held(app)

    @direct
    async def test_the_old_run_finishes_its_request_while_the_new_one_serves(self, wire):
        site = Site()
        server = asgi_server(site, wire.config(), reloadable=True)
        async with running(server) as app, wire.connect(url := url_of(app, server)) as slow:
            reply = await slow.start("/held")
            await site.has_seen("/held")
            async with trio.open_nursery() as nursery:
                nursery.start_soon(app.reload)
                await until(lambda: app.statistics().services["asgi_server"].restarts)
                assert (await wire.ask(url)).outcome == OK
                assert site.lifespan == ["startup", "startup"]
                site.go_on.set()
                assert (await slow.finish(reply)).outcome == OK
            assert site.lifespan == ["startup", "startup", "shutdown"]
        assert_not_held(app)

    @pytest.mark.parametrize("kind", ["asgi_server", "tcp_server"])
    @pytest.mark.parametrize("fails", [True, False])
    async def test_a_new_run_accepts_nothing_before_the_switch(self, kind, fails):
        (number, server), gate = numbered(kind), Gate()
        async with running(number, server, gate.service) as app:
            url = url_of(app, server)
            async with gate.holding(app, fails=fails):
                assert {(await PLAIN.ask(url)).body for _ in range(20)} == {b"1"}
            assert {(await PLAIN.ask(url)).body for _ in range(20)} == {b"1" if fails else b"2"}
        assert_not_held(app)

    @pytest.mark.parametrize("kind", ["asgi_server", "tcp_server"])
    async def test_a_run_that_is_called_off_takes_no_client_as_it_stops(self, kind):
        (number, server), gate = numbered(kind), Gate()
        async with running(number, server, gate.service) as app:
            url = url_of(app, server)
            async with under_load(url, check=lambda reply: reply.body == b"1") as more:
                async with gate.holding(app, fails=True):
                    await more()
            await app.reload()
            assert (await PLAIN.ask(url)).body == b"3"
        assert_not_held(app)
        assert app.report.errors == ()

    @each_kind
    async def test_a_shutdown_before_the_switch_closes_the_port(self, kind):
        server, gate = make_server(kind, reloadable=True), Gate()

        async def reload():
            with pytest.raises(tl.Unavailable):
                await app.reload()

        async with running(server, gate.service) as app, trio.open_nursery() as nursery:
            url = url_of(app, server)
            nursery.start_soon(reload)
            await until(gate.reached.is_set)
            await stop(app)
        assert_not_held(app)
        assert await refused(url)

    async def test_a_server_that_only_holds_a_value_restarts_and_refuses_nobody(self):
        number, server = numbered(reloadable=False)
        async with running(number, server) as app:
            url = url_of(app, server)
            async with under_load(url, check=lambda reply: reply.whole):
                await app.reload()
                assert (await PLAIN.ask(url)).body == b"2"
        assert_not_held(app)

    async def test_a_tcp_handler_of_the_old_run_is_told_why(self):
        async def handler(stream, stop_token):
            await stream.send_all(b"hello ")
            await stop_token.wait()
            await stream.send_all(stop_token.cause.trigger.name.encode())

        server = tcp_server(handler, host="127.0.0.1", port=0, reloadable=True)
        async with running(server) as app, await PLAIN.dial(url_of(app, server)) as stream:
            assert await stream.receive_some() == b"hello "
            await app.reload()
            assert await receive_all(stream) == b"RESTART"
        assert_not_held(app)

    async def test_a_unix_socket_file_lasts_until_the_last_run(self, short_path):
        async def ask():
            async with PLAIN.speak(await trio.open_unix_socket(short_path)) as connection:
                return (await connection.ask()).body

        (number, server), gate = numbered(config=PLAIN.config(bind=f"unix:{short_path}")), Gate()
        async with running(number, server, gate.service) as app:
            async with gate.holding(app, fails=True):
                pass
            assert await ask() == b"1"
            await app.reload()
            assert await ask() == b"3"
        assert not await trio.Path(short_path).exists()


class TestAdminRoutes:
    @direct
    @pytest.mark.parametrize("reloadable", [True, False])
    @pytest.mark.parametrize("path", ["/reload", "/restart"])
    async def test_one_that_changes_its_own_server_is_answered(self, wire, path, reloadable):
        def make_app(number):
            run = b"%d" % next(runs)

            async def site(scope, receive, send):
                if scope["type"] == "http":
                    if scope["path"] == "/reload":
                        await tl.current_controller().reload()
                    elif scope["path"] == "/restart":
                        await tl.current_controller().restart("asgi_server")
                    await respond(send, run)

            return site

        runs, (number, _) = itertools.count(1), numbered()
        needs = {"number": number}
        server = asgi_server(make_app, wire.config(), needs=needs, reloadable=reloadable)
        async with running(number, server) as app:
            url = url_of(app, server)
            for run in b"1", b"2":
                assert (await wire.ask(url, path)).outcome == (200, run, True)
            assert (await wire.ask(url)).body == b"3"
        assert_not_held(app)

    async def test_one_hears_why_its_reload_failed(self, renewable):
        async def site(scope, receive, send):
            if scope["type"] == "http":
                try:
                    await tl.current_controller().reload()
                except ssl.SSLError as error:
                    await respond(send, str(error).encode())

        server = asgi_server(site, PLAIN.config(**renewable.settings), reloadable=True)
        async with running(server) as app:
            renewable.path.write_text("half a file")
            reply = await Wire("http1", tls=True).ask(url_of(app, server))
        assert b"certificate.pem" in reply.body
        assert_not_held(app)


class TestQuic:
    @staticmethod
    async def ask(address):
        async with Http3(address) as client:
            reply = await client.ask()
            client.quic.close()
            await client.flush()
            return reply.body

    @pytest.mark.parametrize("fails", [True, False])
    async def test_one_run_at_a_time_reads_the_socket(self, certificate, fails, caplog):
        number, server = numbered(config=PLAIN.config(quic_bind="127.0.0.1:0", **certificate))
        gate = Gate()
        async with running(number, server, gate.service) as app:
            address = await quic_address(app.value(server))
            async with gate.holding(app, fails=fails):
                assert await self.ask(address) == b"1"
            assert await quic_address(app.value(server)) == address
            assert await self.ask(address) == (b"1" if fails else b"2")
        assert_not_held(app)
        assert "BusyResourceError" not in caplog.text

    async def test_a_request_in_flight_is_answered_by_the_old_run(self, certificate, caplog):
        site = Site()
        config = PLAIN.config(quic_bind="127.0.0.1:0", **certificate)
        server = asgi_server(site, config, reloadable=True)
        async with running(server) as app:
            address = await quic_address(app.value(server))
            async with Http3(address) as client, trio.open_nursery() as nursery:
                await client.ask()
                reply = await client.start("/held")
                await site.has_seen("/held")
                nursery.start_soon(app.reload)
                await until(lambda: app.statistics().services["asgi_server"].restarts)
                site.go_on.set()
                assert (await client.finish(reply)).outcome == OK
            assert await self.ask(address) == b"ok"
        assert_not_held(app)
        assert "BusyResourceError" not in caplog.text


@asynccontextmanager
async def with_sites(kind, reloadable):
    """Yield a lifecycle, and a function that syncs its one member and returns that one's URL."""
    sites = tl.group(name="sites")

    def make(name, settings):
        return make_server(kind, port=settings["port"], reloadable=reloadable)

    async def sync(**settings):
        group = app.value(sites)
        await group.sync({"shop": settings} if settings else {}, make)
        return url_of(app, group.members["shop"]) if settings else None

    async with running(sites) as app:
        yield app, sync


@asynccontextmanager
async def taken_port():
    (listener,) = await trio.open_tcp_listeners(0, host="127.0.0.1")
    async with listener:
        yield listener.socket.getsockname()[1]


async def free_port():
    async with taken_port() as port:
        return port


class TestMembers:
    async def test_a_reloadable_one_keeps_one_address_as_it_gains_and_loses_another(self):
        def make(name, binds):
            return asgi_server(Site(), PLAIN.config(bind=binds), reloadable=True)

        sites, kept = tl.group(), f"127.0.0.1:{await free_port()}"
        async with running(sites) as app:
            group = app.value(sites)
            await group.sync({"shop": [kept]}, make)
            async with under_load(f"http://{kept}") as more:
                await group.sync({"shop": [kept, "127.0.0.1:0"]}, make)
                _, extra = app.value(group.members["shop"])
                assert (await PLAIN.ask(extra)).outcome == OK
                await more()
                await group.sync({"shop": [kept]}, make)
                assert await refused(extra)
        assert_not_held(app)

    @each_kind
    async def test_a_reloadable_one_is_replaced_on_its_port_with_no_failed_request(self, kind):
        async with with_sites(kind, reloadable=True) as (app, sync):
            url = await sync(port=(port := await free_port()))
            async with under_load(url) as more:
                for version in range(3):
                    assert await sync(port=port, version=version) == url
                    await more()
            await sync()
            assert await refused(url)
        assert_not_held(app)

    @each_kind
    async def test_any_other_is_replaced_on_its_port_after_it_has_stopped(self, kind):
        async with with_sites(kind, reloadable=False) as (app, sync):
            url = await sync(port=0)
            assert await sync(port=address_of(url)[1]) == url
            assert answered(await PLAIN.ask(url, "/livez"))
        assert_not_held(app)

    @each_kind
    @pytest.mark.parametrize("reloadable", [True, False])
    async def test_one_that_moves_to_another_port_closes_the_old(self, kind, reloadable):
        async with with_sites(kind, reloadable) as (app, sync):
            old = await sync(port=0)
            new = await sync(port=(port := await free_port()))
            assert address_of(new)[1] == port
            assert answered(await PLAIN.ask(new, "/livez"))
            assert await refused(old)
        assert_not_held(app)
        assert await refused(new)

    @each_kind
    async def test_a_reloadable_one_stays_if_its_new_port_is_taken(self, kind):
        async with with_sites(kind, reloadable=True) as (app, sync), taken_port() as port:
            async with under_load(await sync(port=0)):
                with pytest.RaisesGroup(OSError):
                    await sync(port=port)
        assert_not_held(app)

    @each_kind
    async def test_one_keeps_its_port_through_a_reload_and_a_restart(self, kind):
        async with with_sites(kind, reloadable=True) as (app, sync):
            async with under_load(await sync(port=0)) as more:
                await app.reload()
                await more()
                await app.restart("sites/shop")
            assert app.statistics().services["sites/shop"].restarts == 2
        assert_not_held(app)


def hosting_subtree(*services, **options):
    return tl.resource(lambda: tl.lifecycle(*services), name="host", **options)


class TestSubtrees:
    @each_kind
    @pytest.mark.parametrize("change", ["restart host", "restart it", "reload host", "reload it"])
    async def test_a_server_inside_keeps_its_port_and_fails_no_request(self, kind, change):
        server = make_server(kind, reloadable=change == "reload it")
        host = hosting_subtree(server, reloadable=change == "reload host")
        async with running(host) as app:
            url = url_of(app.value(host), server)
            async with under_load(url) as more:
                for _ in range(2):
                    before = app.value(host)
                    if change.startswith("reload"):
                        await app.reload()
                    else:
                        await app.restart(host if change == "restart host" else f"host/{kind}")
                    assert (app.value(host) is before) == change.endswith("it")
                    assert url_of(app.value(host), server) == url
                    await more()
        assert_not_held(app)
        assert await refused(url)

    @pytest.mark.parametrize("fails", [True, False])
    async def test_a_server_in_a_new_host_accepts_nothing_before_the_switch(self, fails):
        (number, server), gate = numbered(reloadable=False), Gate()
        host = hosting_subtree(number, server, reloadable=True)
        allowed = {b"1"} if fails else {b"1", b"2"}
        async with running(host, gate.service) as app:
            url = url_of(app.value(host), server)
            async with under_load(url, check=lambda reply: reply.body in allowed):
                async with gate.holding(app, fails=fails):
                    assert {(await PLAIN.ask(url)).body for _ in range(20)} == {b"1"}
            assert (await PLAIN.ask(url)).body == max(allowed)
        assert_not_held(app)
        assert await refused(url)

    @pytest.mark.parametrize("change", ["restart", "reload"])
    async def test_the_port_closes_if_the_new_subtree_has_no_server(self, change):
        server = make_server("tcp_server")
        plans = iter([[server], []])
        host = tl.resource(lambda: tl.lifecycle(*next(plans)), name="host", reloadable=True)
        async with running(host) as app:
            url = url_of(app.value(host), server)
            await (app.reload() if change == "reload" else app.restart(host))
            assert await refused(url)
        assert_not_held(app)
