"""The guarantees of docs/shutdown.md that are about changes, by number and name."""

import pytest
import trio

import trio_lifecycle as tl
from trio_lifecycle import CheckStatus
from trio_lifecycle.testing import explore

from ...helpers import all_tasks, explored, logged, read_all, steady
from .parts import calls, handle, now, numbered, outcome, reader, states, subtree, use_for


class Program:
    """A program in which each change has several steps, all of which take time."""

    def __init__(self, *, bad=()):
        self.all = []
        self.db = self.service("db", reloadable=True)
        self.api = self.service("api", reloadable=True, needs={"db": self.db}, bad=bad)
        self.g = tl.group()
        self.app = tl.lifecycle(self.db, self.g, self.api)

    def service(self, name, **options):
        self.all.append(numbered(name, start=1 / 4, stop_time=1 / 4, **options))
        return self.all[-1]

    def make(self, name, settings):
        return self.service(name, needs={"db": self.db}, reloadable=settings > 1)

    async def fill(self):
        self.group = self.app.value(self.g)
        await self.group.sync({"a": 1, "b": 2}, self.make)

    def picture(self):
        return states(self.app), [(each.name, each.open) for each in self.all]

    def assert_closed_in_order(self):
        assert not any(each.open for each in self.all)
        for holder in self.all[1:]:
            for run, ended in holder.times("ended").items():
                assert ended <= self.db.times("asked")[holder.given[run - 1]["db"]]


CHANGES = {
    "restart": lambda p: p.app.restart(p.db),
    "reload": lambda p: p.app.reload(),
    "add": lambda p: p.group.add(p.make("c", 1)),
    "remove": lambda p: p.group.remove("a"),
    "sync": lambda p: p.group.sync({"a": 0, "b": 3, "c": 1}, p.make),
}
each_change = pytest.mark.parametrize("change", CHANGES.values(), ids=CHANGES)


class Test13ChangesAreWhole:
    @each_change
    @explored(3)
    async def test_a_cancelled_caller_leaves_none_half_done(self, change):
        pictures = []
        for patience in 100, 1 / 8, 3 / 8:
            program = Program()
            async with program.app:
                await program.fill()
                with trio.move_on_after(patience):
                    await change(program)
                await trio.sleep(10)
                pictures.append(program.picture())
        assert pictures[0] == pictures[1] == pictures[2]

    @each_change
    @explored(1)
    async def test_a_caller_that_is_cancelled_already_changes_nothing(self, change):
        program = Program()
        async with program.app as app:
            await program.fill()
            before = states(app), app.value(program.db)
            with trio.move_on_after(0) as scope:
                await change(program)
            await trio.sleep(10)
            after = states(app), app.value(program.db)
        assert scope.cancelled_caught and before == after

    @explored(5)
    async def test_an_error_that_has_lost_its_caller_is_logged(self, caplog):
        async with tl.lifecycle(g := tl.group()) as app:
            with trio.move_on_after(1):
                await app.value(g).add(numbered("a", start=2, bad={1}))
            await trio.sleep(5)
        assert "a 1" in caplog.text

    @explored(10)
    async def test_one_services_changes_are_in_sequence(self):
        a = numbered("a", start=1, stop_time=1)
        async with tl.lifecycle(a) as app, calls() as call:
            restarts = [call(app.restart, a, after=after) for after in (0, 0.5, 1.5)]
        assert [each.time for each in restarts] == [3, 5, 7]
        assert a.times("launched") == {1: 0, 2: 2, 3: 4, 4: 6}

    @pytest.mark.parametrize("nested", [False, True])
    @pytest.mark.parametrize("change", ["itself", "provider", "reload", "remove", "sync", "group"])
    @explored(3)
    async def test_no_deadlock_with_a_caller_that_is_being_stopped(self, change, nested):
        results = []

        async def route():
            changes = {
                "itself": (app.restart, "group/admin"),
                "provider": (app.restart, db),
                "reload": (app.reload,),
                "remove": (app.value(g).remove, "admin"),
                "sync": (app.value(g).sync, {}, numbered),
                "group": (app.restart, g),
            }
            results.append(await outcome(*changes[change]))

        async def server(stop_token, **needs):
            await trio.sleep(1)
            if not results:
                async with trio.open_nursery() as nursery:
                    nursery.start_soon(route)
            await stop_token.wait()

        db, g = numbered("db", reloadable=True), tl.group()
        options = {"name": "admin", "needs": {"db": db}}
        admin = subtree(tl.Service(server), **options) if nested else tl.Service(server, **options)
        async with tl.lifecycle(db, g) as app:
            await app.value(g).add(admin)
            await trio.sleep(1.5)
            seen = list(results), app.statistics().services.get("group/admin")
        assert [type(each) for each in seen[0]] == [tl.Report if change == "remove" else type(None)]
        assert seen[1] is None if change in ("remove", "sync") else seen[1].restarts == 1
        assert app.report.clean

    @pytest.mark.parametrize("change", ["restart", "reload"])
    @explored(5)
    async def test_no_deadlock_with_a_caller_in_a_use_block(self, change):
        db = numbered("db", reloadable=True)
        async with tl.lifecycle(db, it := handle(db)) as app:
            with app.value(it).use():
                await (app.restart(db) if change == "restart" else app.reload())
                await trio.sleep(1)
            await trio.sleep(1)
        assert db.times("asked") == {1: 1, 2: 2} and app.report.clean

    @explored(5)
    async def test_no_deadlock_with_a_starting_caller_that_the_target_waits_for(self):
        async def early():
            await tl.current_controller().restart("later")

        async with tl.lifecycle(tl.job(early), later := numbered("later")):
            pass
        assert later.times("ready") == {1: 0}

    @explored(5)
    async def test_no_deadlock_with_a_new_run_that_asks_for_a_reload(self):
        runs = []

        async def read():
            runs.append(now())
            if len(runs) == 2:
                await outcome(app.reload)

        async with tl.lifecycle(tl.job(read, reloadable=True)) as app:
            await app.reload()
            await trio.sleep(1)
        assert runs == [0, 0, 0]

    @explored(5)
    async def test_no_deadlock_with_a_member_that_adds_its_own_successor(self):
        async def old(stop_token):
            await trio.sleep(1)
            await app.value(g).remove("a")
            await app.value(g).add(new)

        new = numbered("a")
        async with tl.lifecycle(g := tl.group()) as app:
            await app.value(g).add(tl.Service(old, name="a"))
            await trio.sleep(20)
        assert new.times("ready") == {1: 1}


