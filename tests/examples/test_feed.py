"""The feed example, as a real process with real clients."""

import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest
import trio
from trio_websocket import ConnectionClosed

from docs.examples.demo import free_ports
from tests.adapters.web import open_websocket

FEED = Path(__file__).parents[2] / "docs" / "examples" / "feed.py"


@pytest.fixture
def feed():
    [port] = free_ports(1)
    with subprocess.Popen([sys.executable, FEED], env={**os.environ, "PORT": str(port)}) as server:
        try:
            yield server, port
        finally:
            server.kill()


async def until_listening(server, port):
    while server.poll() is None:
        try:
            return await (await trio.open_tcp_stream("127.0.0.1", port)).aclose()
        except OSError:
            await trio.sleep(0.05)


async def until(client, prefix):
    while not (message := await client.get_message()).startswith(prefix):
        pass
    return message


async def next_tick(client):
    _, number, _, pid = (await until(client, "tick ")).split()
    return int(number), int(pid)


async def test_the_feed_outlives_its_child_and_stops_cleanly(feed):
    server, port = feed
    with trio.fail_after(45):
        await until_listening(server, port)
        async with open_websocket([f"http://127.0.0.1:{port}"]) as client:
            number, first_child = await next_tick(client)
            following = await next_tick(client)
            count = await until(client, "clients ")

            os.kill(first_child, signal.SIGKILL)
            child = first_child
            while child == first_child:
                _, child = await next_tick(client)

            server.terminate()
            with pytest.raises(ConnectionClosed) as closed:
                while True:
                    await client.get_message()
            status = await trio.to_thread.run_sync(server.wait, abandon_on_cancel=True)

    assert following == (number + 1, first_child)
    assert count == "clients 1"
    assert closed.value.reason.code == 1001
    assert status == 0
    with pytest.raises(ProcessLookupError):
        os.kill(child, 0)


async def test_a_client_that_leaves_is_no_longer_counted(feed):
    server, port = feed
    urls = [f"http://127.0.0.1:{port}"]
    with trio.fail_after(45):
        await until_listening(server, port)
        async with open_websocket(urls) as client:
            async with open_websocket(urls):
                await until(client, "clients 2")
            count = await until(client, "clients 1")

    assert count == "clients 1"
