"""Silent and slow clients, in numbers that use up the process's descriptors."""

import socket
from contextlib import ExitStack
from itertools import product

import pytest

from ...children import child, finish

PROGRAM = """
    import resource
    from hypercorn import Config
    from trio_lifecycle.adapters import asgi_server, probe_server

    async def reads(scope, receive, send):
        while scope["type"] == "http" and (await receive()).get("more_body"):
            pass
        if scope.get("path") == "/wait":
            await tl.current_controller().token.wait()

    async def announce(probes, api):
        resource.setrlimit(resource.RLIMIT_NOFILE, (64, 64))
        say(probes[0].rsplit(":", 1)[1], api[0].rsplit(":", 1)[1])

    probes = probe_server(host="127.0.0.1", port=0)
    config = Config.from_mapping(bind="127.0.0.1:0", keep_alive_timeout=1000, errorlog=None)
    api = asgi_server(reads, config)
    tl.run(probes, api, tl.job(announce, needs={"probes": probes, "api": api}))
"""
SLOW_UPLOAD = b"POST / HTTP/1.1\r\nhost: t\r\ncontent-length: 9\r\n\r\nx"
# These are neither idle nor stalled, so none of them can be sent away.
LONG_POLL = b"GET /wait HTTP/1.1\r\nhost: t\r\n\r\n"
CROWDS = [*product(["probes", "api"], [b"", b"GET /li", SLOW_UPLOAD]), ("api", LONG_POLL)]


@pytest.mark.parametrize(("crowded", "opening"), CROWDS)
def test_a_crowd_cannot_keep_a_probe_from_being_answered(crowded, opening):
    with child(PROGRAM) as process:
        ports = dict(zip(["probes", "api"], process.stdout.readline().split(), strict=True))
        with ExitStack() as stack:

            def connect(server):
                address = "127.0.0.1", int(ports[server])
                return stack.enter_context(socket.create_connection(address, timeout=20))

            for _ in range(90):
                connect(crowded).sendall(opening)
            if crowded == "api":  # a probe that came sooner would find descriptors to spare
                next(line for line in process.stderr if "cannot accept for now" in line)
            # This is well within the idle time after which the crowd would be sent away anyhow.
            probe = connect("probes")
            probe.settimeout(4)
            probe.sendall(b"GET /livez HTTP/1.1\r\nhost: t\r\n\r\n")
            answer = probe.recv(1000)
        process.terminate()
        status, _, err = finish(process)
    assert answer.startswith(b"HTTP/1.1 200")
    assert status == 0, err
    assert err.count("cannot accept for now") <= 20
