"""The default drain delay, which lasts for as long as a load balancer keeps sending."""

import signal
from math import inf

import pytest
import trio
import trio.testing
from starlette.applications import Starlette
from starlette.middleware import Middleware
from starlette.middleware.base import BaseHTTPMiddleware
from starlette.responses import PlainTextResponse
from starlette.routing import Mount, Route

import trio_lifecycle as tl
from trio_lifecycle.adapters import asgi_server, file_lock, leader, probe_app
from trio_lifecycle.adapters._listen._traffic import traffic_of

from ..helpers import logged
from .servers.apps import make_server, running, until, url_of
from .servers.clients import PLAIN, Wire


async def poll(app, path="/readyz"):
    async def send(message):
        pass

    await probe_app(app)({"type": "http", "method": "GET", "path": path}, None, send)


def timed():
    """Return a service, and a list that gets the time of its turn."""
    turns = []

    async def last(stop_token):
        await stop_token.wait()
        turns.append(trio.current_time())

    return tl.Service(last), turns


async def delay_after(polls, requests=(), how=signal.SIGTERM, path="/readyz", **options):
    """Return the delay, given the times of polls and requests, counted from the signal."""
    service, turns = timed()
    script = [(0, "stop"), *((at, "poll") for at in polls), *((at, "request") for at in requests)]
    zero = trio.current_time() + 1000
    app = tl.lifecycle(service, signals=True, **options)
    async with trio.open_nursery() as nursery:
        await nursery.start(app.run)
        for at, what in sorted(script):
            await trio.sleep_until(zero + at)
            if what == "poll":
                await poll(app, path)
            elif what == "request":
                traffic_of(app).note_request(trio.current_time())
            elif how is None:
                app.stop()
            else:
                signal.raise_signal(how)
    assert app.report.clean
    return pytest.approx(turns[0] - zero, abs=0.01)


STEADY = [-3.5, -2.5, -1.5, -0.5]
BURSTS = [at + n / 1000 for at in STEADY for n in range(20)]


@pytest.mark.parametrize(
    ("delay", "polls", "options"),
    [
        (2.25, STEADY, {}),
        (2.25, BURSTS, {}),
        (2.25, [*STEADY, 0.5, 1.5], {"requests": [-0.1]}),
        (2.75, STEADY, {"requests": [0.5]}),
        (3, STEADY, {"requests": range(9)}),
        (3, [-25, -15, -5], {}),
        (0.5, [-0.4, -0.25, -0.1], {}),
        (10.25, STEADY, {"requests": range(9), "shutdown_timeout": 80}),
        (30, STEADY, {"requests": range(99), "shutdown_timeout": inf}),
        (0, [], {"requests": range(9)}),
        (0, [-1.5, -0.5], {}),
        (0, [-13, -12, -11], {}),
        (0, [-900, -500, -1], {}),
        (0, STEADY, {"path": "/livez"}),
        (0, STEADY, {"how": signal.SIGINT}),
        (0, STEADY, {"how": None}),
        (0, STEADY, {"drain_delay": 0}),
        (1, STEADY, {"drain_delay": 1, "requests": range(9)}),
    ],
)
async def test_how_long_it_lasts(delay, polls, options, autojump_clock):
    assert await delay_after(polls, **options) == delay


async def test_it_is_logged(autojump_clock, caplog):
    caplog.set_level("INFO")
    await delay_after(STEADY)
    (record,) = logged(caplog, "draining")
    assert "until requests stop coming, for 3s at most" in record.message


def place(where, servers, urls, folder):
    """Return services that run the servers somewhere, and put their addresses in `urls`."""

    async def note(**values):
        for name, (first, *_) in values.items():
            is_url = isinstance(first, str)
            urls[name] = first if is_url else "http://{}:{}".format(*first.socket.getsockname())

    async def subtree(stop_token):
        async with tl.lifecycle(*services):
            await stop_token.wait()

    async def add(members):
        for server in servers.values():
            await members.add(server)
        app = tl.current_controller()
        await note(**{key: app.value(server) for key, server in servers.items()})

    members, services = tl.group(), [*servers.values(), tl.job(note, needs=servers)]
    match where:
        case "top":
            return services
        case "subtree":
            return [tl.Service(subtree)]
        case "group":
            return [members, tl.job(add, needs={"members": members})]
        case "leader":
            return [leader(file_lock(folder / "lock"), *services)]


async def each_second(clock, times, *asks):
    """Make each request once a second, on a clock that stands still in between."""
    statuses = []
    for _ in range(times):
        clock.jump(1)
        await trio.testing.wait_all_tasks_blocked()
        statuses += [(await wire.ask(url, path)).status for wire, url, path in asks]
    return statuses


async def run_out(clock, app):
    clock.rate = 1
    await until(lambda: app.state is tl.State.STOPPED)


@pytest.mark.parametrize("kind", ["asgi_server", "tcp_server"])
@pytest.mark.parametrize("where", ["top", "subtree", "group", "leader"])
async def test_real_polls_and_requests_count_from_anywhere(where, kind, mock_clock, tmp_path):
    urls, (service, turns), mock_clock.rate = {}, timed(), 1
    servers = {"probes": make_server("probe_server"), "api": make_server(kind)}
    services = place(where, servers, urls, tmp_path)
    options = {"signals": True, "drain_delay": None, "shutdown_timeout": 80}
    async with running(*services, service, **options) as app:
        await until(lambda: len(urls) == 2)
        mock_clock.rate = 0
        ready, request = (PLAIN, urls["probes"], "/readyz"), (PLAIN, urls["api"], "/")
        await each_second(mock_clock, 3, ready)
        signal.raise_signal(signal.SIGTERM)
        await app.token.wait()
        statuses = await each_second(mock_clock, 6, request)
        await each_second(mock_clock, 2, ready)
        before = list(turns)
        mock_clock.jump(0.3)
        await trio.testing.wait_all_tasks_blocked()
        after = list(turns)
        await run_out(mock_clock, app)
    assert (statuses, before, len(after)) == ([200] * 6, [], 1)


@pytest.mark.parametrize("protocol", ["http1", "h2"])
async def test_a_poll_of_mounted_probes_is_no_request(protocol, mock_clock):
    def make_app():
        routes = [
            Route("/", PlainTextResponse("ok")),
            Mount("/is", probe_app(tl.current_controller())),
        ]
        passing = Middleware(BaseHTTPMiddleware, dispatch=lambda request, go_on: go_on(request))
        return Starlette(routes=routes, middleware=[passing])

    server, (service, turns) = asgi_server(make_app, PLAIN.config(), needs={}), timed()
    options = {"signals": True, "drain_delay": None, "shutdown_timeout": 80}
    async with running(server, service, **options) as app:
        wire, url = Wire(protocol, tls=False), url_of(app, server)
        probes = (wire, url, "/is/readyz"), (wire, url, "/is/livez")
        await each_second(mock_clock, 3, *probes)
        signal.raise_signal(signal.SIGTERM)
        await app.token.wait()
        statuses = await each_second(mock_clock, 3, (wire, url, "/"), *probes)
        await each_second(mock_clock, 2, *probes)
        before = list(turns)
        mock_clock.jump(0.3)
        await trio.testing.wait_all_tasks_blocked()
        after = list(turns)
        await run_out(mock_clock, app)
    assert (statuses, before, len(after)) == ([200, 503, 200] * 3, [], 1)
