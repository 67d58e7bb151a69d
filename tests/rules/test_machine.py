"""Every reachable phase and cue of the state machine, with no Trio."""

import pytest

from trio_lifecycle import ServiceState
from trio_lifecycle._rules._machine import (
    GIVEN_UP,
    SHOWN,
    TABLE,
    UP,
    Action,
    Cue,
    Phase,
    visible_moves,
)

IN_TURN = {Phase.RECYCLING, Phase.STOPPING, Phase.FINISHING, Phase.FAILING, Phase.FAILED_CLOSING}
AT_THE_END = {Phase.STOPPED, Phase.SKIPPED, Phase.ABANDONED, Phase.FAILED, Phase.FINISHED}


def reachable(start, cues=Cue):
    found = [start]
    for phase in found:
        moves = [TABLE[phase][cue] for cue in cues if cue in TABLE[phase]]
        found += {move.phase for move in moves}.difference(found)
    return set(found)


def test_every_phase_can_be_reached_and_is_shown():
    assert reachable(Phase.PENDING) == set(Phase) == set(TABLE) == set(SHOWN)
    assert set(SHOWN.values()) == set(ServiceState)


def test_every_cue_and_action_has_a_use():
    assert {cue for row in TABLE.values() for cue in row} == set(Cue)
    moves = [move for row in TABLE.values() for move in row.values()]
    assert {action for move in moves for action in move.actions} == set(Action)


@pytest.mark.parametrize("phase", Phase)
def test_a_shutdown_can_end_it_from_anywhere(phase):
    assert reachable(phase, [Cue.LAST_TURN, Cue.ENDED, Cue.CALL_OFF, Cue.CLOSED]) & AT_THE_END


@pytest.mark.parametrize("phase", Phase)
def test_each_move_keeps_the_rules(phase):
    for cue, (after, actions) in TABLE[phase].items():
        assert (Action.COME_UP in actions) == (after in UP)
        assert (Action.BEGIN_TURN in actions) == (cue in (Cue.TURN, Cue.LAST_TURN))
        assert (cue is Cue.LAUNCH) == (after is Phase.STARTING)
        if Action.BEGIN_TURN in actions:
            assert phase not in IN_TURN and after in IN_TURN
        if cue in (Cue.RECALL, Cue.GIVE_UP):
            assert Action.GO_DOWN in actions
        if cue is Cue.GIVE_UP:
            assert after in GIVEN_UP and Action.COUNT_OUT in actions
        if phase in GIVEN_UP and cue is not Cue.REVIVE:
            assert after in GIVEN_UP or after is Phase.ABANDONED
        if cue is Cue.LAUNCH:
            assert phase in (Phase.PENDING, Phase.DOWN), "never beside an old run"


def test_a_service_that_has_given_up_never_shows_as_running():
    assert {SHOWN[phase] for phase in GIVEN_UP} == {ServiceState.STOPPING, ServiceState.FAILED}


def test_every_state_can_be_reached_and_can_end():
    moves = visible_moves()
    assert set().union(*moves.values()) == set(ServiceState) - {ServiceState.PENDING}
    ends = {ServiceState.STOPPED, ServiceState.SKIPPED, ServiceState.ABANDONED}
    assert {state for state, after in moves.items() if not after} == ends
    assert all(after & ends for after in moves.values() if after)
