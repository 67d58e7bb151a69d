"""Pinning down which code a set of workers runs, whatever becomes of the links that lead to it."""

import os
import sys
from contextlib import suppress
from dataclasses import dataclass


@dataclass(frozen=True)
class Release:
    #: The interpreter and its arguments.
    command: list[str]
    cwd: str
    #: The variables that name paths.
    env: dict[str, str]
    #: Where the program is: beside its file, or for a module, in the working directory.
    folder: str


def working_directory() -> str:
    """Return it as the shell knows it, with any symbolic link still in it."""
    known = os.environ.get("PWD", "")
    with suppress(OSError):
        if os.path.isabs(known) and os.path.samefile(known, "."):
            return known
    return os.getcwd()


def pin(program: list[str], directory: str) -> Release:
    """Follow each link that leads to the program's code, as it is at this moment."""
    cwd = os.path.realpath(directory)

    def resolve(path: str) -> str:
        return os.path.realpath(os.path.join(cwd, path))

    first, *arguments = program
    first = first if first == "-m" else resolve(first)
    # The interpreter itself is a link in a virtual environment, which it finds by that name.
    binaries, python = os.path.split(sys.executable)
    env = {"PWD": cwd}
    if paths := os.environ.get("PYTHONPATH"):
        env["PYTHONPATH"] = os.pathsep.join(map(resolve, paths.split(os.pathsep)))
    folder = cwd if first == "-m" else first if os.path.isdir(first) else os.path.dirname(first)
    return Release([os.path.join(resolve(binaries), python), first, *arguments], cwd, env, folder)
