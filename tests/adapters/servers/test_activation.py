"""Under systemd's socket activation, an unchanged program takes the sockets that it is given."""

import os
import signal
import socket
import subprocess
import sys
import textwrap
import uuid
from contextlib import ExitStack, contextmanager

import pytest
import trio

from ...children import PRELUDE, child, expect, finish
from .apps import KINDS, answered
from .clients import OK, PLAIN, needs_program, only
from .http3 import Http3

pytestmark = needs_program("systemd-socket-activate")

SERVERS = """
import subprocess
from hypercorn import Config
from trio_lifecycle.adapters import asgi_server, probe_server, tcp_server

async def site(scope, receive, send):
    if scope["type"] == "http":
        await send({"type": "http.response.start", "status": 200, "headers": []})
        await send({"type": "http.response.body", "body": b"ok"})

async def handler(stream):
    await stream.receive_some()
    await stream.send_all(b"HTTP/1.1 200 OK\\r\\ncontent-length: 2\\r\\n\\r\\nok")

def web(options={}, **settings):
    return asgi_server(site, Config.from_mapping(errorlog=None, **settings), **options)

def server(kind, port, host="127.0.0.1"):
    if kind == "asgi_server":
        return web(bind=f"{host}:{port}")
    if kind == "probe_server":
        return probe_server(host=host, port=port)
    return tcp_server(handler, host=host, port=port)
"""


def free_ports(count):
    sockets = [socket.create_server(("127.0.0.1", 0)) for _ in range(count)]
    ports = [sock.getsockname()[1] for sock in sockets]
    for sock in sockets:
        sock.close()
    return ports


def local(port):
    return f"http://127.0.0.1:{port}"


@contextmanager
def activated(program, *addresses, options=()):
    """Listen on `addresses`. The program is started by the first client."""
    # The tool drops the environment, which coverage and the import path may need.
    kept = [f"--setenv={name}" for name in os.environ if name.startswith(("COVERAGE", "PYTHON"))]
    listen = [f"--listen={address}" for address in addresses]
    python = [sys.executable, "-c", PRELUDE + SERVERS + textwrap.dedent(program)]
    command = ["systemd-socket-activate", *options, *kept, *listen, *python]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    with subprocess.Popen(command, text=True, **pipes) as process:
        try:
            for _ in addresses:
                line = process.stderr.readline()
                assert line.startswith("Listening on"), line
            yield process
        finally:
            process.kill()


def stop(process):
    """Stop the program, which must end well, and return the rest of its output."""
    expect(process, "running")
    process.send_signal(signal.SIGTERM)
    status, output, errors = finish(process)
    assert status == 0, errors
    return output


async def test_each_server_finds_its_own_socket_whatever_the_order():
    ports = free_ports(3)
    program = f"tl.run(*map(server, {KINDS}, {ports}), running)"
    with activated(program, *[f"127.0.0.1:{port}" for port in ports[::-1]]) as process:
        # The first client has connected before the program exists.
        web, probe, tcp = [await PLAIN.ask(local(port), "/livez") for port in ports]
        stop(process)
    assert (web.outcome, b"server" in web.headers) == (OK, True)
    assert (probe.status, probe.headers[b"content-type"]) == (200, b"application/json")
    assert (tcp.outcome, b"server" in tcp.headers) == (OK, False)


@pytest.mark.skipif(not socket.has_dualstack_ipv6(), reason="needs IPv6")
async def test_a_bare_port_in_the_unit_serves_for_the_ipv4_wildcard():
    ports = free_ports(3)
    program = f"tl.run(*map(server, {KINDS}, {ports}, ['0.0.0.0'] * 3), running)"
    with activated(program, *ports) as process:
        replies = [await PLAIN.ask(local(port), "/livez") for port in ports]
        stop(process)
    assert [answered(reply) for reply in replies] == [True] * 3


@only("h2-tls")
async def test_an_address_that_was_not_passed_is_bound_as_usual(wire):
    passed, own = free_ports(2)
    binds = {"bind": [f"127.0.0.1:{own}", f"127.0.0.1:{passed}"], **wire.settings}
    with activated(f"tl.run(web(**{binds}), running)", f"127.0.0.1:{passed}") as process:
        replies = [await wire.ask(local(port)) for port in (passed, own)]
        stop(process)
    assert [reply.outcome for reply in replies] == [OK] * 2


@pytest.mark.parametrize("bind", ["127.0.0.1:{port}", "localhost:{port}", "fd://3"])
async def test_the_socket_is_kept_through_restarts(bind):
    (port,) = free_ports(1)
    program = f"""
        options = {{"restart": tl.Restart(backoff=tl.Backoff(0.01, factor=1))}}
        tl.run(web(options, bind={bind.format(port=port)!r}, max_requests=1), running)
    """
    with activated(program, f"127.0.0.1:{port}") as process:
        replies = [await PLAIN.ask(local(port)) for _ in range(7)]
        expect(process, "running")
    assert [reply.outcome for reply in replies] == [OK] * 7


