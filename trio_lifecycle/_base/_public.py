"""Making public things show their public path, in tracebacks, reprs and pickles."""

import inspect
from collections.abc import Iterable
from typing import Any

#: The module in which each was defined, which the manual's build needs to find the source.
ORIGINS: dict[Any, str] = {}


def publish(namespace: dict[str, Any], names: Iterable[str]) -> None:
    for name in names:
        value = namespace[name]
        if inspect.isclass(value) or inspect.isfunction(value):
            ORIGINS[value] = value.__module__
            value.__module__ = namespace["__name__"]
