"""Which services a lifecycle has, and where each stands in the order."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any, cast

from .._data._check import Check
from .._data._service import Service, Spec
from .._rules._order import Node, Order, waits_for
from ._live import Live, Users
from ._place import Place
from ._runner import Runner
from ._standing import NOBODY, Overseer


class Roster:
    """Gives each service a place, a node and a runner, and refuses one that is wrong."""

    def __init__(self, overseer: Overseer, lived: dict[Runner, None]) -> None:
        self._overseer = overseer
        self._entries = overseer.runtime.record.entries
        self._lived = lived
        self.order = Order()
        self.listed: dict[Service[Any], Place[Runner]] = {}
        self._members: dict[Service[Any], Place[Runner]] = {}
        self._known_as: dict[Place[Runner], Sequence[Service[Any]]] = {}
        #: All of them, current or not.
        self.runners: dict[Runner, None] = {}
        self._check_names: set[str] = set()

    def find(self, service: Service[Any]) -> Place[Runner] | None:
        return self.listed.get(service) or self._members.get(service)

    def named(self, name: str) -> Place[Runner] | None:
        return cast("Place[Runner] | None", self._entries.get(name))

    # The services that are listed

    def list_all(
        self,
        services: Sequence[Service[Any]],
        checks: Iterable[Check],
        overrides: Mapping[Service[Any], Service[Any]],
    ) -> None:
        for service in services:
            if not isinstance(service, Service):
                hint = "wrap it in Service(), resource() or job()"
                if isinstance(service, (list, tuple)):
                    hint = "unpack it, as in lifecycle(*services) or run(*services)"
                raise TypeError(f"a lifecycle is made of services, not {service!r}: {hint}")
            if overrides and service in overrides:
                other = overrides[service]
                self.listed.setdefault(
                    other, self._list(service, other._spec.but(name=service.name))
                )
            else:
                self._list(service, service._spec)
        for real in overrides:
            if real not in services:
                raise ValueError(
                    f"overrides names {real._spec.name!r}, which is not listed: list the real "
                    "service, as in lifecycle(db, overrides={db: fake_db})"
                )
        for check in checks:
            self._claim_for_check(check.name)
            if check._takes_value:
                raise TypeError(
                    f"the probe of check {check.name!r} asks for a service's value, but the check "
                    "is the lifecycle's: move it to that service's checks=[...]"
                )

    def _list(self, service: Service[Any], spec: Spec) -> Place[Runner]:
        self._refuse_duplicate(spec.name)
        nodes: Sequence[Node] = ()
        if spec.needs or spec.lives or spec.after:
            for other in spec.named:
                if other not in self.listed:
                    raise ValueError(
                        f"{spec.name!r} waits for {other.name!r}, which is not listed before it: "
                        f"put {other.name!r} among the services, ahead of {spec.name!r}"
                    )
            nodes = list({self.listed[other].runner.node: None for other in spec.named})
        runner = Runner(self._overseer, spec, self.order.add(nodes, spec.after is None))
        self._tie(runner, NOBODY)
        self.listed[service] = self._entries[spec.name] = runner.place
        for check in spec.checks:
            self._claim_for_check(check.name)
        return runner.place

    def _claim_for_check(self, name: str) -> None:
        self._refuse_duplicate(name)
        self._check_names.add(name)

    def _refuse_duplicate(self, name: str) -> None:
        if name in self._entries or name in self._check_names:
            raise ValueError(
                f"duplicate name {name!r}: give each service and check its own, with name=..."
            )

    def _tie(self, runner: Runner, on_trial: Mapping[Place[Runner], Runner]) -> None:
        """Give a new runner the values that it needs, from runners on trial where there are any."""
        self.runners[runner] = None
        spec = runner.spec
        if spec.needs:
            places = {keyword: self.listed[each] for keyword, each in spec.needs.items()}
            runner.take_values({key: on_trial.get(p, p.runner) for key, p in places.items()})
        if spec.lives:
            places = {keyword: self.listed[each] for keyword, each in spec.lives.items()}
            runner.lives = {key: Live(p, on_trial.get(p)) for key, p in places.items()}
            for place in places.values():
                self._make_live(place)
        if spec.reloadable:
            self._overseer.runtime.note_reloadable()

    def _make_live(self, place: Place[Runner]) -> None:
        place.is_live = True
        for runner in place.runner, *place.others:
            self._lived[runner] = None
            runner.run.users = runner.run.users or Users()

    # Runners that come and go

    def plan_member(self, group: Runner, name: str, spec: Spec) -> tuple[Spec, Node]:
        """Return what a member of this group would have, or raise if it cannot be one."""
        path, node = f"{group.name}/{name}", group.node
        namesake = self.named(path)
        if path in self._check_names or (namesake is not None and namesake.group is None):
            self._refuse_duplicate(path)
        if spec.needs or spec.lives or spec.after:
            nodes = dict.fromkeys(node.named)
            for other in spec.named:
                place = self.listed.get(other)
                if place is None or not waits_for(group.node, place.runner.node):
                    raise ValueError(
                        f"the member {path!r} names {other.name!r}, which its group does not wait "
                        f"for: list {other.name!r} before {group.name!r}, and if the group has "
                        "after=[...], add it there"
                    )
                nodes[place.runner.node] = None
            node = Node(node.rank, node.is_stacked, list(nodes), node.depth)
        checks = tuple(check._named(f"{path}/{check.name}") for check in spec.checks)
        return spec.but(name=path, critical=False, checks=checks), node

    def add_member(
        self, group: Runner, spec: Spec, node: Node, known_as: Sequence[Service[Any]]
    ) -> Runner:
        runner = Runner(self._overseer, spec, node)
        place = self._entries[spec.name] = runner.place
        place.group, place.since = group.place, runner.runtime.now()
        group.add_holder(runner)  # so that it is restarted, and removed, with its group
        self._tie(runner, NOBODY)
        self.rename(place, known_as)
        return runner

    def rename(self, place: Place[Runner], known_as: Sequence[Service[Any]]) -> None:
        """Say by which service objects the user knows a member from now on."""
        for service in self._known_as.pop(place, ()):
            if self._members.get(service) is place:
                del self._members[service]
        if known_as:
            self._known_as[place] = known_as
            for service in known_as:
                self._members[service] = place

    def add_beside(
        self, place: Place[Runner], spec: Spec, node: Node, on_trial: Mapping[Place[Runner], Runner]
    ) -> Runner:
        """Make a second runner for a place, on trial."""
        runner = Runner(self._overseer, spec, node, place)
        place.others += (runner,)
        if place.group is not None:
            place.group.runner.add_holder(runner)
        if place.is_live:
            self._lived[runner] = None
        self._tie(runner, on_trial)
        return runner

    def drop(self, runner: Runner) -> None:
        """Forget a runner that was leaving, and has ended."""
        if runner not in self.runners:
            return
        del self.runners[runner]
        self._lived.pop(runner, None)
        runner.runtime.alarms.clear(runner)
        runner.take_values(NOBODY)
        place = runner.place
        if place.group is not None:
            place.group.runner.remove_holder(runner)
        place.others = tuple(each for each in place.others if each is not runner)
        if place.runner not in self.runners and not place.others:  # the name is free again
            runner.runtime.record.forget(place)
            runner.runtime.memory.inner.pop(place.name, None)
            self.rename(place, ())
