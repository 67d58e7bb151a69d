"""The state machine of one runner.

Whatever happens to a runner is put to `TABLE` as a `Cue`, which answers with the next `Phase` and
the `Action`s to carry out. A cue that a phase does not list raises, unless `TOO_LATE` lists it.
`Machine` holds the phase with the rest of the state, and says whether to launch and what a turn is
for.

Nothing here knows why a cue comes. Whether a failure is worth a restart (`RECALL`) or not
(`GIVE_UP`) is for `Streak` to say, and when a turn comes is for `Wave`.
"""

from enum import Enum, auto
from typing import NamedTuple

from .._data._states import ServiceState


class _Key(Enum):
    __hash__ = object.__hash__  # these are keys of tables, and Enum's own hash is slow


class Phase(_Key):
    # Waiting to be launched.
    PENDING = auto()  # for the first time
    DOWN = auto()  # again

    # In good standing.
    STARTING = auto()
    RUNNING = auto()
    FINISHED = auto()  # a job or main service that has done its work

    # Its run goes on, but only until its turn comes.
    STALE_STARTING = auto()  # and then it is launched again
    STALE_RUNNING = auto()  # the same, for a run that got ready
    DOOMED = auto()  # and then it has failed for good

    # In its turn.
    RECYCLING = auto()  # and then it is DOWN
    STOPPING = auto()  # and then it has RETURNED
    FINISHING = auto()  # and then it is FINISHED
    FAILING = auto()  # and then it has FAILED
    FAILED_CLOSING = auto()  # it has FAILED already, and only its stop callback runs

    # It will not run again, though its stop callback may still be owed.
    RETURNED = auto()  # with no error, whether it returned, was cancelled, or was down anyway
    FAILED = auto()

    # Over.
    STOPPED = auto()
    SKIPPED = auto()
    ABANDONED = auto()


class Cue(_Key):
    LAUNCH = auto()  # a new run takes its first step
    READY = auto()  # the run has announced its value
    DONE = auto()  # a job or main service has returned
    DONE_FOR_GOOD = auto()  # a main service has returned unasked, so it need not run again
    ENDED = auto()  # neither its run nor its stop callback is left
    RECALL = auto()  # it must run again: it has failed, or a value that it holds is gone
    GIVE_UP = auto()  # it has failed, and gets no restart
    REVIVE = auto()  # it has given up, and somebody asks for it to be started again
    TURN = auto()  # its turn has come, in a restart
    LAST_TURN = auto()  # its turn has come, in a shutdown, or because it is removed or replaced
    CALL_OFF = auto()  # the launch that it waits for will never come
    CLOSED = auto()  # no stop callback is owed any more
    OUT_OF_TIME = auto()  # the budget has ended while it still runs


class Action(_Key):
    COME_UP = auto()  # offer its value, let those that wait for it start, and resume its checks
    GO_DOWN = auto()  # withdraw all three
    STOP_CHECKS = auto()
    BEGIN_TURN = auto()
    COUNT_OUT = auto()  # if it is a main service, the lifecycle need wait for it no longer
    CLEAN_UP = auto()  # close what it kept for a further run, such as its sockets


class Role(_Key):
    CANDIDATE = auto()  # it is being tried beside the current one, and nobody else sees it
    CURRENT = auto()  # it has the service's value
    RETIRING = auto()  # a candidate has taken its place
    REJECTED = auto()  # it was a candidate, and never will be current
    REMOVED = auto()  # it was current when its service left its group


class Callback(Enum):
    """When the stop callback is owed, for the last value that was announced."""

    NOT_OWED = auto()
    AT_ANY_TURN = auto()
    AT_LAST_TURN = auto()  # that run has crashed, and a restart does not call back for it


class LastTurn(Enum):
    """How far its last turn has got. If it is retried in a shutdown, that spans several runs."""

    TO_COME = auto()
    BEGUN = auto()
    CLOSING = auto()  # no further run could make good what has gone wrong
    OVER = auto()


class Move(NamedTuple):
    phase: Phase
    actions: tuple[Action, ...]


def _to(phase: Phase, *actions: Action) -> Move:
    return Move(phase, actions)


_P, _C, _A, _S = Phase, Cue, Action, ServiceState

