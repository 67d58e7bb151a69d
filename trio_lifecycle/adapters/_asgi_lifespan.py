"""Making an ASGI lifespan's failure the service's.

Left to itself, Hypercorn announces that it is ready after a failed startup, loses the error
of a failed shutdown, and crashes if the app just returns.
"""

import trio

from ._common import AsgiApp, Message, Receive, Send


class Lifespan:
    def __init__(self) -> None:
        #: To put around the server. A failure cancels it.
        self.server_scope = trio.CancelScope()
        self.error: Exception | None = None

    async def serve(self, app: AsgiApp, scope: Message, receive: Receive, send: Send) -> None:
        seen = set()

        async def noting_receive() -> Message:
            message = await receive()
            seen.add(message["type"])
            return message

        async def noting_send(message: Message) -> None:
            seen.add(message["type"])
            if message["type"].endswith(".failed"):
                await trio.lowlevel.checkpoint_if_cancelled()  # Starlette calls that a failure
                self._fail(RuntimeError(f"{message['type']}: {message.get('message', '')}"))
            else:
                await send(message)

        try:
            await app(scope, noting_receive, noting_send)
        except Exception as error:
            if self.error is None and "lifespan.startup.complete" not in seen:
                raise  # ASGI's way of saying that the app has no lifespan
            self._fail(error)
        if self.error is not None:
            await trio.sleep_forever()  # raises Cancelled, so Hypercorn goes no further
        for phase in "lifespan.startup", "lifespan.shutdown":
            if phase not in seen:
                await receive()
            if f"{phase}.complete" not in seen:
                await send({"type": f"{phase}.complete"})

    def _fail(self, error: Exception) -> None:
        self.error = error
        self.server_scope.cancel()
