"""New settings are noticed however they were changed, and bad ones cost no member."""

from collections import OrderedDict, namedtuple
from dataclasses import dataclass
from functools import partial
from types import MappingProxyType, SimpleNamespace

import pytest
import trio

import trio_lifecycle as tl

from ..helpers import explored, steady


class Tenants:
    def __init__(self, kind="announces", **options):
        self.fn, self.options, self.running = getattr(self, kind), options, []

    async def at_launch(self, plan):
        if (rate := plan["rate"]) < 0:
            raise ValueError(f"a rate of {rate}")
        self.running.append(rate)
        try:
            await trio.sleep_forever()
        finally:
            self.running.remove(rate)

    async def announces(self, plan, task_status):
        await trio.sleep(1)
        if plan["rate"] >= 0:
            task_status.started()
        await self.at_launch(plan)

    def make(self, name, plan):
        return tl.Service(partial(self.fn, plan), **self.options)


@pytest.mark.parametrize("kind", ["announces", "at_launch"])
@pytest.mark.parametrize("options", [{}, {"restart": steady()}, {"reloadable": True}])
@pytest.mark.parametrize("in_place", [False, True])
@explored(3)
async def test_the_old_settings_run_again_if_the_new_ones_fail(kind, options, in_place):
    tenants, plan = Tenants(kind, **options), {"rate": 1}
    async with tl.lifecycle(g := tl.group()) as app:
        sync = partial(app.value(g).sync, make=tenants.make)
        await sync({"acme": plan})
        await trio.sleep(1)
        plan = plan if in_place else {}
        seen = []
        for _ in range(2):  # it is tried again, and not taken for being in force
            plan["rate"] = -1
            with pytest.RaisesGroup(pytest.RaisesExc(ValueError, match="a rate of -1")):
                await sync({"acme": plan})
            await trio.sleep(10)
            seen.append(list(tenants.running))
        plan["rate"] = 2
        await sync({"acme": plan})
        await trio.sleep(1)
        seen.append(list(tenants.running))
    assert seen == [[1], [1], [2]] and app.report.clean


@explored(3)
async def test_if_the_old_ones_fail_too_both_errors_come_out():
    tenants, broken = Tenants(), {"rate": 1}
    async with tl.lifecycle(g := tl.group()) as app:
        await app.value(g).sync({"acme": 1}, lambda name, _: tenants.make(name, broken))
        broken["rate"] = -1
        with pytest.RaisesGroup(pytest.RaisesGroup(ValueError, ValueError, match="failed too")):
            await app.value(g).sync({"acme": 2}, lambda name, _: tenants.make(name, broken))
        members = list(app.value(g).members)
    assert members == []


@explored(3)
async def test_a_reload_whose_tenant_fails_raises_and_keeps_the_tenant():
    tenants, plans = Tenants(), {"acme": {"rate": 1}}

    async def read():
        return plans

    async def follow(group, settings):
        await group.sync(settings, tenants.make)

    settings, group = tl.job(read, reloadable=True), tl.group()
    follower = tl.job(follow, needs={"group": group, "settings": settings}, critical=False)
    async with tl.lifecycle(settings, group, follower) as app:
        plans["acme"]["rate"] = -1
        with pytest.raises(RuntimeError, match=r"the switch was made, but 'follow'.*rate of -1"):
            await app.reload()
        seen = list(tenants.running)
        plans["acme"]["rate"] = 50
        await app.reload()
        seen += tenants.running
    assert seen == [1, 50]


@explored(3)
async def test_a_reload_sees_a_holder_that_fails_in_its_first_step():
    tenants, plan = Tenants(), {"rate": 1}

    async def read():
        return plan

    settings = tl.job(read, reloadable=True)
    holder = tl.Service(tenants.at_launch, needs={"plan": settings}, restart=steady())
    async with tl.lifecycle(settings, holder) as app:
        plan["rate"] = -1
        with pytest.raises(RuntimeError, match="the switch was made"):
            await app.reload()
        app.stop()
    assert app.report.services["at_launch"].restarts == 1


@dataclass(slots=True, frozen=True)
class Frozen:
    rates: list


class Plain:
    def __init__(self, rates):
        self.rates, self._scratch = rates, object()


Pair = namedtuple("Pair", "client rates")
SHAPES = {
    "list": lambda rates: rates,
    "beside a client": lambda rates: {"client": trio.Event(), "rates": rates},
    "dataclass": Frozen,
    "namespace": lambda rates: SimpleNamespace(rates=rates),
    "plain object": Plain,
    "named tuple": lambda rates: Pair(object(), rates),
    "ordered dict": lambda rates: OrderedDict(rates=rates, nan=float("nan")),
    "read-only view": lambda rates: MappingProxyType({"rates": rates}),
}


@pytest.mark.parametrize("shape", SHAPES)
@explored(1)
async def test_a_change_in_place_counts_and_nothing_else_does(shape):
    made, rates = [], [1]
    settings = SHAPES[shape](rates)

    def make(name, given):
        made.append(given is settings)
        return tl.Service(trio.sleep_forever)

    counts = []
    async with tl.lifecycle(g := tl.group()) as app:
        for rate in 1, 1, 2, 2:
            rates[0] = rate
            await app.value(g).sync({"acme": settings}, make)
            counts.append(len(made))
    assert counts == [1, 1, 2, 2] and all(made)
