import json

import pytest
import trio
import trio.lowlevel

import trio_lifecycle as tl
from trio_lifecycle import Check, CheckStatus, State
from trio_lifecycle.testing import fake, sweep

from ..helpers import explored, hang, logged, steady
from ..places import PLACES, placed

OK, DEGRADED, ERROR = CheckStatus


def statuses(health):
    return {name: result.status for name, result in health.results.items()}


async def verdicts(app):
    return [(await view()).healthy for view in (app.readiness, app.liveness, app.health)]


def raises(error):
    def probe():
        raise error

    return probe


@pytest.mark.parametrize(
    ("probe", "status", "detail"),
    [
        (lambda: None, OK, ""),
        (lambda: 0, OK, ""),
        (lambda: trio.sleep(1), OK, ""),
        (lambda: False, ERROR, "the probe returned False"),
        (raises(OSError("no route")), ERROR, "OSError: no route"),
        (raises(tl.Degraded("slow")), DEGRADED, "slow"),
        (raises(ExceptionGroup("", [tl.Degraded("slow")])), DEGRADED, "slow"),
        (trio.sleep_forever, ERROR, "timed out after 5s at a wait inside Trio"),
    ],
)
@explored(3)
async def test_what_a_probe_does_decides_its_result(probe, status, detail):
    async with tl.lifecycle(checks=[Check(probe, name="c")]) as app:
        health = await app.readiness()
    assert dict(health.results) == {"c": tl.CheckResult(status, detail)}
    assert json.loads(json.dumps(health.to_dict())) == {
        "healthy": status is not ERROR,
        "state": "running",
        "results": {"c": {"status": status.value, "detail": detail}},
    }
    assert app.report.clean


@explored(3)
async def test_each_view_runs_and_shows_its_own_checks():
    ran = []

    def check(name, passes, **views):
        return Check(lambda value: ran.append((name, value)) or passes, name=name, **views)

    checks = [
        check("ready", True),
        check("live", True, readiness=False, liveness=True),
        check("info", False, readiness=False),
    ]
    async with tl.lifecycle(fake("a", value=7, checks=checks)) as app:
        ready, live = await app.readiness(), await app.liveness()
        assert ran == [("ready", 7), ("live", 7)]
        full = await app.health()
    assert (ready.healthy, statuses(ready)) == (True, {"a": OK, "ready": OK})
    assert (live.healthy, statuses(live)) == (True, {"a": OK, "live": OK})
    assert (full.healthy, list(full.results)) == (False, ["a", "ready", "live", "info"])


@explored()
async def test_checks_run_side_by_side_and_askers_share_a_run():
    runs, answered = [], []

    async def probe():
        runs.append(trio.current_time())
        await trio.sleep(2)

    async def ask(at):
        await trio.sleep(at)
        answered.append(((await app.readiness()).healthy, trio.current_time()))

    checks = [Check(probe, name=name) for name in "ab"]
    async with tl.lifecycle(checks=checks) as app, trio.open_nursery() as nursery:
        for at in 0, 1, 3:
            nursery.start_soon(ask, at)
    assert (runs, answered) == ([0, 0, 3, 3], [(True, 2), (True, 2), (True, 5)])


@explored()
async def test_an_asker_that_gives_up_does_not_cancel_the_run():
    async with tl.lifecycle(checks=[Check(lambda: trio.sleep(2))]) as app:
        with trio.move_on_after(1):
            await app.readiness()
        health = await app.readiness()
    assert (health.healthy, trio.current_time()) == (True, 2)