class StopAt(trio.abc.Instrument):
    """Triggers the shutdown after so many scheduler steps."""

    def __init__(self, app, steps):
        self.app, self.steps = app, steps

    @trio.lowlevel.disable_ki_protection  # or stop() would put its work off to a later step
    def after_task_step(self, task):
        self.steps -= 1
        if self.steps == 0:
            self.app.stop()


class Test14RefusedAloud:
    @each_change
    @explored(2)
    async def test_a_shutdown_refuses_every_change(self, change):
        program = Program()
        async with program.app as app:
            await program.fill()
            app.stop()
            during = await outcome(change, program)
        after = await outcome(change, program)
        assert type(during) is type(after) is tl.Unavailable
        assert max(len(each.given) for each in program.all) == 1 and app.report.clean

    @explored(1)
    async def test_so_does_a_lifecycle_that_has_not_started(self):
        app = tl.lifecycle(a := numbered("a", reloadable=True))
        errors = await outcome(app.restart, a), await outcome(app.reload)
        assert [type(error) for error in errors] == [tl.Unavailable] * 2

    @explored(3)
    async def test_so_does_the_shutdown_of_an_outer_lifecycle(self):
        host = subtree(g := tl.group())
        async with tl.lifecycle(host, drain_delay=2) as app:
            group = app.value(host).value(g)
            app.stop()
            error = await outcome(group.add, numbered("a"))
        assert isinstance(error, tl.Unavailable)

    @each_change
    @explored(3)
    async def test_a_change_that_is_overtaken_says_so(self, change):
        program = Program()
        async with calls() as call, program.app as app:
            await program.fill()
            overtaken = call(change, program)
            await trio.sleep(1 / 8)
            app.stop()
        assert isinstance(overtaken.result, tl.Unavailable)

    @pytest.mark.parametrize("options", [{"stop_time": 50}, {"stuck": {1}, "stop_timeout": 0.5}])
    @explored(3)
    async def test_the_losses_of_an_overtaken_removal_are_in_the_lifecycles_report(self, options):
        async with calls() as call, tl.lifecycle(g := tl.group()) as app:
            await app.value(g).add(numbered("a", **options))
            call(app.value(g).remove, "a")
            await trio.sleep(1)
        assert "group/a" in app.report.cut_short

    @explored(3)
    async def test_so_are_the_errors_that_an_overtaken_removal_has_had_already(self):
        async def member():
            with trio.CancelScope(shield=True):
                await trio.sleep(3)

        async with calls() as call, tl.lifecycle(g := tl.group()) as app:
            await app.value(g).add(tl.Service(member, stop=lambda: 1 / 0))
            call(app.value(g).remove, "member")
            await trio.sleep(1)
        assert [type(error) for error in app.report.errors] == [ZeroDivisionError]

    @pytest.mark.parametrize("name", [*CHANGES, "bad reload"])
    def test_a_shutdown_may_come_at_any_step(self, name):
        steps, reached = 0, True

        async def once():
            nonlocal reached
            program = Program(bad={2} if name == "bad reload" else ())
            tasks, stopper = all_tasks(), StopAt(program.app, steps)

            async def change():
                trio.lowlevel.add_instrument(stopper)
                try:
                    await CHANGES[name.split()[-1]](program)
                finally:
                    trio.lowlevel.remove_instrument(stopper)
                    program.app.stop()

            async with calls() as call, program.app as app:
                await program.fill()
                changing = call(change)
                await app.wait()
            reached = stopper.steps <= 0
            assert isinstance(changing.result, None | tl.Unavailable | OSError), steps
            assert app.report.errors == app.report.abandoned == (), steps
            # Only a critical service that was down for its restart may count as a loss.
            assert name == "restart" or app.report.clean, steps
            program.assert_closed_in_order()
            await trio.testing.wait_all_tasks_blocked()
            assert all_tasks() <= tasks, steps

        while reached:
            steps += 1
            explore(once, schedules=1, seed=steps)
        assert steps > 3


