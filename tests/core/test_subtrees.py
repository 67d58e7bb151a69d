import signal

import pytest
import trio

import trio_lifecycle as tl
from trio_lifecycle import CheckStatus, Trigger
from trio_lifecycle.testing import fake

from ..helpers import explored, hang, logged, run_for, steady


def subtree(*services, name="host", checks=(), shutdown_timeout=100, **options):
    def make():
        return tl.lifecycle(*services, checks=checks, shutdown_timeout=shutdown_timeout)

    return tl.resource(make, name=name, **options)


@explored()
async def test_it_starts_and_stops_as_one_service():
    async def whose():
        return tl.current_controller()

    a, inner, c = fake("a"), fake("inner", start_time=1, stop_time=2), fake("c", stop_time=1)
    job = tl.job(whose)
    host = subtree(inner, job)
    async with tl.lifecycle(a, host, c) as app:
        nested = app.value(host)
    assert nested.value(job) is nested
    assert (c.times("launched"), inner.times("asked"), a.times("asked")) == ([1], [2], [4])
    assert app.report.clean


@explored()
async def test_it_is_restarted_as_one_service():
    sibling, flaky = fake("sibling", stop_time=1), fake("flaky", fail_after=1, failures=1)
    report = await run_for(
        10, tl.lifecycle(subtree(sibling, flaky, restart=steady(on=RuntimeError)))
    )
    assert sibling.times("launched") == flaky.times("launched") == [0, 3]
    assert report.clean


@explored()
async def test_its_tokens_carry_its_hosts_cause():
    causes = []

    async def worker(stop_token):
        await stop_token.wait()
        causes.append(stop_token.cause.trigger)

    db = fake("db", fail_after=1, failures=1, restart=steady())
    host = tl.resource(lambda db: tl.lifecycle(tl.Service(worker)), needs={"db": db})
    await run_for(10, tl.lifecycle(db, host))
    assert causes == [Trigger.RESTART, Trigger.STOP]


@explored()
async def test_the_outer_shutdown_ends_its_restarts_and_allows_returns():
    called = []

    async def leaves_early():
        await app.token.wait()

    down = fake("down", fail_after=0.5, restart=steady())
    late = fake("late", fail_after=2, restart=steady(0), critical=False)
    host = subtree(subtree(tl.Service(leaves_early, stop=called.append), down, late, name="deep"))
    app = tl.lifecycle(host, drain_delay=5)
    report = await run_for(1, app)
    assert down.times("launched") == late.times("launched") == [0]
    assert (report.cut_short, called) == (("host/deep/down",), [None])
    assert [str(error) for error in report.errors] == ["late failed, as scripted"]


@explored()
async def test_bad_health_during_the_outer_shutdown_is_no_failure():
    async def leaves_early():
        await app.token.wait()

    def sickly(name):
        check = tl.Check(lambda: not app.token.cancelled, name=name, interval=1)
        return {"checks": [check], "restart": steady(unhealthy_after=1)}

    host = subtree(tl.Service(leaves_early, **sickly("one")), fake("stays", **sickly("two")))
    app = tl.lifecycle(host, drain_delay=5)
    assert (await run_for(1, app)).clean


@explored()
async def test_its_errors_come_out_with_both_names():
    error = ValueError()
    with pytest.RaisesGroup(pytest.RaisesGroup(ValueError)) as caught:
        await tl.lifecycle(subtree(fake("inner", fail_after=1, error=error))).run()
    assert caught.value.exceptions[0].__notes__ == ["in service 'host'"]
    assert error.__notes__ == ["in service 'inner'"]


@explored()
async def test_its_budget_is_capped_and_its_losses_show_at_any_depth(caplog):
    first, polite = fake("first", stop_time=0.1), fake("polite")
    deep = subtree(tl.Service(lambda: hang(100), name="stuck"), name="deep")
    app = tl.lifecycle(first, subtree(polite, deep, stop_timeout=5), shutdown_timeout=10)
    report = await run_for(1, app)
    assert polite.times("returned")[0] <= first.times("asked")[0] < 6
    assert (report.cut_short, report.abandoned) == ((), ("host/deep/stuck",))
    assert logged(caplog, "abandoned")[0].service == "host/deep/stuck"
    await app.wait_unwound()
    assert trio.current_time() == 100


