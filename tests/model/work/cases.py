"""Random programs: producers, workers, what they pass items through, and calls from outside.

Everything is referred to by name. A name that no earlier part has is a channel made outside any
service, and no name at all is the store itself. So the shrinker may drop any part.
"""

from dataclasses import dataclass, replace
from random import Random

from ..cases import brief, mostly, pick

BODY = "<body>"
GROUP = "g"
RESOURCES = ("queue", "transaction", "session")
HOSTS = ("subtree", "leader")


@dataclass(frozen=True)
class Part:
    name: str
    #: A "worker" drains `source`. A "plain" or "graceful" service, or a "job", makes items.
    #: A "session" is a resource that hands on the transaction that is its `target`.
    kind: str = "worker"  # or one of those, of RESOURCES or of HOSTS, or "group"
    source: str = "a"
    target: str = ""
    count: int = 1  # of the items that each run makes
    item_time: float = 0
    start_time: float = 0
    stop_time: float = 0
    main: bool = False
    critical: bool = True
    graceful: bool | None = None
    restarts: bool = False
    reloadable: bool = False
    in_line: bool = True  # whether it waits for all that are listed before it
    clone: str | None = None  # "closed" or "dropped", when its run ends
    closes: bool = False  # whether a queue closes its channel
    fault: str | None = None  # "item", "start", "stop", "timer"
    fault_at: tuple[int, ...] = (0,)  # which of its items, or else which of its runs
    error: str = "error"  # or "exit", "ctrl-c"
    inner: tuple["Part", ...] = ()

    __repr__ = brief

    @property
    def is_main(self):
        if self.kind == "subtree":
            return any(part.is_main for part in self.inner)
        return self.main

    @property
    def is_graceful(self):
        if self.graceful is not None:
            return self.graceful
        return not self.main if self.kind == "job" else self.kind != "plain"

    @property
    def uses(self):
        """The names of what it, or anything inside it, takes items from or gives them to."""
        if self.kind in (*HOSTS, "group"):
            own = {part.name for part in self.inner}
            return {name for part in self.inner for name in part.uses} - own
        return {self.target, self.source} if self.kind == "worker" else {self.target}


@dataclass(frozen=True)
class Call:
    verb: str  # "stop", "cancel", "restart", "reload", "add", "remove", "sync", "lose the lock"
    target: str = ""  # a path, or the members, which have one letter each
    time: float = 0
    pause: int = 0  # checkpoints before it, to land between the steps of something else
    version: int = 0  # the settings for a sync

    __repr__ = brief


@dataclass(frozen=True)
class Program:
    parts: tuple[Part, ...] = ()  # one that is named BODY is the body of the block
    calls: tuple[Call, ...] = ()
    capacity: int | None = None  # of each channel
    timeout: float | None = None
    seed: int = 0  # of the schedule

    __repr__ = brief


TRAITS = {
    "item_time": [0, 0, 0.5, 0.5, 1, 3, 5, 9],
    "start_time": [0] * 7 + [0.5],
    "stop_time": [0] * 12 + [0.5, 0.5, 9],
    "critical": [True, True, True, False],
    "graceful": [None] * 11 + [False],
    "restarts": [False, True],
    "reloadable": [False] * 5 + [True],
    "in_line": [True] * 7 + [False],
    "fault": mostly(None, "item", "item", "start", "stop", "timer", "timer"),
    "fault_at": [(0,), (0,), (1,), (2,), (0, 1)],
    "error": ["error"] * 8 + ["exit", "ctrl-c"],
}
# With even odds hardly any report would be clean, and a clean one has the most to prove.
TEMPERS = [
    {},
    {"fault": [None], "graceful": [None], "stop_time": [0]},
    {"fault": [None], "graceful": [None], "stop_time": [0], "item_time": [0, 0.5]},
    {"item_time": [0, 0.5], "restarts": [True], "error": ["error"], "stop_time": [0]},
    {"item_time": [0, 0.5], "critical": [False], "stop_time": [0]},
]
TIMES = [0, 0.5, 0.5, 1, 1, 1.5, 2, 3, 5, 12]
PAUSES = [0, 0, 0, 1, 2, 3, 4, 6, 9, 14]


def a_producer(random, name, target, mood):
    kind = random.choice(["plain", "graceful", "job"])
    traits = pick(random, TRAITS, mood) | {"item_time": random.choice([0, 0, 0.5, 0.5, 1, 4])}
    traits |= {"count": random.randint(1, 4), "main": random.random() < 0.35}
    return Part(name, kind, target=target, **traits)


def a_worker(random, name, source, target, mood):
    clone = random.choice([None] * 4 + ["closed", "dropped"])
    return Part(name, "worker", source, target, clone=clone, **pick(random, TRAITS, mood))


