"""Which failures of Redis fail a leader's start, and that none of them shows the password."""

import logging
import socket
import tempfile
from contextlib import suppress
from functools import partial
from urllib.parse import quote

import pytest
import trio

import trio_lifecycle as tl
from trio_lifecycle.adapters import leader, redis_lock
from trio_lifecycle.testing import fake

from ...program.scripts import linux_only
from ...redis_server import RedisServer, needs_redis
from .candidate import Candidate, every_text, lead_once, start_error, until_degraded
from .contest import ask, leave_released
from .proxy import Proxy

pytestmark = [linux_only, needs_redis]

# Redis cuts an echo short, and changes its line ends, so a search for the whole would miss it.
PASSWORD = "hunter2/@%\n" + "é" * 100


def with_password(url, password=PASSWORD, user=""):
    return url.replace("//", f"//{user}:{quote(password, safe='')}@")


@pytest.fixture(autouse=True)
def no_password_is_logged(caplog):
    caplog.set_level(logging.DEBUG)
    yield
    for record in caplog.get_records("call"):
        assert record.name != "coredis"
        error = record.exc_info[1] if record.exc_info else None
        assert "hunter2" not in record.getMessage() + every_text(error)


async def refusal(url):
    error = await start_error(redis_lock(url, "sweep"))
    assert "hunter2" not in every_text(error)
    return str(error)


async def trouble(url):
    lock = redis_lock(url, "sweep")
    async with tl.lifecycle(Candidate(lock).service) as app:
        detail = await until_degraded(app)
        assert "hunter2" not in f"{detail} {lock!r} {app.status()} {app.diagram(deep=True)}"
    assert (app.report.clean, app.report.errors) == (True, ())
    return detail


async def test_the_right_password_works_and_any_other_fails_the_start():
    # The folders of pytest are too deep for the path of a Unix socket.
    with tempfile.TemporaryDirectory() as folder:
        with RedisServer(folder, options=["--unixsocket", f"{folder}/redis.sock"]) as server:
            leave_released(server, "-n", "2")
            ask(server, "config", "set", "requirepass", PASSWORD)
            tcp, unix = f"{server.url}/2", f"unix://{folder}/redis.sock?db=2"
            first = await lead_once(redis_lock(with_password(tcp), "sweep"))
            assert await lead_once(redis_lock(with_password(unix), "sweep")) > first
            assert "needs a password" in await refusal(tcp)
            assert "refused the user" in await refusal(with_password(tcp, "hunter2"))
            assert "refused the user" in await refusal(f"{tcp}?password=hunter2")
            assert "refused the user" in await refusal(tcp.replace("//", "//hunter2@"))
            assert "no such database" in await refusal(with_password(f"{server.url}/99"))
        assert "ConnectionRefusedError" in await trouble(with_password(tcp))
    assert "FileNotFoundError" in await trouble(with_password(unix))


@pytest.mark.parametrize("password", ["hunter2", PASSWORD, "hunter2" * 40], ids=len)
async def test_a_redis_without_hello_fails_the_start(tmp_path, password):
    with RedisServer(tmp_path, options=["--rename-command", "HELLO", ""]) as server:
        assert "lacks HELLO" in await refusal(with_password(server.url, password))


