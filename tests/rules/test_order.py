"""The start gate and waves, against the order spelled out in full."""

import random
from dataclasses import dataclass

import pytest

from trio_lifecycle import Shutdown, Trigger
from trio_lifecycle._rules._order import Node, Order, StartGate, Wave


@dataclass(eq=False)
class Member:
    node: Node

    def waits_for(self, other):
        stacked = self.node.is_stacked and other.node.rank < self.node.rank
        return stacked or other.node in self.node.named


def graph(rng):
    order, members = Order(), []
    for _ in range(12):
        named = [each.node for each in members if rng.random() < 0.2]
        members.append(Member(order.add(named, rng.random() < 0.4)))
    return members


@pytest.mark.parametrize("seed", range(30))
def test_the_gate_admits_exactly_those_with_nothing_closed_before_them(seed):
    rng = random.Random(seed)
    members, gate, closed, waiting = graph(rng), StartGate(), set(), set()
    for _ in range(300):
        member = rng.choice(members)
        asking = [rng.choice(members)]
        if rng.random() < 0.3:
            gate.close(member.node)
            closed.add(member)
        else:
            asking += gate.open(member.node)
            closed.discard(member)
        for each in asking:
            waiting.discard(each)
            if not gate.admits(each):
                waiting.add(each)
            assert (each in waiting) == any(map(each.waits_for, closed))
        assert all(any(map(each.waits_for, closed)) for each in waiting), "nobody is forgotten"


@pytest.mark.parametrize("seed", range(30))
def test_a_wave_frees_each_member_once_those_that_wait_for_it_have_passed(seed):
    rng = random.Random(seed)
    left = {each for each in graph(rng) if rng.random() < 0.7}
    wave = Wave(left, Shutdown(Trigger.STOP), is_last=True)
    assert not any(map(wave.is_free, left))
    told = set(wave.open())
    while left:
        free = {each for each in left if not any(other.waits_for(each) for other in left)}
        assert free == set(filter(wave.is_free, left)) == told & left
        member = rng.choice(sorted(free, key=lambda each: each.node.rank))
        left.remove(member)
        told.update(wave.release(member))
    assert not wave.left
