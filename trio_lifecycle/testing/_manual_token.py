"""A stop token for testing one worker alone."""

from math import inf

import trio

from .. import Shutdown, StopToken, Trigger
from .._base import _arguments


class _Notebook:
    def __init__(self, notes: list[str]) -> None:
        self._notes = notes

    def note_cut_short(self, why: str) -> None:
        self._notes.append(why)

    def watch_drain(self, channel: object) -> None:
        """A test has the channel, and can see for itself what is left."""


class ManualToken(StopToken):
    """A :class:`~trio_lifecycle.StopToken` that a test fires by hand."""

    #: What was passed to :meth:`~trio_lifecycle.StopToken.note_cut_short`.
    cut_short: list[str]

    def __init__(self) -> None:
        self.cut_short = []
        super().__init__(_Notebook(self.cut_short))

    def fire(
        self, trigger: Trigger = Trigger.STOP, reason: str = "", *, within: float = inf
    ) -> None:
        """Fire it, with a deadline ``within`` seconds from now, which nothing enforces.

        Firing it again keeps the first cause, and can only bring the deadline forward.
        """
        _arguments.instance("trigger", trigger, Trigger)
        deadline = trio.current_time() + _arguments.seconds("within", within)
        self._fire(Shutdown(trigger, reason), deadline)
