"""Statistics and the diagram, of one lifecycle or of its whole tree.

These may run in another thread, so each collection is copied in one step before it is read.
"""

from collections.abc import Iterator
from types import MappingProxyType

from .._base._text import unique_names
from .._data._states import ServiceState
from .._data._statistics import Statistics
from .._health._answer import checks_of
from .._observe._diagram import HOLDS, LIVE, WAITS, Diagram
from .._rules._order import edges
from ._place import Place
from ._runner import Runner
from ._supervisor import Supervisor

# Mermaid refuses a large chart, and nobody could read it.
_MEMBERS_DRAWN = 20


def subtrees_of(runner: Runner) -> list[Supervisor]:
    return [nest.guest for nest in list(runner.run.subtrees)]


def by_group(supervisor: Supervisor) -> dict[Place[Runner] | None, list[Runner]]:
    """Sort the current runners by their group. Those that are listed have none."""
    groups: dict[Place[Runner] | None, list[Runner]] = {None: []}
    for runner in supervisor.services:
        groups.setdefault(runner.place.group, []).append(runner)
    return groups


def _lifecycles(root: Supervisor, deep: bool) -> list[tuple[str, Supervisor]]:
    """Return each with the prefix of its names. Outer ones are first, and so keep their names."""
    found = [("", root)]
    for prefix, supervisor in found if deep else ():
        for runner in supervisor.services:
            if runner.run.subtrees:
                found += [(f"{prefix}{runner.name}/", inner) for inner in subtrees_of(runner)]
    return found


def _named(lifecycles: list[tuple[str, Supervisor]]) -> dict[str, Place[Runner]]:
    return unique_names(
        (prefix + runner.name, runner.place)
        for prefix, supervisor in lifecycles
        for runner in supervisor.services
    )


def statistics(root: Supervisor, deep: bool) -> Statistics:
    lifecycles = _lifecycles(root, deep)
    services = {name: place.statistics() for name, place in _named(lifecycles).items()}
    checks = unique_names(
        (prefix + monitor.name, result)
        for prefix, supervisor in lifecycles
        for monitor, _ in checks_of(supervisor)
        if (result := monitor.result())
    )
    records = [supervisor.record for _, supervisor in lifecycles]
    dropped = sum(record.events.dropped + record.failures.dropped for record in records)
    return Statistics(root.state, MappingProxyType(services), MappingProxyType(checks), dropped)


def diagram(root: Supervisor, deep: bool) -> str:
    drawing = _Drawing(root, deep)
    drawing.lifecycle(root)
    return drawing.chart.text()


class _Drawing:
    def __init__(self, root: Supervisor, deep: bool) -> None:
        self.chart = Diagram()
        self._deep = deep
        self._names = {place: name for name, place in _named(_lifecycles(root, deep)).items()}
        self._boxes: dict[Place[Runner], str] = {}

    def lifecycle(self, supervisor: Supervisor) -> None:
        groups = by_group(supervisor)
        listed = {runner.node: runner for runner in groups[None]}
        for runner in listed.values():
            self._box(runner)
        kinds = {runner: _named_by(supervisor, runner) for runner in listed.values()}
        for earlier, later in edges(listed):
            source, runner = listed[earlier].place, listed[later]
            self._arrow(source, kinds[runner].get(source, WAITS), runner)
        members: list[Runner] = []
        for runner in listed.values():
            members += self._contents(runner, groups)
        # Mermaid moves a box into any frame in which an arrow names it, so these come last.
        for member in members:
            for source, kind in _named_by(supervisor, member).items():
                self._arrow(source, kind, member)

    def _box(self, runner: Runner) -> None:
        place = runner.place
        self._boxes[place] = self.chart.box(self._names.get(place, place.name), place.state)

    def _arrow(self, source: Place[Runner], kind: str, runner: Runner) -> None:
        self.chart.arrow(self._boxes[source], kind, self._boxes[runner.place])

    def _contents(
        self, runner: Runner, groups: dict[Place[Runner] | None, list[Runner]]
    ) -> Iterator[Runner]:
        """Draw its members and its subtrees, and yield the members that were drawn."""
        chart, box = self.chart, self._boxes[runner.place]
        if members := groups.get(runner.place):
            title = "members"
            if len(members) > _MEMBERS_DRAWN:
                title = f"{_MEMBERS_DRAWN} of {len(members):,} members"
                members = sorted(members, key=lambda m: m.place.state is ServiceState.RUNNING)
            frame = chart.open_frame(title)
            for member in members[:_MEMBERS_DRAWN]:
                self._box(member)
                yield member
                yield from self._contents(member, groups)
            chart.close_frame(frame, box)
        for subtree in subtrees_of(runner) if self._deep else ():
            frame = chart.open_frame("subtree")
            self.lifecycle(subtree)
            chart.close_frame(frame, box)


def _named_by(supervisor: Supervisor, runner: Runner) -> dict[Place[Runner], str]:
    """Return the kind of arrow from each service that this one names. The strongest tie wins."""
    spec, places = runner.spec, supervisor.roster.listed
    ties = (WAITS, spec.after or ()), (LIVE, spec.lives.values()), (HOLDS, spec.needs.values())
    return {places[service]: kind for kind, services in ties for service in services}
