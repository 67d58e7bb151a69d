"""Services that act out a `Part`, and note what happens to them."""

from contextlib import asynccontextmanager, suppress
from contextvars import ContextVar
from math import inf
from types import SimpleNamespace

import trio

import trio_lifecycle as tl
from trio_lifecycle.adapters import leader

from ..stage import BACKOFF
from .cases import GROUP, Part
from .records import NEVER, Constant, Lease, Probe, Run, Scripted, Span, Unit, run_of
from .worlds import Term, World

LATE = 70  # longer than any reload waits
USES = 3  # for each run, since a case must come to rest
INTERVAL = 6000  # of a cached check, which so runs once or twice before the rest
PROBE_TIMEOUT = 3
LEADER = ContextVar("the run of the leader around this task")


def a_world(stage, parts, host=None, **options):
    world = World(stage, host, host and host.unit.path)
    populate(world, parts, {})
    world.open(
        tl.lifecycle(*world.services.values(), shutdown_timeout=stage.case.timeout, **options)
    )
    return world


def populate(world, parts, outside):
    for part in parts:
        if part.kind == "group":
            world.before_group = dict(world.services)
            world.services[part.name] = tl.group(name=part.name)
        else:
            unit = Unit(part, world.path_of(part.name), world)
            world.services[part.name] = build(unit, outside | world.services)


def build(unit, known):
    """Return its service, which may name those in `known`."""
    part, actor = unit.part, Actor(unit)
    known = {name: service for name, service in known.items() if name != GROUP}
    needs = {name: known[name] for name in part.needs if name in known}
    needs |= {f"live_{name}": tl.live(known[name]) for name in part.lives if name in known}
    restart = tl.Restart(
        limit=part.restart_limit or None,
        backoff=tl.Backoff(BACKOFF, factor=1, jitter=0),
        reset_after=1e6,
        during_shutdown=part.during_shutdown and part.graceful,
        unhealthy_after=1 if part.check == "cached" else None,
    )
    checks = []
    if part.check:
        interval = INTERVAL if part.check == "cached" else None
        name = f"{part.name}?"
        checks.append(tl.Check(actor.probe, name=name, timeout=PROBE_TIMEOUT, interval=interval))
    make, fn = {
        "status": (tl.Service, actor.serve),
        "job": (tl.job, actor.job),
        "constant": (tl.job, actor.job),
        "resource": (tl.resource, actor.resource),
        "subtree": (tl.resource, actor.subtree),
        "leader": (actor.a_leader, needs),
    }[part.kind]
    unit.service = make(
        fn,
        name=part.name,
        needs=needs,
        after=None if part.in_line else [],
        stop=actor.callback if part.callback else None,
        graceful=part.graceful,
        critical=part.critical,
        reloadable=part.reloadable,
        restart=restart if part.restart_limit else None,
        main=part.main,
        checks=checks,
    )
    return unit.service


