"""Running a test under many task orders."""

from collections.abc import Awaitable, Callable

from .._base import _arguments
from .._base._errors import add_note
from ._trial import run_trial


def explore(
    test: Callable[[], Awaitable[object]],
    *,
    schedules: int = 100,
    seed: int = 0,
    timeout: float = 20.0,
) -> None:
    """Run ``await test()`` under many shuffled task orders, on an autojumping mock clock.

    The first failure is raised, with a note of its seed. A run that deadlocks, or takes more
    than ``timeout`` real seconds, fails with its task tree.

    Args:
        test: An async function.
        schedules: How many orders to try.
        seed: The first order's seed; the others count up from it.
        timeout: Real seconds for each run.
    """
    _arguments.function("test", test)
    _arguments.count("schedules", schedules, least=1)
    _arguments.seconds("timeout", timeout, zero=False)
    for each in range(seed, seed + schedules):
        try:
            run_trial(test, each, timeout)
        except BaseException as error:
            replay = f"explore({_arguments.name_for(test, None)}, schedules=1, seed={each})"
            add_note(error, f"failed with seed {each}; to replay it: {replay}")
            raise
