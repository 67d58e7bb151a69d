"""Looking into exceptions and their groups."""

from collections.abc import Iterator
from contextlib import suppress

import trio

# Requests to end the program: they are never restarted, and are no failure.
EXITS = (KeyboardInterrupt, SystemExit)
# Trio's own locks and pipes wait while they handle these.
_MEANS_WAIT = (trio.WouldBlock, BlockingIOError)


def leaves(error: BaseException) -> Iterator[BaseException]:
    if isinstance(error, BaseExceptionGroup):
        for inner in error.exceptions:
            yield from leaves(inner)
    else:
        yield error


def first_exit(error: BaseException) -> BaseException | None:
    return next((leaf for leaf in leaves(error) if isinstance(leaf, EXITS)), None)


def split_cancelled(
    error: BaseException | None,
) -> tuple[BaseException | None, BaseException | None]:
    """Return the part that is cancellation, and the rest."""
    if isinstance(error, trio.Cancelled):
        return error, None
    if isinstance(error, BaseExceptionGroup):
        cancelled, rest = error.split(trio.Cancelled)
        if cancelled is not None:
            return cancelled, rest
    return None, error  # not `rest`, which is a copy


def displaced_by(cancelled: BaseException) -> list[BaseException]:
    """Return the errors that were on their way out when `cancelled` replaced them."""
    found: list[BaseException] = []
    seen: set[int] = set()
    todo: list[BaseException | None] = [cancelled]
    while todo:
        error = todo.pop()
        if error is None or id(error) in seen:
            continue
        seen.add(id(error))
        if isinstance(error, trio.Cancelled):
            todo.append(error.__context__)
        elif isinstance(error, BaseExceptionGroup) and error.subgroup(trio.Cancelled):
            todo += [*error.exceptions, error.__context__]
        elif not isinstance(error, _MEANS_WAIT):
            found.append(error)
    return found


def add_note(error: BaseException, note: str) -> None:
    with suppress(AttributeError, TypeError):  # a frozen exception takes none
        if note not in getattr(error, "__notes__", ()):
            error.add_note(note)


def describe(error: BaseException) -> str:
    """Return the type and message, of the leaves if it is a group."""
    parts = []
    for leaf in leaves(error):
        try:
            message = str(leaf)
        except Exception:
            message = "<str() failed>"
        parts.append(f"{type(leaf).__name__}: {message}" if message else type(leaf).__name__)
    return "; ".join(parts)
