"""Random days in the life of a master: what its workers do, and what it is asked."""

from dataclasses import dataclass
from random import Random

from ..cases import brief

START_TIMEOUT, STALL_TIMEOUT, BUDGET = 3, 4, 2

BEFORE_RUNNING = ("fails to import", "hangs in its import", "fails to start", "hangs in its start")
WHILE_RUNNING = ("fails", "dies", "blocks", "is unready", "stops itself", "wears out")


@dataclass(frozen=True)
class Script:
    import_time: float = 0
    start_time: float = 0
    drain_time: float = 0
    fault: str | None = None  # one of those above, or "hangs in its stop"
    fault_time: float = 0  # from when it is running
    loses: bool = False  # whether its report has a loss
    delay: float = 0  # for how long after a change of `in_service` it holds up a probation
    port: int = 0  # one that it listens on beside the usual one

    __repr__ = brief


@dataclass(frozen=True)
class Call:
    verb: str  # a command, a signal's name, or "pause"
    time: float = 0
    steps: int = 0  # checkpoints before it, to land between the steps of something else
    workers: int = 1

    __repr__ = brief


@dataclass(frozen=True)
class Program:
    workers: int = 1
    scripts: tuple[Script, ...] = ()  # in the order of launch; any further worker is sound
    calls: tuple[Call, ...] = ()
    probation: float = 0.5
    seed: int = 0  # of the schedule

    __repr__ = brief


VERBS = ["reload"] * 6 + ["scale"] * 3 + ["SIGHUP", "status", "restart", "pause"]
VERBS += ["stop", "SIGTERM", "SIGINT"]


def generate(seed):
    random = Random(seed)
    pick = random.choice

    def script(is_first):
        faults = (*WHILE_RUNNING, "hangs in its stop")
        faults += BEFORE_RUNNING if not is_first or random.random() < 0.2 else ()
        return Script(
            import_time=pick([0, 0, 0.25]),
            start_time=pick([0, 0, 0.25, 0.5]),
            drain_time=pick([0, 0, 0.25, 1]),
            fault=pick(faults) if random.random() < 0.25 else None,
            fault_time=pick([0, 0, 0.25, 0.5, 0.55, 1]),
            loses=random.random() < 0.07,
            delay=pick([0] * 8 + [0.25, 1]),
            port=pick([0, 0, 0, 1, 2]),
        )

    def call():
        steps = pick([0, 0, random.randrange(10), random.randrange(40)])
        return Call(pick(VERBS), pick([0, 0.25, 0.5, 0.5, 0.75, 1, 1, 1.5]), steps, pick([1, 2, 3]))

    workers = pick([1, 1, 2])
    scripts = tuple(script(n < workers) for n in range(random.randrange(7)))
    calls = tuple(call() for _ in range(pick([1, 2, 2, 3, 4])))
    return Program(workers, scripts, calls, pick([0, 0.25, 0.5]), random.randrange(20_000))