@pytest.mark.parametrize("interval", [None, 1])
@explored()
async def test_a_wedged_probe_times_out_and_cannot_pile_up(interval, caplog):
    runs, answers = [], []

    async def wedged():
        runs.append(trio.current_time())
        if len(runs) == 1:
            await hang(10)
            raise OSError("at last")

    async with tl.lifecycle(checks=[Check(wedged, timeout=2, interval=interval)]) as app:
        for at in 0, 5, 10.5:
            await trio.sleep_until(at)
            answers.append(((await app.readiness()).healthy, trio.current_time()))
    assert answers == [(False, 0 if interval else 2), (False, 5), (True, 10.5)]
    assert runs == [0, 10 if interval else 10.5]
    assert "at last" in logged(caplog, "late_error")[0].message


@pytest.mark.parametrize("interval", [None, 1])
@explored()
async def test_a_probe_wedged_across_a_restart_stays_an_error(interval):
    check = Check(lambda: hang(20), name="c", liveness=True, timeout=9, interval=interval)
    a = fake("a", fail_after=1, failures=1, restart=steady(), checks=[check])
    async with tl.lifecycle(a, shutdown_timeout=30) as app:
        await app.liveness()
        await trio.sleep_until(4.5)
        live = await app.liveness()
    assert not live.healthy
    assert "ignores cancellation" in live.results["c"].detail


@explored()
async def test_an_interval_check_runs_from_running_on_and_answers_from_its_cache():
    runs = []

    async def probe():
        runs.append(trio.current_time())
        await trio.sleep(1)

    a = fake("a", checks=[Check(probe, interval=5, liveness=True)])
    async with tl.lifecycle(a, fake("slow", start_time=2)) as app:
        no_result_yet = await verdicts(app)
        await trio.sleep(10.5)
        cached = await verdicts(app)
    assert (no_result_yet, cached) == ([False, True, False], [True] * 3)
    assert (runs, trio.current_time()) == ([2, 7, 12], 12.5)


@explored()
async def test_a_refresh_that_hangs_makes_the_result_stale_everywhere():
    waits = iter([0, 60])
    check = Check(lambda: hang(next(waits)), name="c", interval=1, timeout=30, liveness=True)
    seen = []
    async with tl.lifecycle(checks=[check]) as app:
        for at in 3, 3.1, 20, 50:
            await trio.sleep_until(at)
            seen.append((await verdicts(app), app.statistics().checks["c"].status))
    assert seen == [([True] * 3, OK)] + [([False] * 3, ERROR)] * 3


@explored()
async def test_answers_are_immediate_and_run_no_probe_outside_running(caplog):
    runs, seen = [], []
    check = Check(lambda: runs.append(1), name="c", liveness=True)
    a = fake("a", start_time=2, stop_time=2)
    app = tl.lifecycle(a, checks=[check], drain_delay=5, shutdown_timeout=10)

    async def ask(at):
        await trio.sleep_until(at)
        seen.append((await verdicts(app), (await app.health()).state, trio.current_time()))

    await ask(0)
    async with trio.open_nursery() as nursery:
        nursery.start_soon(ask, 1)
        await nursery.start(app.run)
        app.stop()
        for at in 2, 6, 8, 10:
            await ask(at)
    live_only = [False, True, False]
    assert seen == [
        (live_only, State.NEW, 0),
        (live_only, State.STARTING, 1),
        (live_only, State.STOPPING, 2),
        (live_only, State.STOPPING, 6),
        (live_only, State.STOPPING, 8),
        ([False] * 3, State.STOPPED, 10),
    ]
    assert (runs, a.times("asked")) == ([], [7])


@explored()
async def test_a_check_cancelled_by_shutdown_is_no_timeout_and_no_delay(caplog):
    answers = []

    async def ask():
        answers.append(await app.health())

    checks = [Check(trio.sleep_forever, name=str(i), interval=i) for i in (None, 1)]
    async with trio.open_nursery() as nursery, tl.lifecycle(checks=checks) as app:
        nursery.start_soon(ask)
        await trio.sleep(1)
    assert (trio.current_time(), app.report.clean, caplog.records) == (1, True, [])
    assert all("not run" in result.detail for result in answers[0].results.values())


