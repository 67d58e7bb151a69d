"""Telling systemd how the lifecycle is doing."""

import os
import socket
from math import inf
from typing import Unpack

import trio

from .. import Controller, Service, ServiceState, State, StopToken, current_controller
from .._log import one_line
from .._service import Options
from ._common import named

VARIABLES = ("NOTIFY_SOCKET", "WATCHDOG_USEC", "WATCHDOG_PID")

_TROUBLE = (ServiceState.RESTARTING, ServiceState.FAILED)
_MAX_STATUS = 200


def systemd(**options: Unpack[Options]) -> Service[None]:
    """Report to systemd, for a unit with ``Type=notify``. Outside systemd it does nothing.

    It sends ``READY``, ``STOPPING`` and ``STATUS``, and with ``WatchdogSec=`` set, pings while
    liveness holds and all through shutdown. List it first, so that it covers the start too.
    The options are those of :class:`~trio_lifecycle.Service`.
    """
    named(options, "systemd")

    async def run(*, stop_token: StopToken, **needs: object) -> None:
        if not os.environ.get("NOTIFY_SOCKET"):
            await stop_token.wait()
            return
        app = current_controller()
        notifier = _Notifier(app)
        # Out of the environment while we run, so that no child speaks in our name.
        taken = {key: os.environ.pop(key) for key in VARIABLES if key in os.environ}
        try:
            with stop_token.scope():
                await notifier.follow()
        finally:
            os.environ.update(taken)
            notifier.update()
            if app.token.cancelled:
                # Others may still be stopping, and systemd would kill them if the pings ended.
                trio.lowlevel.spawn_system_task(notifier.follow, name="systemd notifier")

    return Service(run, **options)


class _Notifier:
    def __init__(self, app: Controller) -> None:
        self._app = app
        address = os.environ["NOTIFY_SOCKET"]
        self._address = "\0" + address[1:] if address.startswith("@") else address
        self._ping_every = _watchdog_seconds() / 2
        self._next_ping = trio.current_time() if self._ping_every < inf else inf
        self._trouble: dict[str, ServiceState] = {}
        self._told: tuple[State | None, str] = (None, "")

    async def follow(self) -> None:
        """Keep systemd informed until the lifecycle has stopped."""
        app = self._app
        # One task, which looks at the state whenever it wakes: it must be gone before the block is.
        with app.events() as events:
            while app.state is not State.STOPPED:
                self.update()
                if (now := trio.current_time()) >= self._next_ping:
                    if app.token.cancelled or (await app.liveness()).healthy:
                        self._send("WATCHDOG=1")
                    self._next_ping = now + self._ping_every
                    continue
                with trio.move_on_at(self._next_ping):
                    event = await events.receive()
                    if event.service is not None and event.state in _TROUBLE:
                        self._trouble[event.service] = ServiceState(event.state)
                    elif event.service is not None and event.state is not ServiceState.STARTING:
                        self._trouble.pop(event.service, None)

    def update(self) -> None:
        state = self._app.state
        status = state.value + (f": {self._app.token.cause}" if self._app.token.cause else "")
        status += "".join(f"; {name} is {bad.value}" for name, bad in self._trouble.items())
        status = one_line(status[:_MAX_STATUS])  # a line break would start a new assignment
        if (state, status) == self._told:
            return
        lines = [f"STATUS={status}"]
        if state is not self._told[0] and state is State.RUNNING:
            lines.insert(0, "READY=1")
        elif state is not self._told[0] and state is State.STOPPING:
            lines.insert(0, "STOPPING=1")
            if (left := self._app.token.deadline - trio.current_time()) < inf:
                lines.append(f"EXTEND_TIMEOUT_USEC={(max(left, 0) + 1) * 1e6:.0f}")
        if self._send("\n".join(lines)):
            self._told = state, status

    def _send(self, text: str) -> bool:
        try:
            with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as sock:
                sock.setblocking(False)
                sock.sendto(text.encode(), self._address)
        except OSError:  # losing touch with systemd is no reason to fail the program
            return False
        return True


def _watchdog_seconds() -> float:
    microseconds = os.environ.get("WATCHDOG_USEC", "0")
    if os.environ.get("WATCHDOG_PID", str(os.getpid())) != str(os.getpid()):
        return inf
    if not microseconds.isdecimal():
        raise ValueError(f"WATCHDOG_USEC must be a whole number, not {microseconds!r}")
    return int(microseconds) / 1e6 or inf
