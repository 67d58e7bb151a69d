"""The program of test_reload_under_load.py: a TLS server, a pool, and a consumer for each tenant.

It reads settings.json and certificate.pem from its working directory, and writes to saved.txt.
"""

import json
import logging
from collections import defaultdict
from contextlib import asynccontextmanager
from functools import partial
from math import inf

import trio
from hypercorn import Config

import trio_lifecycle as tl
from trio_lifecycle.adapters import asgi_server
from trio_lifecycle.adapters._listen import _server

# On a loaded machine, the test's process may pause for longer than the usual linger. None of its
# clients stays idle, so a long one costs no time.
_server._LINGER = 15

# The queues outlive their consumers, so a consumer that is replaced leaves no gap.
queues = defaultdict(lambda: trio.open_memory_channel(inf))
say = partial(print, flush=True)


async def read_settings():
    found = json.loads(await trio.Path("settings.json").read_text())
    if not isinstance(found["tenants"], dict):
        raise TypeError("tenants must map names to plans")
    return found


class Pool:
    def __init__(self, file):
        self.file = file

    async def save(self, item):
        # The pause lets a reload come in mid-use. Writing to a closed file would raise.
        await trio.sleep(0.005)
        self.file.write(item + "\n")


@asynccontextmanager
async def open_pool(settings):
    with open(settings["database"], "a", buffering=1) as file:  # noqa: ASYNC230
        say("opened", settings["version"])
        yield Pool(file)
    say("closed", settings["version"])


async def consume(name, plan, pool, stop_token):
    say("consuming", name, plan)
    async for item in stop_token.drain(queues[name][1]):
        with pool.use() as current:
            await current.save(item)


def consumer(name, plan):
    return tl.Service(partial(consume, name, plan), needs={"pool": tl.live(pool)})


async def follow(tenants, settings):
    await tenants.sync(settings["tenants"], consumer)
    say("synced", settings["version"], *sorted(tenants.members))


def make_api(settings, pool):
    async def api(scope, receive, send):
        if scope["type"] != "http":
            return
        _, tenant, item = scope["path"].split("/")
        with pool.use() as current:
            await trio.sleep(0.005)
            assert not current.file.closed
        # With no checkpoint between the test and the send, a tenant that leaves gets nothing late.
        now = settings.get()
        if known := tenant in now["tenants"]:
            queues[tenant][0].send_nowait(item)
        await send({"type": "http.response.start", "status": 202 if known else 404, "headers": []})
        await send({"type": "http.response.body", "body": b"%d" % now["version"]})

    return api


async def announce(urls):
    say("listening", *urls)


config = Config.from_mapping(
    bind="127.0.0.1:0",
    certfile="certificate.pem",
    keyfile="certificate.pem",
    errorlog=None,
    keep_alive_timeout=60,
)
settings = tl.job(read_settings, reloadable=True)
pool = tl.resource(open_pool, needs={"settings": settings}, reloadable=True)
tenants = tl.group(name="tenants")
follower = tl.job(follow, needs={"tenants": tenants, "settings": settings})
server = asgi_server(
    make_api, config, needs={"settings": tl.live(settings), "pool": tl.live(pool)}, reloadable=True
)

if __name__ == "__main__":
    logging.basicConfig(
        level=logging.INFO, format="@ %(levelname)s %(lifecycle_event)s %(message)s"
    )
    announcer = tl.job(announce, needs={"urls": server})
    tl.run(settings, pool, tenants, follower, server, announcer, shutdown_timeout=60)
