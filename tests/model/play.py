"""Playing cases, judging them, and noting which parts of the core they reach."""

import logging
import signal
import traceback
from collections import Counter
from contextlib import contextmanager
from logging.handlers import BufferingHandler
from unittest.mock import patch

from trio_lifecycle._core._runner import Runner
from trio_lifecycle._core._turn import Turn
from trio_lifecycle._rules._machine import TABLE
from trio_lifecycle.testing import explore

from . import rules
from .cases import generate
from .shrink import shrink
from .stage import Stage

TRANSITIONS = {f"{phase.name} {cue.name}" for phase, row in TABLE.items() for cue in row}
FAST_PATH = "the fast path of a turn"


@contextmanager
def watching_logs():
    """Yield what Trio logs about instruments: it disables a broken one, and raises nothing."""
    ours, trios = logging.getLogger("trio_lifecycle"), logging.getLogger("trio.abc.Instrument")
    handler, level = BufferingHandler(capacity=1000), ours.level
    ours.setLevel(logging.CRITICAL)  # formatting tracebacks would be the main cost
    trios.addHandler(handler)
    try:
        yield handler.buffer
    finally:
        trios.removeHandler(handler)
        ours.setLevel(level)


@contextmanager
def counting():
    """Yield a count of each transition that is taken, and of the fast path."""
    reached = Counter()
    real_cue, real_begin = Runner.cue, Turn.begin

    def cue(runner, cue):
        if cue in TABLE[runner.phase]:
            reached[f"{runner.phase.name} {cue.name}"] += 1
        real_cue(runner, cue)

    def begin(turn, now, callback):
        real_begin(turn, now, callback)
        if turn.deadline == float("inf"):  # every budget here is finite, so the others have one
            reached[FAST_PATH] += 1

    with patch.object(Runner, "cue", cue), patch.object(Turn, "begin", begin):
        yield reached


def summary(reached):
    missed = sorted(TRANSITIONS - set(reached))
    count = f"{len(TRANSITIONS) - len(missed)} of {len(TRANSITIONS)} transitions"
    return f"{count}; not reached: {', '.join(missed)}" if missed else count


def play(case):
    stage = Stage(case)
    before = signal.getsignal(signal.SIGUSR1)
    with watching_logs() as broken:
        try:
            explore(stage.main, schedules=1, seed=case.seed)
        finally:
            if broken:
                raise AssertionError("an instrument broke") from broken[0].exc_info[1]
    assert signal.getsignal(signal.SIGUSR1) is before
    rules.check(stage)


def fault_in(case):
    """Return the type and the place of its failure, so that shrinking keeps to the same one."""
    try:
        play(case)
    except Exception as error:
        frame = traceback.extract_tb(error.__traceback__)[-1]
        return type(error), frame.filename, frame.lineno
    return None


def play_seed(seed):
    case = generate(seed)
    try:
        play(case)
    except Exception as error:
        fault = fault_in(case)
        small = shrink(case, lambda each: fault_in(each) == fault) if fault else case
        error.add_note(f"replay: python -m tests.model --seed {seed} --cases 1")
        error.add_note(f"the case: {case}\nshrunk: {small}")
        raise
