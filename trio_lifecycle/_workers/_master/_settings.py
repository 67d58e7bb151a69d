"""What `serve` was asked to do, and how it speaks."""

import logging
from dataclasses import dataclass
from math import inf

logger = logging.getLogger("trio_lifecycle_master")


@dataclass(frozen=True)
class Settings:
    #: The interpreter's arguments.
    program: list[str]
    workers: int
    start_timeout: float
    stall_timeout: float
    probation: float
    #: In bytes.
    max_memory: float = inf
    watches: bool = False
    logs_json: bool = False

    @property
    def beat_every(self) -> float:
        return min(self.stall_timeout / 4, 1)


class WorkerFailed(Exception):
    """A worker has ended, or could not start. The message is all that the user needs."""


def count_workers(count: int) -> str:
    return f"{count} worker" + "s" * (count != 1)
