"""Good and broken clients side by side, while the server is stopped or restarted.

The program never fails, whoever stayed is answered whole, and the report is clean exactly when
nothing was dropped. A seed fixes what each client does; the timing is the machine's.
"""

import logging
import os
import traceback

import pytest
import trio

from .random_clients.case import Case, Tls

CASES = int(os.environ.get("CLIENT_CASES", 80))
FIRST_SEED = int(os.environ.get("CLIENT_SEED", 0))
AT_ONCE = 6  # a case mostly waits
PATIENCE = 90


async def judge(seed, tls):
    """Return an account of what went wrong, or None."""
    case = Case(seed, tls)
    try:
        with trio.fail_after(PATIENCE):
            await case.play()
        faults = list(case.faults())
    except Exception:
        faults = [traceback.format_exc()]
    if faults:
        again = f"Seed {seed} failed. Repeat it with CLIENT_SEED={seed} CLIENT_CASES=1."
        return "\n".join([again, *faults, "The case:", *case.story])


@pytest.mark.timeout(2 * PATIENCE + CASES)
def test_random_clients_are_answered_and_the_report_is_true(tmp_path, caplog):
    caplog.set_level(logging.CRITICAL, "trio_lifecycle")  # a soak would keep every record
    tls, seeds = Tls(tmp_path), iter(range(FIRST_SEED, FIRST_SEED + CASES))
    failures = []

    async def work():
        for seed in seeds:
            if failures:
                return
            if failure := await judge(seed, tls):
                failures.append(failure)

    async def main():
        async with trio.open_nursery() as nursery:
            for _ in range(AT_ONCE):
                nursery.start_soon(work)

    trio.run(main)
    if failures:
        pytest.fail("\n\n".join(failures), pytrace=False)
