"""Making plain text of what users give us."""

from collections.abc import Iterable
from typing import TypeVar

T = TypeVar("T")


def unique_names(pairs: Iterable[tuple[str, T]]) -> dict[str, T]:
    """Make a dict that loses nothing: a name that is taken becomes `name (2)`, and so on."""
    result: dict[str, T] = {}
    uses: dict[str, int] = {}
    for name, value in pairs:
        unique = name
        while unique in result:
            uses[name] = uses.get(name, 1) + 1
            unique = f"{name} ({uses[name]})"
        result[unique] = value
    return result


def text_of(value: object) -> str:
    """Like `str`, but it never raises, and never returns a subclass with habits of its own."""
    try:
        return str.__str__(str(value))
    except BaseException:
        return "<str() failed>"


def one_line(text: str) -> str:
    """Escape what would break a line or drive a terminal."""
    if text.isprintable():
        return text
    return "".join(char if char.isprintable() else repr(char)[1:-1] for char in text)
