import logging
import math
import socket
import tempfile
from urllib.parse import quote

import pytest
import trio
import trustme

import trio_lifecycle as tl
from trio_lifecycle.adapters import redis_lock

from ...program.scripts import linux_only
from ...redis_server import RedisServer, needs_redis
from .candidate import Candidate, descriptors, lead_once, until, until_degraded
from .contest import FOREVER, ask
from .proxy import Proxy

pytestmark = [linux_only, needs_redis]


@pytest.mark.parametrize(
    "wrong",
    [
        *({"ttl": ttl} for ttl in (0, -1, math.nan, math.inf, "15", None)),
        *({"key": key} for key in ("", None)),
        *({"url": url} for url in ("", None, "127.0.0.1:1", "http://:hunter2@127.0.0.1:1")),
        *({"url": url} for url in ("redis://", "redis://:hunter2@127.0.0.1:port", "unix://")),
        {"url": "redis://:hunter2/x@127.0.0.1:1"},
        {"url": "redis://127.0.0.1:1/sweep"},
    ],
    ids=str,
)
def test_a_bad_argument_is_refused_at_once(wrong):
    with pytest.raises((TypeError, ValueError)) as caught:
        redis_lock(**{"url": "redis://127.0.0.1:1", "key": "sweep", **wrong})
    assert "hunter2" not in str(caught.value)


async def test_it_keeps_a_token_that_expires_and_a_number_that_does_not(redis):
    candidate = Candidate(redis_lock(redis.url, "sweep", ttl=FOREVER))
    async with tl.lifecycle(candidate.service):
        number = await candidate.term()
        assert sorted(ask(redis, "keys", "*").split()) == ["sweep", "sweep:fence"]
        assert FOREVER / 2 < int(ask(redis, "ttl", "sweep")) <= FOREVER
    assert ask(redis, "keys", "*") == "sweep:fence"
    assert ask(redis, "get", "sweep:fence") == str(number)
    assert ask(redis, "ttl", "sweep:fence") == "-1"


async def test_the_key_of_another_holder_is_neither_renewed_nor_released(redis):
    candidate = Candidate(redis_lock(redis.url, "sweep", ttl=1))
    async with tl.lifecycle(candidate.service) as app:
        await candidate.term()
        ask(redis, "set", "sweep", "another")
        await until(lambda: not candidate.leading)
    assert (ask(redis, "get", "sweep"), ask(redis, "ttl", "sweep")) == ("another", "-1")
    assert (app.report.clean, app.report.errors) == (True, ())


async def test_a_password_and_a_unix_socket_work_and_no_password_is_shown(caplog):
    caplog.set_level(logging.DEBUG)
    password, shown = "hunter2/@%", []
    # The folders of pytest are too deep for the path of a Unix socket.
    with tempfile.TemporaryDirectory() as folder:
        options = ["--requirepass", password, "--unixsocket", f"{folder}/redis.sock"]
        with RedisServer(folder, options=options) as server:
            tcp = f"redis://:{quote(password, safe='')}@127.0.0.1:{server.port}/2"
            unix = f"unix://:{quote(password, safe='')}@{folder}/redis.sock?db=2"
            first = await lead_once(redis_lock(tcp, "sweep"))
            assert await lead_once(redis_lock(unix, "sweep")) > first
            for url in server.url, tcp.replace("@", "x@"), f"{server.url}?password=hunter2", tcp:
                if url == tcp:
                    server.kill()
                lock = redis_lock(url, "sweep")
                async with tl.lifecycle(Candidate(lock).service) as app:
                    shown += [await until_degraded(app), lock, app.status(), app.diagram(deep=True)]
                assert app.report.clean
    assert "hunter2" not in f"{shown} {caplog.text}"


async def test_a_cancelled_wait_leaks_no_lock_and_no_descriptor(redis):
    def candidate():
        return Candidate(redis_lock(redis.url, "sweep", ttl=FOREVER))

    before = descriptors()
    holder, standby = candidate(), candidate()
    async with tl.lifecycle(holder.service):
        await holder.term()
        async with tl.lifecycle(standby.service) as app:
            await trio.sleep(0.3)
    assert (standby.numbers, app.report.clean) == ([], True)
    # A stop after more and more steps, so also between the request and its answer.
    for steps in range(80):
        async with tl.lifecycle(candidate().service) as app:
            for _ in range(steps):
                await trio.lowlevel.checkpoint()
        assert app.report.clean
        assert ask(redis, "exists", "sweep") == "0", steps
    assert descriptors() <= before


@pytest.mark.parametrize("mode", ["refusing", "silent"])
async def test_a_release_that_cannot_reach_redis_does_not_spoil_the_stop(redis, mode):
    with Proxy(redis.port) as proxy:
        candidate = Candidate(redis_lock(proxy.url, "sweep", ttl=FOREVER))
        async with tl.lifecycle(candidate.service) as app:
            await candidate.term()
            proxy.mode = mode
    assert (app.report.clean, app.report.errors) == (True, ())


async def test_a_certificate_for_another_host_is_refused_unless_the_url_allows_it(tmp_path):
    authority, ca, pem = trustme.CA(), tmp_path / "ca.pem", tmp_path / "server.pem"
    authority.cert_pem.write_to_path(ca)
    authority.issue_cert("localhost").private_key_and_cert_chain_pem.write_to_path(pem)
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    options = ["--tls-port", str(port), "--tls-auth-clients", "no"]
    options += ["--tls-cert-file", pem, "--tls-key-file", pem]
    with RedisServer(tmp_path, options=options):
        await lead_once(redis_lock(f"rediss://localhost:{port}?ssl_ca_certs={ca}", "sweep"))
        url = f"rediss://127.0.0.1:{port}?ssl_ca_certs={ca}"
        async with tl.lifecycle(Candidate(redis_lock(url, "sweep")).service) as app:
            await until_degraded(app)
        await lead_once(redis_lock(f"{url}&ssl_check_hostname=false", "sweep"))
        await lead_once(redis_lock(f"{url}&ssl_cert_reqs=none", "sweep"))