@explored()
async def test_a_shutdown_in_progress_shrinks_to_its_hosts_deadline():
    slow = fake("slow", stop_time=50)
    app = tl.lifecycle(subtree(slow, fake("flaky", fail_after=1)), shutdown_timeout=10)
    with pytest.RaisesGroup(pytest.RaisesGroup(RuntimeError)):
        await run_for(2, app)
    assert 9 < slow.times("cancelled")[0] < 12
    assert (app.report.cut_short, app.report.abandoned) == (("host/slow",), ())


@explored()
async def test_a_second_signal_names_the_culprit_inside():
    async with tl.lifecycle(subtree(tl.Service(hang)), signals=True) as app:
        signal.raise_signal(signal.SIGTERM)
        app.stop()
        await trio.sleep(1)
        signal.raise_signal(signal.SIGTERM)
    assert (app.report.duration, app.report.abandoned) == (1, ("host/hang",))


@explored()
async def test_a_restart_waits_for_what_the_subtree_abandoned():
    stuck = fake("stuck", graceful=False, hang_time=20)
    flaky = fake("flaky", fail_after=1, failures=1)
    host = subtree(stuck, flaky, shutdown_timeout=2, restart=steady())
    report = await run_for(30, tl.lifecycle(host))
    assert stuck.times("launched") == [0, 21]
    assert report.abandoned == ("host/stuck",)


@pytest.mark.parametrize("main", [True, False])
@explored()
async def test_a_subtree_that_ends_by_itself(main):
    app = tl.lifecycle(subtree(tl.Service(lambda: trio.sleep(1), main=True), main=main))
    if main:
        assert (await app.run()).ending is tl.Ending.COMPLETED
    else:
        with pytest.RaisesGroup(pytest.RaisesExc(RuntimeError, match="main=True")):
            await app.run()


@pytest.mark.parametrize("critical", [True, False])
@explored()
async def test_its_health_shows_in_the_outer_health(critical):
    inner = subtree(fake("a"), checks=[tl.Check(lambda: False, name="c")], name="inner")
    async with tl.lifecycle(subtree(inner, critical=critical)) as app:
        ready, live = await app.readiness(), await app.liveness()
    assert list(ready.results) == ["host", "host/inner", "host/inner/a", "host/inner/c"]
    bad = CheckStatus.ERROR if critical else CheckStatus.DEGRADED
    assert ready.results["host/inner/c"].status is bad
    assert (ready.healthy, live.healthy) == (not critical, True)


@explored()
async def test_a_subtree_that_is_stopping_makes_its_host_unready():
    host = subtree(fake("slow", stop_time=5), main=True)
    async with tl.lifecycle(host) as app:
        app.value(host).stop()
        ready = await app.readiness()
    assert (ready.healthy, ready.results["host"].detail) == (False, "its subtree is stopping")


@explored()
async def test_the_outer_trigger_releases_an_asker_from_an_inner_probe():
    answered = []

    async def ask():
        await app.health()
        answered.append(trio.current_time())

    app = tl.lifecycle(subtree(checks=[tl.Check(trio.sleep_forever)]), drain_delay=3)
    async with trio.open_nursery() as nursery, app:
        nursery.start_soon(ask)
        await trio.sleep(1)
    assert answered == [1]


@explored()
async def test_a_lifecycle_in_a_handler_or_a_strangers_nursery_leaves_health_alone():
    async def server(stop_token):
        async with trio.open_nursery() as handlers:
            handlers.start_soon(tl.lifecycle(fake("per request", start_time=9)).run)
            outside.start_soon(tl.lifecycle(fake("stranger", start_time=9)).run)
            outside.start_soon(tl.current_controller().wait)  # which is no wait from the inside
            await stop_token.wait()
            handlers.cancel_scope.cancel()

    async with trio.open_nursery() as outside:
        async with tl.lifecycle(tl.Service(server)) as app:
            await trio.sleep(1)
            ready = await app.readiness()
        await app.wait_unwound()
        outside.cancel_scope.cancel()
    assert (ready.healthy, list(ready.results), trio.current_time()) == (True, ["server"], 1)
