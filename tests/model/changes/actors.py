"""Services that act out a `Part`, and note what happens to them."""

from contextlib import asynccontextmanager, suppress
from math import inf

import trio

import trio_lifecycle as tl

from ..stage import BACKOFF
from .cases import GROUP
from .records import Constant, Run, Scripted, Span, run_of

LATE = 70  # longer than any reload waits
USES = 3  # for each run, since a case must come to rest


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
    )
    make, fn = {
        "status": (tl.Service, actor.serve),
        "job": (tl.job, actor.job),
        "constant": (tl.job, actor.job),
        "resource": (tl.resource, actor.resource),
        "subtree": (tl.resource, actor.subtree),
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
    )
    actor.stage.units.append(unit)
    return unit.service


class Actor:
    def __init__(self, unit):
        self.unit, self.part, self.stage = unit, unit.part, unit.world.stage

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
        stage, part, unit = self.stage, self.part, self.unit
        lives = [value for name, value in got.items() if name.startswith("live_")]
        holds = [run_of(value) for name, value in got.items() if not name.startswith("live_")]
        fault = part.fault if len(unit.runs) in part.fault_runs else None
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
            crashes = fault == "crash" and part.kind != "subtree"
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
            while not stop_token.cancelled:
                call = self.stage.next_call(run, "running", inf)
                with trio.move_on_at(call.time if call else inf):
                    await stop_token.wait()
                await self.stage.call_from(run, "running")
            await self.wind_down(run)

    async def job(self, *, stop_token, **got):
        async with self.a_run(stop_token, got) as (run, _):
            pass
        self.get_ready(run)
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
            run.inner = type(self.unit.world)(self.stage, self.part.inner, host=run)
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
