"""The library's logger, and the fields that its records carry."""

import logging

logger = logging.getLogger("trio_lifecycle")


def log(
    level: int,
    service: str | None,
    event: str,
    message: str,
    *args: object,
    error: BaseException | None = None,
) -> None:
    extra = {"service": service, "event": event}
    logger.log(level, message, *args, exc_info=error, extra=extra, stacklevel=2)


def one_line(text: str) -> str:
    """Escape what would break a line or drive a terminal."""
    if text.isprintable():
        return text
    return "".join(char if char.isprintable() else repr(char)[1:-1] for char in text)
