"""The control socket, and the commands that use it, on a plain program and on a master."""

import json
import os
import signal
import socket
import stat
import subprocess
import sys
import time
from contextlib import (
    asynccontextmanager,
    contextmanager,
    suppress,
)
from pathlib import Path

import pytest
import trio

import trio_lifecycle as tl
from trio_lifecycle.adapters import control_socket

from . import in_process

PATH = "app.sock"
STATUS = b'{"version": 1, "command": "status"}\n'
COMMAND = [sys.executable, "-m", "trio_lifecycle"]


@pytest.fixture(autouse=True)
def _in_a_directory_of_its_own(tmp_path, monkeypatch):
    # A relative path stays within the limit on a socket's path, wherever the tests run.
    monkeypatch.chdir(tmp_path)


# The socket, in this process


@asynccontextmanager
async def connect():
    async with await trio.open_unix_socket(PATH) as stream:
        yield stream


async def result_from(stream):
    data = b""
    # A hang-up with some of the request unread comes as a reset, after the answer.
    with suppress(trio.BrokenResourceError):
        async for chunk in stream:
            data += chunk
    *progress, result = map(json.loads, data.splitlines())
    assert all(message["type"] == "progress" for message in progress)
    assert (result["version"], result["type"]) == (1, "result")
    return result


async def ask(request=STATUS):
    async with connect() as stream:
        with suppress(trio.BrokenResourceError):
            await stream.send_all(request)
        return await result_from(stream)


def line(**fields):
    return json.dumps({"version": 1, **fields}).encode() + b"\n"


async def failure_to_start(path=PATH):
    with pytest.raises(ExceptionGroup) as caught:
        async with tl.lifecycle(control_socket(path)):
            pass
    (error,) = caught.value.exceptions
    assert isinstance(error, OSError)
    return str(error)


async def test_only_its_owner_can_open_it_whatever_the_umask():
    before = os.umask(0)
    try:
        async with tl.lifecycle(control_socket(Path(PATH))):
            assert os.stat(PATH).st_mode == stat.S_IFSOCK | 0o600
            assert os.umask(0) == 0
    finally:
        os.umask(before)
    assert os.listdir() == []


@pytest.mark.skipif(sys.platform != "linux", reason="elsewhere the mode is set after the bind")
async def test_it_is_private_from_the_moment_that_it_exists(monkeypatch):
    monkeypatch.setattr(os, "chmod", lambda *_: None)
    async with tl.lifecycle(control_socket(PATH)):
        assert stat.S_IMODE(os.stat(PATH).st_mode) == 0o600


async def test_a_stale_socket_is_replaced():
    with socket.socket(socket.AF_UNIX) as stale:
        stale.bind(PATH)
    async with tl.lifecycle(control_socket(PATH)):
        assert (await ask())["ok"]


async def test_a_live_socket_is_left_to_its_program():
    async with tl.lifecycle(control_socket(PATH, name="first")):
        assert "another program is answering" in await failure_to_start()
        (service,) = (await ask())["status"]["lifecycle"]["services"]
        assert service["name"] == "first"


async def test_a_file_that_is_no_socket_is_left_alone():
    await trio.Path(PATH).write_text("precious")
    why = await failure_to_start()
    assert "not a socket" in why
    assert PATH in why
    assert await trio.Path(PATH).read_text() == "precious"


@pytest.mark.parametrize("path", ["x" * 200, "missing/app.sock"], ids=["long", "missing"])
async def test_a_path_that_cannot_be_bound_is_named(path):
    assert path in await failure_to_start(path)


@pytest.mark.parametrize(
    ("path", "error"), [(8000, TypeError), ("", ValueError), ("\0abstract", ValueError)]
)
def test_a_path_must_name_a_file(path, error):
    with pytest.raises(error, match="path must"):
        control_socket(path)