async def test_a_cluster_fails_the_start(tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        options = ["--cluster-enabled", "yes", "--cluster-port", str(probe.getsockname()[1])]
    with RedisServer(tmp_path, options=options) as server:
        assert "cluster" in await refusal(server.url)


@pytest.mark.parametrize("rule", ["-eval", "-info", "-set", "-del", "resetkeys"])
async def test_a_user_without_permission_fails_the_start(redis, rule):
    ask(redis, "acl", "setuser", "app", "on", ">hunter2", "~*", "+@all", rule)
    assert "allow EVAL" in await refusal(with_password(redis.url, "hunter2", "app"))


async def test_the_permissions_that_the_error_names_are_enough(redis):
    commands = ["+eval", "+info", "+time", "+get", "+set", "+incr", "+del", "+pexpire", "+pttl"]
    ask(redis, "acl", "setuser", "app", "on", ">hunter2", "~sweep", "~sweep:*", *commands)
    await lead_once(redis_lock(with_password(redis.url, "hunter2", "app"), "sweep"))
    assert ask(redis, "exists", "sweep") == "0"


@pytest.mark.parametrize("key", ["sweep", "sweep:fence", "sweep:notes"])
@pytest.mark.parametrize("command", ["set", "rpush"])
async def test_a_key_with_other_data_is_left_alone(redis, key, command):
    ask(redis, "del", key)
    ask(redis, command, key, "precious")
    assert "a key of its own" in await refusal(redis.url)
    read = ["get", key] if command == "set" else ["lindex", key, "0"]
    assert ask(redis, *read) == "precious"


async def test_a_full_redis_only_degrades(redis):
    ask(redis, "config", "set", "maxmemory", "1")
    assert "OOM" in await trouble(redis.url)


async def test_a_silent_redis_does_not_fail_the_start(redis):
    with Proxy(redis.port) as proxy:
        proxy.mode = "silent"
        service = leader(redis_lock(proxy.url, "sweep"), fake("work"), start_timeout=2)
        async with tl.lifecycle(service) as app:
            assert "did not answer" in await until_degraded(app)
    assert app.report.clean


async def test_a_wrong_password_that_shows_only_after_an_outage_fails_the_leader(redis):
    ask(redis, "config", "set", "requirepass", "other")
    with Proxy(redis.port) as proxy, pytest.raises(ExceptionGroup) as caught:
        proxy.mode = "refusing"
        async with tl.lifecycle(
            Candidate(redis_lock(with_password(proxy.url), "k")).service
        ) as app:
            await until_degraded(app)
            proxy.mode = "open"
            await trio.sleep(40)
    assert caught.group_contains(PermissionError)
    assert "hunter2" not in every_text(caught.value)


async def test_a_password_that_is_changed_later_only_degrades(redis):
    candidate = Candidate(redis_lock(redis.url, "sweep", ttl=1.5))
    async with tl.lifecycle(candidate.service) as app:
        await candidate.term()
        ask(redis, "config", "set", "requirepass", "other")
        ask(redis, "--no-auth-warning", "-a", "other", "client", "kill", "type", "normal")
        assert "needs a password" in await until_degraded(app)
    assert app.report.clean


GREETING = b"%3\r\n+proto\r\n:3\r\n+version\r\n+7.0.0\r\n+id\r\n:1\r\n"


@pytest.mark.parametrize(
    ("answers", "judge"),
    [
        ([b"-ERR not now, 'hunter2/@'\r\n"], trouble),
        ([b":hunter2\r\n"], trouble),
        ([b"+hunter2\r\n"], trouble),
        ([GREETING, b"-ERR not now, hunter2/@%\r\n"], trouble),
        ([b"HTTP/1.1 400 hunter2\r\n\r\n"], refusal),
    ],
)
async def test_no_echo_of_another_server_is_shown(nursery, answers, judge):
    async def answer(stream):
        with suppress(trio.BrokenResourceError):
            for each in answers:
                await stream.receive_some()
                await stream.send_all(each)
            async for _ in stream:
                pass

    (listener,) = await nursery.start(partial(trio.serve_tcp, answer, 0, host="127.0.0.1"))
    place = f"127.0.0.1:{listener.socket.getsockname()[1]}"
    assert place in await judge(with_password(f"redis://{place}", "hunter2/@%"))


def test_the_log_of_a_programs_own_clients_is_kept(caplog):
    redis_lock("redis://127.0.0.1:1", "sweep")
    logging.getLogger("coredis").error("of another client")
    assert caplog.messages == ["of another client"]
    caplog.clear()
