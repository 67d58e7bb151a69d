"""Which services a lifecycle has, and where each stands in the order."""

from collections.abc import Iterable, Sequence
from typing import Any

from .._data._check import Check
from .._data._service import Service
from .._rules._order import Order
from ._place import Place
from ._runner import Overseer, Runner


class Roster:
    """Gives each listed service a place, a node and a runner, and refuses a list that is wrong."""

    def __init__(
        self, overseer: Overseer, services: Sequence[Service[Any]], checks: Iterable[Check]
    ) -> None:
        self._overseer = overseer
        self.order = Order()
        self.places: dict[Service[Any], Place[Runner]] = {}
        #: In the order listed.
        self.runners: dict[Runner, None] = {}
        self._check_names: set[str] = set()
        for service in services:
            self._add(service)
        for check in checks:
            self._claim_for_check(check.name)
            if check._takes_value:
                raise TypeError(
                    f"the probe of check {check.name!r} asks for a service's value, but the check "
                    "is the lifecycle's: move it to that service's checks=[...]"
                )

    def _add(self, service: Service[Any]) -> None:
        if not isinstance(service, Service):
            hint = "wrap it in Service(), resource() or job()"
            if isinstance(service, (list, tuple)):
                hint = "unpack it, as in lifecycle(*services) or run(*services)"
            raise TypeError(f"a lifecycle is made of services, not {service!r}: {hint}")
        spec = service._spec
        self._refuse_duplicate(spec.name)
        named: Sequence[Runner] = ()
        if spec.needs or spec.after:
            others = dict.fromkeys([*spec.needs.values(), *(spec.after or ())])
            named = [self._find(spec.name, other) for other in others]
        nodes = [each.node for each in named] if named else ()
        runner = Runner(self._overseer, spec, self.order.add(nodes, is_stacked=spec.after is None))
        if spec.needs:
            runner.take_values({key: self.places[each].runner for key, each in spec.needs.items()})
        self.places[service] = runner.place
        self.runners[runner] = None
        self._overseer.runtime.record.entries[spec.name] = runner.place
        for check in spec.checks:
            self._claim_for_check(check.name)

    def _claim_for_check(self, name: str) -> None:
        self._refuse_duplicate(name)
        self._check_names.add(name)

    def _refuse_duplicate(self, name: str) -> None:
        if name in self._overseer.runtime.record.entries or name in self._check_names:
            raise ValueError(
                f"duplicate name {name!r}: give each service and check its own, with name=..."
            )

    def _find(self, name: str, other: Service[Any]) -> Runner:
        if other not in self.places:
            raise ValueError(
                f"{name!r} waits for {other.name!r}, which is not listed before it: "
                f"put {other.name!r} among the services, ahead of {name!r}"
            )
        return self.places[other].runner
