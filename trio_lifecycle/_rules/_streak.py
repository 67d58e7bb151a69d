"""Deciding whether a failed service gets another run, and after how long."""

from .._base._errors import EXITS, is_a, leaves
from .._data._restart import Restart

_TIME_TO_RESTART = 60.0
_TIMES_THE_FIRST_START = 4


class Streak:
    """One service's failures in a row, judged by its restart policy."""

    __slots__ = ("_count", "_healthy_since", "backoff", "due_at", "first_start", "policy")

    def __init__(self, policy: Restart) -> None:
        self.policy = policy
        self._count = 0
        self._healthy_since: float | None = None
        #: From a failure that is granted a restart until that launch, the seconds to wait.
        self.backoff: float | None = None
        self.due_at = 0.0
        #: How long the service took to get ready for the first time.
        self.first_start: float | None = None

    def covers(self, error: BaseException) -> bool:
        on = self.policy.on
        return all(is_a(leaf, on) and not is_a(leaf, EXITS) for leaf in leaves(error))

    def healthy(self, now: float) -> None:
        if self._healthy_since is None:
            self._healthy_since = now

    def unhealthy(self, now: float) -> None:
        if self._healthy_since is not None and now - self._healthy_since >= self.policy.reset_after:
            self._count = 0
        self._healthy_since = None

    def forget(self) -> None:
        self._count = 0

    def grant_restart(self, now: float) -> float | None:
        """Count a failure. Return the backoff, or None if the limit has been reached."""
        self.unhealthy(now)
        if self.backoff is None:  # a run that fails twice, say on its way out, counts once
            if self._count == self.policy.limit:
                return None
            self.backoff = self.policy.backoff.delay(self._count)
            self._count += 1
        self.start_backoff(now)
        return self.backoff

    def time_to_restart(self, last_attempt: float) -> float:
        """Return how long a restarted run may take to get ready.

        If none has been ready yet, scale from the last attempt, so that each try gets longer.
        """
        usual = last_attempt if self.first_start is None else self.first_start
        return max(_TIME_TO_RESTART, _TIMES_THE_FIRST_START * usual)

    def start_backoff(self, now: float) -> None:
        self.due_at = now + (self.backoff or 0)
