"""Random programs through `run()`, in real processes and under real signals."""

import json
import os
import random
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest

PROGRAM = Path(__file__).with_name("program.py")
CASES = int(os.environ.get("PROCESS_CASES", "8"))


def play(seed, errors):
    dice, facts = random.Random(seed), []
    command = [sys.executable, PROGRAM, str(seed)]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=errors, bufsize=0) as process:
        try:
            while ["ready"] not in facts:
                facts.append(json.loads(process.stdout.readline()))
            for number in [signal.SIGHUP] * dice.randrange(6) + [
                dice.choice([signal.SIGTERM, signal.SIGINT])
            ]:
                time.sleep(dice.choice([0, 0.001, 0.02, 0.1]))
                process.send_signal(number)
            rest, _ = process.communicate(timeout=40)
        finally:
            process.kill()
    return facts + [json.loads(line) for line in rest.splitlines()], process.returncode


@pytest.mark.parametrize("seed", range(CASES))
def test_a_random_program_loses_nothing_in_silence(seed, tmp_path):
    with open(tmp_path / "log", "w") as errors:
        facts, status = play(seed, errors)
    log = (tmp_path / "log").read_text()

    def all_of(kind):
        return sorted(fact[1] for fact in facts if fact[0] == kind)

    open_values, holders = set(), {}
    for kind, *rest in facts:
        if kind == "opened":
            open_values.add(rest[0])
        elif kind == "began":
            assert rest[1] in open_values
            holders[rest[0]] = rest[1]
        elif kind == "ended":
            del holders[rest[0]]
        elif kind == "closed":
            assert rest[0] not in holders.values() or status == 1
            open_values.remove(rest[0])
    assert len(set(all_of("done"))) == len(all_of("done"))
    assert status in (0, 1), log
    if ["stuck"] in facts:
        assert status == 1 and "stubborn" in log
    else:
        assert not open_values and not holders, log
    if status == 0:
        assert all_of("done") == all_of("accepted"), log
    else:
        assert "cut short" in log or "abandoned" in log or "failed" in log, log
