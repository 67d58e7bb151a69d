"""A wrong call gets an error that shows the right one, and changes nothing."""

import pytest
import trio

import trio_lifecycle as tl

from ...helpers import explored, read_all
from .parts import numbered


def make(name, settings):
    return numbered(name)


class World:
    """A provider, a group with one member, and a service that the group does not wait for."""

    def __init__(self):
        self.db, self.later = numbered("db"), numbered("later")
        self.member, self.g = numbered("acme"), tl.group(name="tenants")
        self.app = tl.lifecycle(self.db, self.g, self.later)

    @property
    def group(self):
        return self.app.value(self.g)

    def add(self, **options):
        return self.group.add(numbered("x", **options))


WRONG = {
    "unknown name": (lambda w: w.app.restart("bd"), LookupError, "'bd'.*db"),
    "unknown member": (lambda w: w.app.restart("tenants/acne"), LookupError, "tenants/acme"),
    "member without its group": (lambda w: w.app.restart("acme"), LookupError, "tenants/acme"),
    "path into a plain service": (lambda w: w.app.restart("db/x"), LookupError, "db/x"),
    "unlisted service": (lambda w: w.app.restart(numbered("x")), LookupError, "'x'"),
    "restart of a number": (lambda w: w.app.restart(3), TypeError, "name"),
    "restart of a live": (lambda w: w.app.restart(tl.live(w.db)), TypeError, "needs"),
    "value of a live": (lambda w: w.app.value(tl.live(w.db)), TypeError, "needs"),
    "negative timeout": (lambda w: w.app.reload(timeout=-1), ValueError, "timeout"),
    "timeout as text": (lambda w: w.app.reload(timeout="1"), TypeError, "timeout"),
    "add of a function": (lambda w: w.group.add(trio.sleep_forever), TypeError, "Service"),
    "add of a live": (lambda w: w.group.add(tl.live(w.db)), TypeError, "needs"),
    "name in use": (lambda w: w.group.add(numbered("acme")), ValueError, "acme.*remove"),
    "add of a listed service": (lambda w: w.group.add(w.later), ValueError, "later"),
    "needs what comes later": (lambda w: w.add(needs={"it": w.later}), ValueError, "later.*after"),
    "live of what comes later": (
        lambda w: w.add(needs={"it": tl.live(w.later)}),
        ValueError,
        "later.*after",
    ),
    "after what comes later": (lambda w: w.add(after=[w.later]), ValueError, "later.*after"),
    "needs a member": (lambda w: w.add(needs={"it": w.member}), ValueError, "acme"),
    "needs a stranger": (lambda w: w.add(needs={"it": numbered("y")}), ValueError, "'y'"),
    "remove of an unknown name": (lambda w: w.group.remove("acne"), LookupError, "acme"),
    "remove by full name": (lambda w: w.group.remove("tenants/acme"), LookupError, "'acme'"),
    "remove of a service": (lambda w: w.group.remove(w.member), TypeError, "name"),
    "sync of a list": (lambda w: w.group.sync(["a"], make), TypeError, "(?i)mapping|maps|dict"),
    "sync of numbers": (lambda w: w.group.sync({1: 1}, make), TypeError, "name"),
    "make is no function": (lambda w: w.group.sync({"a": 1}, None), TypeError, "make"),
    "make gives nothing": (lambda w: w.group.sync({"a": 1}, lambda *_: None), TypeError, "Service"),
    "make gives a bad member": (
        lambda w: w.group.sync({"a": 1}, lambda *_: numbered("x", after=[w.later])),
        ValueError,
        "later",
    ),
}


@pytest.mark.parametrize(("call", "kind", "text"), WRONG.values(), ids=WRONG)
@explored(1)
async def test_in_a_running_program(call, kind, text):
    world = World()
    async with world.app as app:
        await world.group.add(world.member)
        events = app.events()
        with pytest.raises(kind, match=text):
            await call(world)
        await trio.sleep(1)
        members = dict(world.group.members)
    assert members == {"acme": world.member} and app.report.clean
    assert [event for event in read_all(events) if event.time < 1] == []


DB = numbered("db")
BEFORE = {
    "live listed": (lambda: tl.lifecycle(DB, tl.live(DB)), TypeError, "needs"),
    "live in after": (lambda: numbered("a", after=[tl.live(DB)]), TypeError, "needs"),
    "live of a live": (lambda: tl.live(tl.live(DB)), TypeError, "live"),
    "live of a function": (lambda: tl.live(trio.sleep_forever), TypeError, "Service"),
    "live of a stranger": (
        lambda: tl.lifecycle(numbered("a", needs={"db": tl.live(DB)})),
        ValueError,
        "'db'",
    ),
    "override of a stranger": (
        lambda: tl.lifecycle(DB, overrides={numbered("x"): numbered("y")}),
        ValueError,
        "'x'",
    ),
    "override by name": (lambda: tl.lifecycle(DB, overrides={"db": DB}), TypeError, "Service"),
    "override with a value": (lambda: tl.lifecycle(DB, overrides={DB: 1}), TypeError, "Service"),
    "override with a live": (
        lambda: tl.lifecycle(DB, overrides={DB: tl.live(DB)}),
        TypeError,
        "needs",
    ),
    "override that is listed too": (
        lambda: tl.lifecycle(DB, fake := numbered("fake"), overrides={DB: fake}),
        ValueError,
        "'fake'.*twice",
    ),
    "overrides as a list": (lambda: tl.lifecycle(DB, overrides=[DB]), TypeError, "overrides"),
    "reloadable as text": (lambda: numbered("a", reloadable="no"), TypeError, "reloadable"),
    "during_shutdown as text": (lambda: tl.Restart(during_shutdown="no"), TypeError, "during_"),
}


@pytest.mark.parametrize(("call", "kind", "text"), BEFORE.values(), ids=BEFORE)
def test_before_it_runs(call, kind, text):
    with pytest.raises(kind, match=text):
        call()


@explored(1)
async def test_members_is_read_only():
    async with tl.lifecycle(g := tl.group()) as app:
        with pytest.raises(TypeError):
            app.value(g).members["a"] = numbered("a")
