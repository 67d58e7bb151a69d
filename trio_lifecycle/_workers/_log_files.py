"""Opening log files anew, after something such as logrotate has moved them."""

import logging
from collections.abc import Iterable

from .._base._errors import describe
from .._base._log import log


def reopen(loggers: Iterable[logging.Logger]) -> None:
    """Reopen the files of these loggers, and of those that their records go on to."""
    found: dict[logging.Handler, None] = {}
    each: logging.Logger | None
    for each in loggers:
        while each is not None:
            found |= dict.fromkeys(each.handlers)
            each = each.parent if each.propagate else None
    for handler in found:
        if isinstance(handler, logging.FileHandler) and handler.stream is not None:
            _reopen(handler)


def _reopen(handler: logging.FileHandler) -> None:
    old = handler.stream
    assert old is not None
    try:
        new = open(old.name, "a", encoding=old.encoding, errors=old.errors)  # noqa: SIM115
        handler.setStream(new)
        old.close()
    except OSError as error:
        text = "cannot reopen a log file, and goes on with the old one: %s"
        log(logging.WARNING, None, "reopen_failed", text, describe(error))
