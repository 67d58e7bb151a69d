"""The steps by which a member of a group comes, goes, or is replaced."""

import logging
from collections.abc import Callable
from typing import Any

from .._base._settings import Settings
from .._data._loss import Kind, Loss
from .._data._report import Report
from .._data._service import Service, Spec
from .._data._states import Ending, Shutdown, Trigger
from .._data._unavailable import Unavailable
from .._observe._tally import Tally
from .._rules._order import Node
from ._changes import Change, Steps
from ._place import Place
from ._restart import refuse_if_removed, until_ready, wait_in_queue
from ._runner import Runner
from ._supervisor import Supervisor
from ._trial import Trial
from ._waves import stop_for_good

_REMOVED = Shutdown(Trigger.STOP, "it has been removed")
_STILL_RUNS = "it has been removed, and still runs"


class Member:
    """A member as its group knows it, from the moment that it is asked for."""

    __slots__ = (
        "arrival", "fallback", "is_removed", "name", "node", "place", "services", "settings",
        "settings_in_force", "spec",
    )  # fmt: skip

    def __init__(
        self,
        name: str,
        services: list[Service[Any]],
        spec: Spec,
        node: Node,
        settings: Settings | None,
    ) -> None:
        self.name = name
        #: The user may know it by the service as given, or by a copy that has its name.
        self.services = services
        self.spec = spec
        self.node = node
        #: Those last asked for, which a replacement may still be trying.
        self.settings = self.settings_in_force = settings
        #: It has none while it waits for an earlier member of that name to end.
        self.place: Place[Runner] | None = None
        self.is_removed = False
        #: The last change that was to add or replace it.
        self.arrival: Change[None] | None = None
        #: Until it has started, makes the member that it replaces, to run again if it fails.
        self.fallback: Callable[[], Member] | None = None

    def can_stand_beside(self, new: "Member") -> bool:
        is_up = self.place is not None and self.place.runner.is_up
        return is_up and self.spec.reloadable and new.spec.reloadable

    def runners(self) -> list[Runner]:
        """Return all that must stop with it: any on trial, and if it is a group, its members."""
        found = [] if self.place is None else [self.place.runner, *self.place.others]
        for runner in found:
            found += runner.holders
        return [runner for runner in dict.fromkeys(found) if runner.waves or not runner.is_leaving]


def join(
    supervisor: Supervisor, group: Runner, member: Member, leave: Callable[[], None]
) -> Steps[None]:
    name, record = member.spec.name, supervisor.record
    what = f"add {name!r}"
    try:
        while (namesake := supervisor.roster.named(name)) is not None and not member.is_removed:
            # Its last run may be gone already, while one that it replaced is still stopping.
            is_gone = namesake.runner not in supervisor.roster.runners
            yield namesake.others[0] if is_gone else namesake.runner
        supervisor.changes.check_allowed(what)
        if member.is_removed or group.is_leaving:
            raise Unavailable(f"cannot {what}: it has been removed")
        runner = supervisor.roster.add_member(group, member.spec, member.node, member.services)
    except Exception:
        leave()
        raise
    member.place = runner.place
    runner.place.on_finished = leave
    # Until it is in, an error that is final is the caller's, and no matter for the report.
    runner.aside = aside = Tally()
    supervisor.launch_member(runner)
    try:
        error = yield from until_ready(runner.place, what, None)
        if error is None and member.fallback is not None:
            yield from supervisor.changes.one_step(runner)
            error = runner.run.error
    except Unavailable:
        if runner.aside is aside:
            runner.aside = None
            record.take_in(aside)
        raise
    if error is not None and (runner.has_given_up or member.fallback is not None):
        leave()
        raise error
    member.fallback = None
    if runner.aside is aside:
        runner.aside = None
        record.take_in(aside)


