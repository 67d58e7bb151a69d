"""What is shown while a service goes down, and which restarts wait for which."""

import pytest
import trio

import trio_lifecycle as tl
from trio_lifecycle.testing import fake

from ..helpers import explored, read_all, run_for, steady


def slow_holder(name, seconds, after=(), **needs):
    async def holder(stop_token, first=None, second=None):
        await stop_token.wait()
        await trio.sleep(seconds)

    return tl.Service(holder, name=name, needs=needs, after=after, critical=False)


def flaky(name, at, launches, **options):
    async def run():
        launches.append(trio.current_time())
        await trio.sleep(at if len(launches) == 1 else 1000)
        raise OSError(name)

    return tl.Service(run, name=name, **options)


@pytest.mark.parametrize("how", ["crash", "bad health"])
@explored()
async def test_what_has_given_up_is_not_running_while_its_holders_stop(how):
    if how == "crash":
        db = flaky("db", 1, [], critical=False)
    else:
        check = tl.Check(lambda: trio.current_time() < 1, name="ping", interval=1)
        policy = steady(limit=0, unhealthy_after=1)
        db = flaky("db", 1000, [], critical=False, checks=[check], restart=policy)
    middle = slow_holder("middle", 1, first=db)
    app = tl.lifecycle(db, middle, slow_holder("top", 5, first=middle))
    events = app.events()
    async with app:
        await trio.sleep(3)
        during = app.statistics().services
        await trio.sleep(10)
    assert during["db"].state in (tl.ServiceState.STOPPING, tl.ServiceState.FAILED)
    assert during["middle"].state is tl.ServiceState.STOPPING
    assert {each.state for each in app.report.services.values()} == {tl.ServiceState.FAILED}
    first = next(e for e in read_all(events) if e.service == "db" and e.time > 0)
    assert first.time == 1
    assert first.error is not None


@pytest.mark.parametrize("after", [None, ()], ids=["stacked", "side by side"])
@explored()
async def test_unrelated_restarts_do_not_wait_for_each_other(after):
    slow, quick = [], []
    a = flaky("a", 0.5, slow, restart=steady(), after=after)
    b = flaky("b", 1, quick, restart=steady(), after=after)
    of_a = slow_holder("of a", 6.5, after, first=a)
    of_b = slow_holder("of b", 0.5, after, first=b)
    report = await run_for(20, tl.lifecycle(b, of_b, a, of_a, shutdown_timeout=20))
    assert quick == [0, 2]
    assert slow == [0, 7]
    assert report.clean


@explored()
async def test_restarts_that_share_a_holder_both_wait_for_it():
    one, other = [], []
    a = flaky("a", 1, one, restart=steady(), after=())
    b = flaky("b", 2, other, restart=steady(), after=())
    report = await run_for(30, tl.lifecycle(a, b, slow_holder("holder", 6, first=a, second=b)))
    assert one == other == [0, 7]
    assert report.services["holder"].restarts == 1


@explored(50)
async def test_a_holder_launched_just_ahead_of_its_backoff_alarm_does_not_time_out():
    # Its provider is back at the very moment at which its own backoff ends.
    a = fake("a", start_time=1, fail_after=3, failures=1, restart=steady())
    b = fake("b", needs={"a": a}, start_time=0.5, fail_after=1, failures=1, restart=steady(3))
    await run_for(10, tl.lifecycle(a, b))
    assert b.times("launched") == [1, 5]