@pytest.mark.parametrize("critical", [True, False])
@explored()
async def test_a_service_that_is_down(critical):
    values = []
    check = Check(values.append, name="c", liveness=True)
    a = fake("a", fail_after=1, failures=1, restart=steady(2), critical=critical, checks=[check])
    async with tl.lifecycle(a) as app:
        await trio.sleep(2)
        down, live = await app.readiness(), await app.liveness()
        assert values == []
        await trio.sleep(2)
        back = await verdicts(app)
    status = ERROR if critical else DEGRADED
    assert (down.healthy, statuses(down)) == (not critical, {"a": status, "c": status})
    assert "restarting; its last error was RuntimeError" in down.results["a"].detail
    assert (live.healthy, back) == (True, [True] * 3)


@pytest.mark.parametrize("where", PLACES)
@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({}, [True, True, True]),
        ({"interval": 1}, [True, True, True]),
        ({"readiness": False}, [True, True, True]),
        ({"readiness": True}, [False, True, False]),
        ({"liveness": True}, [True, False, False]),
    ],
)
@explored(2)
async def test_an_optional_services_failed_check_is_degraded(where, options, expected):
    cache = fake("cache", critical=False, checks=[Check(lambda: False, name="ping", **options)])
    async with placed(where, cache) as (app, _):
        seen, health = await verdicts(app), await app.health()
    [result] = (result for name, result in health.results.items() if name.endswith("ping"))
    assert seen == ([True] * 3 if where == "group" else expected)  # members fail alone
    assert result == tl.CheckResult(DEGRADED if seen[2] else ERROR, "the probe returned False")


@pytest.mark.parametrize("where", PLACES)
@explored(2)
async def test_a_critical_services_failed_check_makes_the_program_unready(where):
    async with placed(where, fake("db", checks=[Check(lambda: False)])) as (app, _):
        ready = await app.readiness()
    assert ready.healthy == (where == "group")


@explored(3)
async def test_an_optional_services_first_result_is_not_waited_for():
    cache = fake("cache", critical=False, checks=[Check(trio.sleep_forever, name="c", interval=1)])
    async with tl.lifecycle(cache) as app:
        ready = await app.readiness()
    assert (ready.healthy, ready.results["c"]) == (True, tl.CheckResult(DEGRADED, "no result yet"))


@explored(3)
async def test_an_optional_service_is_still_restarted_for_bad_health():
    check = Check(lambda: trio.current_time() > 1.5, interval=1)
    cache = fake("cache", critical=False, checks=[check], restart=steady(unhealthy_after=2))
    seen = []
    async with tl.lifecycle(cache) as app:
        for _ in range(10):
            await trio.sleep(0.4)
            seen.append((await app.readiness()).healthy)
    assert (seen, app.report.services["cache"].restarts) == ([True] * 10, 1)


@explored()
async def test_finished_jobs_and_mains_count_as_up():
    job = tl.job(trio.lowlevel.checkpoint, checks=[Check(list)])
    main = tl.Service(
        lambda: trio.lowlevel.checkpoint(), main=True, checks=[Check(lambda: False, name="c")]
    )
    async with tl.lifecycle(job, main, fake("other", main=True, start_time=1)) as app:
        health = await app.health()
    assert set(statuses(health).values()) == {OK}


@explored()
async def test_an_exit_from_a_probe_stops_the_lifecycle():
    with pytest.raises(SystemExit):
        await tl.lifecycle(checks=[Check(raises(SystemExit(2)), interval=1)]).run()


def test_a_shutdown_at_any_step_of_setting_up_checks_is_clean():
    def make():
        checks = [Check(lambda: trio.sleep(0.1), name=str(i), interval=0.2) for i in range(3)]
        return tl.lifecycle(fake("a", checks=checks[:2]), fake("b"), checks=checks[2:])

    reports = []
    sweep(make, run_for=0.5, check=reports.append)
    assert len(reports) > 50
    assert all(report.clean and report.duration == 0 for report in reports)
