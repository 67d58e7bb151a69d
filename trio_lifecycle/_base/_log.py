"""The library's logger, and the fields that its records carry."""

import logging
from contextlib import suppress

logger = logging.getLogger("trio_lifecycle")


def log(
    level: int,
    service: str | None,
    event: str,
    message: str,
    *args: object,
    error: BaseException | None = None,
) -> None:
    """Log a line. A handler that raises, or an error that cannot be printed, harms nothing."""
    extra = {"service": service, "event": event}
    # A tuple, since logging would take the truth of an exception, which may be false.
    exc_info = None if error is None else (type(error), error, error.__traceback__)
    try:
        logger.log(level, message, *args, exc_info=exc_info, extra=extra, stacklevel=2)
    except Exception:
        if error is not None:  # the line itself names the error, so it is worth having alone
            with suppress(Exception):
                logger.log(level, message, *args, extra=extra, stacklevel=2)
