import gc
import logging
import os
import sys

import pytest
import trio

import trio_lifecycle as tl
from trio_lifecycle import Backoff, Restart, ServiceState, Trigger
from trio_lifecycle.testing import fake, sweep

from ..helpers import explored, hang, logged, read_all, run_for, steady

DOUBLING = Backoff(1, jitter=0)


def sick_at(*times, interval=1):
    """An interval check that fails at these times."""
    return tl.Check(lambda: trio.current_time() not in times, name="check", interval=interval)


def test_backoff_grows_to_its_cap_and_cannot_overflow():
    assert [DOUBLING.delay(n) for n in (0, 1, 2, 4, 5, 10**9)] == [1, 2, 4, 16, 30, 30]
    assert Backoff(0, factor=10).delay(10**9) == 0


def test_jitter_only_shortens():
    delays = [Backoff(10, jitter=0.2).delay(0) for _ in range(1000)]
    assert 8 <= min(delays) < 8.5 < 9.5 < max(delays) <= 10


@explored()
async def test_instant_failures_reach_the_limit():
    launches = []

    async def broken():
        launches.append(trio.current_time())
        raise ValueError(len(launches))

    a = fake("a")
    app = tl.lifecycle(a, tl.Service(broken, restart=Restart(limit=3, backoff=DOUBLING)))
    failures = app.errors()
    with pytest.RaisesGroup(pytest.RaisesExc(ValueError, match="^4")):
        await app.run()
    assert (launches, a.times("returned")) == ([0, 1, 3, 7], [7])
    assert [failure.will_restart for failure in read_all(failures)] == [True, True, True, False]
    assert app.report.services["broken"].restarts == 3
    assert app.report.cut_short == ()


@explored()
async def test_a_service_that_recovers_leaves_a_clean_report():
    called = []
    a = fake("a", fail_after=1, failures=2, restart=steady(), stop=called.append)
    app = tl.lifecycle(a)
    events = app.events()
    report = await run_for(10, app)
    assert (report.clean, report.errors, len(called)) == (True, (), 1)
    assert isinstance(report.services["a"].last_error, RuntimeError)
    changes = [(e.time, e.state.value, bool(e.error)) for e in read_all(events) if e.service]
    assert changes[1:5] == [
        (0, "running", False),
        (1, "restarting", True),
        (2, "starting", False),
        (2, "running", False),
    ]


@pytest.mark.parametrize(("lives", "launches"), [(5, [0, 6, 12, 18]), (4, [0, 5, 11])])
@explored(3)
async def test_being_up_for_reset_after_resets_count_and_backoff(lives, launches):
    restart = Restart(limit=2, backoff=DOUBLING, reset_after=5)
    a = fake("a", fail_after=lives, restart=restart, critical=False)
    await run_for(20, tl.lifecycle(a))
    assert a.times("launched") == launches


@explored(3)
async def test_time_spent_starting_does_not_reset():
    a = fake("a", start_time=10, fail_after=11, restart=steady(limit=1, reset_after=5))
    with pytest.RaisesGroup(RuntimeError):
        await run_for(100, tl.lifecycle(a))
    assert a.times("launched") == [0, 12]


@pytest.mark.parametrize(
    ("error", "launches"),
    [
        (ConnectionResetError(), 2),
        (ValueError(), 1),
        (ExceptionGroup("", [ExceptionGroup("", [OSError(), KeyError()])]), 2),
        (ExceptionGroup("", [OSError(), ValueError()]), 1),
    ],
)
@explored(1)
async def test_on_picks_errors_inside_groups(error, launches):
    restart = steady(limit=1, on=(OSError, KeyError))
    a = fake("a", fail_after=1, error=error, restart=restart, critical=False)
    await run_for(10, tl.lifecycle(a))
    assert len(a.times("launched")) == launches


@explored()
async def test_a_failure_in_a_shutdown_is_final():
    a = fake("a", fail_after=2, restart=steady(0))
    with pytest.RaisesGroup(RuntimeError):
        await run_for(1, tl.lifecycle(a, drain_delay=5))
    assert a.times("launched") == [0]


@explored()
async def test_a_start_timeout_is_retried_once_the_old_run_is_gone():
    a = fake("a", start_time=9, start_timeout=1, hang_time=3, restart=steady(limit=1))
    with pytest.RaisesGroup(TimeoutError):
        await tl.lifecycle(a).run()
    assert a.times("launched") == [0, 5]


