"""How long to wait before trying again."""

import random
from dataclasses import dataclass

from .._base import _arguments


@dataclass(frozen=True)
class Backoff:
    """Delays that grow after each failure in a row.

    Args:
        initial: The first delay, in seconds.
        maximum: No delay is longer than this.
        factor: Each delay is this many times the one before.
        jitter: Each delay is shortened at random by up to this fraction, from 0 to 1.
    """

    initial: float = 1.0
    maximum: float = 30.0
    factor: float = 2.0
    jitter: float = 0.2

    def __post_init__(self) -> None:
        _arguments.seconds("initial", self.initial, forever=False)
        _arguments.seconds("maximum", self.maximum)
        if self.maximum < self.initial:
            raise ValueError(
                f"maximum ({self.maximum}) is less than initial ({self.initial}): raise maximum"
            )
        if not (isinstance(self.factor, (int, float)) and self.factor >= 1):
            raise ValueError(f"factor must be 1 (a constant delay) or more, not {self.factor!r}")
        if not (isinstance(self.jitter, (int, float)) and 0 <= self.jitter <= 1):
            raise ValueError(f"jitter must be a fraction from 0 to 1, not {self.jitter!r}")

    def delay(self, earlier_failures: int) -> float:
        """Return the delay for a failure that follows this many others in a row."""
        if self.initial == 0:
            return 0.0
        try:
            full = min(self.initial * float(self.factor) ** earlier_failures, self.maximum)
        except OverflowError:
            full = self.maximum
        return full * (1 - self.jitter * random.random())
