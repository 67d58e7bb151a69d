"""Random programs: services, a group, calls that change them, and a shutdown at a given step.

Everything is referred to by name, and the stage ignores a name that is missing. That lets the
shrinker drop any item without mending the rest.
"""

from dataclasses import dataclass, replace

from ..cases import brief, mostly, pick

GROUP = "g"
MEMBERS = "ab"


@dataclass(frozen=True)
class Part:
    """A service. It is also the settings that `sync` compares."""

    name: str
    # Or "job", "constant" (a job with equal results), "resource", "subtree", "group", "leader".
    kind: str = "status"
    needs: tuple[str, ...] = ()
    lives: tuple[str, ...] = ()
    in_line: bool = True  # whether it waits for all that are listed before it
    reloadable: bool = False
    critical: bool = True
    restart_limit: int = 0
    during_shutdown: bool = False
    graceful: bool = True
    start_time: float = 0
    stop_time: float = 0
    hang_time: float = 0
    use_time: float = 1
    callback: str | None = None  # "quick", "slow", "raises", "hangs"
    fault: str | None = None  # "start", "late", "crash", "stop"
    fault_runs: tuple[int, ...] = (0,)
    fault_time: float = 0
    counts_hosts: bool = False  # whether `fault_runs` numbers the runs of its host, not its own
    main: bool = False
    work_time: float = 1  # after which a main service returns
    check: str | None = None  # "inline" or "cached"
    probe: str = "passes"  # or, once in each of `fault_runs`: "fails", "sleeps", "hangs"
    losses: tuple[float, ...] = ()  # how long a leader keeps its lock, the first few times
    inner: tuple["Part", ...] = ()

    __repr__ = brief

    @property
    def is_job(self):
        return self.kind in ("job", "constant")


@dataclass(frozen=True)
class Call:
    verb: str  # "add", "remove", "sync", "restart", "reload", "hangup" (SIGHUP), "readiness"
    target: str = ""
    members: tuple[Part, ...] = ()
    time: float = 0
    pause: int = 0  # checkpoints before it, to land between the steps of another
    cancel_after: int | None = None  # steps
    timeout: float = 60
    caller: str | None = None  # the path of a service, or None for a task outside
    where: str = "running"  # or "starting", "using", "stopping"
    host: str | None = None  # the path of the service whose inner lifecycle is called

    __repr__ = brief


@dataclass(frozen=True)
class Program:
    parts: tuple[Part, ...] = ()
    calls: tuple[Call, ...] = ()
    timeout: float = 10
    drain_delay: float = 0
    stop_after: int | None = None  # steps from the first call; None lets all come to rest first
    stop_by: str = "stop"  # or "cancel", "signal"
    second_signal: float | None = None  # seconds after the first
    seed: int = 0  # of the schedule

    __repr__ = brief

    @property
    def has_signals(self):
        return self.stop_by == "signal" or any(call.verb == "hangup" for call in self.calls)


KINDS = ["status", "status", "status", "job", "constant", "resource", "resource"]
TRAITS = {
    "in_line": mostly(True, False),
    "reloadable": [False, True],
    "critical": [True, False],
    "restart_limit": [0, 1, 2],
    "during_shutdown": mostly(False, True),
    "graceful": [True, True, True, False],
    "start_time": mostly(0, 0.5, 1),
    "stop_time": mostly(0, 0.5, 1, 3, 50),
    "hang_time": mostly(0, 1, 50),
    "use_time": [0.5, 1, 2, 3, 50],
    "callback": mostly(None, "quick", "quick", "slow", "raises", "hangs"),
    "fault": mostly(None, "start", "start", "late", "crash", "crash", "stop"),
    "fault_runs": [(0,), (1,), (1,), (2,), (0, 1), (1, 2)],
    "fault_time": [0, 0.5, 1, 2],
}
CALLS = {
    "verb": ["add", "remove", "sync", "sync", "restart", "restart", "reload", "reload"],
    "time": [0, 0.5, 1, 1, 1, 2, 2, 2, 3, 4, 15],
    "pause": mostly(0, 1, 2, 4),
    "cancel_after": [None] * 12 + [0, 1, 3, 10],
    "timeout": mostly(60, 1),
}
SETTINGS = {"timeout": [10, 5], "drain_delay": [0, 0, 0, 1], "stop_by": ["stop", "cancel"]}
PLACES = ["running", "running", "starting", "using", "stopping"]