_GIVES_UP_AT_REST = _to(_P.FAILED, _A.GO_DOWN, _A.COUNT_OUT, _A.CLEAN_UP)
_GIVES_UP_IN_RUN = _to(_P.DOOMED, _A.GO_DOWN, _A.COUNT_OUT)
_GIVES_UP_IN_TURN = _to(_P.FAILING, _A.GO_DOWN, _A.COUNT_OUT)
_FINISHES = _to(_P.FINISHING, _A.STOP_CHECKS, _A.COUNT_OUT)
_RETURNS = _to(_P.RETURNED, _A.STOP_CHECKS, _A.CLEAN_UP)
_RECYCLES = _to(_P.RECYCLING, _A.BEGIN_TURN)
_IS_ABANDONED = _to(_P.ABANDONED)

_IN_GOOD_RUN = {
    _C.DONE_FOR_GOOD: _FINISHES,
    _C.ENDED: _RETURNS,
    _C.GIVE_UP: _GIVES_UP_IN_RUN,
    _C.LAST_TURN: _to(_P.STOPPING, _A.BEGIN_TURN),
}
_STALE = {
    _C.DONE_FOR_GOOD: _FINISHES,
    _C.ENDED: _to(_P.DOWN),
    _C.GIVE_UP: _GIVES_UP_IN_RUN,
    _C.TURN: _RECYCLES,
    _C.LAST_TURN: _RECYCLES,
}

TABLE: dict[Phase, dict[Cue, Move]] = {
    _P.PENDING: {
        _C.LAUNCH: _to(_P.STARTING),
        _C.GIVE_UP: _GIVES_UP_AT_REST,
        _C.CALL_OFF: _to(_P.SKIPPED),
    },
    _P.DOWN: {
        _C.LAUNCH: _to(_P.STARTING),
        _C.GIVE_UP: _GIVES_UP_AT_REST,
        _C.TURN: _RECYCLES,
        _C.LAST_TURN: _RECYCLES,
        _C.CALL_OFF: _to(_P.RETURNED, _A.CLEAN_UP),
    },
    _P.STARTING: {
        **_IN_GOOD_RUN,
        _C.DONE: _FINISHES,
        _C.READY: _to(_P.RUNNING, _A.COME_UP),
        _C.RECALL: _to(_P.STALE_STARTING, _A.GO_DOWN),
    },
    _P.RUNNING: {**_IN_GOOD_RUN, _C.RECALL: _to(_P.STALE_RUNNING, _A.GO_DOWN)},
    _P.FINISHED: {
        _C.RECALL: _to(_P.DOWN, _A.GO_DOWN),
        _C.GIVE_UP: _GIVES_UP_AT_REST,
        _C.LAST_TURN: _to(_P.FINISHING, _A.BEGIN_TURN),
    },
    _P.STALE_STARTING: {**_STALE, _C.READY: _to(_P.STALE_RUNNING)},
    _P.STALE_RUNNING: _STALE,
    _P.DOOMED: {
        _C.ENDED: _to(_P.FAILED, _A.CLEAN_UP),
        _C.TURN: _to(_P.FAILING, _A.BEGIN_TURN),
        _C.LAST_TURN: _to(_P.FAILING, _A.BEGIN_TURN),
    },
    _P.RECYCLING: {
        _C.DONE_FOR_GOOD: _FINISHES,
        _C.ENDED: _to(_P.DOWN),
        _C.GIVE_UP: _GIVES_UP_IN_TURN,
        _C.OUT_OF_TIME: _IS_ABANDONED,
    },
    _P.STOPPING: {
        _C.RECALL: _to(_P.RECYCLING, _A.GO_DOWN),
        _C.DONE: _FINISHES,
        _C.DONE_FOR_GOOD: _FINISHES,
        _C.ENDED: _to(_P.RETURNED, _A.CLEAN_UP),
        _C.GIVE_UP: _GIVES_UP_IN_TURN,
        _C.OUT_OF_TIME: _IS_ABANDONED,
    },
    _P.FINISHING: {
        _C.ENDED: _to(_P.FINISHED, _A.CLEAN_UP, _A.COME_UP),
        _C.GIVE_UP: _GIVES_UP_IN_TURN,
        _C.OUT_OF_TIME: _IS_ABANDONED,
    },
    _P.FAILING: {
        _C.ENDED: _to(_P.FAILED, _A.CLEAN_UP),
        _C.OUT_OF_TIME: _IS_ABANDONED,
    },
    _P.FAILED_CLOSING: {_C.ENDED: _to(_P.FAILED)},
    _P.RETURNED: {
        _C.LAST_TURN: _to(_P.STOPPING, _A.BEGIN_TURN),
        _C.CLOSED: _to(_P.STOPPED),
    },
    _P.FAILED: {
        _C.REVIVE: _to(_P.DOWN),
        _C.TURN: _to(_P.FAILED_CLOSING, _A.BEGIN_TURN),
        _C.LAST_TURN: _to(_P.FAILED_CLOSING, _A.BEGIN_TURN),
    },
    _P.STOPPED: {},
    _P.SKIPPED: {},
    _P.ABANDONED: {_C.ENDED: _to(_P.ABANDONED, _A.CLEAN_UP)},
}

