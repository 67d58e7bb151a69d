"""`current_service()`, and each member of what it returns."""

import signal
from functools import partial

import pytest
import trio

import trio_lifecycle as tl
from trio_lifecycle.testing import fake

from ..helpers import explored, logged, steady
from ..losses.places import ends, everywhere, said
from .change.parts import calls, now, numbered, outcome, subtree


def probe(at_launch=None, at_turn=None, **options):
    """A service that keeps the context of each run, and what two functions make of it."""

    async def run(stop_token):
        context = tl.current_service()
        service.contexts.append(context)
        if at_launch is not None:
            service.seen.append(at_launch(context))
        await stop_token.wait()
        if at_turn is not None:
            service.seen.append(at_turn(context))

    service = Probe(run, name="probe", **options)
    service.contexts, service.seen = [], []
    return service


class Probe(tl.Service):
    pass


@everywhere
@explored(2)
async def test_it_lasts_through_restarts_and_its_memory_through_reloads_too(place):
    def count(context):
        context.memory["runs"] = context.memory.get("runs", 0) + 1
        return context.memory["runs"], context.restart_was_requested

    db = fake("db")
    service = probe(count, reloadable=True, after=[db])
    prefix, services = place(db, service)
    async with tl.lifecycle(*services) as app:
        await trio.sleep(1)
        await app.restart(service)
        await app.reload()
        first, second, third = service.contexts
        had_ended = third.has_ended
    assert first is second is not third
    assert service.seen == [(1, False), (2, True), (3, False)]
    assert (third.name, repr(third)) == (f"{prefix}probe", f"<ServiceContext '{prefix}probe'>")
    assert (had_ended, third.has_ended, third.in_service) == (False, True, False)


@explored(2)
async def test_the_memory_outlasts_a_restart_of_the_host():
    service = probe(lambda context: context.memory.setdefault("since", now()))
    async with tl.lifecycle(host := subtree(service)) as app:
        await trio.sleep(1)
        await app.restart(host)
    assert service.seen == [0, 0]


@explored(2)
async def test_tasks_and_the_callback_of_a_service_share_it():
    seen = []

    async def note():
        seen.append(tl.current_service())

    async def run():
        await note()
        async with trio.open_nursery() as nursery:
            nursery.start_soon(note)
        await trio.sleep_forever()

    async with tl.lifecycle(tl.Service(run, stop=note, graceful=False)):
        await trio.sleep(1)
    assert seen == [seen[0]] * 3


async def test_there_is_none_outside_a_service():
    def refused():
        with pytest.raises(RuntimeError, match="call it in the async function that you give to"):
            tl.current_service()
        return True

    job = tl.job(partial(trio.to_thread.run_sync, refused))
    async with tl.lifecycle(job, checks=[tl.Check(refused)]) as app:
        refused()
        health = await app.health()
    assert health.results["refused"].status is tl.CheckStatus.OK


@everywhere
@explored(2)
async def test_shutting_down_is_true_before_its_turn(place):
    service = probe()
    async with tl.lifecycle(*place(service)[1]) as app:
        await trio.sleep(1)
        seen = [service.contexts[0].shutting_down]
        app.stop()
        seen.append(service.contexts[0].shutting_down)
        await app.token.wait()
        seen.append(service.contexts[0].shutting_down)
    assert seen == [False, True, True]


@everywhere
@pytest.mark.parametrize("is_hosted", [False, True])
@explored(2)
async def test_only_one_run_is_in_service_in_a_reload(place, is_hosted):
    def roles(context):
        return context.in_service, context.is_candidate

    service = probe(roles, roles, reloadable=not is_hosted)
    first = subtree(service, name="site", reloadable=True) if is_hosted else service
    async with tl.lifecycle(*place(first, numbered("slow", start=2, reloadable=True))[1]) as app:
        await trio.sleep(10)
        began = now()
        async with calls() as call:
            call(app.reload)
            await trio.sleep(1)
            old, new = service.contexts
            during = roles(old), roles(new)
            await new.until_in_service()
            waited = now() - began
    assert during == ((True, False), (False, True))
    assert waited == 2
    assert service.seen == [(True, False), (False, True), (False, False), (True, False)]


@explored(2)
async def test_waiting_to_be_in_service_heeds_cancellation():
    async def run():
        with trio.move_on_after(0) as scope:
            await tl.current_service().until_in_service()
        return scope.cancelled_caught

    async with tl.lifecycle(job := tl.job(run)) as app:
        pass
    assert app.value(job)


@explored(2)
async def test_a_member_that_is_being_removed_is_out_of_service():
    service, group = probe(at_turn=lambda c: (c.in_service, c.will_run_again)), tl.group()
    async with tl.lifecycle(group) as app:
        await app.value(group).add(service)
        await app.value(group).remove("probe")
    assert service.seen == [(False, False)]


@everywhere
@explored(2)
async def test_will_run_again(place):
    service = probe(at_turn=lambda context: context.will_run_again)
    host = subtree(service, name="site")
    async with tl.lifecycle(*place(host)[1]) as app:
        await trio.sleep(1)
        await app.restart(service)
        await app.restart(host)
    assert service.seen == [True, True, False]


