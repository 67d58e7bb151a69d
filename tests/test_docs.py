"""Every Python block of the README and the manual, run as a reader would run it."""

import importlib
import re
import subprocess
import sys
from pathlib import Path

import pytest

from .test_api import MODULES

ROOT = Path(__file__).parent.parent
BLOCK = re.compile(r"^```python\n(.*?)^```\n(?:\n```text\n(.*?)^```)?", re.DOTALL | re.MULTILINE)

EXAMPLES = [
    pytest.param(code, output, id=f"{page.stem}-{number}")
    for page in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
    for number, (code, output) in enumerate(BLOCK.findall(page.read_text()), 1)
]


@pytest.mark.parametrize(("code", "output"), EXAMPLES)
def test_example(code, output, tmp_path):
    (tmp_path / "example.py").write_text(code)
    is_test = "def test_" in code
    runner = ["-m", "pytest", "-o", "trio_mode=true"] if is_test else []
    command = [sys.executable, "-W", "error", *runner, "example.py"]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    with subprocess.Popen(command, cwd=tmp_path, text=True, **pipes) as process:
        try:
            if not is_test and not output:  # a program that runs until it is told to stop
                assert any("lifecycle is running" in line for line in process.stderr)
                process.terminate()
            out, err = process.communicate(timeout=40)
        finally:
            process.kill()
    assert process.returncode == 0, out + err
    assert not output or out == output


@pytest.mark.parametrize("module", ["trio_lifecycle" + name for name in MODULES])
def test_the_reference_has_a_row_for_each_public_name(module):
    page = (ROOT / "docs" / "reference.md").read_text()
    rows = re.findall(r"^\| `(\w+)[`(]", page, re.MULTILINE)
    assert set(importlib.import_module(module).__all__) - set(rows) == set()


def test_ci_runs_the_readmes_test_command():
    (command,) = re.findall(
        r"^python3 .* -s tests$", (ROOT / "README.md").read_text(), re.MULTILINE
    )
    assert command in (ROOT / ".ci" / "run").read_text()