class Test15MembersFailAlone:
    @explored(5)
    async def test_each_has_its_own_count_and_none_is_critical(self):
        policy = steady(limit=2)
        bad = numbered("bad", dies=dict.fromkeys([1, 2, 3], 1), restart=policy, critical=True)
        good = numbered("good", dies={1: 8}, restart=policy)
        async with tl.lifecycle(g := tl.group()) as app:
            errors = app.errors()
            await app.value(g).add(bad)
            await app.value(g).add(good)
            await trio.sleep(20)
            seen, ready = states(app), await app.readiness()
            members = list(app.value(g).members)
        assert seen == {"group": "running", "group/bad": "failed", "group/good": "running"}
        assert ready.healthy and ready.results["group/bad"].status is CheckStatus.DEGRADED
        assert members == ["bad", "good"] and app.report.ending is tl.Ending.COMPLETED
        assert [each.service for each in read_all(errors)] == ["group/bad"] * 3 + ["group/good"]

    @pytest.mark.parametrize("nested", [False, True])
    @explored(2)
    async def test_a_failed_check_only_degrades(self, nested):
        a = numbered("a", checks=[tl.Check(lambda: False, name="check", liveness=True)])
        async with tl.lifecycle(g := tl.group()) as app:
            await app.value(g).add(subtree(a) if nested else a)
            answers = [await ask() for ask in (app.readiness, app.liveness, app.health)]
        assert [answer.healthy for answer in answers] == [True] * 3

    @pytest.mark.parametrize("cure", ["restart", "remove"])
    @explored(3)
    async def test_one_that_gave_up_stays_until_it_is_restarted_or_removed(self, cure):
        async with tl.lifecycle(g := tl.group()) as app:
            await app.value(g).add(numbered("a", dies={1: 1}))
            await trio.sleep(2)
            await (app.restart("group/a") if cure == "restart" else app.value(g).remove("a"))
            state = states(app).get("group/a")
        assert state == ("running" if cure == "restart" else None)

    @explored(3)
    async def test_one_that_hangs_takes_no_time_from_the_others(self):
        db, good = numbered("db"), numbered("good", stop_time=5)
        async with tl.lifecycle(db, g := tl.group()) as app:
            await app.value(g).add(numbered("bad", stuck={1}))
            await app.value(g).add(good)
        assert app.report.abandoned == ("group/bad",) and set(app.report.cut_short) <= {"group/bad"}
        assert good.times("ended") == {1: 5} and db.times("ended")[1] <= 8


