"""A holder of version 0.1 and one of this exclude each other, and hand over to each other."""

import shutil
import subprocess
import time
from pathlib import Path

import pytest

from ...program.scripts import linux_only
from ...redis_server import needs_redis
from .contest import FOREVER, PATIENCE, ask, microseconds

pytestmark = [linux_only, pytest.mark.timeout(180)]

RELEASE = "b624f42"


@pytest.fixture
def earlier(tmp_path):
    """A folder with the library as it was released."""
    git = ["git", "-C", Path(__file__).parents[3]]
    find = [*git, "cat-file", "-e", RELEASE]
    if not shutil.which("git") or subprocess.run(find, timeout=PATIENCE).returncode:
        pytest.skip("the git history is not here")
    archive = [*git, "archive", RELEASE, "trio_lifecycle"]
    files = subprocess.check_output(archive, timeout=PATIENCE)
    (folder := tmp_path / "earlier").mkdir()
    subprocess.run(["tar", "-x"], input=files, cwd=folder, check=True, timeout=PATIENCE)
    return folder


@pytest.mark.parametrize("kind", ["file", pytest.param("redis", marks=needs_redis)])
def test_the_lock_passes_from_old_to_new_and_back(contest, earlier, tmp_path, request, kind):
    lock = [tmp_path / "lock"]
    if kind == "redis":
        redis = request.getfixturevalue("redis")
        ask(redis, "flushall")
        lock = [redis.url, FOREVER]
    began = microseconds()
    terms = [contest.start(*lock, count=1, library=earlier)]
    for library in None, earlier, None:
        contest.start(*lock, count=1, library=library)
        time.sleep(1)
        assert len(contest.terms()) == len(terms)
        contest.stop(terms[-1].pid)
        terms.append(contest.successor(terms[-1]))
    contest.stop()
    contest.check()
    old, new, old_again, _ = (term.number for term in terms)
    assert (old, old_again) == (1, new + 1) and new >= began
    assert {record.detail for record in contest.records("health")} == {"ok"}
