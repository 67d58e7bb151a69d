"""Seeding Trio's scheduler. This is the only module that uses private Trio names.

They are the two that Trio's own Hypothesis plugin uses.
"""

import random
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import trio._core._run

_scheduler: Any = trio._core._run


@contextmanager
def seeded(seed: int) -> Iterator[None]:
    """Shuffle each batch of tasks by `seed`. It fixes `random` too, and so backoff jitter."""
    was_deterministic = _scheduler._ALLOW_DETERMINISTIC_SCHEDULING
    states = _scheduler._r.getstate(), random.getstate()
    _scheduler._ALLOW_DETERMINISTIC_SCHEDULING = True
    _scheduler._r.seed(seed)
    random.seed(seed)
    try:
        yield
    finally:
        _scheduler._ALLOW_DETERMINISTIC_SCHEDULING = was_deterministic
        _scheduler._r.setstate(states[0])
        random.setstate(states[1])
