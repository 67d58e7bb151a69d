"""The request to stop, as a service sees it."""

from collections.abc import AsyncIterator, Callable
from math import inf
from typing import Generic, Self, TypeVar
from weakref import WeakSet

import trio
from trio.lowlevel import checkpoint, enable_ki_protection

from .._base._text import text_of
from ._states import Shutdown, Trigger

T = TypeVar("T")


class StopToken:
    """A request to stop that, unlike cancellation, lets its holder finish its work.

    A service gets one by naming a ``stop_token`` parameter. To make one in a test,
    use :class:`~trio_lifecycle.testing.ManualToken`.
    """

    __slots__ = ("_cause", "_deadline", "_fired", "_on_cut_short", "_scopes")

    def __init__(self, _on_cut_short: Callable[[str], None], /) -> None:
        self._on_cut_short = _on_cut_short
        self._cause: Shutdown | None = None
        self._deadline = inf
        # Made on demand: most tokens use one of these at most.
        self._fired: trio.Event | None = None
        self._scopes: WeakSet[trio.CancelScope] | None = None

    def __repr__(self) -> str:
        return f"<StopToken {self._cause or 'not fired'}>"

    @property
    def cancelled(self) -> bool:
        """Whether it has fired."""
        return self._cause is not None

    @property
    def cause(self) -> Shutdown | None:
        """``None`` until it fires, and the same value ever after."""
        return self._cause

    @property
    def deadline(self) -> float:
        """When its holder will be cut short, on Trio's clock.

        It is infinite until the token fires, and only shrinks.
        """
        return self._deadline

    async def wait(self) -> None:
        """Wait until it fires."""
        if self._cause is not None:
            await checkpoint()
            return
        if self._fired is None:
            self._fired = trio.Event()
        await self._fired.wait()

    @enable_ki_protection
    def scope(self) -> trio.CancelScope:
        """Return a new cancel scope that this token cancels, to put around idle waits."""
        scope = trio.CancelScope()
        if self._cause is not None:
            scope.cancel()
        else:
            if self._scopes is None:
                self._scopes = WeakSet()
            self._scopes.add(scope)
        return scope

    def drain(self, channel: trio.MemoryReceiveChannel[T]) -> AsyncIterator[T]:
        """Iterate over ``channel`` until the token has fired and the channel is empty.

        For a restart it ends at once, and leaves the backlog to the next run. Like a
        plain ``async for``, it also ends when all senders have closed. It loses no item
        and closes nothing.
        """
        if not hasattr(channel, "receive_nowait"):
            raise TypeError(f"drain() takes the receiving end of a memory channel, not {channel!r}")
        return _Drain(self, channel)

    @enable_ki_protection
    def note_cut_short(self, why: str) -> None:
        """Say that the service had to drop work: this is logged, and the report is not clean."""
        self._on_cut_short(text_of(why))

    def _fire(self, cause: Shutdown, deadline: float) -> None:
        """Fire it, or if it has fired, only bring its deadline forward."""
        self._deadline = min(self._deadline, deadline)
        if self._cause is not None:
            return
        self._cause = cause
        if self._fired is not None:
            self._fired.set()
        for scope in self._scopes or ():
            scope.cancel("its stop token fired")


class _Drain(Generic[T]):
    # Not an async generator, which a `break` would leave for the garbage collector.

    def __init__(self, token: StopToken, channel: trio.MemoryReceiveChannel[T]) -> None:
        self._token = token
        self._channel = channel

    def __aiter__(self) -> Self:
        return self

    @enable_ki_protection
    async def __anext__(self) -> T:
        token = self._token
        while True:
            # Yielding first lets a busy sender get ahead, which spares us the scope below.
            await checkpoint()
            cause = token._cause
            if cause is not None and cause.trigger is Trigger.RESTART:
                raise StopAsyncIteration
            try:
                try:
                    return self._channel.receive_nowait()
                except trio.WouldBlock:
                    if cause is not None:
                        raise StopAsyncIteration from None
                with token.scope():
                    return await self._channel.receive()
            except trio.EndOfChannel:
                raise StopAsyncIteration from None
