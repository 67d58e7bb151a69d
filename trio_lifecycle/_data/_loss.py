"""Work that was left undone."""

from enum import Enum, auto
from typing import NamedTuple


class Kind(Enum):
    CUT_SHORT = auto()
    #: A `main` service was cut short by nothing but the request to stop.
    INTERRUPTED = auto()
    ABANDONED = auto()


class Loss(NamedTuple):
    #: Whose it is, as the lifecycle that records it knows that service.
    name: str
    #: How much, and what to change.
    why: str
    kind: Kind = Kind.CUT_SHORT
    #: Whether it leaves a batch unfinished.
    is_main: bool = False

    def within(self, prefix: str) -> "Loss":
        """Turn a whole path into the name that the lifecycle with this prefix knows."""
        return self._replace(name=self.name.removeprefix(prefix))

    def inside(self, host: str) -> "Loss":
        return self._replace(name=f"{host}/{self.name}")
