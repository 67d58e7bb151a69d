"""How far the shutdown of a lifecycle has got."""

from typing import Any

from .._data._states import Shutdown
from .._rules._budget import DEFAULT_TIMEOUT, Budget
from .._rules._order import Wave


class Countdown:
    """What runners need to know about the shutdown. Only `Stopper` changes it."""

    def __init__(self, timeout: float | None) -> None:
        #: The length of the budget, and of that of each planned stop.
        self.timeout = DEFAULT_TIMEOUT if timeout is None else timeout
        #: The user has given no number, so that length is no hard bound.
        self.is_default = timeout is None
        #: This lifecycle, or one around it, has been triggered. So nothing is restarted.
        self.is_ending = False
        # These are set when this lifecycle itself is triggered.
        self.cause: Shutdown | None = None
        self.budget: Budget | None = None
        self.wave: Wave[Any] | None = None
