"""A server as a program's `main` service."""

import pytest

from ...children import child, expect, finish

PROGRAM = """
    from hypercorn import Config
    from trio_lifecycle.adapters import asgi_server, probe_server, tcp_server

    async def nothing(*arguments):
        pass

    tl.run({}, running)
"""
SERVERS = {
    "asgi_server": 'asgi_server(nothing, Config.from_mapping(bind="127.0.0.1:0"), main=True)',
    "probe_server": 'probe_server(host="127.0.0.1", port=0, main=True)',
    "tcp_server": 'tcp_server(nothing, host="127.0.0.1", port=0, main=True)',
}


@pytest.mark.parametrize("kind", SERVERS)
def test_one_that_sigterm_stops_exits_0(kind):
    with child(PROGRAM.format(SERVERS[kind])) as process:
        expect(process, "running")
        process.terminate()
        status, _, err = finish(process)
    assert (status, "Terminated, clean" in err) == (0, True), err