@everywhere
@pytest.mark.parametrize(("own", "expected"), [(3, 3), (100, 20)])
@explored(2)
async def test_stop_timeout(place, own, expected):
    service = probe(lambda context: context.stop_timeout, stop_timeout=own)
    async with tl.lifecycle(*place(service)[1], shutdown_timeout=20):
        await trio.sleep(1)
    assert service.seen == [expected]


class TestOnEnd:
    @everywhere
    @pytest.mark.parametrize(
        ("cleanup", "loss"),
        [
            (lambda _: None, None),
            (lambda _: "3 items were left", "3 items were left"),
            (lambda _: 1 / 0, "its clean-up failed: ZeroDivisionError"),
        ],
    )
    @explored(2)
    async def test_what_it_says_is_lost(self, place, cleanup, loss):
        prefix, services = place(probe(lambda context: context.on_end(cleanup)))
        report = await ends(tl.lifecycle(*services), after=1)
        assert report.cut_short == ((f"{prefix}probe",) if loss else ())
        assert loss is None or loss in said(report)

    @everywhere
    @explored(2)
    async def test_it_is_called_once_when_there_will_be_no_further_run(self, place):
        called, service = [], probe()
        host = subtree(service, name="site")
        async with tl.lifecycle(*place(host)[1]) as app:
            await trio.sleep(1)
            service.contexts[-1].on_end(called.append)
            await app.restart(service)
            after_own_restart = list(called)
            await app.restart(host)
            service.contexts[-1].on_end(called.append)
        assert (after_own_restart, called) == ([], [True, False])

    @explored(2)
    async def test_one_that_could_never_be_called_is_refused(self):
        service = probe()
        await ends(tl.lifecycle(service), after=1)
        with pytest.raises(RuntimeError, match=r"call on_end\(\) while it is running"):
            service.contexts[0].on_end(print)


class TestFail:
    @everywhere
    @explored(2)
    async def test_it_goes_by_the_policy_and_stops_after_its_holders(self, place):
        service, error = probe(at_turn=lambda _: now(), restart=steady()), OSError("gone")
        prefix, services = place(service, fake("holder", needs={"it": service}, stop_time=2))
        async with tl.lifecycle(*services) as app:
            errors = app.errors(deep=True)
            await trio.sleep(1)
            service.contexts[0].fail(error)
            await trio.sleep(10)
        assert errors.receive_nowait() == tl.Failure(f"{prefix}probe", error, will_restart=True)
        assert (service.seen[0], len(service.contexts)) == (3, 2)

    @explored(2)
    async def test_without_a_policy_it_is_final(self):
        error = OSError("gone")
        service = probe(lambda context: context.fail(error))
        report = await ends(tl.lifecycle(service))
        assert (report.ending, report.errors) == (tl.Ending.FAILED, (error,))
        with pytest.raises(RuntimeError, match="'probe' is not running, so it cannot fail"):
            service.contexts[0].fail(error)


class TestDegrade:
    @everywhere
    @explored(2)
    async def test_it_shows_in_health_until_it_is_taken_back_or_the_run_ends(self, place):
        service, seen = probe(), []
        prefix, services = place(service)
        async with tl.lifecycle(*services) as app:
            await trio.sleep(1)
            for why in "no replica", None, "again":
                service.contexts[0].degrade(why)
                seen.append((await app.health()).results[f"{prefix}probe"])
            await app.restart(service)
            seen.append((await app.health()).results[f"{prefix}probe"])
        assert [each.status.value for each in seen] == ["degraded", "ok", "degraded", "ok"]
        assert "no replica" in seen[0].detail

    @pytest.mark.parametrize("is_failing", [False, True])
    @explored(2)
    async def test_time_that_is_failing_resets_no_limit(self, is_failing):
        async def run(task_status):
            context = tl.current_service()
            context.degrade("starting")
            task_status.started()
            context.degrade("no replica", is_failing=is_failing)
            await trio.sleep(10)
            raise OSError

        service = tl.Service(run, restart=steady(limit=1, reset_after=5))
        report = await ends(tl.lifecycle(service), after=50)
        assert (report.ending is tl.Ending.FAILED) is is_failing


class TestDelayShutdown:
    @staticmethod
    async def turn_after_sigterm(place, *waits, **options):
        service = probe(lambda c: [c.delay_shutdown(each) for each in waits], lambda _: now())
        services = place(service)[1]
        async with tl.lifecycle(*services, signals=True, shutdown_timeout=8, **options) as app:
            await trio.sleep(1)
            signal.raise_signal(signal.SIGTERM)
            await app.wait()
        assert app.report.clean
        return service.seen[-1] - 1

    @everywhere
    @pytest.mark.parametrize(
        ("seconds", "options", "expected"), [(2, {}, 2), (99, {}, 3), (2, {"drain_delay": 1}, 1)]
    )
    async def test_how_long_it_lasts(self, place, seconds, options, expected, autojump_clock):
        began = []

        async def wait():
            began.append(now())
            await trio.sleep(seconds)

        assert await self.turn_after_sigterm(place, wait, wait, **options) == expected
        assert len(began) == (0 if options else 1)

    @everywhere
    async def test_a_wait_that_raises_upsets_no_shutdown(self, place, autojump_clock, caplog):
        async def broken():
            raise OSError("no balancer")

        assert await self.turn_after_sigterm(place, broken, partial(trio.sleep, 2)) == 2
        (record,) = logged(caplog, "delay_error")
        assert isinstance(record.exc_info[1], OSError)


