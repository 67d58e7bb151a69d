"""Saying goodbye on a WebSocket, which Hypercorn would just hold until its grace ends."""

import logging

import trio

from .._errors import leaves
from .._log import log
from ._common import AsgiApp, Message, Receive, Send

_GOING_AWAY = 1001
_CONNECTION_LOST = 1006
_PUSHER_GRACE = 1.0


class _Closed(ConnectionError):
    """ASGI asks for an OSError from a send on a closed connection."""


class WebSocket:
    def __init__(self, receive: Receive, send: Send) -> None:
        self._receive = receive
        self._send = send
        self._accepted = trio.Event()
        self._closed = False
        self._said_goodbye = False
        self._receiving = trio.CancelScope()
        self._has_work = False  # it has received something, and not come back for more

    async def serve(self, app: AsgiApp, scope: Message, stopping: trio.Event) -> None:
        try:
            async with trio.open_nursery() as nursery:
                nursery.start_soon(self._say_goodbye, stopping, nursery.cancel_scope)
                await app(scope, self.receive, self.send)
                nursery.cancel_scope.cancel()
        except ExceptionGroup as group:
            if not all(map(self._is_from_goodbye, leaves(group))):
                raise

    async def receive(self) -> Message:
        self._has_work = False
        with trio.CancelScope() as self._receiving:
            if not self._said_goodbye:
                message = await self._receive()
                self._has_work = message["type"] != "websocket.connect"
                self._closed |= message["type"] == "websocket.disconnect"
                return message
        self._has_work = True  # its clean-up
        await trio.lowlevel.checkpoint()
        return {"type": "websocket.disconnect", "code": _GOING_AWAY}

    async def send(self, message: Message) -> None:
        closing = message["type"] == "websocket.close"
        if self._said_goodbye:
            if closing:
                return
            self._has_work = True  # its clean-up
            raise _Closed("the server is going away")
        self._closed |= closing
        await self._send(message)
        if message["type"] == "websocket.accept":
            self._accepted.set()

    async def _say_goodbye(self, stopping: trio.Event, handler: trio.CancelScope) -> None:
        await stopping.wait()
        await self._accepted.wait()
        if not self._closed:
            self._said_goodbye = True
            self._receiving.cancel()
            await self._send({"type": "websocket.close", "code": _GOING_AWAY})
        # A handler that only pushes would not notice until it next had something to say.
        await trio.sleep(_PUSHER_GRACE)
        if not self._has_work:
            text = "cancelled a WebSocket handler that had nobody left to send to"
            log(logging.INFO, None, "websocket_cancelled", text)
            handler.cancel()

    def _is_from_goodbye(self, error: BaseException) -> bool:
        """Frameworks turn a disconnection into an exception of their own, which is no error."""
        disconnect = getattr(error, "code", None) in (_GOING_AWAY, _CONNECTION_LOST)
        return isinstance(error, _Closed) or (self._said_goodbye and disconnect)