def a_flow(random, mood):
    """Return some resources, and then the services that move items by means of them."""
    resources, sink = [], ""
    if random.random() < 0.55:
        stop_time, reloadable = random.choice([0, 0, 0, 0.5]), random.random() < 0.2
        resources.append(Part("t", "transaction", stop_time=stop_time, reloadable=reloadable))
        sink = "t"
        if random.random() < 0.3:
            resources.append(Part("s", "session", target="t"))
            sink = "s"
    stages = random.choice([0, 1, 1, 1, 2] if sink else [1, 1, 2])
    route = [sink, *"ab"[:stages]]
    for name in route[1:]:
        if random.random() < 0.3:
            closes, reloadable = random.random() < 0.5, random.random() < 0.2
            resources.append(Part(name, "queue", closes=closes, reloadable=reloadable))
    movers = [a_worker(random, "wv"[i], route[i + 1], route[i], mood) for i in range(stages)]
    if stages and random.random() < 0.2:
        movers.insert(0, a_worker(random, "x", "a", sink, mood))
    movers.append(a_producer(random, "p", route[-1], mood))
    if random.random() < 0.2:
        movers.append(a_producer(random, "q", random.choice(route), mood))
    if random.random() < 0.25:
        random.shuffle(movers)
    return resources + movers


def without_main(part):
    return replace(part, main=False, inner=tuple(map(without_main, part.inner)))


def with_a_host(random, parts, kind, name):
    """Move a stretch of the parts into a host. No part that follows may need one of them."""
    first_mover = sum(part.kind in RESOURCES for part in parts)
    start = random.randrange(first_mover if kind == "group" else 0, len(parts))
    end = len(parts) if start < first_mover else random.randint(start + 1, len(parts))
    host = Part(name, kind, inner=tuple(parts[start:end]))
    if kind == "subtree":
        critical, restarts, reloadable = (random.random() < odds for odds in (0.8, 0.4, 0.15))
        host = replace(host, critical=critical, restarts=restarts, reloadable=reloadable)
    else:
        host = without_main(host)
    return [*parts[:start], host, *parts[end:]]


def paths_of(parts, prefix=""):
    """Yield each part with its path, at any depth."""
    for part in parts:
        yield prefix + part.name, part
        yield from paths_of(part.inner, f"{prefix}{part.name}/")


def some_calls(random, parts):
    def at_some_time(verb, target="", **more):
        return Call(verb, target, random.choice(TIMES), random.choice(PAUSES), **more)

    paths, calls = dict(paths_of(parts)), []
    members = [part.name for part in paths[GROUP].inner] if GROUP in paths else []
    verbs = ["restart", "restart"]
    if any(part.reloadable for part in paths.values()):
        verbs += ["reload", "reload"]
    if any(part.kind == "leader" for part in paths.values()):
        verbs += ["lose the lock"] * 3
    if members:
        calls.append(Call("sync", "".join(members), time=0.25))
        verbs += ["add", "remove", "remove", "sync", "sync", "sync"]
    for verb in random.choices(verbs, k=random.choice([0, 0, 1, 1, 2])):
        if verb == "sync":
            wanted = "".join(name for name in members if random.random() < 0.7)
            calls.append(at_some_time(verb, wanted, version=random.randrange(2)))
        elif verb in ("add", "remove"):
            calls.append(at_some_time(verb, random.choice(members)))
        else:
            calls.append(at_some_time(verb, random.choice(list(paths)) * (verb == "restart")))
    if random.random() < 0.6:
        calls.append(at_some_time(random.choice(["stop", "stop", "cancel"])))
    return calls


def generate(seed):
    random = Random(f"work {seed}")
    parts, body = a_flow(random, random.choice(TEMPERS)), []
    if parts[-1].kind != "worker" and parts[-2:-1] and random.random() < 0.15:
        last = parts.pop()
        traits = {name: getattr(last, name) for name in ("count", "item_time", "fault", "error")}
        body = [Part(BODY, "plain", target=last.target, **traits)]
    hosts = [(), (), (), ("subtree",), ("subtree",), ("group",), ("group",), ("leader",)]
    hosts += [("subtree", "group"), ("subtree", "leader"), ("subtree", "subtree")]
    for kind, name in zip(random.choice(hosts), "hi", strict=False):
        is_possible = kind != "group" or parts[-1].kind not in RESOURCES
        if is_possible:
            parts = with_a_host(random, parts, kind, GROUP if kind == "group" else name)
    return Program(
        (*parts, *body),
        tuple(some_calls(random, parts)),
        capacity=random.choice([None, None, None, 0, 1, 2]),
        timeout=random.choice([None] * 5 + [4]),
        seed=random.randrange(2**16),
    )
