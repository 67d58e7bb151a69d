"""The orders example on two workers, with new code deployed under load."""

import os
import re
import signal
import subprocess
import sys
from pathlib import Path

import pytest

DEMO = Path(__file__).parents[2] / "docs" / "examples" / "demo.py"


@pytest.mark.timeout(420)
def test_deploys_fail_no_request_and_no_client_sees_broken_code():
    # In this process, a long garbage collection could silence the clients for a whole linger.
    with subprocess.Popen(
        [sys.executable, DEMO, "--deploy"],
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        start_new_session=True,
    ) as demo:
        try:
            out, _ = demo.communicate(timeout=400)
        finally:
            if demo.returncode is None:
                os.killpg(demo.pid, signal.SIGKILL)  # The workers stop once their master has gone.
    assert demo.returncode == 0, out
    assert re.findall(r"reload exits (\d+)", out) == ["0", "0", "0", "1", "1"]
    assert re.search(r"reload failed: .*this release is broken", out)
    assert re.search(r"reload failed: .*a bug under its leader", out)
    assert int(re.search(r"^acknowledged (\d+)", out, re.MULTILINE)[1]) >= 5000
    assert "failed 0, answered by the broken release 0\n" in out
    assert "missing 0, unacknowledged 0\n" in out
    assert "serving after each deploy: v2, v3, v4, v4, v4\n" in out
    assert "a killed worker runs v4\nexit status 0\n" in out
