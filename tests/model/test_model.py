import logging
import os
import signal

import hypothesis
import pytest

from trio_lifecycle.testing import explore

from . import rules
from .cases import cases
from .stage import Stage

CASES = int(os.environ.get("MODEL_CASES", 1000))


def play(case):
    stage = Stage(case)
    before = signal.getsignal(signal.SIGUSR1)
    explore(stage.main, schedules=1, seed=case.seed)
    assert signal.getsignal(signal.SIGUSR1) is before
    rules.check(stage)


@pytest.mark.timeout(60 + CASES / 10)
def test_random_programs_keep_every_guarantee(caplog):
    caplog.set_level(logging.CRITICAL, "trio_lifecycle")  # formatting tracebacks is the main cost
    played = 0

    @hypothesis.seed(int(os.environ.get("MODEL_SEED", 0)))
    @hypothesis.settings(
        max_examples=CASES,
        deadline=None,
        database=None,
        report_multiple_bugs=False,
        suppress_health_check=list(hypothesis.HealthCheck),
    )
    @hypothesis.given(cases)
    def run(case):
        nonlocal played
        played += 1
        play(case)

    run()
    assert played >= CASES
    assert not caplog.records or caplog.records[0].name == "trio_lifecycle", "an instrument broke"