@explored()
async def test_two_errors_of_one_run_count_once():
    launches = []

    async def messy(task_status):
        launches.append(trio.current_time())
        try:
            await trio.sleep_forever()
        finally:
            raise OSError

    service = tl.Service(messy, start_timeout=1, restart=steady(limit=2))
    with pytest.RaisesGroup(TimeoutError, OSError):
        await tl.lifecycle(service).run()
    assert launches == [0, 2, 4]


@explored()
async def test_startup_waits_for_a_service_that_went_down_meanwhile():
    a = fake("a", fail_after=1, failures=1, restart=steady(5))
    c = fake("c")
    async with tl.lifecycle(a, fake("b", start_time=2), c):
        pass
    assert c.times("launched") == [6]


@explored(50)
async def test_a_run_that_gets_ready_as_it_is_cancelled_has_no_value_closed_twice():
    closed = []

    async def serve(task_status):
        born = trio.current_time()
        await trio.sleep(1)
        task_status.started(born)
        await trio.sleep(1)
        raise OSError

    service = tl.Service(serve, restart=steady(), stop=closed.append, graceful=False)
    await run_for(3.5, tl.lifecycle(service, drain_delay=0.5))
    assert closed in ([0], [3], [0, 3])


@explored(50)
async def test_a_launch_just_ahead_of_its_backoff_alarm_does_not_time_out():
    # `a` is back at the very moment at which `b`'s backoff ends.
    a = fake("a", start_time=1, fail_after=3, failures=1, restart=steady())
    b = fake("b", start_time=0.5, fail_after=1, failures=1, restart=steady(3))
    await run_for(10, tl.lifecycle(a, b))
    assert b.times("launched") == [1, 5]


class TestHolders:
    @explored()
    async def test_a_diamond_is_stopped_and_started_in_order_with_new_values(self):
        got = []

        async def source(task_status):
            task_status.started(trio.current_time())
            await trio.sleep(10 if trio.current_time() == 0 else 1000)
            raise OSError

        async def derive(x):
            return ("derived", x)

        async def top(a, b, stop_token):
            got.append((trio.current_time(), a, b))
            await stop_token.wait()
            got.append(stop_token.cause.trigger)
            await trio.sleep(1)

        db = tl.Service(source, restart=steady())
        left = fake("left", value="left", needs={"x": db}, start_time=1, stop_time=2, after=())
        right = tl.job(derive, needs={"x": db}, after=())
        bystander = fake("bystander", after=[db])
        both = tl.Service(top, needs={"a": left, "b": right})
        report = await run_for(20, tl.lifecycle(db, left, right, bystander, both))
        assert got == [
            (1, "left", ("derived", 0)),
            Trigger.RESTART,
            (14, "left", ("derived", 13)),
            Trigger.STOP,
        ]
        assert left.history[2:5] == [(11, "asked"), (13, "returned"), (13, "launched")]
        assert bystander.times("launched") == [0]
        assert report.clean
        assert [s.restarts for s in report.services.values()] == [1, 1, 1, 0, 1]

    @explored()
    async def test_holders_keep_their_stack_order_around_a_bystander(self):
        db = fake("db", fail_after=5, failures=1, restart=steady())
        one, two = (fake(n, needs={"db": db}, start_time=1, stop_time=1) for n in ("one", "two"))
        await run_for(20, tl.lifecycle(db, one, fake("bystander"), two))
        assert (two.times("asked")[0], one.times("asked")[0]) == (5, 6)
        assert [s.times("launched")[1] for s in (db, one, two)] == [7, 7, 8]

    @explored()
    async def test_a_holder_that_is_still_starting_is_cancelled(self):
        db = fake("db", fail_after=1, failures=1, restart=steady())
        user = fake("user", needs={"db": db}, start_time=5)
        async with tl.lifecycle(db, user):
            pass
        assert user.history[:4] == [
            (0, "launched"),
            (1, "cancelled"),
            (1, "unwound"),
            (2, "launched"),
        ]

    @explored()
    async def test_a_holder_that_gets_ready_after_its_value_is_gone_is_not_up(self):
        db = fake("db", fail_after=1, failures=1, restart=steady())
        # Its first attempt fails, so `slow` starts, and later keeps it waiting for its turn.
        options = {"fail_after": 0, "failures": 1, "restart": steady(0.5), "critical": False}
        middle = fake("middle", needs={"db": db}, start_time=2, **options)
        slow = fake("slow", needs={"db": db}, stop_time=3)
        late = fake("late", needs={"m": middle})
        async with tl.lifecycle(db, middle, slow, late):
            pass
        assert (middle.times("ready"), late.times("launched")) == ([2.5, 6], [6])

    @explored()
    async def test_a_main_that_has_returned_is_not_run_again(self):
        runs = []

        async def once(db):
            runs.append(trio.current_time())

        db = fake("db", fail_after=1, failures=1, restart=steady())
        first = tl.Service(once, needs={"db": db}, main=True)
        await run_for(5, tl.lifecycle(db, first, fake("other", main=True)))
        assert runs == [0]

    @explored()
    async def test_a_holder_that_raises_goes_by_its_own_policy(self):
        db = fake("db", fail_after=1, failures=1, restart=steady())
        user = fake("user", needs={"db": db}, stop_time=5, fail_after=2)
        with pytest.RaisesGroup(pytest.RaisesExc(RuntimeError, match="user failed")):
            await tl.lifecycle(db, user).run()

    @explored()
    async def test_a_main_that_returns_although_it_was_recalled_is_done(self):
        called = []
        db = fake("db", fail_after=1, failures=1, restart=steady())
        batch = tl.job(lambda db: hang(2), needs={"db": db}, main=True, stop=called.append)
        report = await tl.lifecycle(db, batch).run()
        assert (trio.current_time(), report.clean, called) == (2, True, [None])

    @explored()
    async def test_a_job_that_outlasts_its_turn_is_run_again_all_the_same(self):
        async def build(db):
            await hang(20 if trio.current_time() == 0 else 0)
            return trio.current_time()

        db = fake("db", fail_after=1, failures=1, restart=steady())
        job = tl.job(build, needs={"db": db})
        async with tl.lifecycle(db, job) as app:
            pass
        assert app.report.services["build"].restarts == 1

    @explored()
    async def test_a_non_critical_holder_holds_up_no_restart(self):
        async def metrics(db, task_status):
            if trio.current_time() == 0:
                task_status.started()
            await trio.sleep_forever()

        db = fake("db", fail_after=1, failures=1, restart=steady())
        api = fake("api", needs={"db": db})
        optional = tl.Service(metrics, needs={"db": db}, critical=False)
        await run_for(10, tl.lifecycle(db, optional, api))
        assert api.times("launched") == [0, 2]

    @explored(1)
    async def test_a_ladder_of_waiting_holders_takes_linear_time(self):
        services = [fake("root", start_time=1, fail_after=0, restart=steady(9), critical=False)]
        for i in range(200):
            needs = dict(zip("ab", services[-2:], strict=False))
            services.append(fake(str(i), needs=needs, critical=False, after=()))
        assert (await run_for(1, tl.lifecycle(*services))).clean


