"""Fitting text to a terminal, on which a character may take no column, or two."""

import unicodedata

from ._text import one_line


def columns(text: str) -> int:
    if text.isascii():
        return len(text)
    return sum(
        0 if unicodedata.combining(char) else 1 + (unicodedata.east_asian_width(char) in "WF")
        for char in text
    )


def fit(name: str, width: int) -> str:
    """Pad a name to `width` columns, or shorten its middle: names often differ at the end."""
    keep = width
    short = name
    while columns(short) > width:
        keep -= 1
        short = f"{name[: keep - keep // 2]}~{name[len(name) - keep // 2 :]}"
    return short + " " * (width - columns(short))


def wrap(text: str, width: int, indent: str, *, max_lines: int) -> list[str]:
    """Escape text and break it into lines. What is too much for them is cut, and marked so."""
    rest = one_line(text[: 4 * width * max_lines])  # a message may be megabytes long
    lines: list[str] = []
    while rest:
        lead = indent + ("  " if lines else "")
        room = width - len(lead)
        if columns(rest) <= room:
            line, rest = rest, ""
        elif len(lines) == max_lines - 1:
            line, rest = _head(rest, room - 4) + " ...", ""
        else:
            line = _head(rest, room)
            if (space := line.rfind(" ")) > len(line) // 2:
                line = line[:space]
            rest = rest[len(line) :].lstrip()
        lines.append(lead + line)
    return lines


def _head(text: str, width: int) -> str:
    text = text[:width]
    while columns(text) > width:
        text = text[:-1]
    return text
