"""When a failed service is worth another run."""

from dataclasses import dataclass

from .._base import _arguments
from .._base._errors import EXITS
from ._backoff import Backoff


@dataclass(frozen=True)
class Restart:
    """A service's restart policy.

    Args:
        limit: How many restarts in a row are allowed; ``None`` for no limit.
        backoff: The delays before them.
        reset_after: Being ready and healthy for this many seconds resets the count
            and the backoff.
        on: The exception class, or tuple of them, worth a restart. A group is worth
            one if all the errors in it are.
        unhealthy_after: Also restart after this many bad results in a row from one of
            the service's interval checks.
        during_shutdown: Go on restarting it during the shutdown too, until its turn runs out,
            so that it can finish its backlog. Default: while a channel that it has given to
            :meth:`StopToken.drain` holds items.
    """

    limit: int | None = None
    backoff: Backoff = Backoff()  # noqa: RUF009  (it is frozen)
    reset_after: float = 30.0
    on: type[BaseException] | tuple[type[BaseException], ...] = Exception
    unhealthy_after: int | None = None
    during_shutdown: bool | None = None

    def __post_init__(self) -> None:
        _arguments.count("limit", self.limit, least=0)
        _arguments.instance("backoff", self.backoff, Backoff)
        _arguments.seconds("reset_after", self.reset_after)
        _arguments.count("unhealthy_after", self.unhealthy_after, least=1)
        if not isinstance(self.during_shutdown, bool | None):
            raise TypeError(
                f"during_shutdown must be True, False or None, not {self.during_shutdown!r}"
            )
        for kind in self.on if isinstance(self.on, tuple) else (self.on,):
            if not (isinstance(kind, type) and issubclass(kind, BaseException)):
                raise TypeError(
                    f"on must be an exception class or a tuple of them, not {self.on!r}"
                )
            if issubclass(kind, EXITS):
                raise ValueError(f"{kind.__name__} is never restarted: take it out of on=")
        if self.on == () and self.unhealthy_after is None:
            raise ValueError("on=() restarts nothing: name an exception, or set unhealthy_after")
