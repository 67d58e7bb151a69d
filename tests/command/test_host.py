"""The master among its surroundings: signals, a terminal and systemd."""

import os
import signal
import socket
import time
from contextlib import suppress

import pytest

from ..program.scripts import linux_only
from .harness import PATIENCE, ask, ask_on, connect

pytestmark = [linux_only, pytest.mark.timeout(180)]


def test_ctrl_c_on_a_terminal_stops_each_worker_once_and_in_order(site):
    keyboard, terminal = os.openpty()
    try:
        site.release("v1")
        site.hold("v1", "drain")
        take_terminal = "import fcntl, termios; fcntl.ioctl(0, termios.TIOCSCTTY, 0)"
        site.start(before=take_terminal, stdin=terminal)
        os.write(keyboard, b"\x03")
        site.expect("drain", times=2)
        site.let_go()
        assert site.finish() == 0
    finally:
        os.close(keyboard)
        os.close(terminal)
    assert len(site.events("closed")) == 2
    assert "master: stops, because of SIGINT" in site.log
    assert "KeyboardInterrupt" not in site.log


@pytest.mark.parametrize("name", ["SIGTERM", "SIGINT"])
def test_a_second_signal_forces_the_workers(site, name):
    site.release("v1")
    site.hold("v1", "drain")
    site.start()
    site.send(signal.Signals[name])
    site.expect("drain", times=2)

    def insist():
        # Signals that come close together count as one.
        site.send(signal.Signals[name])
        time.sleep(0.1)
        return "a second signal" in site.log

    site.wait_until(insist)
    assert site.finish() == 1


def test_one_unclean_worker_makes_the_status_1(site):
    site.release("v1")
    site.fail("v1", "drain", 1)
    site.start()
    site.send(signal.SIGTERM)
    assert site.finish() == 1
    assert len(site.events("closed")) == 2


def test_sigterm_during_the_first_start_leaves_nothing(site):
    site.release("v1")
    site.hold("v1", "import", 0)
    site.hold("v1", "start", 1)
    site.launch()
    site.expect("import", times=2)
    site.port()
    site.stop()
    assert site.pids("closed") == site.pids("start")


def test_a_new_master_takes_the_place_of_one_that_was_killed(site):
    with socket.socket() as reserved:
        # A socket that is bound but does not listen keeps the port from other tests.
        reserved.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        reserved.bind(("127.0.0.1", 0))
        site.release("v1", tcp={"tcp": reserved.getsockname()[1]})
        site.start(workers=1)
        first = ask(site.port())
        site.send(signal.SIGKILL)
        site.finish()
        assert site.pids("closed") == {first.pid}
        site.start(workers=1)
        assert ask(site.port()).pid != first.pid
        site.stop()


def test_an_activated_master_serves_systemds_socket_and_alone_says_ready(site):
    def notices():
        lines = []
        with suppress(BlockingIOError):
            while True:
                lines += systemd.recv(4096, socket.MSG_DONTWAIT).decode().splitlines()
        return lines

    def hear(line):
        site.wait_until(lambda: heard.extend(notices()) or line in heard)

    heard = []
    path = site.folder / "v1" / "notify"
    with (
        socket.create_server(("127.0.0.1", 0)) as listener,
        socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as systemd,
    ):
        port, fd = listener.getsockname()[1], listener.fileno()
        site.release("v1", tcp={"tcp": port})
        systemd.bind(str(path))
        site.hold("v1", "start", 1)
        activate = f"os.dup2({fd}, 3); os.environ['LISTEN_PID'] = str(os.getpid())"
        env = {"LISTEN_FDS": "1", "NOTIFY_SOCKET": str(path)}
        with connect(port) as early:
            site.launch(before=activate, env=env, pass_fds=[fd])
            site.expect("start", times=2)
            site.expect("running")
            assert ask_on(early).release == "v1"
        assert "READY=1" not in notices()
        site.let_go()
        hear("READY=1")
        site.until_ready()
        site.deploy("v2", tcp={"tcp": port})
        assert ask(port).release == "v2"
        heard += notices()
        assert "STOPPING=1" not in heard
        site.send(signal.SIGTERM)
        hear("STOPPING=1")
        assert site.finish() == 0
        # The socket is systemd's, so it must still take clients for the next master.
        with connect(port):
            listener.settimeout(PATIENCE)
            listener.accept()[0].close()