# With even odds, calls would seldom meet on one service, and most cases would have a hang.
AIMS = [
    {},
    {"verb": ["reload", "reload", "restart"], "reloadable": [True, True, False]},
    {"verb": ["add", "remove", "sync", "sync", "sync", "restart"]},
    {"verb": ["sync", "sync", "reload", "reload", "remove"], "reloadable": [True, True, False]},
]
TEMPERS = [
    {},
    {"critical": [False]},
    {"stop_time": [0, 0, 0.5, 1], "hang_time": [0], "callback": [None, "quick"], "use_time": [1]},
]


def a_part(random, name, earlier, mood, *, may_nest=True):
    kind = "subtree" if may_nest and random.random() < 0.1 else random.choice(KINDS)
    uses = {other: random.choice(["needs", "needs", "lives", None]) for other in earlier}
    count = random.randint(1, 2) if kind == "subtree" else 0
    return Part(
        name,
        kind,
        needs=tuple(other for other in earlier if uses[other] == "needs"),
        lives=tuple(other for other in earlier if uses[other] == "lives"),
        inner=tuple(a_part(random, "xy"[i], "xy"[:i], mood, may_nest=False) for i in range(count)),
        **pick(random, TRAITS, mood),
    )


def paths_of(parts, prefix=""):
    for part in parts:
        yield prefix + part.name
        yield from paths_of(part.inner, f"{prefix}{part.name}/")


def a_call(random, mood, paths, pool):
    traits = pick(random, CALLS, mood)
    verb = traits["verb"]
    if verb != "reload":
        del traits["timeout"]
    if verb == "restart":
        traits["target"] = random.choice(paths)
    elif verb == "remove":
        traits["target"] = random.choice(MEMBERS)
    elif verb == "add":
        traits["members"] = (random.choice(random.choice(pool)),)
    elif verb == "sync":
        traits["members"] = tuple(random.choice(each) for each in pool if random.random() < 0.7)
    if random.random() < 0.25:
        traits |= {"caller": random.choice(paths), "where": random.choice(PLACES)}
    return Call(**traits)


def a_program(random):
    """Return one with no more than services, subtrees and one group. `features` adds the rest."""
    aim = random.choice(AIMS)
    mood = aim | random.choice(TEMPERS)
    names = [f"s{i}" for i in range(random.randint(1, 3))]
    parts = [a_part(random, name, names[:i], mood) for i, name in enumerate(names)]
    paths, pool, calls = list(paths_of(parts)), [], []
    if aim is not AIMS[1]:
        place = random.randint(0, len(parts))
        parts.insert(place, Part(GROUP, "group"))
        # Two versions of each member, so that a sync finds some changed and some not.
        pool = [[a_part(random, name, names[:place], mood) for _ in "12"] for name in MEMBERS]
        paths += [GROUP, *paths_of([each[0] for each in pool], f"{GROUP}/")]
        first = a_call(random, {"verb": ["sync"]}, paths, pool)
        calls.append(replace(first, time=random.choice([0.5, 1]), caller=None, where="running"))
    calls += [a_call(random, mood, paths, pool) for _ in range(random.randint(1, 4))]
    return Program(
        tuple(parts),
        tuple(calls),
        stop_after=random.choice([None, random.randint(0, random.choice([20, 60, 120]))]),
        seed=random.randrange(2**16),
        **pick(random, SETTINGS, mood),
    )
