"""Every reachable phase and cue of the state machine, with no Trio."""

from itertools import product

import pytest

from trio_lifecycle import ServiceState
from trio_lifecycle._rules._machine import (
    GIVEN_UP,
    LEAVING,
    NEVER_CURRENT,
    SHOWN,
    STANDING_FOR_ENTRY,
    TABLE,
    TOO_LATE,
    UP,
    Action,
    Cue,
    Machine,
    Phase,
    Role,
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


def machine_after(*cues, role=Role.CURRENT):
    machine = Machine(role)
    for cue in cues:
        machine.move(cue)
    return machine


def state_of(machine):
    return machine.phase, machine.role, machine.callback, machine.last_turn, machine.is_restarting


@pytest.mark.parametrize("phase", Phase)
def test_a_cue_moves_it_or_is_too_late_or_raises(phase):
    for cue in Cue:
        machine = Machine(Role.CURRENT)
        machine.phase = phase
        before, is_too_late = state_of(machine), phase in TOO_LATE.get(cue, ())
        if cue in TABLE[phase]:
            assert not is_too_late
            assert (machine.move(cue), machine.phase) == TABLE[phase][cue][::-1]
            continue
        if is_too_late:
            assert machine.move(cue) == ()
        else:
            with pytest.raises(AssertionError, match=f"is {phase.name} cannot get {cue.name}$"):
                machine.move(cue)
        assert state_of(machine) == before


def test_no_cue_that_begins_or_ends_a_run_is_ever_ignored():
    assert not {Cue.LAUNCH, Cue.ENDED, Cue.LAST_TURN, Cue.REVIVE} & set(TOO_LATE)


@pytest.mark.parametrize(("new_role", "old_role"), list(product(Role, Role)))
def test_only_a_candidate_takes_over_and_only_from_the_current(new_role, old_role):
    new, old = Machine(new_role), Machine(old_role)
    if (new_role, old_role) == (Role.CANDIDATE, Role.CURRENT):
        new.take_over_from(old)
        assert (new.role, old.role) == (Role.CURRENT, Role.RETIRING)
    else:
        with pytest.raises(AssertionError, match="cannot take over"):
            new.take_over_from(old)
        assert (new.role, old.role) == (new_role, old_role)


@pytest.mark.parametrize("role", Role)
def test_leaving_is_final_and_changes_nothing_that_others_see(role):
    machine = Machine(role)
    machine.leave()
    left = machine.role
    assert left in LEAVING
    assert (left in STANDING_FOR_ENTRY, left in NEVER_CURRENT) == (
        role in STANDING_FOR_ENTRY,
        role in NEVER_CURRENT,
    )
    assert not machine.may_launch(may_start=True, may_restart=True)
    machine.leave()
    assert machine.role is left


def test_a_callback_is_owed_once_and_after_a_crash_only_at_the_last_turn():
    def owed():
        return machine.owes_callback(is_last=False), machine.owes_callback(is_last=True)

    machine = machine_after(Cue.LAUNCH)
    machine.crash()
    assert owed() == (False, False)
    machine.announce(has_callback=True)
    assert owed() == (True, True)
    machine.crash()
    assert owed() == (False, True)
    machine.pay_callback()
    assert owed() == (False, False)


@pytest.mark.parametrize("settle", [Machine.pay_callback, Machine.end_last_turn])
def test_it_does_not_close_while_a_callback_can_still_come(settle):
    machine = machine_after(Cue.LAUNCH, Cue.READY, Cue.ENDED)
    machine.announce(has_callback=True)
    assert not machine.may_close()
    settle(machine)
    assert machine.may_close()


def test_it_is_down_from_its_turn_in_a_restart_until_it_is_ready_again():
    machine = machine_after(Cue.LAUNCH, Cue.READY, Cue.RECALL, Cue.TURN)
    machine.begin_turn(is_last=False)
    for cue in Cue.ENDED, Cue.LAUNCH, Cue.READY:
        assert machine.is_restarting
        machine.move(cue)
    assert not machine.is_restarting


@pytest.mark.parametrize("end", [Machine.end_retries, Machine.end_last_turn])
def test_in_its_last_turn_it_is_retried_only_while_that_could_help(end):
    machine = machine_after(Cue.LAUNCH, Cue.RECALL, Cue.ENDED)
    assert machine.may_retry(could_help=False)
    machine.begin_turn(is_last=True)
    assert machine.may_retry(could_help=True) and not machine.may_retry(could_help=False)
    end(machine)
    machine.begin_turn(is_last=True)
    assert not machine.may_retry(could_help=True)
