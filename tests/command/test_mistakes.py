"""A user's mistake gets one clear line and a non-zero status, with no traceback of ours."""

import os
import socket
import subprocess
import sys
from importlib.metadata import version
from pathlib import Path

import pytest

from .in_process import command

PRELUDE = """
import trio, trio_lifecycle as tl
from trio_lifecycle.adapters import control_socket, tcp_server
"""


@pytest.fixture(autouse=True)
def _in_a_directory_of_its_own(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def python(*words):
    return subprocess.run([sys.executable, *words], capture_output=True, text=True, timeout=50)


def only_line(done, status):
    assert (done.returncode, done.stdout) == (status, ""), done.stderr
    (line,) = done.stderr.splitlines()
    assert line.startswith("trio-lifecycle")
    assert line.isprintable()
    return line


def failed_start(*words):
    """Return the master's one error, and all that was written to stderr."""
    done = python("-m", "trio_lifecycle", "serve", *words)
    assert done.returncode == 1, done.stderr
    (line,) = (each for each in done.stderr.splitlines() if " ERROR master: " in each)
    assert "cannot start: worker " in line
    assert line.isprintable()
    return line, done.stderr


def write(program):
    Path("app.py").write_text(program)
    return "app.py"


@pytest.mark.parametrize(
    ("words", "why"),
    [
        ([], "required: COMMAND"),
        (["dance"], "invalid choice: 'dance'"),
        (["serve"], "name the program"),
        (["serve", "-m"], "name the program"),
        (["serve", "--workers", "0", "app.py"], "--workers: must be a whole number from 1 up"),
        (["serve", "--workers", "two", "app.py"], "not 'two'"),
        (["serve", "--start-timeout", "soon", "app.py"], "--start-timeout: must be a number"),
        (["serve", "--stall-timeout", "nan", "app.py"], "--stall-timeout: must be a number"),
        (["serve", "--probation", "-1", "app.py"], "--probation: must be a number"),
        (["serve", "--max-memory", "1G", "app.py"], "--max-memory: must be a whole number"),
        (["serve", "app.py", "--workers", "2"], "put --workers before the program, or after --"),
        (["serve", "-m", "app", "x", "--probation=0", "--"], "put --probation=0 before"),
        (["scale", "app.sock"], "required: N"),
        (["scale", "app.sock", "0"], "must be a whole number from 1 up"),
        (["restart", "app.sock"], "required: NAME"),
        (["stop", "app.sock", "\x1b[2J"], r"unrecognized arguments: \x1b[2J"),
    ],
    ids=lambda value: "" if isinstance(value, str) else " ".join(value),
)
def test_bad_usage_points_to_the_help(words, why):
    line = only_line(command(*words), 2)
    assert why in line
    assert line.endswith("--help")


@pytest.mark.parametrize(
    ("words", "named"),
    [
        ([], ["serve", "status", "restart", "reload", "stop", "scale", "--version"]),
        (["serve"], ["--probation", "--max-memory", "--watch", "--log-json", "SIGUSR1"]),
        (["serve"], ["--workers", "--start-timeout", "--stall-timeout", "-m MODULE", "SIGHUP"]),
        (["status"], ["PATH", "control_socket", "--json", "--timeout"]),
    ],
)
def test_the_help_names_all_that_there_is(words, named):
    done = command(*words, "--help")
    assert (done.returncode, done.stderr) == (0, "")
    assert [word for word in named if word not in done.stdout] == []


def test_the_version():
    done = command("--version")
    assert (done.returncode, done.stdout) == (0, f"trio-lifecycle {version('trio-lifecycle')}\n")


def test_watching_without_its_extra(monkeypatch):
    monkeypatch.setitem(sys.modules, "watchfiles", None)
    assert "trio-lifecycle[watch]" in only_line(command("serve", "--watch", write("pass")), 1)


def test_a_limit_on_memory_that_cannot_be_measured(monkeypatch):
    monkeypatch.setattr("trio_lifecycle._workers._master._process.memory_of", lambda pid: None)
    assert "needs /proc" in only_line(command("serve", "--max-memory=9", write("pass")), 1)


def test_two_servers_of_one_worker_on_one_address():
    program = """
from hypercorn import Config
from trio_lifecycle.adapters import asgi_server
async def app(scope, receive, send): pass
config = Config.from_mapping(bind="unix:web.sock")
tl.run(asgi_server(app, config, name="a"), asgi_server(app, config, name="b"))
"""
    line, _ = failed_start(write(PRELUDE + program))
    assert "in use by another server" in line
    assert "'b'" in line


def test_a_worker_that_has_no_descriptor_for_its_socket():
    program = """
import os, resource
async def use_up():
    resource.setrlimit(resource.RLIMIT_NOFILE, (64, 64))
    try:
        while True: os.dup(0)
    except OSError: pass
    await tl.current_worker().borrow_sockets(tl.Address("here", "127.0.0.1"), "me")
tl.Address
tl.run(tl.job(use_up))
"""
    line, _ = failed_start(write(PRELUDE + program))
    assert "no descriptor left" in line


def test_a_missing_file():
    done = python("-m", "trio_lifecycle", "serve", "no\x1b.py")
    assert r"there is no file 'no\x1b.py'" in only_line(done, 1)


def test_a_missing_module():
    line, err = failed_start("-m", "no_such_module")
    assert "No module named no_such_module" in line
    assert "Traceback" not in err


def test_an_interpreter_that_has_been_removed():
    code = "import sys, trio_lifecycle._command._cli as cli; sys.executable = './gone'; cli.main()"
    done = python("-c", code, "serve", write("pass"))
    assert done.returncode == 1
    assert "cannot start: worker 0 could not be launched: " in done.stderr
    assert "Traceback" not in done.stderr


def test_a_program_that_never_calls_run():
    line, err = failed_start("--workers=2", write("pass"))
    assert "without calling trio_lifecycle.run()" in line
    assert "Traceback" not in err


def test_a_program_that_neither_calls_run_nor_ends():
    line, err = failed_start("--start-timeout=0.3", write("import time; time.sleep(600)"))
    assert "was not running after 0.3s: it has not called run() yet" in line
    assert "Traceback" not in err


def test_an_error_in_an_import_is_shown_as_text_with_its_worker():
    line, err = failed_start(write(r"raise KeyError('a') from OSError('b\x1b[2J')"))
    assert line.endswith("KeyError: 'a'")
    assert "worker 0: Traceback" in err
    assert r"worker 0: OSError: b\x1b[2J" in err
    assert err.replace("\n", "").isprintable()
    assert f"trio_lifecycle{os.sep}_" not in err


def test_a_service_that_cannot_start_is_named_with_its_own_error():
    program = r"""
async def migrate():
    raise ValueError("no table\x1b[2J")
tl.run(tl.job(migrate))
"""
    line, _ = failed_start(write(PRELUDE + program))
    assert r"ValueError: no table\x1b[2J" in line
    assert "'migrate'" in line


def test_a_port_in_use():
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        server = f"tcp_server(trio.aclose_forcefully, host='127.0.0.1', port={port})"
        line, err = failed_start("--workers=2", write(f"{PRELUDE}tl.run({server})"))
    assert f"127.0.0.1:{port}" in line
    assert "in use" in line
    assert "Traceback" not in err


@pytest.mark.parametrize(
    ("path", "why"), [("x" * 200, "too long"), ("app.py", "not a socket")], ids=["long", "file"]
)
def test_a_control_socket_that_cannot_be_made(path, why):
    line, err = failed_start(write(f"{PRELUDE}tl.run(control_socket({path!r}))"))
    assert path in line
    assert why in line
    assert "Traceback" not in err
    assert Path("app.py").is_file()


def test_a_socket_path_that_is_too_long():
    assert "too long" in only_line(command("status", "x" * 200), 1)


@pytest.mark.parametrize("name", ["status", "stop"])
@pytest.mark.parametrize("is_stale", [False, True])
def test_a_socket_that_nobody_answers_on(name, is_stale):
    if is_stale:
        with socket.socket(socket.AF_UNIX) as stale:
            stale.bind("app.sock")
    assert "nobody answers on 'app.sock'" in only_line(command(name, "app.sock"), 1)


def test_importing_the_library_loads_none_of_the_command():
    done = python("-c", "import sys, trio_lifecycle; print(*sys.modules)")
    loaded = done.stdout.split()
    assert "trio_lifecycle" in loaded
    parts = {"_command", "_workers", "_wire", "_control", "adapters"}
    ours = [name for name in loaded if name.startswith("trio_lifecycle.")]
    assert [name for name in ours if parts & set(name.split("."))] == []
    assert not {"argparse", "mmap"} & set(loaded)
