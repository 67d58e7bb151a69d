"""A TCP server that drains."""

import logging
from collections.abc import Awaitable, Callable
from typing import Unpack

import trio

from .. import Service, StopToken, _arguments
from .._errors import describe
from .._log import log, one_line
from .._service import Options
from ._common import cannot_listen, check_port, named

# Clients that keep coming must not keep the listener open.
_BACKLOG_SECONDS = 0.5


def tcp_server(
    handler: Callable[..., Awaitable[object]],
    *,
    host: str | None,
    port: int,
    **options: Unpack[Options],
) -> Service[list[trio.SocketListener]]:
    """Call ``await handler(stream)`` for each connection. Its value is the listeners.

    At its turn it stops accepting and waits for the handlers. A handler gets the ``needs``, and
    the server's ``stop_token`` if it names one. Its error is logged, never raised, and its stream
    is closed when it ends. ``host`` and ``port`` are as for :func:`trio.open_tcp_listeners`.
    """
    _arguments.function("handler", handler)
    check_port(port)
    name = named(options, "tcp_server")

    async def run(
        *,
        task_status: trio.TaskStatus[list[trio.SocketListener]],
        stop_token: StopToken,
        **needs: object,
    ) -> None:
        if "stop_token" in keywords:
            needs["stop_token"] = stop_token

        async def handle(stream: trio.SocketStream) -> None:
            try:
                async with stream:
                    await handler(stream, **needs)
            except* Exception as group:
                text = "a handler of %r failed: %s"
                why = one_line(describe(group))
                error = group.exceptions[0] if len(group.exceptions) == 1 else group
                log(logging.ERROR, name, "handler_error", text, name, why, error=error)

        try:
            listeners = await trio.open_tcp_listeners(port, host=host)
        except OSError as error:
            raise cannot_listen(f"{host or '*'}:{port}", error) from error
        async with trio.open_nursery() as connections:
            try:
                task_status.started(listeners)
                with stop_token.scope():
                    kept = [_KeptOpen(listener) for listener in listeners]
                    await trio.serve_listeners(handle, kept, handler_nursery=connections)
                # Closing a listener resets the clients in its backlog, who think they are in.
                with trio.move_on_after(_BACKLOG_SECONDS):
                    for listener in listeners:
                        while listener.socket.is_readable():
                            connections.start_soon(handle, await listener.accept())
            finally:
                for listener in listeners:
                    listener.socket.close()

    service = Service(run, **options)
    needed = options.get("needs", {})
    keywords = _arguments.check_call(handler, "handler", ["stop_token"], needed, leading=1)
    return service


class _KeptOpen(trio.abc.Listener[trio.SocketStream]):
    """Keeps `serve_listeners` from closing a listener."""

    def __init__(self, listener: trio.SocketListener) -> None:
        self._listener = listener

    async def accept(self) -> trio.SocketStream:
        return await self._listener.accept()

    async def aclose(self) -> None:
        await trio.lowlevel.checkpoint()
