"""Runs a program, makes its calls, and records what everyone saw. It judges nothing."""

from collections import defaultdict
from contextlib import suppress

import trio

import trio_lifecycle as tl

from ..stage import Moment
from .actors import build
from .cases import GROUP
from .records import NEVER, Attempt, Line, Unit, run_of

LAST_CALL = 10_000  # every script is finite, so by then all has come to rest


class World:
    """One lifecycle. A subtree makes a new one for each of its runs."""

    def __init__(self, stage, parts, drain_delay=0, host=None):
        self.stage, self.host = stage, host
        self.triggered = self.stopped = NEVER
        self.services = {}
        self.before_group = {}
        for part in parts:
            if part.kind == "group":
                self.before_group = dict(self.services)
                self.services[part.name] = tl.group(name=part.name)
            else:
                path = f"{host.unit.path}/{part.name}" if host else part.name
                self.services[part.name] = build(Unit(part, path, self), self.services)
        self.app = tl.lifecycle(
            *self.services.values(), shutdown_timeout=stage.case.timeout, drain_delay=drain_delay
        )
        self.token = self.app.token
        stage.worlds.append(self)
        stage.open_worlds.append(self)

    def value(self, service):
        try:
            return run_of(self.app.value(service))
        except (tl.Unavailable, LookupError):
            return None


class Stage(trio.abc.Instrument):
    def __init__(self, case):
        self.case = case
        self.step = 0
        self.worlds, self.units, self.runs, self.attempts = [], [], [], []
        self.errors, self.log = [], []  # errors are (error, run, moment)
        self.tasks, self.own_tasks = set(), set()
        self.unmade = [call for call in case.calls if call.caller]
        self.agenda = defaultdict(list)
        # Only these are looked at after each step, which is most of what a case costs.
        self.open_worlds, self.unasked, self.unshown = [], [], []
        self.raised = self.group = self.rest = None

    def now(self):
        return Moment(self.step, trio.current_time())

    def note_log(self, record):
        error = record.exc_info[1] if record.exc_info else None
        self.log.append(Line(self.now(), record.service, record.lifecycle_event, error))

    def task_spawned(self, task):
        self.tasks.add(task)

    def task_exited(self, task):
        self.tasks.discard(task)

    def after_task_step(self, task):
        self.look()
        for action in self.agenda.pop(self.step, ()):
            action()
        self.step += 1

    def look(self):
        for world in self.open_worlds[:]:
            if world.token.cancelled:
                if world.triggered is NEVER:
                    world.triggered = self.now()
                if world.app.state is tl.State.STOPPED:
                    world.stopped = self.now()
                    self.open_worlds.remove(world)
        for run in self.unasked[:]:
            if run.token.cancelled:
                run.asked = self.now()
                self.unasked.remove(run)
        for run in self.unshown[:]:
            if self.on_offer(run.unit) is run:
                run.shown = self.now()
                self.unshown.remove(run)
            elif run.callbacks or run.asked is not NEVER:
                self.unshown.remove(run)

    def on_offer(self, unit):
        """Return the run whose value anyone would get under this unit's name."""
        service = self.group.members.get(unit.part.name) if unit.is_member else unit.service
        return service and unit.world.value(service)

    def members(self):
        members = self.group.members if self.group else {}
        return {name: self.top.value(service) for name, service in members.items()}

    async def main(self):
        self.top = World(self, self.case.parts, self.case.drain_delay)
        self.outer = trio.CancelScope()
        async with trio.open_nursery() as callers:
            async with trio.open_nursery() as self.nursery:
                self.nursery.start_soon(self.last_call)
                for call in self.case.calls:
                    if not call.caller:
                        callers.start_soon(self.call_from_outside, call)
                trio.lowlevel.add_instrument(self)
                with self.outer:
                    try:
                        await self.top.app.run()
                    except Exception as error:
                        self.raised = error
                self.look()
                self.left_behind = self.tasks - self.own_tasks
                await self.top.app.wait_unwound()
                self.unwound = self.now()
                self.nursery.cancel_scope.cancel()
            callers.cancel_scope.deadline = 2 * LAST_CALL
        self.left_for_good = self.tasks - self.own_tasks
        trio.lowlevel.remove_instrument(self)

    async def last_call(self):
        await trio.sleep_until(LAST_CALL)
        if not self.top.token.cancelled:
            worlds = [world for world in self.worlds if world.triggered is NEVER]
            self.rest = self.now()
            self.members_at_rest = self.members()
            self.values_at_rest = {u: self.on_offer(u) for u in self.units if u.world in worlds}
            self.states_at_rest = [world.app.statistics().services for world in worlds]
            self.top.app.stop()

    def shut_down(self):
        if self.case.stop_by == "cancel":
            self.outer.cancel()
        else:
            self.own_tasks.add(trio.lowlevel.spawn_system_task(self.call_stop))

    async def call_stop(self):
        self.top.app.stop()

    async def call_from_outside(self, call):
        await trio.sleep_until(call.time)
        await self.attempt(call, None)

    async def call_from(self, run, where):
        """Make the calls that are due from this place in a service. Each is made only once."""
        while call := self.next_call(run, where, trio.current_time()):
            self.unmade.remove(call)
            await self.attempt(call, run)

    def next_call(self, run, where, until):
        for call in self.unmade:
            if (call.caller, call.where) == (run.unit.path, where) and call.time <= until:
                return call
        return None

    async def attempt(self, call, caller):
        for _ in range(call.pause):
            await trio.lowlevel.checkpoint()
        if not self.attempts and self.case.stop_after is not None:
            self.agenda[self.step + self.case.stop_after].append(self.shut_down)
        attempt = Attempt(call, caller, self.now())
        self.attempts.append(attempt)
        try:
            with trio.CancelScope() as scope:
                if call.cancel_after is not None:
                    self.agenda[self.step + call.cancel_after].append(scope.cancel)
                attempt.result = await self.make(call)
        except Exception as error:
            attempt.outcome, attempt.error = "raised", error
        except trio.Cancelled:
            attempt.outcome = "stopped"
            raise
        else:
            attempt.outcome = "cancelled" if scope.cancelled_caught else "returned"
            attempt.members = self.members()
        finally:
            attempt.ended = self.now()

    async def make(self, call):
        app = self.top.app
        if call.verb == "reload":
            return await app.reload(timeout=call.timeout)
        if call.verb == "restart":
            return await app.restart(call.target)
        if self.group is None:
            with suppress(KeyError):
                self.group = app.value(self.top.services[GROUP])
        if self.group is None or (call.verb == "add" and not call.members):
            raise tl.Unavailable("the shrinker has taken what this call needs")
        if call.verb == "remove":
            return await self.group.remove(call.target)
        if call.verb == "add":
            return await self.group.add(self.a_member(call.members[0].name, call.members[0]))
        return await self.group.sync({part.name: part for part in call.members}, self.a_member)

    def a_member(self, name, part):
        unit = Unit(part, f"{GROUP}/{name}", self.top, is_member=True)
        return build(unit, self.top.before_group)
