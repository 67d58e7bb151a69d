"""Making plain text of what users give us."""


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
