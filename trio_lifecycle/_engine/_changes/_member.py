"""The steps by which a member of a group comes, goes, or is replaced."""

from collections.abc import Callable
from typing import Any

from ..._base._errors import first_exit
from ..._base._settings import Settings
from ..._data._loss import Kind, Loss
from ..._data._report import Report
from ..._data._service import Service, Spec
from ..._data._states import Ending, Shutdown, Trigger
from ..._data._unavailable import Unavailable
from ..._observe._account import Account
from ..._rules._order import Node
from .. import _losses
from .._entry import Entry
from .._runner import Runner
from ._change import Change, Steps, first_step_of
from ._restart import refuse_if_removed, stop_for_good, until_ready, wait_in_queue
from ._swap import Swap, launch

_REMOVED = Shutdown(Trigger.STOP, "it has been removed")
_STILL_RUNS = "it has been removed, and still runs"


class Member:
    """A member as its group knows it, from the moment that it is asked for."""

    def __init__(
        self,
        group: Runner,
        name: str,
        services: list[Service[Any]],
        spec: Spec,
        node: Node,
        settings: Settings | None,
    ) -> None:
        self.group = group
        self.name = name
        #: The user may know it by the service as given, or by a copy that has its name.
        self.services = services
        self.spec = spec
        self.node = node
        #: Those last asked for, which a replacement may still be trying.
        self.settings = self.settings_in_force = settings
        #: It has none while it waits for an earlier member of that name to end.
        self.entry: Entry | None = None
        self.is_removed = False
        #: The last change that was to add or replace it.
        self.arrival: Change[None] | None = None
        #: Until it has started, makes the member that it replaces, to run again if it fails.
        self.fallback: Callable[[], Member] | None = None

    def can_run_beside(self, new: "Member") -> bool:
        is_up = self.entry is not None and self.entry.runner.is_up
        return is_up and self.spec.reloadable and new.spec.reloadable

    def runners(self) -> list[Runner]:
        """Return all that must stop with it: any candidate, and if it is a group, its members."""
        found = [] if self.entry is None else [self.entry.runner, *self.entry.others]
        for runner in found:
            found += runner.holders
        return [runner for runner in dict.fromkeys(found) if runner.waves or not runner.is_leaving]

    def join(self) -> Steps[None]:
        lifecycle, what = self.group.lifecycle, f"add {self.spec.name!r}"
        while (namesake := lifecycle.entries.get(self.spec.name)) and not self.is_removed:
            # Its last run may be gone already, while one that it replaced is still stopping.
            yield namesake.runner if namesake.runner in lifecycle.runners else namesake.others[0]
        refuse_if_removed(self.group, what)
        if self.is_removed:
            raise Unavailable(f"cannot {what}: it has been removed")
        runner = lifecycle.listing.add_member(self.group, self.spec, self.node)
        self.entry = runner.entry
        lifecycle.listing.know_as(self.entry, self.services)
        # Until it is in, an error that is final is the caller's, and no matter for the report.
        runner.account = account = Account()
        launch(runner)
        is_refused = False
        try:
            error = yield from until_ready(self.entry, what, None)
            if error is None and self.fallback is not None:
                yield from first_step_of(runner)
                error = runner.run.error
            if error is not None and (runner.has_given_up or self.fallback is not None):
                # An exit ends the whole lifecycle, whose report must then tell all.
                is_refused, account.has_heir = first_exit(error) is None, self.fallback is not None
                raise error
            self.fallback = None
        finally:
            if runner.account is account and not is_refused:
                _losses.take_in(runner)

    def swap_for(self, new: "Member", on_switch: Callable[["Member"], None]) -> Change[None]:
        """Queue the start of `new` beside this one, which then becomes it."""
        entry, lifecycle = self.entry, self.group.lifecycle
        assert entry is not None
        what, self.settings = f"replace {entry.name!r}", new.settings

        def add_candidate(swap: Swap, earlier: Change[Any] | None) -> Steps[None]:
            yield from wait_in_queue(entry, earlier)
            refuse_if_removed(entry.runner, what)
            swap.add(entry, new.spec, new.node)

        def check(awaited: object) -> None:
            if awaited is None:
                refuse_if_removed(entry.runner, what)

        def become_new() -> None:
            lifecycle.listing.know_as(entry, new.services)
            self.services, self.spec, self.node = new.services, new.spec, new.node
            self.settings_in_force = new.settings
            on_switch(self)

        def steps(earlier: Change[Any] | None) -> Steps[None]:
            swap = Swap(change, "it has been replaced")
            try:
                yield from swap.run(add_candidate(swap, earlier), check, become_new)
            finally:
                if self.settings is new.settings:  # after a failure, the next sync tries again
                    self.settings = self.settings_in_force

        entry.change = self.arrival = change = Change(lifecycle, what, steps(entry.change))
        return change


class Removal:
    """A member's last turn, and the account of it."""

    def __init__(self, member: Member, *, by_sync: bool, is_replaced: bool) -> None:
        self._lifecycle = lifecycle = member.group.lifecycle
        self._name = member.spec.name
        self._began = lifecycle.now()
        self.account = Account()
        self.account.is_reported, self.account.has_heir = True, is_replaced
        member.is_removed = True
        self._runners = member.runners()
        for runner in self._runners:
            if runner.stands_for_entry:
                runner.account = self.account
        stop_for_good(self._runners, _REMOVED)
        # One that never got its entry was waiting for a namesake, which is what must be gone.
        if member.entry is None and (namesake := lifecycle.entries.get(self._name)) is not None:
            self._runners = [namesake.runner]
            self.account = namesake.runner.account or self.account
        self.change = Change(lifecycle, f"remove {self._name!r}", self._wait(by_sync, is_replaced))

    def _wait(self, by_sync: bool, is_replaced: bool) -> Steps[Report]:
        lifecycle = self._lifecycle
        try:
            for runner in self._runners:
                while runner.waves:
                    yield runner
        except Unavailable:
            for error in self.account.errors:
                lifecycle.account.add_error(error)
            self._hand_losses_on()
            raise
        for runner in () if is_replaced else self._runners:  # an heir may drain the same channel
            for backlog in runner.entry.backlogs or ():
                if not (backlog.readers or backlog.is_shared) and (loss := backlog.count()):
                    _losses.lose(lifecycle, loss.within(lifecycle.record.prefix), "", self.account)
        if by_sync:
            self._hand_losses_on()
        for runner in self._runners:
            # A run that was replaced earlier has had its turn, and may be hanging still.
            if any(each.run.is_busy for each in (runner, *runner.entry.others)):
                self.account.add_loss(Loss(runner.name, _STILL_RUNS, Kind.ABANDONED))
        if lifecycle.record.is_heard():
            lifecycle.record.tell(self._name, "removed", "has been removed", role="removed")
        return self.report()

    def _hand_losses_on(self) -> None:
        """Nobody will get our report, so the lifecycle's must tell it all."""
        for loss in self.account.losses:
            if loss.why != _STILL_RUNS:  # the lifecycle judges that at its own end
                _losses.note(self._lifecycle, loss)
        for runner in self._runners:
            if runner.account is self.account:
                runner.account = None

    def report(self) -> Report:
        runners = [runner.entry.runner for runner in self._runners]
        services = {runner.name: runner.entry.statistics() for runner in runners}
        cancelled = [runner.name for runner in runners if runner.run.was_cancelled]
        ending = Ending.FAILED if self.account.errors else Ending.TERMINATED
        began = runners[0].run.started_at if runners else None
        times = self._began if began is None else began, self._began, self._lifecycle.now()
        return self.account.report(_REMOVED, ending, services, cancelled, *times)
