"""Runs a case, and records what its services saw. It judges nothing."""

import inspect
import signal
from contextlib import asynccontextmanager, contextmanager
from dataclasses import dataclass, field
from math import inf
from typing import NamedTuple

import trio

import trio_lifecycle as tl

LAST_CALL = 12  # when a case that no trigger has reached is stopped
MAIN_TIME = 3
BACKOFF = 0.5
SURE = ("job", "main_job", "resource")  # for these, returning early cannot be scripted as a fault


class Moment(NamedTuple):
    step: int
    time: float


@dataclass(eq=False)
class Work:
    """One run of a service, one call of its callback, or one call of a probe."""

    began: Moment
    got: dict = field(default_factory=dict)
    token: tl.StopToken | None = None
    ready: Moment | None = None
    asked: Moment | None = None
    left: Moment | None = None  # when a resource was let close
    cancelled: Moment | None = None
    ended: Moment | None = None
    error: BaseException | None = None
    given: BaseException | None = None  # the error of a holder, with which a resource was left

    @property
    def stopping(self):
        """The first sign that it was being stopped. A callback is part of a stop from the start."""
        if "value" in self.got:
            return self.began
        return self.asked or self.left or self.cancelled or Moment(inf, inf)


class Stage(trio.abc.Instrument):
    def __init__(self, case):
        self.case = case
        self.step = 0
        self.worlds = []
        self.fired = []  # (moment, kind, whether the shutdown had begun)
        self.tasks = set()
        self.raised = self.body_error = self.entered = None
        self.body_finished = False

    def now(self):
        return Moment(self.step, trio.current_time())

    def task_spawned(self, task):
        self.tasks.add(task)

    def task_exited(self, task):
        self.tasks.discard(task)

    @trio.lowlevel.disable_ki_protection
    def after_task_step(self, task):
        self.look()
        for step, kind in self.case.triggers:
            if step == self.step and self.top.app.state is not tl.State.STOPPED:
                self.fire(kind)
        self.step += 1

    def look(self):
        for world in self.worlds:
            world.look()

    def fire(self, kind):
        self.fired.append((self.now(), kind, self.top.app.token.cancelled))
        if kind == "stop":
            # As if by another task, whichever has just taken its step.
            trio.lowlevel.spawn_system_task(self.call_stop)
        elif kind == "cancel":
            self.outer.cancel()
        else:
            signal.raise_signal(signal.SIGUSR1)

    async def call_stop(self):
        self.top.app.stop()

    async def onlooker(self):
        for _ in range(LAST_CALL):
            await trio.sleep(1)
            await self.top.app.health()
        self.fire("stop") if not self.top.app.token.cancelled else None

    async def main(self):
        case = self.case
        self.top = World(self, case.scripts, case.timeout, case.drain_delay, {signal.SIGUSR1})
        self.outer = trio.CancelScope()
        async with trio.open_nursery() as nursery:
            nursery.start_soon(self.onlooker)
            trio.lowlevel.add_instrument(self)
            with self.outer:
                try:
                    await self.block()
                except BaseException as error:
                    self.raised = error
                    if isinstance(error, trio.Cancelled):
                        raise
            self.look()
            self.left_behind = [task for task in self.tasks if "call_stop" not in task.name]
            await self.top.app.wait_unwound()
            self.unwound = self.now()
            nursery.cancel_scope.cancel()
        trio.lowlevel.remove_instrument(self)

    async def block(self):
        case, app = self.case, self.top.app
        if case.body == "run":
            await app.run()
            return
        async with app:
            self.entered = self.now()
            if case.body == "wait":
                await app.wait()
            elif case.body == "sleep":
                await trio.sleep_forever()
            elif case.body == "hang":
                with trio.CancelScope(shield=True):
                    await trio.sleep(case.body_time * 3)
            else:
                await trio.sleep(case.body_time)
            if case.body == "raise":
                self.body_error = KeyError("the body")
                raise self.body_error
            if case.body == "stop":
                app.stop()
                await trio.sleep(1)
            self.body_finished = True


