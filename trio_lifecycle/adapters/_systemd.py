"""Telling systemd how the lifecycle is doing."""

import errno
import os
import signal
import socket
import time
from collections import deque
from contextlib import suppress
from math import inf
from typing import Unpack

import trio

from .. import (
    Controller,
    Fact,
    Options,
    ReloadState,
    Service,
    ServiceState,
    Shutdown,
    State,
    StopToken,
    Trigger,
    current_controller,
)
from .._base._errors import describe, leaves
from .._base._forks import keep_from_children, no_fork, release
from .._base._text import one_line
from ._common import named

VARIABLES = ("NOTIFY_SOCKET", "WATCHDOG_USEC", "WATCHDOG_PID")

_MAX_STATUS = 200
_TROUBLE = (ServiceState.RESTARTING, ServiceState.FAILED)
_ANNOUNCEMENTS = {State.RUNNING: "READY=1", State.STOPPING: "STOPPING=1"}
# These pass by themselves. Any other error means that nobody is listening.
_SHORTAGES = (errno.EAGAIN, errno.ENOBUFS, errno.ENOMEM, errno.EMFILE, errno.ENFILE)
# A socket that is not connected cannot wait for room, so it tries again after this long.
_RETRY = 0.05
# The wait for room at the service's last turn, or half of that turn if that is less.
_LAST_CHANCE = 0.5


def systemd(**options: Unpack[Options]) -> Service[None]:
    """Report to systemd, for a unit with ``Type=notify`` or ``Type=notify-reload``.

    It sends ``READY``, ``RELOADING``, ``STOPPING`` and ``STATUS``, and with ``WatchdogSec=`` set,
    pings while liveness holds and all through shutdown. Outside systemd it does nothing.
    List it first, so that it covers the start too.
    The options are those of :class:`~trio_lifecycle.Service`.
    """
    named(options, "systemd")
    if options.get("reloadable"):
        raise ValueError(
            "systemd() reports reloads, and cannot take part in one: "
            "put reloadable=True on the services that are to be reloaded"
        )

    async def run(*, stop_token: StopToken, **needs: object) -> None:
        if not os.environ.get("NOTIFY_SOCKET"):
            await stop_token.wait()
            return
        app = current_controller()
        notifier = _Notifier(app)
        # Out of the environment while we run, so that no child speaks in our name.
        taken = {key: os.environ.pop(key) for key in VARIABLES if key in os.environ}
        try:
            with app.watch(notifier.on_fact), stop_token.scope():
                await notifier.follow()
        finally:
            os.environ.update(taken)
            try:
                notifier.update()
                if app.token.cancelled:
                    await notifier.flush(stop_token)
            finally:
                if app.token.cancelled:
                    # Others may still be stopping, and systemd would kill them if the pings ended.
                    trio.lowlevel.spawn_system_task(notifier.finish, name="systemd notifier")
                else:
                    notifier.close()

    return Service(run, **options)


