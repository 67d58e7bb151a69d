"""A service's place in a lifecycle: what stays the same from one run to the next."""

from typing import Generic, Protocol, TypeVar

from .._data._restart import Restart
from .._observe._entry import Entry, Times
from .._rules._streak import Streak

R = TypeVar("R")


class Kept(Protocol):
    """Something that outlives a service's runs, such as its listening sockets."""

    def close(self) -> str | None:
        """Let go of it for good. Return what was lost with it, if anything."""


class Place(Entry, Generic[R]):
    """A service's name, history and restart policy, and the runner that has its current value."""

    __slots__ = ("is_down", "runner", "streak", "unfinished")

    def __init__(self, name: str, runner: R, times: Times, policy: Restart | None) -> None:
        super().__init__(name, times)
        self.runner = runner
        self.streak = None if policy is None else Streak(policy)
        #: It has been taken down for a restart, and has not been up since.
        self.is_down = False
        #: What its subtree left undone at a restart. That is a loss only if it never comes back.
        self.unfinished: dict[str, str] | None = None
