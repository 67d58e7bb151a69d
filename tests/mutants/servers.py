"""The guards of the servers."""

from . import Mutant

# fmt: off
MUTANTS = [
    Mutant("serving the backlog", "adapters/_listen/_server",
           "range(2 * lease.address.backlog + 1)", "()", "adapters/test_tcp backlog"),
    Mutant("hanging up at the deadline", "adapters/_listen/_server",
           "in self._connections:\n                        connection.hang_up()",
           "in ():\n                        pass", "adapters/test_asgi stops_reading"),
    Mutant("descriptors kept for probes", "adapters/_listen/_server",
           "if self._crowded and is_crowded", "if False and is_crowded",
           "adapters/servers/test_crowds api-POST"),
    Mutant("the linger", "adapters/_listen/_server", "min(_LINGER, left / 4)", "0",
           "adapters/servers/test_draining may_still_send"),
    Mutant("a WebSocket handler catches up", "adapters/_asgi/_websocket",
           "await self._let_handler_catch_up()", "pass",
           "adapters/servers/test_draining before_the_stop"),
    Mutant("back-pressure on HTTP/2 output", "adapters/_asgi/_hypercorn",
           "while output is not None and", "while False and",
           "adapters/servers/test_settings no_credit"),
    Mutant("a client that has left is owed nothing", "adapters/_asgi/_connection",
           " and not self.has_hung_up()\n", "\n",
           "adapters/servers/test_draining has_left_is_not"),
    Mutant("a certfile alone is loaded", "adapters/_asgi/_tls",
           "config.keyfile = config.certfile", "pass", "adapters/servers/test_tls one_pem"),
    Mutant("TLS settings need a certificate", "adapters/_asgi/_tls",
           "if asked and config.certfile is None", "if False",
           "adapters/servers/test_tls no_certfile"),
    Mutant("a live socket file is refused", "adapters/_listen/_sources",
           "        _check_left_behind(path)\n", "",
           "adapters/servers/test_addresses answers_is_refused"),
    Mutant("only a GET's event stream is ended", "adapters/_asgi/_exchange",
           'self._scope["method"] in ("GET", "HEAD") and ', "",
           "adapters/servers/test_exchanges answers_a_post"),
    Mutant("back-pressure on HTTP/1 input", "adapters/_asgi/_exchange",
           "while self._is_http1 and self.is_full", "while False",
           "adapters/servers/test_exchanges slowed_down"),
    Mutant("connections are kept from children", "adapters/_listen/_server",
           "_forks.keep_from_children(client)", "pass", "adapters/servers/test_exchanges forked"),
]
# fmt: on