class _Notifier:
    def __init__(self, app: Controller) -> None:
        self._app = app
        #: The services that have gone down, and have not been ready since.
        self._troubled = {
            name: each.state
            for name, each in app.statistics().services.items()
            if each.state in _TROUBLE
        }
        self._watchdog = _watchdog_seconds()
        self._next_ping = trio.current_time() if self._watchdog < inf else inf
        self._next_retry = inf
        self._sleep = trio.CancelScope()
        self._reload_status = ""
        self._state: State | None = None
        # Each announcement must arrive, and in order. Of the statuses, only the latest matters.
        self._unsent: deque[str] = deque()
        self._told_status = ""
        self._socket = _Socket(os.environ["NOTIFY_SOCKET"])

    async def follow(self) -> None:
        """Keep systemd informed until the lifecycle has stopped."""
        app = self._app
        # One task, which looks at the state whenever it wakes: it must be gone before the block is.
        with app.events() as events:
            while app.state is not State.STOPPED:
                self.update()
                if trio.current_time() >= self._next_ping:
                    await self._ping()
                    continue
                with trio.move_on_at(min(self._next_ping, self._next_retry)) as self._sleep:
                    await events.receive()

    def on_fact(self, fact: Fact) -> None:
        if fact.depth or fact.role not in ("current", "removed"):
            return
        if isinstance(fact.state, ReloadState):
            self._on_reload(fact.state is ReloadState.RELOADING, fact.error)
        elif fact.service is None:
            pass
        elif isinstance(fact.state, ServiceState) and fact.state in _TROUBLE:
            self._troubled[fact.service] = fact.state
        elif fact.kind == "forgotten" or fact.state not in (None, ServiceState.STARTING):
            self._troubled.pop(fact.service, None)
            self.wake()

    def _on_reload(self, begins: bool, error: BaseException | None) -> None:
        """Announce a reload at once, since it may be over before our task next runs."""
        self.update()
        if begins:
            self._reload_status = "; reloading"
        elif error is None or self._app.token.cancelled:
            self._reload_status = ""
        else:
            self._reload_status = f"; the last reload failed: {_types(error)}"[: _MAX_STATUS // 2]
        # At any other time, READY=1 would say what is not so.
        if self._state is State.RUNNING:
            # One reload stands for all that systemd has yet to hear of, which bounds the queue.
            while begins and "RELOADING=1" in self._unsent:
                self._unsent.pop()
            self._unsent.append("RELOADING=1" if begins else "READY=1")
        self.update()
        self.wake()  # there may be a retry to wait for

    def wake(self) -> None:
        self._sleep.cancel()

    async def flush(self, token: StopToken) -> None:
        """Wait briefly for room for the announcements, since the process may be about to end."""
        began = trio.current_time()
        while self._unsent and self._next_retry < inf:
            until = began + min(_LAST_CHANCE, (token.deadline - began) / 2)
            if trio.current_time() >= until:
                return
            with trio.CancelScope(shield=True):  # a service that is cancelled owes them too
                await trio.sleep_until(min(self._next_retry, until))
            self.update()

    async def finish(self) -> None:
        try:
            await self.follow()
        finally:
            self.close()

    def close(self) -> None:
        self._socket.close()

    def update(self) -> None:
        """Note any change of state, and send as much as there is room for."""
        state = self._app.state
        if state is not self._state and state in _ANNOUNCEMENTS:
            self._unsent.append(_ANNOUNCEMENTS[state])
        self._state = state
        status = self._status()
        self._next_retry = inf
        try:
            while self._unsent:
                self._socket.send(*self._lines(self._unsent[0]), f"STATUS={status}")
                self._unsent.popleft()
                self._told_status = status
            if status != self._told_status:
                self._socket.send(f"STATUS={status}")
                self._told_status = status
        except OSError as error:  # losing touch with systemd is no reason to fail the program
            if error.errno in _SHORTAGES:
                self._next_retry = trio.current_time() + _RETRY

    def _status(self) -> str:
        cause = self._app.token.cause
        status = self._app.state.value + (
            f": {_without_secrets(cause)}" if cause else self._reload_status
        )
        for name, state in self._troubled.items():
            if len(status) >= _MAX_STATUS:
                break
            status += f"; {name} is {state.value}"
        return one_line(status[:_MAX_STATUS])  # a line break would start a new assignment

    def _lines(self, announcement: str) -> list[str]:
        """Add what depends on the moment of sending."""
        if announcement == "RELOADING=1":
            # By this, on the real clock, systemd tells that the reload follows its signal.
            return [announcement, f"MONOTONIC_USEC={time.monotonic_ns() // 1000}"]
        left = self._app.token.deadline - trio.current_time()
        if announcement == "STOPPING=1" and left < inf:
            return [announcement, f"EXTEND_TIMEOUT_USEC={(max(left, 0) + 1) * 1e6:.0f}"]
        return [announcement]

    async def _ping(self) -> None:
        began = trio.current_time()
        if self._app.token.cancelled or (await self._app.liveness()).healthy:
            with suppress(OSError):
                self._socket.send("WATCHDOG=1")
                self._next_ping = began + self._watchdog / 2
                return
        # Half of the time has gone already, so the next regular ping would be too late.
        self._next_ping = trio.current_time() + self._watchdog / 20


class _Socket:
    """Kept open, since descriptors may run out, and not connected, since systemd may bind anew."""

    def __init__(self, address: str) -> None:
        self._address = "\0" + address[1:] if address.startswith("@") else address
        self._socket: socket.socket | None = None

    def send(self, *lines: str) -> None:
        if self._socket is None:
            with no_fork():
                self._socket = socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM)
                keep_from_children(self._socket)
            self._socket.setblocking(False)
        self._socket.sendto("\n".join(lines).encode(errors="backslashreplace"), self._address)

    def close(self) -> None:
        if self._socket is not None:
            with no_fork():
                release(self._socket)
                self._socket.close()


# Every local user can read the status, and an error's text may hold a password.


def _types(error: BaseException) -> str:
    return ", ".join(dict.fromkeys(describe(leaf).partition(": ")[0] for leaf in leaves(error)))


def _without_secrets(cause: Shutdown) -> Shutdown:
    if cause.trigger is Trigger.STOP and cause.reason not in signal.Signals.__members__:
        return Shutdown(cause.trigger)  # its reason is the program's, and may quote an error
    # The reason for a failure reads "service: type: text".
    return Shutdown(cause.trigger, ": ".join(cause.reason.split(": ")[:2]))


def _watchdog_seconds() -> float:
    microseconds = os.environ.get("WATCHDOG_USEC", "0")
    if os.environ.get("WATCHDOG_PID", str(os.getpid())) != str(os.getpid()):
        return inf
    if not microseconds.isdecimal():
        raise ValueError(f"WATCHDOG_USEC must be a whole number, not {microseconds!r}")
    return int(microseconds) / 1e6 or inf
