"""`app.reload`, and SIGHUP."""

import gc
import signal
import weakref
from math import inf

import pytest
import trio

import trio_lifecycle as tl
from trio_lifecycle import Trigger
from trio_lifecycle._program._signals import Signals

from ...helpers import explored, logged, steady
from .parts import calls, handle, now, numbered, outcome, reader, states, subtree


def chain(**options):
    """Two reloadable services, of which the second holds the first."""
    a = numbered("a", start=1, stop_time=1, reloadable=True)
    return a, numbered("b", start=1, stop_time=1, reloadable=True, needs={"a": a}, **options)


@explored(10)
async def test_new_runs_start_in_order_and_then_old_ones_stop_in_order(caplog):
    caplog.set_level("INFO")
    a, b = chain()
    async with tl.lifecycle(a, b) as app:
        await app.reload()
        returned = now()
    assert (a.times("launched")[2], b.times("launched")[2]) == (2, 3)
    assert (b.times("asked")[1], a.times("asked")[1], returned) == (4, 5, 6)
    assert b.given == [{"a": 1}, {"a": 2}]
    assert a.triggers == b.triggers == [Trigger.RESTART, Trigger.COMPLETED]
    assert app.report.clean and app.report.services["a"].restarts == 1
    assert len(logged(caplog, "reloading")) == len(logged(caplog, "reloaded")) == 1


@explored(5)
async def test_with_nothing_reloadable_it_does_nothing():
    async with tl.lifecycle(a := numbered("a")) as app:
        await app.reload()
    assert len(a.given) == 1


@explored(5)
async def test_the_start_order_holds_across_a_service_that_is_not_reloadable():
    a, b = numbered("a", start=1, reloadable=True), numbered("b", reloadable=True)
    async with tl.lifecycle(a, numbered("between"), b) as app:
        await app.reload()
    assert b.times("launched") == {1: 1, 2: 2}


@explored(5)
async def test_other_holders_restart_before_the_old_run_stops():
    a = numbered("a", reloadable=True)
    holder = numbered("holder", stop_time=2, start=1, needs={"a": a})
    async with tl.lifecycle(a, holder) as app:
        await app.reload()
        seen = now(), app.value(holder)
    assert (holder.given, a.times("asked")[1], seen) == ([{"a": 1}, {"a": 2}], 3, (4, 2))


@explored(5)
async def test_a_reloadable_service_behind_a_plain_holder_ends_with_its_new_value():
    a = numbered("a", reloadable=True)
    between = numbered("between", needs={"a": a})
    b = numbered("b", reloadable=True, needs={"between": between})
    async with tl.lifecycle(a, between, b) as app:
        await app.reload()
        held = [b.given[run - 1] for run in b.open]
    assert held == [{"between": 2}] and app.report.clean


class Incomparable:
    def __eq__(self, other):
        raise TypeError


@pytest.mark.parametrize(
    ("results", "options", "runs"),
    [
        (([1], [1]), {}, 1),
        (([1], [2]), {}, 2),
        (([1], [1]), {"stop": lambda: None}, 2),
        ((Incomparable(), Incomparable()), {}, 2),
    ],
)
@explored(3)
async def test_holders_of_a_job_restart_only_if_its_result_changed(results, options, runs):
    settings = reader(*results, **options)
    holder = numbered("holder", needs={"settings": settings})
    async with tl.lifecycle(settings, holder) as app:
        await app.reload()
    assert len(holder.given) == runs


@explored(5)
async def test_a_holder_of_an_unchanged_job_still_follows_a_later_change():
    settings = reader(1, 1, 2, 3)
    holder = numbered("holder", needs={"n": settings})
    async with tl.lifecycle(settings, holder) as app:
        await app.reload()
        await app.reload()
        await app.restart(settings)
        await trio.sleep(1)
    assert [given["n"] for given in holder.given] == [1, 2, 3]


