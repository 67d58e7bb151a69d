"""Leaving code out of the coverage measurement, which doubles the cost of all that it watches."""

import os
from contextlib import contextmanager

import coverage
import pytest


@contextmanager
def children_unmeasured():
    with pytest.MonkeyPatch.context() as patch:
        patch.delenv("COVERAGE_PROCESS_CONFIG", raising=False)  # it starts coverage in a child
        yield


@contextmanager
def unmeasured():
    """Measure neither this process nor the children that it starts."""
    measurement = coverage.Coverage.current()
    if measurement is None:
        yield
        return
    measurement.stop()
    try:
        with children_unmeasured():
            yield
    finally:
        # Each start would wrap os._exit once more, and tell children to measure themselves.
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(os, "_exit", os._exit)
            patch.setenv("COVERAGE_PROCESS_CONFIG", "")
            measurement.start()
