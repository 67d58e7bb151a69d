"""What a subtree and its host owe each other, and how deep they may go."""

from contextlib import asynccontextmanager

import pytest
import trio

import trio_lifecycle as tl

from ..helpers import explored, run_for, steady


def crashes_once(name, at, **options):
    runs = []

    async def run():
        runs.append(trio.current_time())
        if len(runs) == 1:
            await trio.sleep(at)
            raise OSError(name)
        await trio.sleep_forever()

    return tl.Service(run, name=name, **options)


@pytest.mark.parametrize("verdicts", [(False, True), (True, False), (True, False, True)])
@pytest.mark.parametrize("view", ["readiness", "liveness", "health"])
@explored(5)
async def test_subtrees_with_the_same_names_all_count(verdicts, view):
    @asynccontextmanager
    async def host(verdicts=verdicts):
        if not verdicts:
            yield
            return
        check = tl.Check(lambda: verdicts[0], name="ping", liveness=True)
        db = tl.Service(trio.sleep_forever, name="db", checks=[check])
        async with tl.lifecycle(db), host(verdicts[1:]):
            yield

    async with tl.lifecycle(tl.resource(host)) as app:
        answer = await getattr(app, view)()
    assert not answer.healthy
    pings = [result.status for name, result in answer.results.items() if "ping" in name]
    assert [status is tl.CheckStatus.OK for status in pings] == list(verdicts)


@explored(5)
async def test_a_name_that_looks_like_a_path_hides_no_failing_check():
    check = tl.Check(lambda: False, name="ping")
    host = tl.resource(lambda: tl.lifecycle(checks=[check]), name="host")
    async with tl.lifecycle(host, tl.Service(trio.sleep_forever, name="host/ping")) as app:
        answer = await app.readiness()
    assert not answer.healthy


def host_recalled_during_a_backoff(provider_backoff, depth):
    """The worker fails at 1 and is due at 21. Its host is taken down at 2."""
    inner = crashes_once("worker", 1, restart=steady(20))
    for _ in range(depth - 1):
        inner = tl.resource(lambda inner=inner: tl.lifecycle(inner), name="middle")
    db = crashes_once("db", 2, restart=steady(provider_backoff))
    host = tl.resource(lambda db: tl.lifecycle(inner), name="host", needs={"db": db})
    return tl.lifecycle(db, host)


@pytest.mark.parametrize("depth", [1, 2, 3])
@explored()
async def test_a_host_that_recovers_leaves_a_clean_report(depth):
    report = await run_for(86400, host_recalled_during_a_backoff(1, depth))
    assert report.services["host"].restarts == 1
    assert report.cut_short == ()
    assert report.clean


@explored()
async def test_a_host_that_recovers_from_its_subtree_failing_leaves_a_clean_report():
    inner = crashes_once("worker", 1, restart=steady(20)), crashes_once("fatal", 2)
    host = tl.resource(lambda: tl.lifecycle(*inner), name="host", restart=steady())
    report = await run_for(86400, tl.lifecycle(host))
    assert report.services["host"].restarts == 1
    assert report.clean


@explored()
async def test_a_service_that_opens_a_subtree_recovers_as_a_resource_does():
    worker = crashes_once("worker", 1, restart=steady(20))

    async def host(db, stop_token, task_status):
        async with tl.lifecycle(worker):
            task_status.started()
            await stop_token.wait()

    db = crashes_once("db", 2, restart=steady())
    report = await run_for(86400, tl.lifecycle(db, tl.Service(host, needs={"db": db})))
    assert report.services["host"].restarts == 1
    assert report.cut_short == ()


@explored()
async def test_a_host_that_comes_back_without_a_service_owes_nothing_for_it():
    contents = iter([[crashes_once("worker", 1, restart=steady(20))], []])
    host = tl.resource(lambda: tl.lifecycle(tl.group(), *next(contents)), name="host")
    async with tl.lifecycle(host) as app:
        await trio.sleep(2)
        await app.restart(host)
    assert app.report.clean


@explored()
async def test_a_host_that_never_comes_back_names_the_worker():
    report = await run_for(10, host_recalled_during_a_backoff(20, 1))
    assert "host/worker" in report.cut_short
    assert not report.clean


def nested(levels, leaf):
    service = leaf
    for _ in range(levels - 1):
        service = tl.resource(lambda inner=service: tl.lifecycle(inner), name="n")
    return tl.lifecycle(service)


@explored(2)
async def test_a_hundred_levels_work():
    stopped = []

    async def leaf(stop_token):
        await stop_token.wait()
        stopped.append(True)

    async with nested(100, tl.Service(leaf)) as app:
        answer = await app.readiness()
    assert answer.healthy
    assert "n/" * 99 + "leaf" in answer.results
    assert stopped
    assert app.report.clean


@pytest.mark.parametrize("levels", [101, 900])
@explored(1)
async def test_deeper_nesting_is_refused_at_once(levels):
    app = nested(levels, tl.Service(trio.sleep_forever))
    with pytest.raises(ExceptionGroup) as caught:
        async with app:
            pass
    error = caught.value
    while isinstance(error, ExceptionGroup):
        (error,) = error.exceptions
    assert isinstance(error, RuntimeError)
    assert "nested 100 deep at most" in str(error)
    assert trio.current_time() == 0
    assert app.report.abandoned == ()


@explored(5)
async def test_a_lifecycle_in_a_stop_callback_is_no_subtree():
    reports = []

    async def flush():
        async with tl.lifecycle(tl.job(lambda: trio.sleep(1), name="write")) as inner:
            await trio.sleep(1)
        reports.append(inner.report)

    async with tl.lifecycle(tl.Service(trio.sleep_forever, stop=flush, graceful=False)) as app:
        pass
    [report] = reports
    assert report.ending is tl.Ending.COMPLETED and report.clean and app.report.clean