async def test_a_unix_socket_is_neither_replaced_nor_unlinked(short_path):
    with activated(f"tl.run(web(bind='unix:{short_path}'), running)", short_path) as process:
        before = os.stat(short_path)
        async with PLAIN.speak(await trio.open_unix_socket(short_path)) as connection:
            reply = await connection.ask()
        stop(process)
    assert reply.outcome == OK
    assert os.path.samestat(before, os.stat(short_path))


async def test_a_datagram_socket_serves_for_quic(certificate):
    (port,) = free_ports(1)
    settings = {"bind": "127.0.0.1:0", "quic_bind": f"127.0.0.1:{port}", **certificate}
    program = f"tl.run(web(**{settings}), running)"
    with activated(program, f"127.0.0.1:{port}", options=["--datagram"]) as process:
        async with Http3(("127.0.0.1", port)) as client:
            reply = await client.ask()
        stop(process)
    assert reply.outcome == OK


async def test_no_child_inherits_a_socket_even_one_that_no_server_took():
    taken, spare = free_ports(2)
    program = f"""
        LOOK = "import os; print([os.path.exists(f'/dev/fd/{{n}}') for n in (3, 4)])"

        async def spawn():
            subprocess.run([sys.executable, "-c", LOOK], close_fds=False, check=True)

        tl.run(server("tcp_server", {taken}), tl.job(spawn), running)
    """
    with activated(program, f"127.0.0.1:{taken}", f"127.0.0.1:{spare}") as process:
        await PLAIN.ask(local(taken))
        inherited = process.stdout.readline()
        stop(process)
    assert inherited == "[False, False]\n"


@contextmanager
def handed(listener, program, pid="os.getpid()"):
    """Pass a socket as systemd does, but keep it too, which its tool does not."""
    setup = f"""
        os.dup2({listener.fileno()}, 3)
        os.environ.update(LISTEN_FDS="1", LISTEN_PID=str({pid}))
    """
    code = textwrap.dedent(setup) + SERVERS + program
    with child(code, pass_fds=[listener.fileno()]) as process:
        yield process


@pytest.mark.parametrize("kind", KINDS)
async def test_a_client_that_comes_between_two_processes_is_answered_by_the_second(kind):
    replies = []
    with socket.create_server(("127.0.0.1", 0)) as listener:
        port = listener.getsockname()[1]
        for _ in range(2):
            async with PLAIN.connect(local(port)) as connection:
                reply = await connection.start("/livez")
                with handed(listener, f"tl.run(server({kind!r}, {port}), running)") as process:
                    replies.append(await connection.finish(reply))
                    await connection.stream.aclose()
                    stop(process)
    assert [answered(reply) for reply in replies] == [True] * 2


def test_sockets_meant_for_another_process_are_not_taken():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        port = listener.getsockname()[1]
        program = f"tl.run(server('tcp_server', {port}), running)"
        with handed(listener, program, pid="os.getppid()") as process:
            status, _, errors = finish(process)
    assert status == 1
    assert f"127.0.0.1:{port}: Address already in use" in errors


async def test_what_else_is_passed_is_left_alone(short_path):
    name = f"\0{uuid.uuid4()}"
    with ExitStack() as stack:
        neighbour = stack.enter_context(socket.create_server(("127.0.0.2", 0)))
        port = neighbour.getsockname()[1]
        things = [
            stack.enter_context(await trio.to_thread.run_sync(open, os.devnull)),
            stack.enter_context(socket.create_server(short_path, family=socket.AF_UNIX)),
            stack.enter_context(socket.create_server(name, family=socket.AF_UNIX)),
            neighbour,
        ]
        passed = [thing.fileno() for thing in things]
        setup = f"""
            import fcntl
            copies = [fcntl.fcntl(fd, fcntl.F_DUPFD, 100) for fd in {passed}]
            for number, fd in enumerate(copies, 3):
                os.dup2(fd, number)
            os.environ.update(LISTEN_FDS="4", LISTEN_PID=str(os.getpid()))
        """
        program = f"tl.run(web(bind={[f'127.0.0.1:{port}', f'unix:{name}']}), running)"
        with child(textwrap.dedent(setup) + SERVERS + program, pass_fds=passed) as process:
            async with PLAIN.speak(await trio.open_unix_socket(name)) as connection:
                replies = [await connection.ask(), await PLAIN.ask(local(port))]
            stop(process)
    assert [reply.outcome for reply in replies] == [OK] * 2
