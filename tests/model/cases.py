"""Random programs: graphs of scripted services, a body, and triggers at given steps."""

from dataclasses import dataclass, fields, replace
from math import inf
from random import Random


def brief(self):
    """Return source code for a dataclass, without the fields that have their defaults."""
    first, *rest = fields(self)
    unusual = [f.name for f in rest if getattr(self, f.name) != f.default]
    traits = "".join(f", {name}={getattr(self, name)!r}" for name in unusual)
    return f"{type(self).__name__}({getattr(self, first.name)!r}{traits})"


@dataclass(frozen=True)
class Script:
    name: str
    kind: str = "status"  # or "plain", "job", "resource", "main", "main_job", "subtree"
    after: tuple[int, ...] | None = None
    needs: tuple[int, ...] = ()
    start_time: float = 0
    stop_time: float = 0
    hang_time: float = 0
    token: bool = True
    graceful: bool = True
    critical: bool = True
    fault: str | None = None  # one of FAULTS
    fault_time: float = 0
    start_timeout: float = inf
    stop_timeout: float = inf
    restart_limit: int | None = None
    callback: str | None = None  # "quick", "slow", "raises", "hangs"
    check: str | None = None  # "good", "bad", "hangs", "inline"
    inner: tuple["Script", ...] = ()

    __repr__ = brief

    @property
    def is_main(self):
        return self.kind in ("main", "main_job")

    def waits_for(self, index):
        return set(range(index)) if self.after is None else {*self.after, *self.needs}


@dataclass(frozen=True)
class Case:
    scripts: tuple[Script, ...]
    timeout: float = 10
    drain_delay: float = 0
    body: str = "run"  # or "wait", "sleep", "leave", "raise", "stop", "hang"
    body_time: float = 0
    triggers: tuple[tuple[int, str], ...] = ()  # at this step: "stop", "cancel" or "signal"
    seed: int = 0  # of the schedule

    __repr__ = brief


def mostly(usual, *others):
    return [usual] * (len(others) + 1) + list(others)


KINDS = ["status", "status", "plain", "job", "resource", "main", "main_job"]
FAULTS = ["crash", "crash_once", "crash_once", "return", "in_cleanup", "interrupt", "swallow"]

# Whole and half seconds, so that many things happen at the same moment.
TRAITS = {
    "start_time": mostly(0, 0.5, 1, 2),
    "stop_time": mostly(0, 0.5, 1, 3, 50),
    "hang_time": mostly(0, 1, 50),
    "token": mostly(True, False),
    "graceful": mostly(True, False),
    "critical": mostly(True, False),
    "fault": mostly(None, *FAULTS),
    "fault_time": [0, 0.5, 1, 2, 4],
    "start_timeout": mostly(inf, 1),
    "stop_timeout": mostly(inf, 1),
    "restart_limit": [None, 1, 3],
    "callback": mostly(None, "quick", "slow", "raises", "hangs"),
    "check": mostly(None, "good", "bad", "hangs", "inline"),
}
SETTINGS = {
    "timeout": [10, 5],
    "drain_delay": mostly(0, 1, 4),
    "body": ["run", "wait", "sleep", "leave", "raise", "stop", "hang"],
    "body_time": [0, 1, 4, 8],
}
TRIGGERS = ["stop", "cancel", "signal", "signal"]

# Each case narrows the choices in one of these ways. With even odds, most cases would end before
# their first restart.
MOODS = [
    {},
    {"critical": [False], "body_time": [4, 8]},
    {
        "critical": [True, False, False],
        "fault": mostly(None, "crash", "crash_once", "swallow"),
        "fault_time": [0.5, 1, 2],
        "restart_limit": [1, 3],
        "body_time": [4, 8],
    },
]


def tidy(script):
    """Drop the traits that the library would refuse, or that the kind has no use for."""
    if script.kind == "plain":
        script = replace(script, start_time=0, start_timeout=inf)
    if script.kind == "subtree":
        script = replace(script, token=True)
    elif script.inner:
        script = replace(script, inner=())
    if not script.token and script.kind != "resource":
        script = replace(script, graceful=False)
    if not script.graceful and not script.callback:
        script = replace(script, stop_timeout=inf)
    return script


def pick(random, choices, mood):
    return {name: random.choice(mood.get(name, values)) for name, values in choices.items()}


def graph(random, most, kinds, mood):
    scripts = []
    for index in range(random.randint(0, most)):
        after, needs = (tuple(i for i in range(index) if random.random() < 0.5) for _ in range(2))
        kind = random.choice(kinds)
        script = Script(
            f"s{index}",
            kind,
            after=random.choice([after, None]),
            needs=random.choice([needs, needs, ()]),
            inner=graph(random, 2, KINDS, random.choice(MOODS)) if kind == "subtree" else (),
            **pick(random, TRAITS, mood),
        )
        scripts.append(tidy(script))
    return tuple(scripts)


def generate(seed):
    random = Random(seed)
    mood = random.choice(MOODS)
    steps = random.choice([30, 90, 180])
    triggers = [(random.randint(0, steps), random.choice(TRIGGERS)) for _ in range(3)]
    return Case(
        graph(random, 6, [*KINDS, "subtree"], mood),
        triggers=tuple(triggers[: random.randint(0, 3)]),
        seed=random.randrange(2**16),
        **pick(random, SETTINGS, mood),
    )
