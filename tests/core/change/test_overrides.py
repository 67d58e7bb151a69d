"""`overrides=`."""

import trio

import trio_lifecycle as tl
from trio_lifecycle.testing import fake

from ...helpers import explored
from .parts import handle, numbered, states


@explored(3)
async def test_the_other_takes_its_place_wherever_it_is_named():
    real, other = numbered("db"), fake("other", value="fake", start_time=1)
    holder = numbered("holder", needs={"db": real}, after=())
    waiter, member = numbered("waiter", after=[real]), numbered("m", needs={"db": real})
    services = [real, holder, waiter, it := handle(real), g := tl.group()]
    async with tl.lifecycle(*services, overrides={real: other}) as app:
        await app.value(g).add(member)
        seen = app.value(real), app.value(it).get(), set(states(app)) & {"db", "other"}
    assert seen == ("fake", "fake", {"db"}) and real.given == []
    assert holder.given == member.given == [{"db": "fake"}]
    assert waiter.times("launched") == {1: 1}


@explored(3)
async def test_it_is_restarted_and_reloaded_in_its_place():
    real, other = numbered("db"), numbered("other", reloadable=True)
    async with tl.lifecycle(real, overrides={real: other}) as app:
        await app.restart(real)
        await app.restart("db")
        await app.reload()
        value = app.value(real)
    assert (value, real.given, other.name) == (4, [], "other")


@explored(3)
async def test_the_other_has_its_own_needs():
    settings = numbered("settings")
    real, other = numbered("db"), numbered("other", needs={"settings": settings})
    async with tl.lifecycle(settings, real, overrides={real: other}):
        pass
    assert other.given == [{"settings": 1}]


@explored(1)
async def test_the_services_themselves_are_left_as_they_were():
    real = numbered("db")
    holder = numbered("holder", needs={"db": real})
    for overrides in {real: fake("other", value="fake")}, None:
        async with tl.lifecycle(real, holder, overrides=overrides):
            await trio.sleep(1)
    assert holder.given == [{"db": "fake"}, {"db": 1}]
