"""What a service remembers from one run to the next."""

from typing import Any


class Memory:
    """It outlasts restarts and reloads, of the service and of the hosts around it."""

    __slots__ = ("inner", "values")

    def __init__(self) -> None:
        self.values: dict[Any, Any] = {}
        #: That of each service in its subtrees, by name.
        self.inner: dict[str, Memory] = {}

    def of(self, name: str) -> "Memory":
        if name not in self.inner:
            self.inner[name] = Memory()
        return self.inner[name]
