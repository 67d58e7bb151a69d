"""The library as it was released, from the git history."""

import shutil
import subprocess
from pathlib import Path

import pytest

PATIENCE = 60
RELEASE = "b624f42"


def unpack_earlier(tmp_path):
    """Return a folder with the library as it was released."""
    git = ["git", "-C", Path(__file__).parents[1]]
    find = [*git, "cat-file", "-e", RELEASE]
    if not shutil.which("git") or subprocess.run(find, timeout=PATIENCE).returncode:
        pytest.skip("the git history is not here")
    archive = [*git, "archive", RELEASE, "trio_lifecycle"]
    files = subprocess.check_output(archive, timeout=PATIENCE)
    (folder := tmp_path / "earlier").mkdir()
    subprocess.run(["tar", "-x"], input=files, cwd=folder, check=True, timeout=PATIENCE)
    return folder