@explored(5)
async def test_a_holder_that_fails_goes_by_its_policy_and_is_tried_again():
    settings = reader(1, 2, 3)
    holder = numbered("holder", bad={2}, needs={"n": settings}, critical=False)
    seen = []
    async with tl.lifecycle(settings, holder) as app:
        for _ in range(2):
            error = await outcome(app.reload)
            await trio.sleep(1)
            seen.append((type(error), states(app)["holder"]))
    assert seen == [(RuntimeError, "failed"), (type(None), "running")]


@explored(5)
async def test_the_wait_for_holders_ends_at_the_timeout():
    settings = reader(1, 2)
    holder = numbered("holder", slow={2}, needs={"n": settings}, critical=False)
    async with tl.lifecycle(settings, holder) as app:
        with pytest.raises(TimeoutError, match=r"the switch was made, but .* 'holder' was waiting"):
            await app.reload(timeout=5)
        seen = now(), app.value(settings)
    assert seen == (5, 2)


@pytest.mark.parametrize("critical", [False, True])
@explored(3)
async def test_readiness_stays_true_unless_a_critical_holder_restarts(critical):
    a, b = chain()
    holder = numbered("holder", stop_time=1, needs={"a": a}, critical=critical)
    async with tl.lifecycle(a, b, holder) as app, calls() as call:
        call(app.reload)
        answers = [call(app.readiness, after=n + 0.5) for n in range(5)]
    assert [each.result.healthy for each in answers] == [True, True, not critical, True, True]


@explored(10)
async def test_calls_during_a_reload_share_one_more():
    a = numbered("a", start=2, bad={3}, reloadable=True)
    async with tl.lifecycle(a) as app, calls() as call:
        first, *others = [call(app.reload, after=after) for after in (0, 0.5, 1)]
    assert (first.time, first.result, len(a.given)) == (4, None, 3)
    assert [(each.time, each.result.args) for each in others] == [(6, ("a 3",))] * 2


@explored(5)
async def test_a_new_run_sees_the_new_values_through_its_live():
    seen = []

    async def user(settings):
        seen.append(settings.get())
        await trio.sleep(1)
        return settings

    settings = reader(1, 2, 3)
    job = tl.job(user, needs={"settings": tl.live(settings)}, reloadable=True)
    async with tl.lifecycle(settings, job) as app:
        await app.reload()
        live = app.value(job)
        await app.restart(settings)
        seen.append(live.get())
    assert seen == [1, 2, 3]


@explored(5)
async def test_it_counts_towards_no_limit_and_the_new_run_keeps_the_policy():
    a = numbered("a", dies={3: 1}, reloadable=True, restart=steady(limit=1))
    async with tl.lifecycle(a) as app:
        await app.reload()
        await app.reload()
        await trio.sleep(5)
    assert a.times("ready")[4] == 2 and app.report.services["a"].restarts == 3


@explored(5)
async def test_checks_get_the_new_value():
    seen = []
    checks = [tl.Check(lambda value: seen.append(value), name="check", interval=2)]
    async with tl.lifecycle(numbered("a", reloadable=True, checks=checks)) as app:
        await trio.sleep(1)
        await app.reload()
        await trio.sleep(20)
        health = await app.health()
    assert seen[0] == 1 and set(seen[1:]) == {2} and len(seen) <= 12 and health.healthy


@explored(5)
async def test_it_covers_members_and_subtrees():
    member, inner, plain = (numbered(name, reloadable=name != "plain") for name in NAMES)
    async with tl.lifecycle(g := tl.group(), subtree(inner, plain)) as app:
        await app.value(g).add(member)
        await app.reload()
        seen = [each.open for each in (member, inner, plain)], app.value(member)
        report = await app.value(g).remove("member")
    assert seen == ([{2}, {2}, {1}], 2) and report.clean and app.report.clean


NAMES = "member", "inner", "plain"


@explored(5)
async def test_a_reloadable_host_is_run_anew_as_a_whole():
    inner, plain = numbered("inner", reloadable=True), numbered("plain")
    async with tl.lifecycle(subtree(inner, plain, reloadable=True)) as app:
        await app.reload()
        seen = inner.open, plain.open, (await app.health()).healthy
    assert seen == ({2}, {2}, True) and app.report.clean