class World:
    """One lifecycle. A subtree makes a new one for each of its runs."""

    def __init__(self, stage, scripts, timeout, drain_delay, signals=False, host=None):
        self.stage, self.scripts, self.host = stage, scripts, host
        self.timeout, self.drain_delay = timeout, drain_delay
        self.runs = {script.name: [] for script in scripts}
        self.callbacks = {script.name: [] for script in scripts}
        self.probes = {script.name: [] for script in scripts}
        self.triggered = self.stopped = self.first_deadline = None
        self.failure_times = []  # in the order of `failures`, whose items carry none
        self.services = []
        for script in scripts:
            self.services.append(self.build(script))
        self.app = tl.lifecycle(
            *self.services, shutdown_timeout=timeout, drain_delay=drain_delay, signals=signals
        )
        self.events, self.failures = self.app.events(), self.app.errors()
        stage.worlds.append(self)

    def look(self):
        # This runs after every step, so it reads the clock only when there is news.
        now = self.stage.now
        if not self.stopped:
            if not self.triggered and self.app.token.cancelled:
                self.triggered, self.first_deadline = now(), self.app.token.deadline
            if self.app.state is tl.State.STOPPED:
                self.stopped = now()
            if unseen := self.failures.statistics().current_buffer_used - len(self.failure_times):
                self.failure_times += [now().time] * unseen
        for runs in self.runs.values():
            if runs and runs[-1].token and not runs[-1].asked and runs[-1].token.cancelled:
                runs[-1].asked = now()

    @contextmanager
    def record(self, book, **facts):
        work = Work(self.stage.now(), **facts)
        book.append(work)
        try:
            yield work
        except trio.Cancelled:
            work.cancelled = work.cancelled or self.stage.now()
            raise
        except BaseException as error:
            work.error = None if error is work.given else error
            raise
        finally:
            work.ended = self.stage.now()

    @asynccontextmanager
    async def a_run(self, script, token, got):
        """The faults and the stubbornness that all kinds of service share."""
        book = self.runs[script.name]
        strikes = script.fault in ("crash", "return", "interrupt") or (
            script.fault == "crash_once" and not book
        )
        with self.record(book, token=token, got=got) as run:
            try:
                with trio.move_on_after(script.fault_time if strikes else inf) as fuse:
                    # A resource must yield unless it raises, so it starts before it is handed over.
                    if script.start_time and script.kind == "resource":
                        await trio.sleep(script.start_time)
                    yield run
            except trio.Cancelled:
                run.cancelled = self.stage.now()
                with trio.CancelScope(shield=True):
                    await trio.sleep(script.hang_time)
                swallows = script.fault == "swallow" and (run.ready or script.kind != "resource")
                if script.fault != "in_cleanup" and not swallows:
                    raise
            if script.fault == "in_cleanup" and (run.cancelled or (token and token.cancelled)):
                raise OSError(script.name)
            if fuse.cancelled_caught and script.fault == "interrupt":
                raise KeyboardInterrupt
            if fuse.cancelled_caught and (script.fault != "return" or script.kind in SURE):
                raise ValueError(script.name)

    def build(self, script):
        now = self.stage.now

        async def start():
            if script.start_time:
                await trio.sleep(script.start_time)

        async def serve(*, task_status=trio.TASK_STATUS_IGNORED, stop_token, **got):
            async with self.a_run(script, stop_token, got) as run:
                await start()
                run.ready = now()
                task_status.started(run)
                with trio.move_on_after(MAIN_TIME if script.is_main else inf):
                    await (stop_token.wait() if stop_token else trio.sleep_forever())
                await trio.sleep(script.stop_time if stop_token and stop_token.cancelled else 0)

        async def plain(*, stop_token, **got):
            await serve(stop_token=stop_token, **got)

        async def job(*, stop_token, **got):
            async with self.a_run(script, stop_token, got) as run:
                await start()
            run.ready = now()
            return run

        @asynccontextmanager
        async def resource(*, stop_token, **got):
            async with self.a_run(script, stop_token, got) as run:
                run.ready = now()
                with noting_what_it_is_given(run):
                    yield run
                run.left = now()
                await trio.sleep(script.stop_time)
                if run.given is not None:
                    raise run.given

        @asynccontextmanager
        async def subtree(*, stop_token, **got):
            with self.record(self.runs[script.name], token=stop_token, got=got) as run:
                async with World(self.stage, script.inner, 6, 0, host=(self, script, run)).app:
                    run.ready = now()
                    with noting_what_it_is_given(run):
                        yield run
                    if run.given is not None:
                        raise run.given

        async def callback(value):
            with self.record(self.callbacks[script.name], got={"value": value}):
                if script.callback == "raises":
                    raise LookupError(script.name)
                with trio.CancelScope(shield=script.callback == "hangs"):
                    await trio.sleep({"quick": 0, "slow": 2, "hangs": 50}[script.callback])

        async def probe():
            with self.record(self.probes[script.name]):
                with trio.CancelScope(shield=script.check == "hangs"):
                    await trio.sleep(15 if script.check == "hangs" else 0.5)
                return script.check != "bad"

        interval = None if script.check == "inline" else 1
        restart = script.restart_limit and tl.Restart(
            limit=script.restart_limit,
            backoff=tl.Backoff(BACKOFF, factor=1, jitter=0),
            reset_after=1000,
            unhealthy_after=2 if script.check and interval else None,
        )
        make, fn = {
            "plain": (tl.Service, plain),
            "job": (tl.job, job),
            "main_job": (tl.job, job),
            "resource": (tl.resource, resource),
            "subtree": (tl.resource, subtree),
        }.get(script.kind, (tl.Service, serve))
        check = tl.Check(probe, name=f"{script.name}-check", timeout=1, interval=interval)
        return make(
            fn if script.token else without_token(fn),
            name=script.name,
            needs={f"s{i}": self.services[i] for i in script.needs},
            after=script.after and [self.services[i] for i in script.after],
            stop=callback if script.callback else None,
            graceful=script.graceful,
            start_timeout=script.start_timeout,
            stop_timeout=script.stop_timeout,
            critical=script.critical,
            main=script.is_main,
            restart=restart,
            checks=[check] if script.check else (),
        )


@contextmanager
def noting_what_it_is_given(run):
    try:
        yield
    except (Exception, KeyboardInterrupt, BaseExceptionGroup) as error:
        run.given = error


def without_token(fn):
    """Hide the `stop_token` parameter, so that the library makes no token."""

    def call(**arguments):
        return fn(stop_token=None, **arguments)

    signature = inspect.signature(fn)
    others = [each for each in signature.parameters.values() if each.name != "stop_token"]
    call.__signature__ = signature.replace(parameters=others)
    return call
