"""Whether this process is a worker of `trio-lifecycle serve`. Asking costs no import."""

import os
from typing import NamedTuple

NUMBER = "TRIO_LIFECYCLE_WORKER"
#: The master's PID, the descriptor of the link to it, that of its stderr, and any options.
LINK = "TRIO_LIFECYCLE_LINK"
LOG_JSON = "log-json"


class Inheritance(NamedTuple):
    link: int
    stderr: int
    logs_json: bool


def take_link() -> Inheritance | None:
    """Return what the master has passed on, once, if that is meant for this process."""
    fields = os.environ.pop(LINK, "").split()
    # A program that the worker started before it called `run` has inherited the variable too.
    if len(fields) < 3 or fields[0] != str(os.getppid()):
        return None
    return Inheritance(int(fields[1]), int(fields[2]), LOG_JSON in fields[3:])
