"""Asking a running program, through its control socket, and printing what it answers."""

import argparse
import json
import os
import socket
import sys

from .._base._text import one_line
from .._base._wire import BadMessage, Message, decode, encode
from .._observe._status import duration, render
from .._workers._commands import Status, WorkerStatus

_LONGEST_WAIT = 1e6  # longer timeouts overflow


def run(arguments: argparse.Namespace) -> int | str:
    """Return the exit status, or the one line that says what went wrong."""
    where = repr(arguments.path)
    try:
        result = _ask(arguments)
        text = _text(arguments, result)
    except TimeoutError:
        why = f"the program at {where} has not answered for {arguments.timeout:g}s"
    except (FileNotFoundError, ConnectionRefusedError) as error:
        why = f"nobody answers on {where}: {error.strerror}. Is the program running?"
    except OSError as error:
        why = f"cannot use {where}: {error.strerror or error}"
    except BadMessage as error:
        why = f"cannot understand the program at {where}: {error}"
    except KeyboardInterrupt:
        why = "no longer waiting; the program goes on with what it was asked"
    else:
        if text is not None:
            _print(text)
            return 0 if result.get("ok") else 1
        why = f"{arguments.command} failed: {result.get('text', '')}"
    return f"trio-lifecycle: {one_line(why)}"


def _ask(arguments: argparse.Namespace) -> Message:
    with socket.socket(socket.AF_UNIX) as sock:
        sock.settimeout(min(arguments.timeout, _LONGEST_WAIT))
        sock.connect(arguments.path)
        fields = {key: getattr(arguments, key, None) for key in ("command", "name", "workers")}
        sock.sendall(encode(**fields))
        told = ""
        with sock.makefile("rb") as lines:
            for line in lines:
                message = decode(line)
                if message.get("type") == "result":
                    return message
                text = message.get("text")
                if message.get("type") == "progress" and text and text != told:
                    told = text
                    print(f"waiting: {one_line(str(text))}", file=sys.stderr, flush=True)
    raise ConnectionError("the program hung up before it had an outcome")


def _text(arguments: argparse.Namespace, result: Message) -> str | None:
    """Return what belongs on stdout, or None if the result is only an error."""
    if arguments.command == "status" and "status" in result:
        try:
            status = result["status"]
            return json.dumps(status, indent=2) if arguments.json else _status_text(status)
        except (LookupError, TypeError, ValueError) as error:
            raise BadMessage(f"its status has an unknown form ({error!r})") from None
    if result.get("ok") or arguments.command == "stop":
        return "\n".join(map(one_line, str(result.get("text", "")).split("\n")))
    return None


def _print(text: str) -> None:
    encoding = sys.stdout.encoding or "ascii"
    try:
        print(text.encode(encoding, "backslashreplace").decode(encoding), flush=True)
    except BrokenPipeError:
        # A reader such as `head` has left. Without this, the flush at exit would fail too.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())


def _status_text(status: Status) -> str:
    parts = [f"process {status['pid']} is {_ready(status)}"]
    parts += [f"lost: {one_line(loss)}" for loss in status.get("losses", ())]
    if status["lifecycle"] is not None:
        parts.append(render(status["lifecycle"]))
    for worker in status["workers"]:
        role = "" if worker["role"] == "current" else f"{one_line(str(worker['role']))} "
        process = "no process" if worker["pid"] is None else f"process {worker['pid']}"
        parts.append(f"\n{role}worker {worker['number']} ({process}) is {_ready(worker)}")
        if "release" in worker:  # the master may be of a release that does not tell
            parts.append(_about(worker))
        if worker["lifecycle"] is not None:
            parts.append(render(worker["lifecycle"]))
        elif worker["pid"] is not None:
            parts.append("it has not called run() yet, or does not answer")
    return "\n".join(parts)


def _about(worker: WorkerStatus) -> str:
    facts = [f"release {one_line(worker['release'])}"]
    if worker["age"] is not None:
        facts.append(f"age {duration(worker['age'])}")
    if worker["memory"] is not None:
        facts.append(f"memory {worker['memory'] / 2**20:,.0f} MB")
    return ", ".join(facts)


def _ready(status: Status | WorkerStatus) -> str:
    return "ready" if status["ready"] else "NOT READY"