class TestPlannedRestarts:
    @explored()
    async def test_bad_results_in_a_row_restart_it_as_its_turn_would(self):
        called = []
        a = fake(
            "a",
            stop_time=1,
            stop=lambda: called.append(trio.current_time()),
            checks=[sick_at(1, 3, 4)],
            restart=steady(2, unhealthy_after=2, on=()),
        )
        user = fake("user", needs={"a": a}, stop_time=1)
        app = tl.lifecycle(a, user)
        failures = app.errors()
        report = await run_for(20, app)
        assert a.history[2:5] == [(5, "asked"), (6, "returned"), (8, "launched")]
        assert (user.times("asked"), called) == ([4, 20], [5, 21])
        (failure,) = read_all(failures)
        assert failure.will_restart
        assert "check 'check' failed 2 in a row" in str(failure.error)
        assert report.clean

    @explored(3)
    async def test_being_unhealthy_for_longer_than_reset_after_still_reaches_the_limit(self):
        check = tl.Check(lambda: False, interval=10)
        a = fake("a", checks=[check], restart=steady(limit=2, reset_after=5, unhealthy_after=3))
        with pytest.RaisesGroup(pytest.RaisesExc(RuntimeError, match="unhealthy")):
            await run_for(1000, tl.lifecycle(a))
        assert a.times("launched") == [0, 21, 42]
        assert a.times("returned") == [20, 41, 62]

    @explored(3)
    async def test_a_healthy_spell_before_the_bad_results_resets(self):
        restart = steady(limit=1, reset_after=5, unhealthy_after=1)
        a = fake("a", checks=[sick_at(10, 20, 23), tl.Check(list, interval=2)], restart=restart)
        with pytest.RaisesGroup(RuntimeError):
            await run_for(100, tl.lifecycle(a))
        assert a.times("launched") == [0, 11, 21]

    @explored()
    async def test_a_non_critical_service_at_its_limit_is_stopped_alone(self):
        restart = steady(limit=0, unhealthy_after=1)
        a = fake("a", checks=[sick_at(2)], restart=restart, critical=False)
        report = await run_for(10, tl.lifecycle(a))
        assert (a.times("returned"), report.services["a"].state) == ([2], ServiceState.FAILED)

    @explored()
    async def test_an_unhealthy_job_runs_again(self):
        closed = []

        async def connect():
            return trio.current_time()

        restart = steady(unhealthy_after=1)
        job = tl.job(connect, checks=[sick_at(2)], restart=restart, stop=closed.append)
        await run_for(10, tl.lifecycle(job))
        assert closed == [0, 3]

    @explored()
    async def test_it_is_bounded_and_never_overlaps_the_old_run(self, caplog):
        restart = steady(unhealthy_after=1)
        a = fake("a", stop_time=99, hang_time=20, checks=[sick_at(1)], restart=restart)
        report = await run_for(50, tl.lifecycle(a, shutdown_timeout=10))
        assert a.history[2:6] == [
            (1, "asked"),
            (10, "cancelled"),
            (30, "unwound"),
            (31, "launched"),
        ]
        assert "cannot restart until it has ended" in logged(caplog, "cut_short")[1].message
        assert "a" in report.cut_short

    @explored()
    async def test_a_shutdown_adopts_the_stop_in_progress(self):
        causes, called = [], []

        async def serve(stop_token):
            await stop_token.wait()
            await trio.sleep(3)
            causes.append(stop_token.cause.trigger)

        restart = steady(0, unhealthy_after=1)
        a = tl.Service(serve, checks=[sick_at(1)], restart=restart, stop=called.append)
        first = fake("first")
        report = await run_for(2, tl.lifecycle(first, a))
        assert (causes, called, first.times("asked")) == ([Trigger.RESTART], [None], [4])
        assert (report.services["serve"].restarts, report.cut_short) == (0, ("serve",))

    @explored()
    async def test_an_adopted_stop_leaves_the_others_their_share(self):
        restart = steady(unhealthy_after=1)
        stack = [fake(str(i), stop_time=0.05) for i in range(5)]
        a = fake("a", stop_time=99, hang_time=99, checks=[sick_at(1)], restart=restart)
        report = await run_for(1.1, tl.lifecycle(*stack, a, shutdown_timeout=10))
        assert report.cut_short == report.abandoned == ("a",)

    @explored()
    async def test_a_callback_that_raises_goes_by_the_policy(self):
        results = iter([0, 1])
        restart = steady(unhealthy_after=1)
        a = fake("a", checks=[sick_at(1)], restart=restart, stop=lambda: 1 / next(results))
        app = tl.lifecycle(a)
        failures = app.errors()
        assert (await run_for(5, app)).clean
        assert [type(f.error) for f in read_all(failures)] == [RuntimeError, ZeroDivisionError]


