"""Giving each service its place in the order and its values, or refusing one that is wrong."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any

from .._data._check import Check
from .._data._service import Service, Spec, duplicate_name, not_listed_before
from .._rules._order import Node, Order, waits_for
from ._entry import Entry
from ._live import Live, Users
from ._run import FOR_CONTENTS
from ._runner import NOTHING, Runner

if TYPE_CHECKING:
    from ._lifecycle import Lifecycle


class Listing:
    """Knows which service objects stand for which entries of a lifecycle."""

    def __init__(
        self,
        lifecycle: Lifecycle,
        services: Sequence[Service[Any]],
        checks: Sequence[Check],
        overrides: Mapping[Service[Any], Service[Any]],
    ) -> None:
        self._lifecycle = lifecycle
        self.order = Order()
        self.listed: dict[Service[Any], Entry] = {}
        self._members: dict[Service[Any], Entry] = {}
        self._known_as: dict[Entry, Sequence[Service[Any]]] = {}
        self._check_names: set[str] = set()
        #: The runners whose values are read through a `Live`.
        self.read_through_live: dict[Runner, None] = {}
        maker = lifecycle.made_by
        self.overrides: Mapping[Service[Any], Service[Any]] = {
            **({} if maker is None else maker.lifecycle.listing.overrides),
            **overrides,
        }
        for service in services:
            self._list(service)
        reached = set(self._with_contents(services)) if overrides else ()
        #: Those that `overrides` names, and that can only come as a member, or inside one.
        self.unreached = {real: None for real in overrides if real not in reached}
        if self.unreached and not any(each._spec.is_group for each in reached):
            raise ValueError(
                f"overrides names {next(iter(self.unreached)).name!r}, which is not listed: list "
                "the real service, as in lifecycle(db, overrides={db: fake_db})"
            )
        for check in checks:
            self._claim_for_check(check.name)
            if check._takes_value:
                raise TypeError(
                    f"the probe of check {check.name!r} asks for a service's value, but the check "
                    "is the lifecycle's: move it to that service's checks=[...]"
                )

    def find(self, service: Service[Any]) -> Entry | None:
        return self.listed.get(service) or self._members.get(service)

    def _list(self, service: Service[Any]) -> None:
        if not isinstance(service, Service):
            hint = "wrap it in Service(), resource() or job()"
            if isinstance(service, (list, tuple)):
                hint = "unpack it, as in lifecycle(*services) or run(*services)"
            raise TypeError(f"a lifecycle is made of services, not {service!r}: {hint}")
        actual = self.overrides.get(service, service)
        spec = actual._spec if actual is service else actual._spec.but(name=service.name)
        spec = self._with_needs_of_contents(spec) if spec.contains else spec
        self._refuse_duplicate(spec.name)
        nodes = self._nodes_named_by(spec) if spec.needs or spec.lives or spec.after else ()
        runner = self._add(spec, self.order.add(nodes, spec.after is None))
        self.listed[service] = runner.entry
        self.listed.setdefault(actual, runner.entry)
        for check in spec.checks:
            self._claim_for_check(check.name)

    def _nodes_named_by(self, spec: Spec) -> list[Node]:
        for other in spec.named:
            if other not in self.listed and not self._is_from_outside(other):
                raise not_listed_before(spec.name, other)
        return list(
            {self.listed[each].runner.node: None for each in spec.named if each in self.listed}
        )

    def _claim_for_check(self, name: str) -> None:
        self._refuse_duplicate(name)
        self._check_names.add(name)

    def _refuse_duplicate(self, name: str) -> None:
        if name in self._lifecycle.entries or name in self._check_names:
            raise duplicate_name(name)

    def _add(self, spec: Spec, node: Node) -> Runner:
        runner = Runner(self._lifecycle, spec, node)
        self._lifecycle.entries[spec.name] = runner.entry
        self._tie(runner, NOTHING)
        return runner

    def _tie(self, runner: Runner, candidates: Mapping[Entry, Runner]) -> None:
        """Give a new runner the values that it needs, from candidates where there are any."""
        lifecycle, spec = self._lifecycle, runner.spec
        lifecycle.runners[runner] = None
        if spec.needs or spec.lives:
            providers, constants = {}, {}
            for key, service in (*spec.needs.items(), *spec.lives.items()):
                if (entry := self.listed.get(service)) is None:
                    constants[key] = self._value_from_outside(service, is_live=key in spec.lives)
                elif key in spec.needs:
                    providers[key] = candidates.get(entry, entry.runner)
                else:
                    constants[key] = Live(entry, candidates.get(entry))
                    self._make_live(entry)
            runner.take_values(providers)
            runner.constants = constants
        if spec.reloadable:
            lifecycle.note_reloadable()
        for inner in self._with_contents(spec.contains) if spec.contains else ():
            if inner._spec.reloadable:
                lifecycle.note_reloadable()
            elif inner._spec.kind == "resource" or inner._spec.is_group:
                lifecycle.root.may_hide_reloadable.add(runner.entry)

    def _make_live(self, entry: Entry) -> None:
        entry.is_live = True
        for runner in entry.runner, *entry.others:
            self.read_through_live[runner] = None
            runner.run.users = runner.run.users or Users()

    # Services that contain others

    def _with_contents(self, services: Sequence[Service[Any]]) -> Iterator[Service[Any]]:
        for service in services:
            yield from {service, actual := self.overrides.get(service, service)}
            yield from self._with_contents(actual._spec.contains)

    def _with_needs_of_contents(self, spec: Spec) -> Spec:
        """Have a host wait for, and hold, what its contents need from outside."""
        actual = [self.overrides.get(each, each) for each in spec.contains]
        inside, needs, lives = {*spec.contains, *actual}, dict(spec.needs), dict(spec.lives)
        for inner in (self._with_needs_of_contents(each._spec) for each in actual):
            waits = *inner.lives.values(), *(inner.after or ())
            for ours, others in (needs, inner.needs.values()), (lives, waits):
                for other in others:
                    if other not in inside and other not in ours.values():
                        ours[f"{FOR_CONTENTS}{len(needs) + len(lives)}"] = other
        return spec.but(needs=needs, lives=lives)

    def _is_from_outside(self, service: Service[Any]) -> bool:
        maker = self._lifecycle.made_by
        return maker is not None and service in maker.spec.named

    def _value_from_outside(self, service: Service[Any], *, is_live: bool) -> object:
        maker = self._lifecycle.made_by
        assert maker is not None
        for key, other in (maker.spec.lives if is_live else maker.spec.needs).items():
            if other is service:
                return (
                    maker.constants[key] if key in maker.constants else maker.providers[key].value
                )
        wanted = f"live({service.name})" if is_live else service.name
        raise ValueError(f"{maker.name!r} has no {wanted} to hand on: add it to its needs")

    # Runners that come and go

    def plan_member(self, group: Runner, name: str, service: Service[Any]) -> tuple[Spec, Node]:
        """Return what a member of this group would have, or raise if it cannot be one."""
        path, node = f"{group.name}/{name}", group.node
        spec = self.overrides.get(service, service)._spec
        for each in self._with_contents([service]) if self.overrides else ():
            for lifecycle in self._lifecycle.lineage():
                lifecycle.listing.unreached.pop(each, None)
        namesake = self._lifecycle.entries.get(path)
        if path in self._check_names or (namesake is not None and namesake.group is None):
            raise duplicate_name(path)
        spec = self._with_needs_of_contents(spec) if spec.contains else spec
        if spec.needs or spec.lives or spec.after:
            for other in spec.named:
                entry = self.listed.get(other)
                if not (
                    waits_for(node, entry.runner.node) if entry else self._is_from_outside(other)
                ):
                    raise ValueError(
                        f"the member {path!r} names {other.name!r}, which its group does not wait "
                        f"for: list {other.name!r} before {group.name!r}, and if the group has "
                        "after=[...], add it there"
                    )
                if entry is None:  # this raises if the host has no such value, before it is added
                    for needs, is_live in (spec.needs, False), (spec.lives, True):
                        if other in needs.values():
                            self._value_from_outside(other, is_live=is_live)
            named = dict.fromkeys([*node.named, *self._nodes_named_by(spec)])
            node = Node(node.rank, node.is_stacked, list(named), node.depth)
        checks = tuple(check._named(f"{path}/{check.name}") for check in spec.checks)
        return spec.but(name=path, critical=False, checks=checks), node

    def add_member(self, group: Runner, spec: Spec, node: Node) -> Runner:
        runner = self._add(spec, node)
        runner.entry.group, runner.entry.since = group.entry, self._lifecycle.now()
        group.holders[runner] = None  # so that it is restarted, and removed, with its group
        return runner

    def add_candidate(
        self, entry: Entry, spec: Spec, node: Node, candidates: Mapping[Entry, Runner]
    ) -> Runner:
        runner = Runner(self._lifecycle, spec, node, beside=entry)
        entry.others += (runner,)
        if entry.group is not None:
            entry.group.runner.holders[runner] = None
        if entry.is_live:
            self.read_through_live[runner] = None
        self._tie(runner, candidates)
        return runner

    def know_as(self, entry: Entry, services: Sequence[Service[Any]]) -> None:
        """Say by which service objects the user knows a member from now on."""
        for service in self._known_as.pop(entry, ()):
            if self._members.get(service) is entry:
                del self._members[service]
        if services:
            self._known_as[entry] = services
            self._members.update(dict.fromkeys(services, entry))