_FATE_IS_SEALED = (_P.DOOMED, _P.FAILING, _P.ABANDONED)
_TO_RUN_AGAIN = (_P.STALE_STARTING, _P.STALE_RUNNING, _P.RECYCLING)

#: The cues that can come too late to change anything, and the phases in which they do.
TOO_LATE: dict[Cue, tuple[Phase, ...]] = {
    _C.READY: (_P.RECYCLING, _P.STOPPING, *_FATE_IS_SEALED),
    _C.DONE: (*_TO_RUN_AGAIN, *_FATE_IS_SEALED),
    _C.DONE_FOR_GOOD: _FATE_IS_SEALED,
    _C.RECALL: (_P.PENDING, _P.DOWN, _P.FINISHING, *_TO_RUN_AGAIN),
    _C.GIVE_UP: (_P.FAILED_CLOSING, *_FATE_IS_SEALED),
    _C.TURN: (_P.FINISHED,),  # a main service has returned before the restart got to it
    _C.OUT_OF_TIME: (_P.FAILED_CLOSING,),  # it goes on showing as failed
}

#: The role that a runner takes when it is told to leave.
_ON_LEAVING = {Role.CANDIDATE: Role.REJECTED, Role.CURRENT: Role.REMOVED}

SHOWN = {
    _P.PENDING: _S.PENDING,
    _P.DOWN: _S.RESTARTING,
    _P.STARTING: _S.STARTING,
    _P.RUNNING: _S.RUNNING,
    _P.FINISHED: _S.FINISHED,
    _P.STALE_STARTING: _S.STARTING,
    _P.STALE_RUNNING: _S.RUNNING,
    _P.DOOMED: _S.STOPPING,
    _P.RECYCLING: _S.STOPPING,
    _P.STOPPING: _S.STOPPING,
    _P.FINISHING: _S.STOPPING,
    _P.FAILING: _S.STOPPING,
    _P.FAILED_CLOSING: _S.FAILED,
    _P.RETURNED: _S.STOPPING,
    _P.FAILED: _S.FAILED,
    _P.STOPPED: _S.STOPPED,
    _P.SKIPPED: _S.SKIPPED,
    _P.ABANDONED: _S.ABANDONED,
}

TO_LAUNCH = frozenset({_P.PENDING, _P.DOWN})
#: Others may take its value.
UP = frozenset({_P.RUNNING, _P.FINISHED})
#: A `Live` may give out its value, which nothing has begun to close.
IN_USE = frozenset({_P.STALE_RUNNING, *UP})
#: It is up, or starting with values that are.
IN_GOOD_STANDING = frozenset({_P.STARTING, *UP})
GIVEN_UP = frozenset({_P.DOOMED, _P.FAILING, _P.FAILED_CLOSING, _P.FAILED})
LEAVING = frozenset({Role.RETIRING, Role.REJECTED, Role.REMOVED})
#: Its entry shows its state, and it goes by the restart policy. One that is retiring is in neither.
STANDING_FOR_ENTRY = frozenset({Role.CURRENT, Role.REMOVED})
#: Nobody has seen its value but other candidates.
NEVER_CURRENT = frozenset({Role.CANDIDATE, Role.REJECTED})


