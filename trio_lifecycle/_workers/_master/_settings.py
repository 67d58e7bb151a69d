"""What `serve` was asked to do, and how it speaks."""

import logging
from dataclasses import dataclass

logger = logging.getLogger("trio_lifecycle_master")


@dataclass(frozen=True)
class Settings:
    #: The interpreter's arguments.
    program: list[str]
    workers: int
    start_timeout: float
    stall_timeout: float


class WorkerFailed(Exception):
    """A worker has ended, or could not start. The message is all that the user needs."""


class WorkerLost(WorkerFailed):
    """That has happened in a set that is in service, so the worker is replaced."""