def test_a_shutdown_at_any_step_of_a_restart_stays_within_its_budget():
    def make():
        db = fake("db", checks=[sick_at(1.5)], stop_time=1, restart=steady(unhealthy_after=1))
        user = fake("user", needs={"db": db}, start_time=0.5, stop_time=9, stop=list)
        flaky = fake("flaky", needs={"u": user}, fail_after=0.25, failures=1, restart=steady(0.1))
        return tl.lifecycle(db, user, flaky, shutdown_timeout=2)

    durations = []
    sweep(make, run_for=8, check=lambda report: durations.append(report.duration))
    assert len(durations) > 80
    assert max(durations) <= 2


@explored()
async def test_a_non_critical_service_that_is_down_at_the_end_is_no_loss():
    a = fake("a", fail_after=1, restart=steady(10), critical=False)
    b = tl.Service(lambda: hang(0), restart=steady(10), critical=False)
    assert (await run_for(5, tl.lifecycle(a, b))).clean


RESTARTS = int(os.environ.get("RESTARTS", 3000))


@pytest.mark.timeout(60 + RESTARTS / 100)
async def test_restarts_leave_memory_flat(autojump_clock, caplog):
    """`nox -s soak` does the same with a million."""
    caplog.set_level(logging.CRITICAL, "trio_lifecycle")

    async def flaky(task_status):
        task_status.started()
        raise OSError

    a = tl.Service(flaky, restart=steady(), start_timeout=1e9, checks=[sick_at(interval=1e9)])
    app = tl.lifecycle(a)
    app.events(), app.errors()
    sizes = []
    async with app:
        for seconds in 1000, RESTARTS - 1000:  # the first, for the channels to fill up
            await trio.sleep(seconds)
            gc.collect()
            sizes.append(sys.getallocatedblocks())
    assert app.report.services["flaky"].restarts >= RESTARTS - 1
    print(f"{RESTARTS:,} restarts: {sizes[1] - sizes[0]:+} blocks of memory")
    assert sizes[1] - sizes[0] < 500