class Machine:
    """The state of one runner. Only its own methods change it."""

    __slots__ = ("callback", "is_restarting", "last_turn", "phase", "role")

    def __init__(self, role: Role) -> None:
        self.phase = Phase.PENDING
        self.role = role
        self.callback = Callback.NOT_OWED
        self.last_turn = LastTurn.TO_COME
        #: It has been taken down for a restart, and has not been ready since.
        self.is_restarting = False

    def move(self, cue: Cue) -> tuple[Action, ...]:
        """Take a cue, and return what the runner must now do."""
        move = TABLE[self.phase].get(cue)
        if move is None:
            if self.phase in TOO_LATE.get(cue, ()):
                return ()
            raise AssertionError(f"a runner that is {self.phase.name} cannot get {cue.name}")
        self.phase, actions = move
        if self.is_restarting and self.phase in UP:
            self.is_restarting = False
        return actions

    def take_over_from(self, old: "Machine") -> None:
        if (self.role, old.role) != (Role.CANDIDATE, Role.CURRENT):
            raise AssertionError(f"{self.role.name} cannot take over from {old.role.name}")
        self.role, old.role = Role.CURRENT, Role.RETIRING

    def leave(self) -> None:
        self.role = _ON_LEAVING.get(self.role, self.role)

    # The stop callback

    def announce(self, *, has_callback: bool) -> None:
        self.callback = Callback.AT_ANY_TURN if has_callback else Callback.NOT_OWED
        if self.is_restarting and self.last_turn is LastTurn.BEGUN:
            self.is_restarting = False

    def crash(self) -> None:
        if self.callback is Callback.AT_ANY_TURN:
            self.callback = Callback.AT_LAST_TURN

    def owes_callback(self, *, is_last: bool) -> bool:
        return self.callback is not Callback.NOT_OWED and (
            is_last or self.callback is Callback.AT_ANY_TURN
        )

    def pay_callback(self) -> None:
        self.callback = Callback.NOT_OWED

    def may_close(self) -> bool:
        """Tell whether it has returned, and no callback can come any more."""
        return self.phase is Phase.RETURNED and (
            self.callback is Callback.NOT_OWED or self.last_turn is LastTurn.OVER
        )

    # Launches, and retries in a shutdown

    def note_restarting(self) -> None:
        self.is_restarting = True

    def begin_turn(self, *, is_last: bool) -> None:
        if not is_last:
            self.is_restarting |= self.phase is Phase.RECYCLING
        elif self.last_turn is LastTurn.TO_COME:
            self.last_turn = LastTurn.BEGUN

    def end_retries(self) -> None:
        if self.last_turn is not LastTurn.OVER:
            self.last_turn = LastTurn.CLOSING

    def end_last_turn(self) -> None:
        self.last_turn = LastTurn.OVER

    def may_retry(self, *, could_help: bool) -> bool:
        """Tell whether one whose policy wants that gets another run, though it is meant to stop.

        A run `could_help` if there is work and time for it.
        """
        if self.last_turn in (LastTurn.CLOSING, LastTurn.OVER):
            return False
        if self.phase is Phase.DOWN and self.callback is Callback.AT_ANY_TURN:
            return False  # a job's last result has yet to be closed, and a new run would lose it
        return could_help or self.last_turn is LastTurn.TO_COME  # until then, work may yet come

    def may_launch(self, may_start: bool, may_restart: bool) -> bool:
        """Tell whether the launch that it waits for is still to come."""
        if self.phase is Phase.PENDING:
            return may_start and self.role not in LEAVING
        return self.phase is Phase.DOWN and may_restart

    @property
    def is_retrying(self) -> bool:
        """Whether it is in its last turn with a run that is still starting after a restart."""
        return self.phase is Phase.STOPPING and self.is_restarting


def visible_moves() -> dict[ServiceState, set[ServiceState]]:
    """Return the changes of state that users can see, for the manual's diagram.

    The cues that wind a run up can follow another at once, and the phases between are not shown.
    """
    winding_up = _C.ENDED, _C.CALL_OFF, _C.CLOSED
    moves: dict[ServiceState, set[ServiceState]] = {state: set() for state in _S}
    for phase, row in TABLE.items():
        reached = [move.phase for move in row.values()]
        for each in reached:
            further = (TABLE[each][cue].phase for cue in winding_up if cue in TABLE[each])
            reached += set(further).difference(reached)
        moves[SHOWN[phase]] |= {SHOWN[each] for each in reached} - {SHOWN[phase]}
    return moves
