"""A service's place in a lifecycle: what stays the same from one run to the next."""

from collections.abc import Callable
from typing import Any, Generic, Protocol, TypeVar
from weakref import WeakSet

from .._data._loss import Loss
from .._data._restart import Restart
from .._observe._entry import Entry, Times
from .._rules._order import StartGate
from .._rules._streak import Streak
from .._runtime._backlog import Backlog
from .._runtime._runtime import Mover

R = TypeVar("R")


class Kept(Protocol):
    """Something that outlives a service's runs, such as its listening sockets."""

    def close(self) -> str | None:
        """Let go of it for good. Return what was lost with it, if anything."""


class Leftovers:
    """What a subtree leaves to its host when that restarts, until the host is back or is gone."""

    def __init__(self) -> None:
        #: Work left undone, by name. It is a loss only if the host never comes back.
        self.unfinished: dict[str, Loss] = {}
        self.kept: list[Kept] = []


class Place(Entry, Generic[R]):
    """A service's name, history and restart policy, and the runner that has its current value."""

    __slots__ = (
        "backlogs", "change", "first_start", "gates", "group", "is_down", "is_live", "leftovers",
        "on_finished", "others", "runner", "streak", "watchers",
    )  # fmt: skip

    def __init__(self, name: str, runner: R, times: Times, policy: Restart | None) -> None:
        Entry.__init__(self, name, times)
        self.runner = runner
        #: Its runners that are not current: one on trial, and those that have been replaced.
        self.others: tuple[R, ...] = ()
        self.streak = None if policy is None else Streak(policy)
        #: It has been taken down for a restart, and has not been up since.
        self.is_down = False
        #: Somebody reads its value through a `Live`.
        self.is_live = False
        self.leftovers: Leftovers | None = None
        #: The channels that it has drained, or that its subtrees have.
        self.backlogs: WeakSet[Backlog] | None = None
        #: How long it took to get ready for the first time.
        self.first_start: float | None = None
        #: Who goes on the agenda whenever one of its runners has moved.
        self.watchers: dict[Mover, None] | None = None
        #: The latest `Change` that has joined its queue.
        self.change: Any = None
        #: Until it is up again, the gates of the planned restarts that have taken it down.
        self.gates: tuple[StartGate[Any], ...] = ()
        # These two are for a member of a group.
        self.group: Place[R] | None = None
        self.on_finished: Callable[[], None] | None = None

    @property
    def holds_items(self) -> bool:
        """Whether a further run would find work in a channel that it drains."""
        return any(each.size and not each.is_dropped for each in self.backlogs or ())
