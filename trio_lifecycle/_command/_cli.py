"""The command line."""

import argparse
import os
import sys
from math import isnan
from typing import NoReturn

from .._base._text import one_line
from .._workers._commands import COMMANDS
from . import _client

_ABOUT = """Run a trio_lifecycle program on many cores, or look into one that is running.
Each command waits for its outcome, and exits with 0 only on success."""
_SERVE = """Run copies of any program that calls trio_lifecycle.run(), unchanged. Its servers share
their sockets. SIGHUP, or the reload command, deploys new code with no failed request, and changes
nothing if that code cannot start. SIGTERM or Ctrl-C stops all workers in order. The other commands
need a control_socket(PATH) from trio_lifecycle.adapters among the program's services."""


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        self.exit(2, f"{self.prog}: {one_line(message)}; see {self.prog} --help\n")


def main() -> NoReturn:
    parser = _Parser(prog="trio-lifecycle", description=_ABOUT)
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")
    serve = _add_serve(commands)
    for name, (about, takes_name) in COMMANDS.items():
        command = commands.add_parser(name, help=about, description=f"{about.capitalize()}.")
        command.add_argument(
            "path", metavar="PATH", help="as given to control_socket() in the program"
        )
        if takes_name:
            command.add_argument("name", metavar="NAME", help="such as db, or tenants/acme")
        if name == "status":
            command.add_argument("--json", action="store_true", help="print JSON, for programs")
        _add_seconds(command, "--timeout", 10, "give up if the program is silent for this long")
    arguments = parser.parse_args()
    if os.name != "posix":  # pragma: no cover
        sys.exit("trio-lifecycle: this command needs POSIX")
    if arguments.command != "serve":
        sys.exit(_client.run(arguments))
    from .._workers._master._main import serve as run_master
    from .._workers._master._settings import Settings

    command_line = _program(serve, arguments)
    settings = Settings(
        command_line, arguments.workers, arguments.start_timeout, arguments.stall_timeout
    )
    sys.exit(run_master(settings))


def _add_serve(commands: "argparse._SubParsersAction[_Parser]") -> _Parser:
    serve = commands.add_parser(
        "serve",
        help="run copies of a program, and deploy new code with no failed request",
        description=_SERVE,
        usage="%(prog)s [options] (FILE | -m MODULE) [ARGS ...]",
        allow_abbrev=False,
    )
    serve.add_argument(
        "--workers", type=_count, default=1, metavar="N", help="how many copies (default: 1)"
    )
    _add_seconds(serve, "--start-timeout", 60, "how long a worker may take to be running")
    _add_seconds(serve, "--stall-timeout", 30, "how long a worker may be blocked, or not live")
    serve.add_argument(
        "-m", dest="module", nargs=argparse.REMAINDER, help="run a module, as python -m does"
    )
    serve.add_argument(
        "file", nargs=argparse.REMAINDER, metavar="FILE", help="the program, then its arguments"
    )
    return serve


def _program(serve: _Parser, arguments: argparse.Namespace) -> list[str]:
    if arguments.module:
        return ["-m", *arguments.module, *arguments.file]
    words: list[str] = arguments.file[arguments.file[:1] == ["--"] :]
    if not words:
        serve.error("name the program to run, as FILE or as -m MODULE")
    if not os.path.exists(words[0]):
        sys.exit(f"trio-lifecycle: there is no file {words[0]!r}")
    return words


def _add_seconds(parser: _Parser, flag: str, default: float, about: str) -> None:
    text = f"{about} (default: {default:g})"
    parser.add_argument(flag, type=_seconds, default=default, metavar="SECONDS", help=text)


def _count(text: str) -> int:
    if not text.strip().isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"must be a whole number from 1 up, not {text!r}")
    return int(text)


def _seconds(text: str) -> float:
    try:
        value = float(text)
    except ValueError:
        value = 0
    if value <= 0 or isnan(value):
        raise argparse.ArgumentTypeError(f"must be a number of seconds above 0, not {text!r}")
    return value
