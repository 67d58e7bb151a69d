"""The seam between a subtree and its host. Neither touches the other but through a `Nest`."""

from math import inf
from typing import Protocol

import trio

from .._base._stacks import ancestry
from .._data._loss import Loss
from .._data._states import Shutdown, State, Trigger
from .._runtime._runtime import Runtime, current_owners
from ._place import Leftovers
from ._runner import Runner

#: Each level of nesting costs stack, in our code and in Trio's.
MAX_DEPTH = 100
# A subtree ends just before its host's deadline, so that the host can still return in time.
_SHARE = 0.99
_MAX_UNFINISHED = 1000


class Guest(Protocol):
    """The inner lifecycle."""

    runtime: Runtime
    was_running: bool
    is_tenant: bool
    is_evicted: bool

    @property
    def state(self) -> State: ...
    def expect_end(self) -> None: ...
    def follow_host(self) -> None: ...


class Nest:
    """Ties a lifecycle to the run of the service inside which it was entered."""

    def __init__(self, host: Runner, guest: Guest) -> None:
        self._host = host
        self._run = host.run
        self._guest = guest
        # One that a request handler opens must not make the whole server unready.
        self._is_own = trio.lowlevel.current_task() is host.run.task or not host.is_up
        self._run.add_subtree(self)
        host.runtime.add_loose_end()
        guest.runtime.host = host
        if self._is_own or guest.is_tenant:
            guest.runtime.memory = host.runtime.memory.of(host.name)
        if guest.runtime.has_reloadable and self._is_part:
            host.runtime.note_reloadable()
        guest.runtime.on_unwound = self._leave
        guest.runtime.record.nest_in(self, host.runtime.record, host.name)
        if host.countdown.is_ending:
            guest.expect_end()

    @classmethod
    def find(cls, guest: Guest) -> "Nest | None":
        """Tie `guest` to the service that the current task is part of, if there is one."""
        host = next(current_owners(), None)
        if not isinstance(host, Runner):
            return None
        if not any(task is host.run.task for task in ancestry(trio.lowlevel.current_task())):
            return None  # it is part of the stop callback
        if sum(1 for _ in host.runtime.lineage()) >= MAX_DEPTH:
            raise RuntimeError(
                f"lifecycles may be nested {MAX_DEPTH} deep at most, and the one inside "
                f"{host.name!r} would be deeper: list the services side by side instead"
            )
        return cls(host, guest)

    @property
    def _is_part(self) -> bool:
        guest = self._guest
        return guest.was_running and not guest.is_evicted if guest.is_tenant else self._is_own

    # What the host asks

    def expect_end(self) -> None:
        self._guest.expect_end()

    def follow_host(self) -> None:
        self._guest.follow_host()

    @property
    def guest(self) -> Guest:
        return self._guest

    @property
    def as_part(self) -> Guest | None:
        """The guest, if its health and its services count as the host's."""
        return self._guest if self._is_part and self._guest.state is not State.STOPPED else None

    # What the guest asks

    @property
    def cause(self) -> Shutdown | None:
        """Why the guest is being left, if that is because the host is stopping."""
        turn = self._run.turn
        return turn.cause if turn is not None and self._host.spec.kind == "resource" else None

    def ceiling(self, now: float) -> float:
        """Return the time by which the guest must have stopped."""
        turn = self._run.turn
        return inf if turn is None else now + max(turn.deadline - now, 0) * _SHARE

    def note_loss(self, loss: Loss) -> None:
        guest = self._guest
        # A tenant's first service only stands for its lock, and has no work to roll back.
        is_gate = guest.is_evicted and loss.name == next(iter(guest.runtime.record.entries), None)
        host, loss = self._host, loss.inside(self._host.name)
        if not is_gate:
            host.interrupt_providers(loss)
        if not self._guest.is_evicted:
            host.runtime.record.note_loss(loss, host.aside)

    @property
    def holders_error(self) -> BaseException | None:
        return self._run.holders_error

    @property
    def timeout(self) -> float:
        """How long a stop of the host may take."""
        return self._host.countdown.timeout

    @property
    def is_host_unhurried(self) -> bool:
        """Whether the host is in a turn that has no deadline yet."""
        budget = self._host.countdown.budget
        return self._run.turn is not None and budget is not None and budget.deadline == inf

    def may_come_back(self, cause: Shutdown) -> bool:
        """Tell whether the host may run again, once the guest has stopped for this cause."""
        hosts = list(self._host.lineage())
        turns = self._run.turn, *(each.run.turn for each in hosts)
        is_restart = any(turn and turn.cause.trigger is Trigger.RESTART for turn in turns)
        has_policy = any(each.spec.restart is not None for each in hosts)
        is_retried = cause.trigger is Trigger.FAILURE and has_policy
        # A shutdown that overtakes a restart launches nothing again.
        return self._is_part and (is_restart or is_retried) and not hosts[-1].is_ending

    def take_over(self, loss: Loss) -> bool:
        """Have the host answer for unfinished work, if it has room for that."""
        place = self._host.place
        if not self._host.is_current:
            return True  # another run of the host has taken over
        place.leftovers = place.leftovers or Leftovers()
        if len(place.leftovers.unfinished) >= _MAX_UNFINISHED:
            return False
        place.leftovers.unfinished.setdefault(loss.name, loss)
        return True

    def _leave(self) -> None:
        guest = self._guest
        # A run that goes on to enter another lifecycle is not restarting this one.
        if self._run.turn is None and not (guest.is_tenant or guest.runtime.record.failed):
            guest.runtime.memory.inner.clear()
        self._run.remove_subtree(self)
        self._host.runtime.settle(self._host)
        self._host.runtime.tie_loose_end()
