"""Groups: services whose members come and go."""

import copy
from collections.abc import Callable, Iterable, Mapping
from functools import partial
from itertools import chain
from types import MappingProxyType
from typing import Any, TypeVar

import trio
from trio.lowlevel import checkpoint_if_cancelled, enable_ki_protection

from ..._base import _arguments
from ..._base._errors import add_note, is_a
from ..._base._settings import Settings
from ..._data._report import Report
from ..._data._service import Service
from ..._data._states import Shutdown, Trigger
from ..._data._unavailable import Unavailable
from .._entry import Entry
from .._runner import Runner
from .._subtree import current_owners
from ._change import Change, Steps, until_done
from ._member import Member, Removal
from ._restart import restart, stop_for_good

S = TypeVar("S")


def group(*, name: str = "group", after: Iterable[Service[Any]] | None = None) -> "Service[Group]":
    """Make a service whose value is a :class:`Group`, whose members share its place in the order.

    Args:
        name: Its members show as ``name/member``.
        after: What it waits for, and so what its members may name. Default: all listed before it.
    """
    service: Service[Group] = Service(_serve, name=name, after=after)
    service._spec = service._spec.but(is_group=True)
    return service


async def _serve(task_status: trio.TaskStatus["Group"]) -> None:
    runner = next(current_owners())
    assert isinstance(runner, Runner)
    # A group stays the same object through a restart, since its members do too.
    task_status.started(runner.value or Group(runner))
    await trio.sleep_forever()