class TestSubtree:
    @everywhere
    @pytest.mark.parametrize("hidden", [False, True])
    @explored(2)
    async def test_it_shows_and_stops_at_the_turn_unless_it_is_hidden(self, place, hidden):
        inner = fake("inner", start_time=2)

        async def host(stop_token):
            async with tl.current_service().subtree(inner, hidden=hidden) as subtree:
                await (stop_token if hidden else subtree.token).wait()

        prefix, services = place(tl.Service(host, name="box"))
        async with tl.lifecycle(*services) as app:
            await trio.sleep(1)
            while_starting = await app.readiness()
            await trio.sleep(2)
            names = (await app.health()).results
        assert while_starting.healthy
        assert (f"{prefix}box/inner" in names) is not hidden
        assert (inner.times("returned"), app.report.clean) == ([3], True)

    @everywhere
    @explored(2)
    async def test_what_abort_cuts_short_is_in_its_own_report_alone(self, place):
        inner, reports = fake("inner", stop_time=5), []

        async def host():
            async with tl.current_service().subtree(inner) as subtree:
                subtree.abort("the lease is over")
                reports.append(await subtree.wait())

        report = await ends(tl.lifecycle(*place(tl.job(host, name="box"))[1]), after=1)
        assert report.clean
        assert reports[0].cut_short == ("inner",)
        assert inner.times("cancelled") == [0]


class TestAbort:
    @everywhere
    @pytest.mark.parametrize("is_stopping", [False, True])
    @explored(2)
    async def test_it_cancels_all_at_once(self, place, is_stopping):
        worker = fake("worker", stop_time=5)
        async with tl.lifecycle(*place(worker)[1]) as app:
            await trio.sleep(1)
            if is_stopping:
                app.stop("deploy")
            with trio.move_on_after(1):
                await app.wait()
            app.abort("the lease is over")
            await app.wait()
        assert worker.times("cancelled") == [2]
        assert app.report.cause.reason == ("deploy" if is_stopping else "the lease is over")
        assert "the lease is over" in said(app.report)
        assert not app.report.clean

    @explored(2)
    async def test_before_the_start_and_after_the_end(self):
        worker = fake("worker")
        app = tl.lifecycle(worker)
        app.abort("early")
        report = await app.run()
        app.abort("late")
        assert (worker.history, report.cause.reason, app.report) == ([], "early", report)

    async def test_a_thread_is_shown_how(self):
        async with tl.lifecycle(fake("worker")) as app:
            error = await outcome(trio.to_thread.run_sync, app.abort, "now")
        assert "trio.from_thread.run_sync(app.abort" in str(error)
        assert app.report.clean


async def _async(_):
    pass


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda c: c.on_end(_async), "write `def`, and not `async def`"),
        (lambda c: c.on_end("close"), "cleanup must be a function"),
        (lambda c: c.on_end(lambda: None), r"cleanup\(host_is_back\)"),
        (lambda c: c.fail(OSError), r"as in fail\(OSError\("),
        (lambda c: c.fail("gone"), r"as in fail\(OSError\("),
        (lambda c: c.degrade(False), r"degrade\(None\)"),
        (lambda c: c.delay_shutdown(5), "wait must be a function"),
        (lambda c: c.delay_shutdown(trio.sleep(5)), r"functools.partial\(sleep, \.\.\.\)"),
        (lambda c: c.delay_shutdown(trio.sleep), "bind .* with functools.partial"),
        (lambda c: c.subtree([fake("a")]), "unpack it"),
        (lambda c: c.subtree(trio.sleep_forever), r"wrap it in Service\(\)"),
        (lambda c: c.subtree(a := fake("a"), overrides={a: 5}), r"must be a Service\(\.\.\.\)"),
        (lambda c: c.subtree(a := fake("a"), overrides=[a]), r"as in \{db: fake_db\}"),
        (lambda c: tl.ServiceContext(), r"current_service\(\)"),
    ],
)
async def test_a_wrong_call_is_shown_the_right_one(call, message, autojump_clock):
    service = probe()
    async with tl.lifecycle(service):
        with pytest.raises(TypeError, match=message):
            call(service.contexts[0])


@explored(10)
async def test_a_stop_between_a_spawn_and_its_first_step_launches_nothing():
    later = fake("later")

    async def first(task_status):
        task_status.started()  # this spawns the task of the next service
        app.stop()
        await trio.sleep_forever()

    app = tl.lifecycle(tl.Service(first), later)
    await app.run()
    assert later.history == []