class Actor:
    def __init__(self, unit):
        self.unit, self.part, self.stage = unit, unit.part, unit.world.stage
        if not unit.world.is_plan:
            self.stage.units.append(unit)

    def unit_now(self):
        """A leader runs the same services in a new lifecycle each time that it gets its lock."""
        plan = self.unit.world
        if not plan.is_plan:
            return self.unit
        app, host = tl.current_controller(), LEADER.get()
        if host.inner is None or host.inner.app is not app:
            host.inner = Term(plan, host, app)
        return host.inner.unit_for(self.unit)

    def fail(self, run):
        error, now = Scripted(self.unit.path), self.stage.now()
        run.failed = min(run.failed, now)
        self.stage.errors.append((error, run, now))
        raise error

    def get_ready(self, run):
        # A run that is cancelled already can get here, but the library no longer counts it.
        if trio.current_effective_deadline() != -inf or not run.token.cancelled:
            run.ready = self.stage.now()
            if self.part.reloadable:
                self.stage.unshown.append(run)

    @asynccontextmanager
    async def a_run(self, token, got):
        """The start, the faults and the stubbornness that all kinds of service share."""
        stage, part, unit = self.stage, self.part, self.unit_now()
        lives = [value for name, value in got.items() if name.startswith("live_")]
        holds = [run_of(value) for name, value in got.items() if not name.startswith("live_")]
        host = part.counts_hosts and unit.world.host
        number = host.unit.runs.index(host) if host else len(unit.runs)
        fault = part.fault if number in part.fault_runs else None
        run = Run(unit, stage.now(), token, holds, stage.on_offer(unit), len(stage.log))
        for book in unit.runs, stage.runs, stage.unasked, *(held.viewers for held in holds):
            book.append(run)
        try:
            for live in lives:
                with suppress(tl.Unavailable):
                    run_of(live.get()).viewers.append(run)
            await stage.call_from(run, "starting")
            if part.start_time or fault == "late":
                await trio.sleep(LATE if fault == "late" else part.start_time)
            if fault == "start":
                self.fail(run)
            # A subtree crashes through its inner services.
            crashes = fault == "crash" and part.kind not in ("subtree", "leader")
            with trio.move_on_after(part.fault_time if crashes else inf) as fuse:
                yield run, lives
            if fuse.cancelled_caught or (fault == "stop" and token.cancelled):
                self.fail(run)
        except trio.Cancelled:
            run.cancelled = stage.now()
            if part.hang_time:
                with trio.CancelScope(shield=True):
                    await trio.sleep(part.hang_time)
            if fault == "stop":
                self.fail(run)
            raise
        finally:
            run.ended = stage.now()

    async def wind_down(self, run):
        await self.stage.call_from(run, "stopping")
        if self.part.stop_time:
            await trio.sleep(self.part.stop_time)

    async def use(self, run, live):
        try:
            with live.use() as value:
                span = Span(self.stage.now())
                run_of(value).uses.append(span)
                run_of(value).viewers.append(run)
                try:
                    await self.stage.call_from(run, "using")
                    await trio.sleep(self.part.use_time)
                finally:
                    span.ended = self.stage.now()
        except tl.Unavailable:
            with trio.move_on_after(1):
                await run.token.wait()

    async def serve(self, *, task_status, stop_token, **got):
        async with self.a_run(stop_token, got) as (run, lives):
            self.get_ready(run)
            task_status.started(run)
            for index in range(USES if lives else 0):
                if not stop_token.cancelled:
                    await self.stage.call_from(run, "running")
                    await self.use(run, lives[index % len(lives)])
            done_at = run.ready.time + self.part.work_time if self.part.main else inf
            while not stop_token.cancelled and trio.current_time() < done_at:
                call = self.stage.next_call(run, "running", inf)
                with trio.move_on_at(min(call.time if call else inf, done_at)):
                    await stop_token.wait()
                await self.stage.call_from(run, "running")
            if stop_token.cancelled:
                await self.wind_down(run)
        self.note_return(run)

    def note_return(self, run):
        if self.part.main and not run.token.cancelled:
            run.finished = self.stage.now()

    async def job(self, *, stop_token, **got):
        async with self.a_run(stop_token, got) as (run, _):
            pass
        self.get_ready(run)
        self.note_return(run)
        return Constant(run) if self.part.kind == "constant" else run

    @asynccontextmanager
    async def resource(self, *, stop_token, **got):
        async with self.a_run(stop_token, got) as (run, _):
            self.get_ready(run)
            try:
                yield run
            except Exception:  # that of a holder, which is no failure of its own
                run.left = self.stage.now()
                await self.wind_down(run)
                raise
            run.left = self.stage.now()
            await self.wind_down(run)

    @asynccontextmanager
    async def subtree(self, *, stop_token, **got):
        async with self.a_run(stop_token, got) as (run, _):
            run.inner = a_world(self.stage, self.part.inner, run)
            given = None
            try:
                async with run.inner.app:
                    self.get_ready(run)
                    try:
                        yield run
                    except Exception as error:
                        given, run.left = error, self.stage.now()
                        raise
                    run.left = self.stage.now()
            except Exception as error:
                if error is not given:
                    run.failed = min(run.failed, run.inner.triggered, self.stage.now())
                raise

    def a_leader(self, providers, **options):
        """Return a real leader, inside a function that notes its runs like any other's."""
        plan, free = World(self.stage, None, self.unit.path, is_plan=True), trio.Lock()
        outside = {name: each for name, each in providers.items() if name in self.part.needs}
        populate(plan, self.part.inner or (Part("x"),), outside)

        async def hold(task_status):
            async with free:
                leases = self.unit.leases
                lasts = (*self.part.losses[len(leases) :], inf)[0]
                leases.append(lease := Lease(self.stage.now()))
                try:
                    task_status.started(lease)
                    await trio.sleep(lasts)
                    lease.lost = self.stage.now()
                    raise Scripted("the lock is lost")
                finally:
                    lease.ended = self.stage.now()

        plan.lock = tl.Service(hold, name="lock")
        real = leader(plan.lock, *plan.services.values(), **options)

        async def lead(*, task_status, stop_token, **got):
            ours = {name: got[name] for name in providers}
            async with self.a_run(stop_token, ours) as (run, _):
                LEADER.set(run)

                def started():
                    self.get_ready(run)
                    task_status.started(run)

                try:
                    await real._spec.fn(SimpleNamespace(started=started), stop_token, **got)
                except Exception:
                    run.failed = min(run.inner.triggered if run.inner else NEVER, self.stage.now())
                    raise
                if not (stop_token.cancelled or self.part.main):  # returning early is a failure
                    run.failed = self.stage.now()
            self.note_return(run)

        return tl.Service(lead, **real.options)

    async def probe(self, value):
        run, stage, part = run_of(value), self.stage, self.part
        is_first = not any(each.run is run for each in stage.probes)
        how = part.probe if is_first and run.unit.runs.index(run) in part.fault_runs else "passes"
        stage.probes.append(probe := Probe(run, stage.on_offer(run.unit) is run, stage.now()))
        try:
            if how == "passes":
                return True
            if part.check == "cached" and part.restart_limit:
                run.sick = probe.began
            with trio.CancelScope(shield=how == "hangs"):
                await trio.sleep(part.fault_time if how == "fails" else 50)
            return False
        finally:
            probe.ended = stage.now()

    async def callback(self, value):
        run, how = run_of(value), self.part.callback
        span = Span(self.stage.now())
        run.callbacks.append(span)
        try:
            if how == "raises":
                self.fail(run)
            with trio.CancelScope(shield=how == "hangs"):
                await trio.sleep({"quick": 0, "slow": 2, "hangs": 50}[how])
        except trio.Cancelled:
            span.cancelled = True
            raise
        finally:
            span.ended = self.stage.now()
