"""Remembering a user's settings as they were, since they may be changed in place."""

import copy
import dataclasses
from contextlib import suppress
from types import MappingProxyType
from typing import Any

_PLAIN = frozenset({str, int, float, bool, bytes, type(None)})


class Settings:
    __slots__ = ("_attributes", "_value", "as_it_was")

    def __init__(self, value: object) -> None:
        self._value = value
        self.as_it_was: Any = value
        self._attributes: dict[str, Any] | None = None
        with suppress(Exception):  # what cannot be copied is compared as it is
            if _equals_only_itself(value):
                self._attributes = _true_copy(_public_attributes(value))
            else:
                self.as_it_was = _true_copy(value)

    @property
    def is_changed_in_place(self) -> bool:
        return self.as_it_was is not self._value and self.differ_from(self._value)

    def differ_from(self, value: object) -> bool:
        if self.as_it_was != value:
            return True
        return self._attributes is not None and self._attributes != _public_attributes(value)


def _equals_only_itself(value: object) -> bool:
    return type(value).__eq__ is object.__eq__


def _public_attributes(value: object) -> dict[str, Any]:
    return {name: each for name, each in vars(value).items() if not name.startswith("_")}


def _true_copy(value: Any) -> Any:
    other = _copy(value, frozenset())
    return other if other == value else value


def _copy(value: Any, above: frozenset[int]) -> Any:
    """Like `deepcopy`, but what equals only itself, as a client or a channel does, is kept."""
    kind = type(value)
    if kind in _PLAIN or _equals_only_itself(value) or id(value) in above:
        return value
    above |= {id(value)}
    if kind is dict or kind is MappingProxyType:
        return kind({key: _copy(each, above) for key, each in value.items()})
    if isinstance(value, tuple):
        return tuple.__new__(kind, [_copy(each, above) for each in value])
    other = copy.copy(value)
    if other is value:
        return value
    if isinstance(other, dict):
        other.update({key: _copy(each, above) for key, each in value.items()})
    elif isinstance(other, list):
        other[:] = [_copy(each, above) for each in value]
    elif dataclasses.is_dataclass(other):
        for field in dataclasses.fields(other):
            object.__setattr__(other, field.name, _copy(getattr(value, field.name), above))
    elif hasattr(other, "__dict__"):
        vars(other).update(_copy(vars(value), above))
    return other
