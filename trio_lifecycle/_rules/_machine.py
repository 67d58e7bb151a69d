"""The state machine of one service. The table at the end of this file is the whole of it.

A service is always in one `Phase`. Whatever happens to it is put to the table as a `Cue`, and the
table answers with the next phase and the `Action`s to carry out. A cue that a phase does not list
changes nothing: a run that gets ready after it has been cancelled is still stopping.

The table does not know why a cue comes. Whether a failure is worth a restart (`RECALL`) or not
(`GIVE_UP`) is for `Streak` to say, and when a turn comes is for `Wave`. `Runner` gives the cues
and carries out the actions.

Users see a coarser `ServiceState`, which `SHOWN` gives for each phase.
"""

from enum import Enum, auto
from typing import NamedTuple

from .._data._states import ServiceState


class _Key(Enum):
    __hash__ = object.__hash__  # Enum's own is slow, and each of these is a key in a table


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
    DONE_FOR_GOOD = auto()  # a main service has returned unasked, so a recall need not repeat it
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
    NOTE_DOWN = auto()  # remember that it is down, so that a shutdown can count that as a loss
    COUNT_OUT = auto()  # if it is a main service, the lifecycle need wait for it no longer
    LET_GO = auto()  # close what it kept for a further run, such as its sockets


class Move(NamedTuple):
    phase: Phase
    actions: tuple[Action, ...]


def _to(phase: Phase, *actions: Action) -> Move:
    return Move(phase, actions)


_P, _C, _A, _S = Phase, Cue, Action, ServiceState

_GIVES_UP_AT_REST = _to(_P.FAILED, _A.GO_DOWN, _A.COUNT_OUT, _A.LET_GO)
_GIVES_UP_IN_RUN = _to(_P.DOOMED, _A.GO_DOWN, _A.COUNT_OUT)
_GIVES_UP_IN_TURN = _to(_P.FAILING, _A.GO_DOWN, _A.COUNT_OUT)
_FINISHES = _to(_P.FINISHING, _A.STOP_CHECKS, _A.COUNT_OUT)
_RETURNS = _to(_P.RETURNED, _A.STOP_CHECKS, _A.LET_GO)
_IS_ABANDONED = _to(_P.ABANDONED)

_STALE = {
    _C.DONE_FOR_GOOD: _FINISHES,
    _C.ENDED: _to(_P.DOWN),
    _C.GIVE_UP: _GIVES_UP_IN_RUN,
    _C.TURN: _to(_P.RECYCLING, _A.NOTE_DOWN, _A.BEGIN_TURN),
    _C.LAST_TURN: _to(_P.RECYCLING, _A.BEGIN_TURN),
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
        _C.TURN: _to(_P.RECYCLING, _A.NOTE_DOWN, _A.BEGIN_TURN),
        _C.LAST_TURN: _to(_P.RECYCLING, _A.BEGIN_TURN),
        _C.CALL_OFF: _to(_P.RETURNED, _A.LET_GO),
    },
    _P.STARTING: {
        _C.READY: _to(_P.RUNNING, _A.COME_UP),
        _C.DONE: _FINISHES,
        _C.ENDED: _RETURNS,
        _C.RECALL: _to(_P.STALE_STARTING, _A.GO_DOWN),
        _C.GIVE_UP: _GIVES_UP_IN_RUN,
        _C.LAST_TURN: _to(_P.STOPPING, _A.BEGIN_TURN),
    },
    _P.RUNNING: {
        _C.DONE: _FINISHES,
        _C.ENDED: _RETURNS,
        _C.RECALL: _to(_P.STALE_RUNNING, _A.GO_DOWN),
        _C.GIVE_UP: _GIVES_UP_IN_RUN,
        _C.LAST_TURN: _to(_P.STOPPING, _A.BEGIN_TURN),
    },
    _P.FINISHED: {
        _C.RECALL: _to(_P.DOWN, _A.GO_DOWN),
        _C.GIVE_UP: _GIVES_UP_AT_REST,
        _C.LAST_TURN: _to(_P.FINISHING, _A.BEGIN_TURN),
    },
    _P.STALE_STARTING: {**_STALE, _C.READY: _to(_P.STALE_RUNNING)},
    _P.STALE_RUNNING: _STALE,
    _P.DOOMED: {
        _C.ENDED: _to(_P.FAILED, _A.LET_GO),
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
        _C.ENDED: _to(_P.RETURNED, _A.LET_GO),
        _C.GIVE_UP: _GIVES_UP_IN_TURN,
        _C.OUT_OF_TIME: _IS_ABANDONED,
    },
    _P.FINISHING: {
        _C.ENDED: _to(_P.FINISHED, _A.LET_GO, _A.COME_UP),
        _C.GIVE_UP: _GIVES_UP_IN_TURN,
        _C.OUT_OF_TIME: _IS_ABANDONED,
    },
    _P.FAILING: {
        _C.ENDED: _to(_P.FAILED, _A.LET_GO),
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
    _P.ABANDONED: {_C.ENDED: _to(_P.ABANDONED, _A.LET_GO)},
}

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

#: Others may take its value.
UP = frozenset({_P.RUNNING, _P.FINISHED})
#: A `Live` may give out its value, which nothing has begun to close.
IN_USE = frozenset({_P.STALE_RUNNING, *UP})
#: It is up, or starting with values that are.
IN_GOOD_STANDING = frozenset({_P.STARTING, *UP})
GIVEN_UP = frozenset({_P.DOOMED, _P.FAILING, _P.FAILED_CLOSING, _P.FAILED})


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
