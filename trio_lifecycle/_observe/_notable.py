"""Choosing which services of a snapshot are worth a reader's time."""

from collections import Counter
from collections.abc import Iterator
from itertools import chain, islice

from ._snapshot import CheckSnapshot, ServiceSnapshot, Snapshot

#: A service, and before it the groups and hosts that it is in.
Path = tuple[ServiceSnapshot, ...]

# The worst is first.
_UNSETTLED = ("abandoned", "failed", "stopping", "starting", "restarting")
_TROUBLES = (*_UNSETTLED, "checks", "other runs", "subtree", "recovered")
# A few calm members out of many would say nothing about the others.
_CROWD = 10


def is_bad(check: CheckSnapshot) -> bool:
    return check["status"] not in ("ok", None)


def trouble(service: ServiceSnapshot) -> str | None:
    """Name what is most amiss with a service, if anything is."""
    if service["state"] in _UNSETTLED:
        return service["state"]
    if any(map(is_bad, service["checks"])):
        return "checks"
    if service["other_runs"]:
        return "other runs"
    for subtree in service["subtrees"]:
        if subtree["state"] != "running" or any(map(is_bad, subtree["checks"])):
            return "subtree"
    return None if service["last_error"] is None else "recovered"


def walk(services: list[ServiceSnapshot], above: Path = ()) -> Iterator[Path]:
    for service in services:
        yield (path := (*above, service))
        if service["members"]:
            yield from walk(service["members"], path)
        for subtree in service["subtrees"]:
            yield from walk(subtree["services"], path)


def notable(snapshot: Snapshot, rows: int) -> dict[int, ServiceSnapshot]:
    """Choose about `rows` services, by `id`. If there are no more than that, choose all."""
    paths = list(walk(snapshot["services"]))
    if len(paths) <= rows:
        return {id(path[-1]): path[-1] for path in paths}
    troubled: list[tuple[int, int, Path]] = []
    calm: list[Path] = []
    seen: Counter[str] = Counter()
    for path in paths:
        if trouble(path[-1]) is None and all(len(each["members"]) <= _CROWD for each in path[:-1]):
            calm.append(path)
    # Each kind of trouble takes its turn, oldest first, so that a flood of one hides no other.
    for path in sorted(paths, key=lambda path: -(path[-1]["seconds"] or 0)):
        if (kind := trouble(path[-1])) is not None:
            seen[kind] += 1
            troubled.append((seen[kind], _TROUBLES.index(kind), path))
    worst = [path for _, _, path in sorted(troubled, key=lambda each: each[:2])]
    chosen: dict[int, ServiceSnapshot] = {}
    for path in chain(islice(worst, rows // 2), sorted(calm, key=len)):
        chosen.update((id(service), service) for service in path)
        if len(chosen) >= rows:
            break
    return chosen
