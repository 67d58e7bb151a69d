"""A WebSocket feed of the lines that a child process prints. The child is restarted if it dies."""

import os
import sys
from contextlib import suppress

import trio
from hypercorn import Config
from starlette.applications import Starlette
from starlette.routing import WebSocketRoute
from starlette.websockets import WebSocketDisconnect

import trio_lifecycle as tl
from trio_lifecycle.adapters import asgi_server, process

TICKER = """
import itertools, os, time
for n in itertools.count():
    print("tick", n, "from", os.getpid())
    time.sleep(0.1)
"""

clients = set()  # the sending end of each client's queue


def publish(message):
    for queue in clients:
        with suppress(trio.WouldBlock):  # a slow client misses messages, and holds up no other
            queue.send_nowait(message)


async def count_clients():
    publish(f"clients {len(clients)}")


async def push(messages, websocket):
    with suppress(WebSocketDisconnect):
        async for message in messages:
            await websocket.send_text(message)


async def feed(websocket):
    await websocket.accept()
    queue, messages = trio.open_memory_channel(100)
    clients.add(queue)
    try:
        async with trio.open_nursery() as nursery:
            nursery.start_soon(push, messages, websocket)
            # Sending to a client that has left raises nothing: only receiving tells.
            while (await websocket.receive())["type"] != "websocket.disconnect":
                pass
            nursery.cancel_scope.cancel()
    finally:
        clients.remove(queue)


api = Starlette(routes=[WebSocketRoute("/", feed)])

if __name__ == "__main__":
    config = Config.from_mapping(bind=f"127.0.0.1:{os.environ.get('PORT', 8000)}")
    command = [sys.executable, "-u", "-c", TICKER]
    ticker = process(command, name="ticker", output=publish, restart=tl.Restart())
    tl.run(
        ticker,
        tl.periodic(count_clients, every=1),
        asgi_server(api, config),
    )