class Removal:
    """A member's last turn, and the account of it."""

    def __init__(
        self, supervisor: Supervisor, member: Member, *, by_sync: bool, for_good: bool = True
    ) -> None:
        """What `sync` loses is in the lifecycle's report, since it returns none of its own."""
        self._supervisor = supervisor
        self._by_sync = by_sync
        self._for_good = for_good
        self._name = member.spec.name
        self._began = supervisor.runtime.now()
        self.tally = Tally()
        self.tally.is_reported = True
        member.is_removed = True
        self._runners = member.runners()
        for runner in self._runners:
            if runner.is_current:
                runner.aside = self.tally
        stop_for_good(self._runners, _REMOVED)
        # One that never got its place was waiting for a namesake, which is what must be gone.
        if member.place is None and (namesake := supervisor.roster.named(self._name)) is not None:
            self._runners = [namesake.runner]
            self.tally = namesake.runner.aside or self.tally
        self.change: Change[Report] = supervisor.changes.begin(
            f"remove {self._name!r}", self._wait()
        )

    def _wait(self) -> Steps[Report]:
        record = self._supervisor.record
        try:
            for runner in self._runners:
                while runner.waves:
                    yield runner
        except Unavailable:
            # Nobody will get our report, so the lifecycle's must tell it all.
            record.take_in(self.tally)
            for runner in self._runners:
                if runner.aside is self.tally:
                    runner.aside = None
            raise
        if self._for_good:
            self._count_backlogs()
        if self._by_sync:
            for loss in self.tally.losses:
                if loss.why != _STILL_RUNS:  # the lifecycle judges that at its own end
                    record.note_loss(loss)
            for runner in self._runners:
                if runner.aside is self.tally:
                    runner.aside = None
        for runner in self._runners:
            # A run that was replaced earlier has had its turn, and may be hanging still.
            if any(each.run.is_busy for each in (runner, *runner.place.others)):
                self.tally.add_loss(Loss(runner.name, _STILL_RUNS, Kind.ABANDONED))
        record.log_service(logging.INFO, self._name, "removed", "has been removed")
        return self.report()

    def _count_backlogs(self) -> None:
        record = self._supervisor.record
        for runner in self._runners:
            for backlog in runner.place.backlogs or ():
                if not (backlog.readers or backlog.is_shared) and (loss := backlog.count()):
                    record.cut_short(record.shorten(loss), "", self.tally)

    def report(self) -> Report:
        places = [runner.place for runner in self._runners]
        ending = Ending.FAILED if self.tally.errors else Ending.TERMINATED
        began = places[0].times.started_at if places else None
        times = self._began if began is None else began, self._began, self._supervisor.runtime.now()
        return self.tally.report(_REMOVED, ending, places, *times)


def replace(
    supervisor: Supervisor, member: Member, new: Member, on_change: Callable[[Member], None]
) -> Change[None]:
    """Queue the start of `new` beside the member, whose place it then takes."""
    place = member.place
    assert place is not None
    what, earlier = f"replace {place.name!r}", place.change
    member.settings = new.settings

    def steps() -> Steps[None]:
        nonlocal earlier
        trial = Trial(change, "it has been replaced", lambda: None)
        try:
            yield from wait_in_queue(place, earlier)
            earlier = None
            supervisor.changes.check_allowed(what)
            refuse_if_removed(place.runner, what)
            supervisor.launch_member(candidate := trial.add(place, new.spec, new.node))
            yield from trial.until_up()
            yield from supervisor.changes.one_step(candidate)
            yield from trial.until_up()
            supervisor.changes.check_allowed(what)
            refuse_if_removed(place.runner, what)
        except Exception as error:
            if member.settings is new.settings:  # so that the next sync tries again
                member.settings = member.settings_in_force
            trial.discard()
            if not supervisor.countdown.is_ending:
                yield from trial.until_stopped()
            raise error from error.__cause__
        supervisor.roster.rename(place, new.services)
        member.services, member.spec, member.node = new.services, new.spec, new.node
        member.settings_in_force = new.settings
        on_change(member)
        trial.switch()
        yield from trial.until_stopped()

    place.change = change = supervisor.changes.begin(what, steps())
    return change
