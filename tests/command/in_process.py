"""The command, called without a process of its own."""

import io
import subprocess
import sys
from contextlib import redirect_stderr, redirect_stdout
from unittest import mock

import pytest

from trio_lifecycle._command._cli import main


def command(*words):
    """Run the command in this process, which saves starting an interpreter."""
    out, err = io.StringIO(), io.StringIO()
    with (
        mock.patch.object(sys, "argv", ["trio-lifecycle", *words]),
        redirect_stdout(out),
        redirect_stderr(err),
        pytest.raises(SystemExit) as caught,
    ):
        main()
    code = caught.value.code
    if isinstance(code, str):  # the interpreter would print this, and exit with 1
        print(code, file=err)
        code = 1
    return subprocess.CompletedProcess(words, code, out.getvalue(), err.getvalue())