def test_it_is_refused_where_there_are_no_unix_sockets(monkeypatch):
    with monkeypatch.context() as patch, pytest.raises(NotImplementedError, match="Unix"):
        patch.setattr(os, "name", "nt")
        control_socket(PATH)


# The mock clock stands still in these, so no limit passes however slow the machine is.


@pytest.mark.parametrize(
    ("sent", "why"),
    [
        (b"GET / HTTP/1.1\r\n", "not JSON"),
        (b"\xff\xfe\xfd\n", "not JSON"),
        (b"[" * 60_000 + b"\n", "not JSON"),
        (b"[]\n", "not a JSON object"),
        (b'{"command": "stop"}\n', "version None"),
        (line(version=2, command="stop"), "version 2"),
        (line(), "no command None"),
        (line(command=["stop"]), "no command ['stop']"),
        (line(command="dance"), "no command 'dance'"),
        (line(command="restart"), "needs the name"),
        (line(command="restart", name=3), "needs the name"),
        (line(command="restart", name="nobody"), "no service 'nobody'"),
        (line(command="reload"), "nothing to reload"),
        (b"x" * 1_000_000, "longer than 65,536 bytes"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
async def test_a_bad_request_is_refused_and_changes_nothing(sent, why, mock_clock):
    async with tl.lifecycle(control_socket(PATH)) as app:
        result = await ask(sent)
        assert not result["ok"]
        assert why in result["text"]
        assert (await ask())["ok"]
    assert app.report.clean


@pytest.mark.parametrize(("size", "ok"), [(2**16, True), (2**16 + 1, False)])
async def test_the_limit_on_size_is_exact(size, ok, mock_clock):
    async with tl.lifecycle(control_socket(PATH)):
        assert (await ask(STATUS.strip().ljust(size) + b"\n"))["ok"] == ok


async def test_unknown_fields_are_ignored(mock_clock):
    async with tl.lifecycle(control_socket(PATH)):
        assert (await ask(line(command="status", colour={"a": [1]}, fds=3)))["ok"]


@pytest.mark.parametrize(("seconds", "ok"), [(4.9, True), (5.1, False)])
async def test_a_request_must_be_whole_within_five_seconds(seconds, ok, mock_clock):
    async with tl.lifecycle(control_socket(PATH)), connect() as slow:
        for part in STATUS[:5], STATUS[5:10]:  # sending a little must not buy more time
            await slow.send_all(part)
            assert (await ask())["ok"]  # so the earlier client has been accepted too
            mock_clock.jump(seconds / 2)
        if ok:
            await slow.send_all(STATUS[10:])
        result = await result_from(slow)
    assert result["ok"] == ok
    assert ok or "within 5s" in result["text"]


async def test_clients_that_leave_at_any_point_harm_nothing(mock_clock, caplog):
    async with tl.lifecycle(control_socket(PATH)) as app:
        for sent in [b"", STATUS[:9], STATUS, STATUS * 3, b"?\n"] * 5:
            async with connect() as stream:
                await stream.send_all(sent)
        assert (await ask())["ok"]
    assert app.report.clean
    assert not [record for record in caplog.records if record.levelname != "INFO"]


async def test_descriptors_that_a_client_sends_are_not_kept(mock_clock):
    near, far = socket.socketpair()
    async with tl.lifecycle(control_socket(PATH)):
        with near, socket.socket(socket.AF_UNIX) as client:
            with far:
                client.connect(PATH)
                socket.send_fds(client, [b"{"], [far.fileno()])
            assert await trio.socket.from_stdlib_socket(near).recv(1) == b""


async def test_silent_clients_hold_up_neither_others_nor_the_shutdown():
    async with trio.open_nursery() as nursery:

        async def be_silent(task_status):
            async with connect():
                task_status.started()
                await trio.sleep_forever()

        async with tl.lifecycle(control_socket(PATH), shutdown_timeout=50) as app:
            for _ in range(20):
                await nursery.start(be_silent)
            assert (await ask())["ok"]
        nursery.cancel_scope.cancel()
    assert app.report.clean


async def test_a_restart_goes_on_when_its_client_has_left():
    stopping, may_stop, runs = trio.Event(), trio.Event(), []

    async def slow(stop_token):
        runs.append(None)
        await stop_token.wait()
        stopping.set()
        await may_stop.wait()

    async with tl.lifecycle(control_socket(PATH), tl.Service(slow), shutdown_timeout=50) as app:
        async with connect() as stream:
            await stream.send_all(line(command="restart", name="slow"))
            await stopping.wait()
        may_stop.set()
        while len(runs) < 2:  # noqa: ASYNC110
            await trio.sleep(0.01)
    assert app.report.clean


async def test_the_outcome_of_a_stop_is_sent_though_the_socket_has_gone():
    async with tl.lifecycle(control_socket(PATH)) as app:
        client = await trio.open_unix_socket(PATH)
        await client.send_all(line(command="stop"))
        await app.token.wait()
    async with client:
        assert (await result_from(client))["ok"]
    assert os.listdir() == []


# The commands, in real processes

PROGRAM = r"""
import os, trio, trio_lifecycle as tl
from trio_lifecycle.adapters import control_socket

ODD = "odd\x1b[2J\x07\x9b\nname"

async def held_by(name):
    while os.path.exists(name):
        await trio.sleep(0.02)

async def db(task_status, stop_token):
    await held_by("hold-start")
    task_status.started()
    await stop_token.wait()
    await held_by("hold-stop")
    if os.path.exists("bad-stop"):
        raise RuntimeError("could not flush " + ODD)

async def settings(task_status, stop_token):
    await held_by("hold-settings")
    if os.path.exists("bad-start"):
        raise ValueError("bad settings " + ODD)
    task_status.started()
    await stop_token.wait()

async def ping():
    if os.path.exists("sick"):
        raise OSError("no route " + ODD)

tl.run(
    control_socket("app.sock"),
    tl.Service(db, checks=[tl.Check(ping, timeout=30)]),
    tl.Service(settings, reloadable=True),
    tl.Service(trio.sleep_forever, name=ODD),
    shutdown_timeout=50,
)
"""


def status_now():
    with socket.socket(socket.AF_UNIX) as sock, sock.makefile("rb") as lines:
        sock.connect(PATH)
        sock.sendall(STATUS)
        return json.loads(lines.readlines()[-1])["status"]


def lifecycles(status):
    return [each["lifecycle"] for each in status["workers"] or [status]]


def restarts(name):
    services = (service for each in lifecycles(status_now()) for service in each["services"])
    return [service["restarts"] for service in services if service["name"] == name]


def wait_for(process, condition):
    deadline = time.monotonic() + 40
    while True:
        with suppress(FileNotFoundError, ConnectionRefusedError):
            if condition(status_now()):
                return
        assert process.poll() is None, Path("log").read_text()
        assert time.monotonic() < deadline, Path("log").read_text()
        time.sleep(0.05)


@contextmanager
def running(workers, until=lambda status: status["ready"]):
    Path("app.py").write_text(PROGRAM)
    launcher = [*COMMAND, "serve", f"--workers={workers}"] if workers else [sys.executable]
    with open("log", "w") as log, subprocess.Popen([*launcher, "app.py"], stderr=log) as process:
        try:
            wait_for(process, until)
            yield process
        finally:
            for hold in Path().glob("hold-*"):
                hold.unlink()
            process.terminate()
            try:
                process.wait(15)
            finally:
                process.kill()


@contextmanager
def begin(name, *words):
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    arguments = [*COMMAND, name, "--timeout=40", PATH, *words]
    with subprocess.Popen(arguments, text=True, **pipes) as process:
        try:
            yield process
        finally:
            process.kill()


def outcome(process):
    out, err = process.communicate(timeout=45)
    return tidy(process.returncode, out, err)


def tidy(code, out, err):
    """Return the status, stdout, and the lines of stderr that a slow machine did not cause."""
    assert (out + err).replace("\n", "").isprintable()
    said = [text for text in err.splitlines() if not text.startswith("waiting: ")]
    return code, out, said


def command(name, *words):
    done = in_process.command(name, "--timeout=40", PATH, *words)
    return tidy(done.returncode, done.stdout, done.stderr)


either = pytest.mark.parametrize("workers", [0, 2], ids=["plain", "master"])
ESCAPED = r"odd\x1b[2J\x07\x9b\nname"


@either
def test_each_command_prints_its_outcome_and_exits_with_0(workers):
    copies = workers or 1
    with running(workers) as program:
        code, out, said = command("status")
        assert (code, said) == (0, [])
        assert out.startswith(f"process {program.pid} is ready\n")
        assert out.count("lifecycle is running") == out.count(ESCAPED) == copies

        code, out, said = command("status", "--json")
        status = json.loads(out)
        assert (code, said) == (0, [])
        assert set(status) == {"version", "pid", "ready", "lifecycle", "workers", "losses"}
        assert (status["version"], status["pid"], status["ready"]) == (1, program.pid, True)
        assert (status["lifecycle"] is None) == bool(workers)
        assert [(w["number"], w["role"], w["ready"]) for w in status["workers"]] == [
            (number, "current", True) for number in range(workers)
        ]
        assert [each["state"] for each in lifecycles(status)] == ["running"] * copies

        code, out, said = command("restart", "db")
        assert (code, said) == (0, [])
        assert out.startswith("'db' has restarted")
        assert restarts("db") == [1] * copies

        expected = "deployed to 2 workers\n" if workers else "reloaded\n"
        assert command("reload") == (0, expected, [])
        before, after = ({w["pid"] for w in each["workers"]} for each in (status, status_now()))
        assert (len(after), before & after) == (workers, set())

        code, out, said = command("stop")
        assert (code, said, out.count(", clean;")) == (0, [], copies)
        assert program.wait(30) == 0
        assert not os.path.exists(PATH)


@either
def test_each_command_that_fails_says_why_and_exits_with_1(workers):
    with running(workers) as program:
        code, out, (said,) = command("restart", "nobody")
        assert (code, out) == (1, "")
        assert said.startswith("trio-lifecycle: restart failed: ")
        assert "no service 'nobody'" in said

        Path("bad-start").touch()
        code, out, (said,) = command("reload")
        assert (code, out) == (1, "")
        assert said.startswith("trio-lifecycle: reload failed: ")
        assert "ValueError: bad settings odd" in said
        assert status_now()["ready"]

        Path("sick").touch()
        wait_for(program, lambda status: not status["ready"])
        code, out, said = command("status")
        assert (code, said) == (1, [])
        assert "NOT READY" in out
        assert "no route" in out

        Path("bad-stop").touch()
        code, out, said = command("stop")
        assert (code, said) == (1, [])
        assert "could not flush" in out
        assert program.wait(30) == 1


@pytest.mark.parametrize("workers", [0, 1], ids=["plain", "master"])
def test_a_restart_that_does_not_come_up_is_a_failure(workers):
    with running(workers):
        Path("bad-start").touch()
        code, out, (said,) = command("restart", "settings")
        assert (code, out) == (1, "")
        assert "bad settings" in said


@either
def test_a_program_that_is_starting_answers_and_is_not_ready(workers):
    Path("hold-start").touch()
    with running(workers, until=lambda status: all(lifecycles(status))):
        code, out, said = command("status", "--json")
        assert (code, json.loads(out)["ready"], said) == (1, False, [])
        assert {each["state"] for each in lifecycles(json.loads(out))} == {"starting"}


@pytest.mark.parametrize(
    ("workers", "words", "hold", "awaited"),
    [
        (0, ["restart", "db"], "hold-start", "'db' is starting"),
        (0, ["reload"], "hold-settings", "'settings': its new run is starting"),
        (0, ["stop"], "hold-stop", "'db' is stopping"),
        (1, ["reload"], "hold-start", "new worker 0: 'db' is starting"),
        (1, ["stop"], "hold-stop", "worker 0: 'db' is stopping"),
    ],
)
def test_a_long_wait_shows_what_it_waits_for(workers, words, hold, awaited):
    with running(workers):
        Path(hold).touch()
        with begin(*words) as waiting:
            assert f"waiting: {awaited}\n" in waiting.stderr
            assert waiting.poll() is None
            Path(hold).unlink()
            assert outcome(waiting)[0] == 0


def test_a_program_that_is_frozen_does_not_hang_the_command():
    with running(0) as program:
        program.send_signal(signal.SIGSTOP)
        os.waitpid(program.pid, os.WUNTRACED)
        try:
            code, out, (said,) = command("status", "--timeout=0.2")
        finally:
            program.send_signal(signal.SIGCONT)
        assert (code, out) == (1, "")
        assert "has not answered for 0.2s" in said
        assert status_now()["ready"]


# The command, against a program of another release


@contextmanager
def answered_by_hand(*words):
    with socket.socket(socket.AF_UNIX) as listener:
        listener.bind(PATH)
        listener.listen()
        listener.settimeout(40)
        with begin(*words) as process, listener.accept()[0] as peer:
            with peer.makefile("rb") as lines:
                request = json.loads(lines.readline())
            assert (request["version"], request["command"]) == (1, words[0])
            yield process, peer


def test_the_command_ignores_fields_and_messages_that_it_does_not_know():
    with answered_by_hand("reload") as (process, peer):
        peer.sendall(line(type="weather", text="rain") + line(type="progress", text="a\x1b[2J"))
        peer.sendall(line(type="result", ok=True, text="done", colour="red", status={"new": 1}))
        assert process.communicate(timeout=40) == ("done\n", "waiting: a\\x1b[2J\n")
        assert process.returncode == 0


@pytest.mark.parametrize(
    ("answer", "why"),
    [
        (line(version=2, type="result", ok=True), "version 2"),
        (b"HTTP/1.1 400 Bad Request\r\n", "not JSON"),
        (line(type="result", ok=True, status={}), "cannot understand"),
        (line(type="progress", text=""), "hung up"),
    ],
    ids=["version", "protocol", "shape", "hang-up"],
)
def test_an_answer_that_is_no_outcome_is_a_failure(answer, why):
    with answered_by_hand("status") as (process, peer):
        peer.sendall(answer)
        peer.close()
        code, out, (said,) = outcome(process)
    assert (code, out) == (1, "")
    assert why in said


def test_ctrl_c_ends_the_wait_with_one_line():
    # A test run in the background ignores SIGINT, and its children would inherit that.
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        with answered_by_hand("reload") as (process, peer):
            # Python can miss a signal that comes just before it blocks, so a message follows.
            process.send_signal(signal.SIGINT)
            with suppress(OSError):
                peer.sendall(line(type="progress", text=""))
            code, out, (said,) = outcome(process)
    finally:
        signal.signal(signal.SIGINT, before)
    assert (code, out) == (1, "")
    assert "no longer waiting" in said


def test_a_reader_that_has_left_costs_no_traceback():
    with answered_by_hand("stop") as (process, peer):
        process.stdout.close()
        peer.sendall(line(type="result", ok=True, text="done"))
        assert (process.stderr.read(), process.wait(40)) == ("", 0)


def test_text_that_the_terminal_cannot_encode_is_escaped(monkeypatch):
    monkeypatch.setenv("PYTHONIOENCODING", "ascii")
    with answered_by_hand("restart", "db") as (process, peer):
        peer.sendall(line(type="result", ok=True, text="caf\xe9"))
        assert outcome(process) == (0, "caf\\xe9\n", [])
