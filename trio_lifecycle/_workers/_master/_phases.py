"""The state machines of a worker and of a set of workers. They are pure, and know no time."""

from enum import Enum, auto


class WorkerPhase(Enum):
    IMPORTING = auto()  # it has not called run() yet
    STARTING = auto()
    RUNNING = auto()
    STOPPING = auto()  # for a reason of its own
    CALLED_OFF = auto()  # it was told to stop before it had called run()
    DISMISSED = auto()  # it was told to stop
    GONE = auto()


class WorkerCue(Enum):
    # The worker says these.
    HELLO = auto()
    RUNNING = auto()
    STOPPING = auto()
    # The master does or sees these.
    DISMISS = auto()
    EXIT = auto()


class SetPhase(Enum):
    FIRST = auto()  # it is starting, with no other to serve meanwhile
    CANDIDATE = auto()  # it is starting beside the current set
    ON_PROBATION = auto()
    CURRENT = auto()
    IN_RESERVE = auto()  # it is out of service, while another is on probation
    # Its workers are told to stop.
    REJECTED = auto()
    RETIRED = auto()
    LAST = auto()  # with the master, so that no other set takes its clients


class SetCue(Enum):
    PUT_IN = auto()
    TAKE_OUT = auto()
    PASS = auto()
    FAIL = auto()
    RETIRE = auto()
    SHUT_DOWN = auto()


_W, _WC, _S, _SC = WorkerPhase, WorkerCue, SetPhase, SetCue

_CAN_END = {_WC.STOPPING: _W.STOPPING, _WC.DISMISS: _W.DISMISSED, _WC.EXIT: _W.GONE}

WORKER_MOVES: dict[WorkerPhase, dict[WorkerCue, WorkerPhase]] = {
    _W.IMPORTING: {_WC.HELLO: _W.STARTING, _WC.DISMISS: _W.CALLED_OFF, _WC.EXIT: _W.GONE},
    _W.STARTING: {_WC.RUNNING: _W.RUNNING, **_CAN_END},
    _W.RUNNING: _CAN_END,
    _W.STOPPING: {_WC.DISMISS: _W.DISMISSED, _WC.EXIT: _W.GONE},
    _W.CALLED_OFF: {_WC.HELLO: _W.DISMISSED, _WC.EXIT: _W.GONE},
    _W.DISMISSED: {_WC.EXIT: _W.GONE},
    _W.GONE: {},
}

SET_MOVES: dict[SetPhase, dict[SetCue, SetPhase]] = {
    _S.FIRST: {_SC.PASS: _S.CURRENT, _SC.FAIL: _S.REJECTED, _SC.SHUT_DOWN: _S.LAST},
    _S.CANDIDATE: {_SC.PUT_IN: _S.ON_PROBATION, _SC.FAIL: _S.REJECTED, _SC.SHUT_DOWN: _S.REJECTED},
    _S.ON_PROBATION: {_SC.PASS: _S.CURRENT, _SC.FAIL: _S.REJECTED, _SC.SHUT_DOWN: _S.LAST},
    _S.CURRENT: {_SC.TAKE_OUT: _S.IN_RESERVE, _SC.SHUT_DOWN: _S.LAST},
    _S.IN_RESERVE: {_SC.PUT_IN: _S.CURRENT, _SC.RETIRE: _S.RETIRED, _SC.SHUT_DOWN: _S.RETIRED},
    _S.REJECTED: {_SC.SHUT_DOWN: _S.REJECTED},
    _S.RETIRED: {_SC.SHUT_DOWN: _S.RETIRED},
    _S.LAST: {_SC.SHUT_DOWN: _S.LAST},
}

#: It is running, or may yet be.
SOUND = frozenset({_W.IMPORTING, _W.STARTING, _W.RUNNING})
#: One worker that fails makes the whole set fail.
UNPROVEN = frozenset({_S.FIRST, _S.CANDIDATE, _S.ON_PROBATION})
#: A worker that is lost is replaced.
PROVEN = frozenset({_S.CURRENT, _S.IN_RESERVE})
SERVING = frozenset({_S.FIRST, _S.ON_PROBATION, _S.CURRENT, _S.LAST})
ENDING = frozenset({_S.REJECTED, _S.RETIRED, _S.LAST})


def next_for_worker(phase: WorkerPhase, cue: WorkerCue) -> WorkerPhase:
    """A cue that is not listed changes nothing: messages cross, and a worker may say anything."""
    return WORKER_MOVES[phase].get(cue, phase)


def next_for_set(phase: SetPhase, cue: SetCue) -> SetPhase:
    if cue not in SET_MOVES[phase]:
        raise AssertionError(f"a set that is {phase.name} cannot get {cue.name}")
    return SET_MOVES[phase][cue]


def should_serve(
    set_phase: SetPhase, phase: WorkerPhase, *, is_serving: bool, any_is_running: bool
) -> bool:
    """Tell whether a worker is to be in service."""
    # With no peer that could do better, a worker that is starting answers its own probes.
    return set_phase in SERVING and (phase is _W.RUNNING or is_serving or not any_is_running)