class Group:
    """Services that come and go while the lifecycle runs. Make one with :func:`group`.

    A member is any service. It is never critical, and has a restart count of its own. Each
    method raises :exc:`Unavailable` if a shutdown refuses or overtakes it, and its change goes on
    if the caller is cancelled.
    """

    def __init__(self, _runner: Runner, /) -> None:
        self._runner = _runner
        self._lifecycle = _runner.lifecycle
        self._members: dict[str, Member] = {}
        self._services: dict[str, Service[Any]] = {}

    def __repr__(self) -> str:
        return f"<Group {self._runner.name!r} of {len(self._members)} members>"

    @property
    def members(self) -> Mapping[str, Service[Any]]:
        """A read-only view of the members, by name."""
        return MappingProxyType(self._services)

    @enable_ki_protection
    async def add(self, service: Service[Any]) -> None:
        """Start a member. Return once it is ready, or has failed and is to be retried.

        If it fails for good first, it is no member, and its error is raised. If its name is that
        of a member that is still being removed, it waits for that one to end.

        Raises:
            ValueError: If its name is in use, or it waits for what the group does not.
        """
        await checkpoint_if_cancelled()
        member = self._prepare(service, None, None)
        self._check_allowed(f"add {member.spec.name!r}")
        if service in self._lifecycle.listing.listed:
            raise ValueError(
                f"{service.name!r} is listed in this lifecycle, and is running there: "
                "make another Service(...) for the group"
            )
        if member.name in self._members:
            raise ValueError(
                f"{self._runner.name!r} has a member {member.name!r} already: give this one "
                "another name=, or remove that one first"
            )
        await self._add(member).outcome()

    @enable_ki_protection
    async def remove(self, name: str) -> Report:
        """Give a member its turn to stop, now, and return a report of it alone.

        Its budget is the lifecycle's ``shutdown_timeout``, and its token's trigger is ``STOP``.

        Raises:
            LookupError: If there is no such member.
        """
        await checkpoint_if_cancelled()
        if not isinstance(name, str):
            raise TypeError(f"remove() takes a member's name, as in remove(service.name): {name!r}")
        self._check_allowed(f"remove {name!r}")
        if name not in self._members:
            hint = _arguments.did_you_mean(name, self._members)
            raise LookupError(f"{self._runner.name!r} has no member {name!r}{hint}")
        removal = self._remove(name, by_sync=False)
        return await removal.change.outcome() or removal.report()

    @enable_ki_protection
    async def sync(self, wanted: Mapping[str, S], make: Callable[[str, S], Service[Any]]) -> None:
        """Make the members match ``wanted``, and leave alone those that match already.

        It adds the new, removes the absent, starts again the failed, and replaces those whose
        settings differ. A ``reloadable`` member is replaced new before old. If a replacement fails
        to start, the old settings stay or run again. Errors come out in one exception group,
        once all is done, and losses are in the lifecycle's report.

        Args:
            wanted: The name of each member, with its settings, which are compared with ``!=``
                to a copy of the last ones.
            make: Gives the service for a name and its settings. If it raises, nothing changes.
        """
        await checkpoint_if_cancelled()
        if not isinstance(wanted, Mapping):
            raise TypeError(
                f"wanted maps names to settings, not {wanted!r}: "
                "for names alone, write dict.fromkeys(names)"
            )
        _arguments.function("make", make)
        what = f"sync {self._runner.name!r}"
        self._check_allowed(what)
        members, made, failed, parts = self._members, [], [], []
        for name, settings in wanted.items():
            member = members.get(name)
            if member is None or member.settings is None or member.settings.differ_from(settings):
                made.append(self._make(make, name, settings))
                if member is not None:
                    made[-1].fallback = member.fallback or self._way_back(member, make)
            elif member.arrival is not None and not member.arrival.is_done:
                parts.append(member.arrival)  # it matches only if that succeeds
            elif member.entry is not None and member.entry.runner.has_given_up:
                failed.append(member.entry)
        self._check_allowed(what)  # `make` may have called stop()
        removals = [
            self._remove(name, by_sync=True) for name in list(members) if name not in wanted
        ]
        parts += [restart(entry, only_if_failed=True) for entry in failed]
        for new in made:
            old = members.get(new.name)
            if old is not None and old.can_run_beside(new):
                parts.append(old.swap_for(new, self._show))
                continue
            if old is not None:
                removals.append(self._remove(new.name, by_sync=True, is_replaced=True))
            parts.append(self._add(new))
        await Change(self._lifecycle, what, self._gather(what, removals, parts)).outcome()

    def _gather(self, what: str, removals: list[Removal], parts: list[Change[None]]) -> Steps[None]:
        changes: list[Change[Any]] = [*(removal.change for removal in removals), *parts]

        def errors() -> list[BaseException]:
            # A removal that has not finished puts its errors in the report by itself.
            removed = (each.account.errors for each in removals if each.change.result is not None)
            return [*chain(*removed), *(each.error for each in changes if each.error is not None)]

        try:
            for change in changes:
                yield from until_done(change)
            if errors():
                self._lifecycle.check_allowed(what)
        except Unavailable:  # the caller gets only this, so the report must have the rest
            for error in errors():
                if not is_a(error, Unavailable) and error not in self._lifecycle.account.errors:
                    self._lifecycle.account.add_error(error)
            raise
        if errors():
            raise BaseExceptionGroup(f"errors in a sync of {self._runner.name!r}", errors())

    def _check_allowed(self, what: str) -> None:
        self._lifecycle.check_allowed(what)
        if self._runner.is_leaving:
            raise Unavailable(f"cannot {what}: the group {self._runner.name!r} has been removed")

    def _make(self, make: Callable[[str, S], Service[Any]], name: str, settings: S) -> Member:
        _arguments.instance("each name in wanted", name, str)
        before = Settings(settings)
        service = trio.lowlevel.disable_ki_protection(lambda: make(name, settings))()
        return self._prepare(service, name, before)

    def _prepare(
        self, service: Service[Any], name: str | None, settings: Settings | None
    ) -> Member:
        if not isinstance(service, Service):
            what = "add() takes" if name is None else "make() must return"
            raise TypeError(f"{what} a Service(...), resource(...) or job(...), not {service!r}")
        name = _arguments.name_for(None, service.name if name is None else name)
        spec, node = self._lifecycle.listing.plan_member(self._runner, name, service)
        names = [service]
        if name != service.name:
            names.append(copy.copy(service))
            names[-1]._spec = service._spec.but(name=name)
        return Member(self._runner, name, names, spec, node, settings)

    def _way_back(
        self, old: Member, make: Callable[[str, Any], Service[Any]]
    ) -> Callable[[], Member] | None:
        """Return what makes the old member anew, unless that would do a job's work twice."""
        if old.spec.kind == "job":
            return None
        before = old.settings_in_force
        if before is not None and before.is_changed_in_place:
            # Its service was made of the very object that now has the new settings in it.
            return partial(self._make, make, old.name, before.as_it_was)
        return partial(self._prepare, old.services[0], old.name, before)

    def _add(self, member: Member) -> Change[None]:
        self._members[member.name] = member
        self._show(member)
        member.arrival = Change(self._lifecycle, f"add {member.spec.name!r}", self._join(member))
        return member.arrival

    def _join(self, member: Member) -> Steps[None]:
        try:
            yield from member.join()
        except Exception as error:
            if not self._let_go(member) or member.fallback is None:
                raise
            yield from until_done(old := self._add(member.fallback()))
            if old.error is not None:
                text = f"the old settings of {member.spec.name!r} failed too, so it is gone"
                raise BaseExceptionGroup(text, [error, old.error]) from None
            add_note(error, f"{member.spec.name!r} runs with its old settings again")
            raise

    def _show(self, member: Member) -> None:
        if self._members.get(member.name) is member:  # a job leaves in the step of its switch
            self._services[member.name] = member.services[-1]

    def _remove(self, name: str, *, by_sync: bool, is_replaced: bool = False) -> Removal:
        del self._services[name]
        return Removal(self._members.pop(name), by_sync=by_sync, is_replaced=is_replaced)

    def _let_finished_member_go(self, entry: Entry) -> None:
        member = self._members.get(entry.name.removeprefix(f"{self._runner.name}/"))
        if member is not None and member.entry is entry:
            self._let_go(member)

    def _let_go(self, member: Member) -> bool:
        """Forget one that has finished its work or could not start, unless it is gone anyway."""
        if self._members.get(member.name) is not member or self._runner.is_ending:
            return False
        del self._members[member.name], self._services[member.name]
        stop_for_good(member.runners(), Shutdown(Trigger.COMPLETED, "it has left its group"))
        return True