@explored(5)
async def test_one_that_gave_up_is_revived():
    a = numbered("a", dies={1: 1}, reloadable=True, critical=False)
    async with tl.lifecycle(a) as app:
        await trio.sleep(2)
        await app.reload()
        value = app.value(a)
    assert value == 2


@explored(5)
async def test_one_that_is_starting_is_restarted_after_the_switch():
    a = numbered("a", start=2, dies={1: 1}, reloadable=True, restart=steady())
    async with tl.lifecycle(a) as app:
        await trio.sleep(3)
        await app.reload()
        value = app.value(a)
    assert value == 3 and a.times("ended")[2] <= a.times("launched")[3]


@explored(5)
async def test_the_errors_and_losses_of_old_runs_are_in_the_report():
    a = numbered("a", reloadable=True, stop=lambda value: 1 / (value - 1))
    b = numbered("b", reloadable=True, stuck={1})
    async with tl.lifecycle(a, b) as app:
        await app.reload()
        returned = now()
        await trio.sleep(200)
    assert [type(error) for error in app.report.errors] == [ZeroDivisionError]
    assert returned <= 8 and app.report.cut_short == ("b",)
    assert app.report.ending is tl.Ending.COMPLETED


@explored(5)
async def test_system_exit_from_a_new_run_only_fails_the_reload():
    async with tl.lifecycle(reader(1, SystemExit(2))) as app:
        error = await outcome(app.reload)
    assert isinstance(error, RuntimeError) and app.report.clean


@pytest.mark.parametrize("event", ["restart", "crash", "provider", "remove", "add"])
@pytest.mark.parametrize("delay", [0.5, 1.5, 2.5])
@explored(2)
async def test_whatever_happens_meanwhile_one_run_is_left_with_current_values(event, delay):
    db = numbered("db")
    dies = {1: 2 + delay} if event == "crash" else None
    options = {"start": 1, "stop_time": 1, "reloadable": True, "restart": steady()}
    a = numbered("a", dies=dies, needs={"db": db}, **options)
    b, c = (numbered(name, needs={"a": a}, **options) for name in "bc")
    async with tl.lifecycle(db, a, g := tl.group()) as app:
        group = app.value(g)
        await group.add(b)
        await trio.sleep(1)
        events = {
            "restart": (app.restart, a),
            "crash": (trio.sleep, 0),
            "provider": (app.restart, db),
            "remove": (group.remove, "b"),
            "add": (group.add, c),
        }
        async with calls() as call:
            call(app.reload)
            other = call(*events[event], after=delay)
        await trio.sleep(20)
        held = [each.given[run - 1] for each in (a, b, c) for run in each.open]
        expected = [{"db": app.value(db)}] + [{"a": app.value(a)}] * len(group.members)
    assert held == expected and not isinstance(other.result, Exception)
    assert app.report.clean and not (a.open or b.open or c.open)


@explored(5)
async def test_an_adapter_can_watch_reloads():
    seen = []

    async def watcher():
        def note(fact):
            if isinstance(fact.state, tl.ReloadState):
                seen.append((fact.state is tl.ReloadState.RELOADING, fact.error))

        with tl.current_controller().watch(note):
            await trio.sleep(1)
        await trio.sleep_forever()

    error = ValueError()
    async with tl.lifecycle(reader(1, 2, error, 3), tl.Service(watcher)) as app:
        await app.reload()
        await outcome(app.reload)
        await trio.sleep(2)
        await app.reload()
    assert seen == [(True, None), (False, None), (True, None), (False, error)]


