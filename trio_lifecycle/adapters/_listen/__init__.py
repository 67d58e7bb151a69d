"""The mechanism under every server: where its sockets come from, and what is done with them.

`_address` says what is wanted, `_sources` provides it, and `_listeners` keeps it from one run to
the next. `_server` accepts, and runs, contains and drains each connection, and `_stalls`
finds those whose clients make no progress.
"""

from ._address import parse_bind, resolve_all
from ._listeners import ListenerSet
from ._server import Connection, Server, server_service
from ._sources import Endpoint
from ._stalls import STALLED, UNSENT, Wait
from ._traffic import note_probe

__all__ = [
    "STALLED",
    "UNSENT",
    "Connection",
    "Endpoint",
    "ListenerSet",
    "Server",
    "Wait",
    "note_probe",
    "parse_bind",
    "resolve_all",
    "server_service",
]
