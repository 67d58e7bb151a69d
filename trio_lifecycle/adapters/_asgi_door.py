"""ASGI middleware that prepares clients for a server's stop."""

# Without this, the annotations of `send_response` would be evaluated for each request.
from __future__ import annotations

from collections.abc import Awaitable
from math import inf

import trio

from .. import StopToken
from ._asgi_lifespan import Lifespan
from ._asgi_websocket import WebSocket
from ._common import AsgiApp, Message, Receive, Send

_CLOSE = (b"connection", b"close")


class Door:
    def __init__(self, app: AsgiApp, shutdown: StopToken, turn: StopToken) -> None:
        self._app = app
        self._shutdown = shutdown
        self._turn = turn
        self.lifespan = Lifespan()
        self._is_shut = trio.Event()
        #: When a client was last left free to use its connection again.
        self.kept_alive_at = -inf
        #: How many calls of the app were cancelled.
        self.cut_off = 0

    def shut(self) -> None:
        """Let no more requests reach the app.

        One that arrives just as Hypercorn closes idle connections would run, but lose its answer.
        """
        self._is_shut.set()

    async def __call__(self, scope: Message, receive: Receive, send: Send) -> None:
        if scope["type"] == "lifespan":
            await self.lifespan.serve(self._app, scope, receive, send)
            return
        if self._is_shut.is_set():
            await _refuse(scope, send)
            return

        def send_response(message: Message) -> Awaitable[None]:
            # HTTP/2 forbids this header, and has its own way to say goodbye.
            if message["type"] == "http.response.start" and scope["http_version"] < "2":
                if self._shutdown.cancelled or self._turn.cancelled:
                    headers = [h for h in message.get("headers", ()) if h[0].lower() != _CLOSE[0]]
                    message = {**message, "headers": [*headers, _CLOSE]}
                else:
                    self.kept_alive_at = trio.current_time()
            return send(message)

        try:
            if scope["type"] == "http":
                await self._app(scope, receive, send_response)
            else:
                await WebSocket(receive, send).serve(self._app, scope, self._is_shut)
        except BaseException:
            if trio.current_effective_deadline() == -inf:
                self.cut_off += 1
            raise


async def _refuse(scope: Message, send: Send) -> None:
    kind = "http.response" if scope["type"] == "http" else "websocket.http.response"
    headers = [(b"content-length", b"0"), *([_CLOSE] if scope["http_version"] < "2" else [])]
    await send({"type": f"{kind}.start", "status": 503, "headers": headers})
    await send({"type": f"{kind}.body", "body": b""})
