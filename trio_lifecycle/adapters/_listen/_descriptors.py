"""Keeping the last few descriptors from clients, for the probes and the program itself."""

import os
import socket
import sys
from math import inf

if sys.platform != "win32":  # pragma: no branch
    import resource

_RESERVE_AT_MOST = 16


def reserve_starts() -> float:
    """Return the lowest descriptor that is in the reserve."""
    if sys.platform == "win32":  # pragma: no cover
        return inf
    limit, _ = resource.getrlimit(resource.RLIMIT_NOFILE)
    return inf if limit == resource.RLIM_INFINITY else limit - min(limit // 8, _RESERVE_AT_MOST)


def is_crowded(sock: socket.socket) -> bool:
    """Tell whether only the reserve is left. The system always gives out the lowest free number."""
    try:
        lowest = os.dup(sock.fileno())
    except OSError:
        return True
    os.close(lowest)
    return lowest >= reserve_starts()
