"""Whether this process is a worker of `trio-lifecycle serve`. Asking costs no import."""

import os

NUMBER = "TRIO_LIFECYCLE_WORKER"
#: The master's PID, the descriptor of the link to it, and that of the master's own stderr.
LINK = "TRIO_LIFECYCLE_LINK"


def take_link() -> tuple[int, int] | None:
    """Return the two descriptors, once, if they are meant for this process."""
    fields = os.environ.pop(LINK, "").split()
    # A program that the worker started before it called `run` has inherited the variable too.
    if len(fields) < 3 or fields[0] != str(os.getppid()):
        return None
    return int(fields[1]), int(fields[2])
