"""Running services in one process only: the one that holds a lock."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial
from math import inf
from typing import Any, Unpack

import trio

from .._base import _arguments
from .._core._controller import Controller, current_controller
from .._core._inside import Inside
from .._core._live import live
from .._data._service import Options, Service, Spec, _service
from .._data._token import StopToken
from .._program._lifecycle import lifecycle
from ._campaign import Campaign
from ._common import named


def leader(
    lock: Service[Any], *services: Service[Any], **options: Unpack[Options]
) -> Service[None]:
    """Make a service that runs ``services`` as a subtree, for as long as it holds ``lock``.

    It gets ready without the lock, and is healthy while it stands by. At a stop, the lock is
    released only after the services have ended. If the lock is lost they are cancelled at once,
    with a warning, and it stands by again. While the lock cannot be reached, its health is
    ``DEGRADED``. An error that waiting cannot cure, such as a wrong password, fails its start.

    Args:
        lock: Any service that is ready once it is held, and fails when it is lost, such as
            :func:`file_lock` or :func:`redis_lock`.
        services: They may name ``lock``, and services that are listed before the leader.
        options: Those of :class:`~trio_lifecycle.Service`.
    """
    _arguments.instance("the lock of leader()", lock, Service)
    for service in services:
        _arguments.instance("each service of leader()", service, Service)
    if not services:
        raise TypeError("leader() has nothing to run: write leader(lock, service, ...)")
    named(options, "leader")
    plan = _Plan(lock, services)
    options["needs"] = {**options.get("needs", {}), **plan.needs}

    async def lead(
        task_status: trio.TaskStatus[None], stop_token: StopToken, **values: object
    ) -> None:
        inside = Inside()
        if any(service._spec.reloadable for service in services):
            inside.expect_reloads()  # so that SIGHUP means the same to a standby
        campaign = Campaign(
            inside,
            stop_token,
            current_controller().token,
            partial(plan.holder, values, inside.stop_time),
            partial(plan.subtree, values),
            lock,
        )
        await campaign.check(options.get("start_timeout", inf))
        task_status.started()
        await campaign.run()

    # A mistake among the services shows now, and not on the day that this process first leads.
    plan.subtree(dict.fromkeys(plan.needs), Service(trio.sleep_forever))
    return Service(lead, **options)


class _Plan:
    """Carries values from the lifecycle around a leader to the lock and the services inside it."""

    def __init__(self, lock: Service[Any], services: Sequence[Service[Any]]) -> None:
        self._lock, self._services = lock, services
        self._inner = {lock, *services}
        #: What the leader needs on their behalf.
        self.needs: dict[str, Service[Any]] = {}
        self._keywords: dict[tuple[Service[Any], bool], str] = {}
        for spec in (each._spec for each in (lock, *services)):
            for other in spec.needs.values():
                self._ask_for(other, is_held=True)
            for other in (*spec.lives.values(), *(spec.after or ())):
                self._ask_for(other, is_held=False)
        for other in lock._spec.named:
            if other in self._inner:
                raise ValueError(
                    f"the lock {lock.name!r} waits for {other.name!r}, which runs only once the "
                    f"lock is held: list {other.name!r} before the leader instead"
                )

    def _ask_for(self, other: Service[Any], *, is_held: bool) -> None:
        if other not in self._inner and (other, is_held) not in self._keywords:
            keyword = self._keywords[other, is_held] = f"_outer_{len(self.needs)}"
            self.needs[keyword] = other if is_held else live(other)

    def _bound(self, spec: Spec, values: Mapping[str, object]) -> Spec:
        """Return `spec` with the outer services' values filled in, so that it names none."""
        bound = {
            keyword: values[self._keywords[other, is_held]]
            for needs, is_held in ((spec.needs, True), (spec.lives, False))
            for keyword, other in needs.items()
            if other not in self._inner
        }
        return spec.but(
            fn=partial(spec.fn, **bound) if bound else spec.fn,
            needs={key: other for key, other in spec.needs.items() if key not in bound},
            lives={key: other for key, other in spec.lives.items() if key not in bound},
            after=spec.after and tuple(other for other in spec.after if other in self._inner),
        )

    def holder(self, values: Mapping[str, object], timeout: float) -> Controller:
        """Make a lifecycle of the lock alone."""
        spec = self._bound(self._lock._spec, values)
        # A lock that restarted by itself would be lost and taken again behind the leader's back.
        restart = spec.restart and replace(spec.restart, limit=0)
        lock = _service(spec.but(restart=restart, critical=True, main=False))
        return lifecycle(self._lock, shutdown_timeout=timeout, overrides={self._lock: lock})

    def subtree(self, values: Mapping[str, object], gate: Service[Any]) -> Controller:
        """Make a lifecycle of the services. All wait for `gate`, which takes the lock's place.

        The gate stops last and at once, so its share of the budget is left for the release.
        """
        overrides: dict[Service[Any], Service[Any]] = {self._lock: gate}
        for service in self._services:
            spec = self._bound(service._spec, values)
            after = None if spec.after is None else (self._lock, *spec.after)
            overrides[service] = _service(spec.but(after=after))
        return lifecycle(self._lock, *self._services, overrides=overrides)