@pytest.mark.skipif(not hasattr(signal, "SIGHUP"), reason="there is no SIGHUP")
class TestSighup:
    @pytest.fixture(autouse=True)
    def default_handler(self):
        previous = signal.signal(signal.SIGHUP, signal.SIG_DFL)
        yield
        signal.signal(signal.SIGHUP, previous)

    async def hang_up(self):
        # The default handler would end the test run.
        assert signal.getsignal(signal.SIGHUP) is not signal.SIG_DFL
        signal.raise_signal(signal.SIGHUP)
        await trio.sleep(1)

    @pytest.mark.parametrize("before", [signal.SIG_DFL, signal.SIG_IGN])
    @explored(2)
    async def test_it_reloads_and_a_bad_file_does_not_end_the_program(self, before, caplog):
        signal.signal(signal.SIGHUP, before)
        settings, seen = reader(1, 2, ValueError("broken"), 3), []
        async with tl.lifecycle(settings, it := handle(settings), signals=True) as app:
            for _ in range(3):
                await self.hang_up()
                seen.append(app.value(it).get())
        assert seen == [2, 2, 3] and app.report.clean
        assert len(logged(caplog, "reload_failed")) == 1
        assert signal.getsignal(signal.SIGHUP) is before

    @explored(2)
    async def test_it_reloads_a_service_of_a_subtree(self):
        a = numbered("a", reloadable=True)
        async with tl.lifecycle(subtree(a), signals=True):
            await self.hang_up()
        assert len(a.given) == 2

    @explored(2)
    async def test_it_does_not_turn_into_a_stop_when_the_last_reloadable_member_leaves(self):
        async with tl.lifecycle(g := tl.group(), signals=True) as app:
            await app.value(g).add(numbered("a", reloadable=True))
            await app.value(g).remove("a")
            await self.hang_up()
        assert app.report.cause.trigger is Trigger.COMPLETED

    @explored(2)
    async def test_it_leaves_a_shutdown_alone(self):
        a = numbered("a", stop_time=3, reloadable=True)
        async with tl.lifecycle(a, signals=True) as app:
            app.stop()
            await self.hang_up()
            await self.hang_up()
        assert len(a.given) == 1 and app.report.clean

    @explored(2)
    async def test_one_during_the_start_is_not_lost(self):
        settings = reader(1, 2)
        async with tl.lifecycle(settings, tl.job(self.hang_up), signals=True) as app:
            await trio.sleep(1)
        assert app.value(settings) == 2

    @explored(2)
    async def test_the_programs_own_handler_is_left_alone(self):
        seen = []
        signal.signal(signal.SIGHUP, lambda *_: seen.append("mine"))
        async with tl.lifecycle(settings := reader(1, 2), signals=True) as app:
            await self.hang_up()
        assert (seen, app.value(settings)) == (["mine"], 1)


@explored(5)
async def test_an_old_run_may_ask_for_another_reload_as_it_is_waited_for():
    returned = []

    async def server(stop_token):
        await stop_token.wait()
        if not returned:
            returned.append(None)
            await app.reload()
            returned.append(now())

    async with tl.lifecycle(tl.Service(server, reloadable=True)) as app:
        await app.reload()
        await trio.sleep(20)
    assert returned == [None, 0] and app.report.services["server"].restarts == 2
    assert app.report.clean


@explored(5)
async def test_a_shutdown_does_not_hide_the_error_of_a_failed_reload():
    a = numbered("a", stop_time=2, reloadable=True)
    async with calls() as call, tl.lifecycle(a, reader(1, KeyError())) as app:
        reload = call(app.reload)
        await trio.sleep(1)
    assert isinstance(reload.result, KeyError)


@explored(5)
async def test_the_timeout_covers_the_wait_for_an_earlier_change():
    a = numbered("a", slow={2}, reloadable=True, critical=False)
    async with calls() as call, tl.lifecycle(a) as app:
        call(app.restart, a)
        await trio.sleep(1)
        error = await outcome(lambda: app.reload(timeout=2))
    assert isinstance(error, TimeoutError) and "'a'" in str(error)


@explored(5)
async def test_one_in_its_backoff_gets_the_new_values_when_it_is_back():
    settings = reader(1, 2)
    a = numbered("a", dies={1: 1}, needs={"n": settings}, reloadable=True, restart=steady(5))
    async with tl.lifecycle(settings, a) as app:
        await trio.sleep(2)
        await app.reload()
        await trio.sleep(10)
    assert a.given == [{"n": 1}, {"n": 2}]


