"""Finding a service by its object or its path, in a lifecycle or its subtrees."""

from collections.abc import Iterator
from typing import Any

from .._base._arguments import did_you_mean
from .._data._service import Service
from ._place import Place
from ._runner import Runner
from ._supervisor import Supervisor


def find(top: Supervisor, service: Service[Any] | str) -> tuple[Supervisor, Place[Runner]]:
    if not isinstance(service, (Service, str)):
        raise TypeError(f'name a service by its object, or as in "group/member", not {service!r}')
    name = service if isinstance(service, str) else service.name
    for prefix, supervisor in _lifecycles(top, ""):
        if isinstance(service, Service):
            place = supervisor.roster.find(service)
        else:
            place = (
                supervisor.roster.named(name[len(prefix) :]) if name.startswith(prefix) else None
            )
        if place is not None:
            return supervisor, place
    if isinstance(service, Service):
        raise LookupError(f"{name!r} is not one of this lifecycle's services")
    known = [prefix + each for prefix, app in _lifecycles(top, "") for each in app.record.entries]
    raise LookupError(f"there is no service {name!r}{did_you_mean(name, known)}")


def _lifecycles(supervisor: Supervisor, prefix: str) -> Iterator[tuple[str, Supervisor]]:
    yield prefix, supervisor
    for runner in supervisor.services:
        for part in runner.parts:
            yield from _lifecycles(part, f"{prefix}{runner.name}/")
