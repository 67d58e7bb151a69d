"""Guards against races and losses, each with the test that must fail without it."""

from typing import NamedTuple


class Mutant(NamedTuple):
    guard: str
    module: str
    old: str
    new: str
    tests: str  # the part of the suite that must notice: a file, and a `pytest -k` expression
