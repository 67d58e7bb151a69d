"""The mechanism under every server: where its sockets come from, and what is done with them.

`_address` says what is wanted, `_sources` provides it, and `_listeners` keeps it from one run to
the next. `_server` accepts, and runs, contains and drains each connection.
"""

from ._address import Address, parse_bind, resolve_all
from ._listeners import Claim
from ._server import Connection, Server
from ._sources import Lease

__all__ = [
    "Address",
    "Claim",
    "Connection",
    "Lease",
    "Server",
    "parse_bind",
    "resolve_all",
]