class Test16ReloadIsAllOrNothing:
    @pytest.mark.parametrize("nested", [False, True])
    @pytest.mark.parametrize(("fault", "kind"), [("bad", OSError), ("slow", TimeoutError)])
    @explored(3)
    async def test_a_failure_changes_nothing(self, fault, kind, nested, caplog):
        settings = reader("old", "new")
        a, b = (numbered(name, stop_time=1, reloadable=True) for name in "ab")
        c = numbered("c", reloadable=True, restart=steady(), **{fault: {2}})
        holder = numbered("holder", needs={"settings": settings})
        async with tl.lifecycle(settings, holder, a, b, subtree(c) if nested else c) as app:
            error = await outcome(lambda: app.reload(timeout=5))
            seen = app.value(settings), a.open, b.open, c.open
            await trio.sleep(10)
        assert isinstance(error, kind) and seen == ("old", {1}, {1}, {1})
        assert b.times("ended")[2] == a.times("asked")[2]
        assert (len(holder.given), len(c.given)) == (1, 2)
        assert app.report.clean and app.report.errors == ()
        assert {(s.restarts, s.last_error) for s in app.report.services.values()} == {(0, None)}
        assert len(logged(caplog, "reload_failed")) == 1

    @explored(5)
    async def test_a_new_run_that_crashes_before_the_switch_fails_it(self):
        a = numbered("a", dies={2: 1}, reloadable=True)
        async with tl.lifecycle(a, numbered("b", start=2, reloadable=True)) as app:
            error = await outcome(app.reload)
            value = app.value(a)
        assert (error.args, value, app.report.clean) == (("a 2",), 1, True)

    @explored(5)
    async def test_nobody_sees_a_new_value_until_all_switch_in_one_step(self):
        seen = set()

        class Watcher(trio.abc.Instrument):
            def after_task_step(self, task):
                seen.add((app.value(a), live.get(), app.value(b)))

        a, b = (numbered(name, start=1, stop_time=1, reloadable=True) for name in "ab")
        async with tl.lifecycle(a, b, it := handle(a)) as app:
            live = app.value(it)
            trio.lowlevel.add_instrument(watcher := Watcher())
            await app.reload()
            trio.lowlevel.remove_instrument(watcher)
        assert seen == {(1, 1, 1), (2, 2, 2)}


class Test17AValueInUseStaysOpen:
    @pytest.mark.parametrize("change", ["restart", "reload", "provider", "shutdown"])
    @explored(5)
    async def test_a_planned_stop_waits_for_the_block(self, change):
        closed, base = [], numbered("base")
        pool = numbered(
            "pool", reloadable=True, needs={"base": base}, stop=lambda: closed.append(now())
        )
        async with calls() as call, tl.lifecycle(base, pool, it := handle(pool)) as app:
            request = call(use_for, app.value(it), 3)
            await trio.sleep(1)
            if change == "reload":
                await app.reload()
            elif change != "shutdown":
                await app.restart(pool if change == "restart" else base)
                await trio.sleep(1)
        assert (request.result, closed[0], pool.times("asked")[1]) == (1, 3, 3)
        assert app.report.clean

    @explored(5)
    async def test_new_blocks_get_the_new_value_meanwhile(self):
        pool = numbered("pool", reloadable=True)
        async with tl.lifecycle(pool, it := handle(pool)) as app, calls() as call:
            call(use_for, app.value(it), 3)
            reload = call(app.reload, after=1)
            later = call(use_for, app.value(it), 5, after=2)
        assert (later.result, reload.time) == (2, 3)

    @explored(5)
    async def test_a_block_that_outlasts_the_time_is_a_loss_and_the_value_is_still_closed(self):
        closed = []
        pool = numbered("pool", stop=closed.append)
        async with tl.lifecycle(pool, it := handle(pool)) as app, calls() as call:
            call(use_for, app.value(it), 50)
            restart = call(app.restart, pool, after=1)
        assert 6 < restart.time <= 9 and app.report.cut_short == ("pool",)
        assert closed == [1, 2]
