"""The command line."""

import argparse
import importlib.util
import os
import sys
from math import inf, nan
from typing import NoReturn

from .._base._text import one_line
from .._workers._commands import COMMANDS
from . import _client

_ABOUT = """Run a trio_lifecycle program on many cores, or look into one that is running.
Each command waits for its outcome, and exits with 0 only on success."""
_SERVE = """Run copies of any program that calls trio_lifecycle.run(), unchanged. Its servers share
their sockets. SIGHUP, or the reload command, deploys new code with no failed request, and goes back
to the old workers if that code fails before its probation is over. SIGUSR1 reopens the servers' log
files. SIGTERM or Ctrl-C stops all workers in order. The other commands need a control_socket(PATH)
from trio_lifecycle.adapters among the program's services."""
_OPTIONS_OF_SERVE = (
    "--workers", "--start-timeout", "--stall-timeout", "--probation", "--max-memory", "--watch",
    "--log-json",
)  # fmt: skip


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        self.exit(2, f"{self.prog}: {one_line(message)}; see {self.prog} --help\n")


class _Version(argparse.Action):
    def __call__(self, parser: argparse.ArgumentParser, *_: object, **__: object) -> NoReturn:
        from importlib.metadata import version  # here, since it is slow to import

        print("trio-lifecycle", version("trio-lifecycle"))
        parser.exit()


def main() -> NoReturn:
    parser = _Parser(prog="trio-lifecycle", description=_ABOUT)
    parser.add_argument("--version", action=_Version, nargs=0, help="show the version and exit")
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")
    serve = _add_serve(commands)
    for name, (about, argument) in COMMANDS.items():
        command = commands.add_parser(name, help=about, description=f"{about.capitalize()}.")
        command.add_argument(
            "path", metavar="PATH", help="as given to control_socket() in the program"
        )
        if argument == "name":
            command.add_argument("name", metavar="NAME", help="such as db, or tenants/acme")
        if argument == "workers":
            command.add_argument("workers", type=_count, metavar="N", help="how many workers")
        if name == "status":
            command.add_argument("--json", action="store_true", help="print JSON, for programs")
        _add_seconds(command, "--timeout", 10, "give up if the program is silent for this long")
    arguments = parser.parse_args()
    if os.name != "posix":  # pragma: no cover
        sys.exit("trio-lifecycle: this command needs POSIX")
    sys.exit(_serve(serve, arguments) if arguments.command == "serve" else _client.run(arguments))


def _serve(serve: _Parser, arguments: argparse.Namespace) -> int | str:
    from .._workers._master._main import serve as run_master
    from .._workers._master._process import memory_of
    from .._workers._master._recycling import MB
    from .._workers._master._settings import Settings

    program = _program(serve, arguments)
    if arguments.watch and importlib.util.find_spec("watchfiles") is None:
        return "trio-lifecycle: --watch needs watchfiles: install the extra trio-lifecycle[watch]"
    if arguments.max_memory and memory_of(os.getpid()) is None:
        return "trio-lifecycle: --max-memory needs /proc, which this system lacks"
    settings = Settings(
        program,
        arguments.workers,
        arguments.start_timeout,
        arguments.stall_timeout,
        arguments.probation,
        max_memory=(arguments.max_memory or inf) * MB,
        watches=arguments.watch,
        logs_json=arguments.log_json,
    )
    return run_master(settings)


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
        "--probation",
        type=_probation,
        default=2,
        metavar="SECONDS",
        help="how long new workers must serve and be ready before the old ones stop (default: 2)",
    )
    serve.add_argument(
        "--max-memory",
        type=_count,
        metavar="MB",
        help="replace a worker whose resident memory is over this, new before old",
    )
    serve.add_argument(
        "--watch",
        action="store_true",
        help="deploy whenever a Python file changes; it needs the extra trio-lifecycle[watch]",
    )
    serve.add_argument("--log-json", action="store_true", help="log one JSON object on each line")
    serve.add_argument(
        "-m", dest="module", nargs=argparse.REMAINDER, help="run a module, as python -m does"
    )
    serve.add_argument(
        "file",
        nargs=argparse.REMAINDER,
        metavar="FILE",
        help="the program, then its arguments; put -- before any that look like these options",
    )
    return serve


def _program(serve: _Parser, arguments: argparse.Namespace) -> list[str]:
    words: list[str] = [*(arguments.module or ()), *arguments.file]
    if words[:1] == ["--"]:
        del words[0]
    elif ours := [word for word in words[1:] if word.partition("=")[0] in _OPTIONS_OF_SERVE]:
        if "--" not in words[: words.index(ours[0], 1)]:
            serve.error(f"put {ours[0]} before the program, or after -- if it is the program's own")
        words.remove("--")
    if not words:
        serve.error("name the program to run, as FILE or as -m MODULE")
    if arguments.module:
        return ["-m", *words]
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
    if not _number(text) > 0:
        raise argparse.ArgumentTypeError(f"must be a number of seconds above 0, not {text!r}")
    return float(text)


def _probation(text: str) -> float:
    if not 0 <= _number(text) < inf:
        raise argparse.ArgumentTypeError(f"must be a number of seconds from 0 up, not {text!r}")
    return float(text)


def _number(text: str) -> float:
    try:
        return float(text)
    except ValueError:
        return nan