@explored(5)
async def test_it_does_not_wait_for_what_a_failed_critical_holder_keeps_down():
    settings = reader(1, 2)
    a = numbered("a", bad={2}, needs={"n": settings}, restart=steady(5))
    b = numbered("b", needs={"n": settings})
    async with tl.lifecycle(settings, a, b) as app:
        with pytest.raises(RuntimeError, match="the switch was made, but 'a' did not come back"):
            await app.reload()
        returned = now()
        await trio.sleep(10)
    assert returned == 0 and b.given[-1] == {"n": 2}


@explored(5)
async def test_a_holder_may_be_removed_as_it_comes_back():
    settings = reader(1, 2)
    async with tl.lifecycle(settings, g := tl.group()) as app, calls() as call:
        await app.value(g).add(numbered("a", slow={2}, needs={"n": settings}))
        reload = call(app.reload)
        call(app.value(g).remove, "a", after=1)
    assert (reload.result, reload.time) == (None, 1)


@explored(3)
async def test_a_keyboard_interrupt_in_a_new_run_stops_the_program():
    with pytest.raises(KeyboardInterrupt):
        async with tl.lifecycle(reader(1, KeyboardInterrupt())) as app:
            await outcome(app.reload)


@explored(5)
async def test_a_new_run_can_wait_for_the_switch():
    seen = []

    async def server():
        inside = tl.current_service()
        before = inside.is_candidate, inside.in_service
        await inside.until_in_service()
        seen.append((before, now(), inside.is_candidate, inside.in_service))
        await trio.sleep_forever()

    later = numbered("later", start=1, bad={2}, reloadable=True)
    async with tl.lifecycle(tl.Service(server, reloadable=True), later) as app:
        await outcome(app.reload)
        await app.reload()
        await trio.sleep(1)
    assert seen == [((False, True), 0, False, True), ((True, False), 3, False, True)]


@explored(5)
async def test_a_holder_that_is_stopped_again_meanwhile_is_waited_for():
    a = numbered("a", stop_time=2, reloadable=True)
    holder = numbered("holder", stop_time=2, needs={"a": a})
    async with tl.lifecycle(a, holder) as app, calls() as call:
        reload = call(app.reload)
        call(app.restart, holder, after=3)
    assert (reload.result, reload.time) == (None, 5)


@explored(5)
async def test_a_holder_whose_other_provider_is_down_is_not_waited_for():
    db = numbered("db", dies={1: 1}, restart=steady(10), critical=False)
    settings = reader(1, 2)
    holder = numbered("holder", stop_time=2, needs={"db": db, "n": settings})
    async with tl.lifecycle(db, settings, holder) as app:
        await app.reload()
        returned = now()
        await trio.sleep(20)
    assert returned == 2 and holder.given[-1] == {"db": 2, "n": 2}


async def test_an_old_run_is_forgotten_when_its_stop_had_no_deadline(autojump_clock):
    class Value:
        pass

    seen = []

    async def serve(task_status, stop_token):
        value = Value()
        seen.append(weakref.ref(value))
        task_status.started(value)
        await stop_token.wait()

    async with tl.lifecycle(tl.Service(serve, reloadable=True), shutdown_timeout=inf) as app:
        for _ in range(20):
            await app.reload()
        gc.collect()
        alive = sum(reference() is not None for reference in seen)
    assert alive == 1


async def test_a_stop_signal_that_cuts_into_the_handler_of_sighup_is_not_lost(
    autojump_clock, monkeypatch
):
    monkeypatch.setattr(Signals, "_reload_soon", lambda _: signal.raise_signal(signal.SIGTERM))
    async with tl.lifecycle(numbered("a", reloadable=True), signals=True) as app:
        signal.raise_signal(signal.SIGHUP)
        with trio.move_on_after(10):
            await app.wait()
    assert app.report.cause.trigger is Trigger.SIGNAL
