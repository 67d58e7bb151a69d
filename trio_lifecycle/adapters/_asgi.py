"""An ASGI app, served by Hypercorn."""

from __future__ import annotations

import copy
import socket
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from types import ModuleType
from typing import TYPE_CHECKING, Any, Unpack, cast

import trio
from trio.lowlevel import Task

from .. import Service, StopToken, _arguments, current_controller
from .._call_back import call_back
from .._service import Options
from .._stacks import family
from ._asgi_door import Door
from ._common import AsgiApp, cannot_listen, named

if TYPE_CHECKING:
    from hypercorn.config import Config

# How long a keep-alive client gets to send its next request and be told to close.
_LINGER = 0.2
# The end of the turn is kept for the lifespan shutdown.
_LIFESPAN_SHARE = 0.05
_LIFESPAN_AT_MOST = 1.0


def asgi_server(
    app: Callable[..., Any], config: Config, **options: Unpack[Options]
) -> Service[list[str]]:
    """Serve an ASGI app with Hypercorn. It is ready once it listens; its value is the URLs.

    Responses carry ``Connection: close`` from the start of shutdown. At its turn it stops
    listening, closes WebSockets with code 1001, lets requests finish until just before its
    deadline, and runs the lifespan shutdown. It needs the ``hypercorn`` extra.

    Args:
        app: The ASGI app; or, with ``needs``, a function that makes it from those values.
        config: A ``hypercorn.Config``, which is copied. The token's deadline takes the place of
            its ``graceful_timeout``.
        options: Those of :class:`~trio_lifecycle.Service`.
    """
    _arguments.function("app", app)
    if not isinstance(config, import_hypercorn().Config):
        raise TypeError(
            "config must be Hypercorn's, such as "
            f'hypercorn.Config.from_mapping(bind="127.0.0.1:8000"), not {config!r}'
        )
    config = copy.copy(config)
    named(options, "asgi_server")

    async def run(
        *, task_status: trio.TaskStatus[list[str]], stop_token: StopToken, **needs: object
    ) -> None:
        made = await call_back(partial(app, **needs)) if "needs" in options else app
        await serve(_checked(made), config, stop_token, task_status)
        if not (
            options.get("main") or stop_token.cancelled or current_controller().token.cancelled
        ):
            raise RuntimeError(
                f"Hypercorn stopped by itself, at its max_requests of {config.max_requests}: "
                "pass restart=Restart() to start it again, or main=True to end the lifecycle"
            )

    service = Service(run, **options)
    if "needs" in options:
        if _arguments.parameters(app).positional[:3] == ("scope", "receive", "send"):
            raise TypeError(
                "with needs=, pass a function that makes the app from those values, not the app "
                "itself; to wait for services without taking their values, write after=[...]"
            )
        _arguments.check_call(app, _arguments.name_for(app, None), [], options["needs"])
    else:
        _checked(app)
    return service


def _checked(app: Any) -> AsgiApp:
    _arguments.function("the ASGI app", app)
    found = _arguments.parameters(app)
    if len(found.positional) < 3 and not found.takes_any_positional:
        raise TypeError(
            f"{app!r} is no ASGI app, which takes (scope, receive, send). "
            "If it makes one, call it, or pass needs= to have it called with those values"
        )
    return cast(AsgiApp, app)


def import_hypercorn() -> ModuleType:
    try:
        import hypercorn.trio
    except ImportError as error:
        raise ImportError(
            "this adapter needs Hypercorn: install the extra trio-lifecycle[hypercorn]"
        ) from error
    return hypercorn


async def serve(
    app: AsgiApp, config: Config, token: StopToken, task_status: trio.TaskStatus[list[str]]
) -> None:
    config = copy.copy(config)
    door = Door(app, current_controller().token, token)
    grace = trio.CancelScope()
    served = trio.Event()
    stalled: set[Task] = set()

    async def shutdown_trigger() -> None:
        await token.wait()
        now = trio.current_time()
        await trio.sleep_until(min(door.kept_alive_at + _LINGER, now + (token.deadline - now) / 4))
        door.shut()
        left = max(token.deadline - trio.current_time(), 0)
        config.graceful_timeout = left - min(left * _LIFESPAN_SHARE, _LIFESPAN_AT_MOST)
        grace.deadline = trio.current_time() + config.graceful_timeout

    async def hang_up_after_grace(server: Task) -> None:
        try:
            with grace:
                await served.wait()
        finally:
            while not served.is_set():
                stalled.update(_hang_up_on_stalled_clients(server))
                with trio.move_on_after(0.02, shield=True):
                    await served.wait()

    with _bound(config):
        try:
            async with trio.open_nursery() as nursery:
                nursery.start_soon(hang_up_after_grace, trio.lowlevel.current_task())
                try:
                    with door.lifespan.server_scope:
                        await import_hypercorn().trio.serve(
                            door,
                            config,
                            shutdown_trigger=shutdown_trigger,
                            task_status=task_status,
                            mode="asgi",
                        )
                finally:
                    served.set()
        finally:
            # Hypercorn cancels what outlasts its grace, and returns as if all were well.
            if door.cut_off or stalled:
                token.note_cut_short(
                    f"requests and WebSockets cut off: {door.cut_off}; "
                    f"clients that had stopped reading: {len(stalled)}"
                )
            if door.lifespan.error is not None:
                raise door.lifespan.error


@contextmanager
def _bound(config: Config) -> Iterator[None]:
    """Bind before the lifespan starts: after a failed bind, Hypercorn would never shut it down."""
    try:
        sockets = config.create_sockets()
    except OSError as error:
        # The sockets made so far are left open, and only the traceback still has them.
        for frame, _ in traceback.walk_tb(error.__traceback__):
            for local in frame.f_locals.values():
                for item in local if isinstance(local, list) else [local]:
                    if isinstance(item, socket.socket):
                        item.close()
        raise cannot_listen(", ".join([*config.bind, *config.insecure_bind]), error) from error
    vars(config)["create_sockets"] = lambda: sockets
    try:
        yield
    finally:
        for sock in [*sockets.secure_sockets, *sockets.insecure_sockets, *sockets.quic_sockets]:
            sock.close()


def _hang_up_on_stalled_clients(server: Task) -> Iterator[Task]:
    """Close each connection that Hypercorn is stuck writing to, and yield the task that was.

    Its writes are shielded, and it shows its connections to nobody, so one client that stops
    reading would defeat every timeout. The await stack is the only place to find the socket.
    """
    for task, _ in family([server]):
        in_hypercorn = False
        for frame, _ in task.iter_await_frames():
            module = frame.f_globals.get("__name__", "")
            if frame.f_code is trio.SocketStream.send_all.__code__ and in_hypercorn:
                frame.f_locals["self"].socket.close()
                yield task
            elif not module.startswith("trio."):
                in_hypercorn = module.startswith("hypercorn.")
