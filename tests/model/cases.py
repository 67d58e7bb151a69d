"""Random programs: graphs of scripted services, a body, and triggers at given steps."""

from dataclasses import dataclass, fields
from math import inf

from hypothesis import strategies as st


@dataclass(frozen=True)
class Script:
    name: str
    kind: str = "status"  # or "plain", "job", "resource", "main", "subtree"
    after: tuple[int, ...] | None = None
    needs: tuple[int, ...] = ()
    start_time: float = 0
    stop_time: float = 0
    hang_time: float = 0
    graceful: bool = True
    critical: bool = True
    fault: str | None = None  # "crash", "crash_once", "return", "in_cleanup", "interrupt"
    fault_time: float = 0
    start_timeout: float = inf
    stop_timeout: float = inf
    restart_limit: int | None = None
    callback: str | None = None  # "quick", "slow", "raises", "hangs"
    check: str | None = None  # "good", "bad", "hangs", "inline"
    inner: tuple["Script", ...] = ()

    def __repr__(self):
        unusual = [f for f in fields(self)[1:] if getattr(self, f.name) != f.default]
        traits = "".join(f", {f.name}={getattr(self, f.name)!r}" for f in unusual)
        return f"Script({self.name!r}{traits})"

    def waits_for(self, index):
        return set(range(index)) if self.after is None else {*self.after, *self.needs}


@dataclass(frozen=True)
class Case:
    scripts: tuple[Script, ...]
    timeout: float
    drain_delay: float
    body: str  # "run", "wait", "sleep", "leave", "raise", "stop", "hang"
    body_time: float
    triggers: tuple[tuple[int, str], ...]  # at this step: "stop", "cancel" or "signal"
    seed: int


def mostly(usual, *others):
    return st.sampled_from([usual] * (len(others) + 1) + list(others))


# Whole and half seconds, so that many things happen at the same moment.
TRAITS = {
    "start_time": mostly(0, 0.5, 1, 2),
    "stop_time": mostly(0, 0.5, 1, 3, 50),
    "hang_time": mostly(0, 1, 50),
    "graceful": mostly(True, False),
    "critical": mostly(True, False),
    "fault": mostly(None, "crash", "crash_once", "crash_once", "return", "in_cleanup", "interrupt"),
    "fault_time": st.sampled_from([0, 0.5, 1, 2, 4]),
    "start_timeout": mostly(inf, 1),
    "stop_timeout": mostly(inf, 1),
    "restart_limit": st.sampled_from([None, 1, 3]),
    "callback": mostly(None, "quick", "slow", "raises", "hangs"),
    "check": mostly(None, "good", "bad", "hangs", "inline"),
}
KINDS = ["status", "status", "plain", "job", "resource", "main"]


@st.composite
def graphs(draw, most, kinds):
    scripts = []
    for index in range(draw(st.integers(0, most))):
        earlier = st.integers(0, 2**index - 1).map(
            lambda bits: tuple(i for i in range(bits.bit_length()) if bits >> i & 1)
        )
        traits = {trait: draw(values) for trait, values in TRAITS.items()}
        kind = draw(st.sampled_from(kinds))
        if kind == "plain":
            traits.update(start_time=0, start_timeout=inf)
        if not traits["graceful"] and not traits["callback"]:
            traits["stop_timeout"] = inf
        script = Script(
            f"s{index}",
            kind,
            after=draw(earlier) if draw(st.booleans()) else None,
            needs=draw(earlier) if draw(st.booleans()) else (),
            inner=draw(graphs(2, KINDS)) if kind == "subtree" else (),
            **traits,
        )
        scripts.append(script)
    return tuple(scripts)


triggers = st.tuples(st.integers(0, 90), st.sampled_from(["stop", "cancel", "signal", "signal"]))

cases = st.builds(
    Case,
    scripts=graphs(6, [*KINDS, "subtree"]),
    timeout=st.sampled_from([10, 5]),
    drain_delay=mostly(0, 1, 4),
    body=st.sampled_from(["run", "wait", "sleep", "leave", "raise", "stop", "hang"]),
    body_time=st.sampled_from([0, 1, 4, 8]),
    triggers=st.lists(triggers, max_size=3).map(tuple),
    seed=st.integers(0, 2**16),
)
