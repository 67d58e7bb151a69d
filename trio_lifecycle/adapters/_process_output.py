"""Seeing that all of a child's output is either read or counted."""

import subprocess
from collections.abc import AsyncIterator, Callable
from contextlib import ExitStack, asynccontextmanager
from math import inf
from typing import IO, Any

import trio

from .. import StopToken
from .._base._call_back import call_back
from .._base._errors import first_exit
from ._process_group import POLL, TIME_TO_KILL, open_pipe
from ._process_lines import Lines
from ._process_pipe import Pipe

Redirect = int | IO[Any] | None

# Once the child is stopping, a pipe that is not read for this long has no reader any more.
_READER_GONE = 1.0


class Output:
    """The pipes of one run: those that go to `fn`, and those that the program reads itself."""

    def __init__(self, fn: Callable[[str], object] | None, token: StopToken) -> None:
        self._fn = fn
        self._token = token
        #: What to give the child as `stdout` and `stderr`.
        self.streams: dict[str, Redirect] = {}
        #: The first error of `fn`, which also cancels `until_error`.
        self.error: BaseException | None = None
        self.until_error = trio.CancelScope()
        #: Whether the pipes' readers may go on after this run, so that it is too soon to count.
        self.readers_go_on = False
        self._failed = 0
        self._lines: list[Lines] = []
        self._raw: list[Pipe] = []
        self._write_ends = ExitStack()
        self._one_call = trio.Lock()
        # Shielded, since a service that is cancelled still has its child's last words to hear.
        self._flowing = trio.CancelScope(shield=True)
        self._has_flowed = trio.Event()

    @property
    def pipes(self) -> list[Pipe]:
        return [*self._raw, *(each.pipe for each in self._lines)]

    @asynccontextmanager
    async def open(self, **streams: Redirect) -> AsyncIterator[None]:
        """Keep the output flowing. Leave this once the child's group has gone."""
        # Carried past the nursery, which would wrap an error, or replace it with a Cancelled.
        raised: BaseException | None = None
        with ExitStack() as read_ends, self._write_ends:
            for name, stream in streams.items():
                self.streams[name] = self._redirect(name, stream, read_ends)
            async with trio.open_nursery() as nursery:
                nursery.start_soon(self._flow)
                try:
                    yield
                except BaseException as error:
                    raised = error
                nursery.cancel_scope.shield = True
                try:
                    await self._finish()
                finally:
                    self._flowing.cancel()
        self._count_lines()
        if not self.readers_go_on:
            self.count_unread()
        if (raised := self.error if self.error is not None else raised) is not None:
            raise raised

    def attach(self, child: trio.Process) -> None:
        """Give the process the streams that Trio would have given it."""
        self._write_ends.close()
        for pipe in self._raw:
            setattr(child, pipe.name, pipe)
        if child.stdin is not None and child.stdout is not None:
            child.stdio = trio.StapledStream(child.stdin, child.stdout)

    def make_room(self) -> None:
        for pipe in self.pipes:
            pipe.make_room(_READER_GONE if pipe in self._raw else inf)

    def count_unread(self) -> None:
        for pipe in self._raw:
            if left := len(pipe.held) + pipe.dropped:
                self._token.note_cut_short(
                    f"nobody read {_number(left, 'byte')} of its {pipe.name}: in place of a pipe, "
                    "pass output=fn to get each line to the very end, or subprocess.DEVNULL"
                )

    def _redirect(self, name: str, stream: Redirect, read_ends: ExitStack) -> Redirect:
        is_for_fn = stream is None and self._fn is not None
        if not is_for_fn and stream != subprocess.PIPE:
            return stream
        read, write = open_pipe(read_ends, self._write_ends)
        if is_for_fn:
            self._lines.append(Lines(Pipe(name, read)))
        else:
            self._raw.append(Pipe(name, read))
        return write

    async def _flow(self) -> None:
        with self._flowing:
            async with trio.open_nursery() as nursery:
                for pipe in self.pipes:
                    nursery.start_soon(pipe.fill)
                for lines in self._lines:
                    nursery.start_soon(lines.hand_to, self._call)
        self._has_flowed.set()

    async def _call(self, line: str) -> None:
        assert self._fn is not None
        async with self._one_call:
            try:
                await call_back(self._fn, line)
            except BaseException as error:
                if self._flowing.cancel_called:
                    raise
                self._failed += first_exit(error) is None
                self.error = error if self.error is None else self.error
                self.until_error.cancel()

    async def _finish(self) -> None:
        """Wait for the readers, but no longer than leaves time to say what they have missed."""
        for pipe in self.pipes:
            pipe.end()
        began = trio.current_time()
        with trio.move_on_after(POLL):
            await self._has_flowed.wait()
        while not self._has_flowed.is_set() or self._is_being_read():
            margin = min(TIME_TO_KILL, self._token.deadline - began) / 2
            if trio.current_time() >= self._token.deadline - margin:
                return
            await trio.sleep(POLL)  # the deadline may shrink

    def _is_being_read(self) -> bool:
        since = trio.current_time() - _READER_GONE
        return not self.readers_go_on and any(p.held and p.moved_at > since for p in self._raw)

    def _count_lines(self) -> None:
        if self._failed:
            self._token.note_cut_short(
                f"its output= function raised for {_number(self._failed, 'line')}: "
                "catch the error there, if such lines may be skipped"
            )
        if left := sum(each.count_left() for each in self._lines):
            self._token.note_cut_short(
                f"its output= function had no time for {_number(left, 'line')}: "
                "make it faster, or raise shutdown_timeout"
            )


def _number(count: int, unit: str) -> str:
    return f"{count:,} {unit}" + "s" * (count != 1)
