"""Runs a program, makes its calls, and records what everyone saw. It judges nothing."""

import signal
from collections import defaultdict

import trio

import trio_lifecycle as tl

from ..stage import Moment
from .actors import a_world, build
from .cases import GROUP
from .records import NEVER, Attempt, Line, Unit

LAST_CALL = 10_000  # every script is finite, so by then all has come to rest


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
        self.raised = self.rest = None
        self.probes, self.signals = [], []  # signals are (number, moment)
        self.first_handlers = {n: signal.getsignal(n) for n in (signal.SIGHUP, signal.SIGTERM)}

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
        if self.step in self.agenda:
            for action in self.agenda.pop(self.step):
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
        world = unit.world
        service = world.group.members.get(unit.part.name) if unit.is_member else unit.service
        return service and world.value(service)

    async def main(self):
        case = self.case
        self.top = a_world(self, case.parts, drain_delay=case.drain_delay, signals=case.has_signals)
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
            self.members_at_rest = {world: world.members() for world in worlds}
            self.values_at_rest = {u: self.on_offer(u) for u in self.units if u.world in worlds}
            self.states_at_rest = [world.app.statistics().services for world in worlds]
            self.top.app.stop()

    def shut_down(self):
        if self.case.stop_by == "cancel":
            self.outer.cancel()
        elif self.case.stop_by == "stop":
            self.own_tasks.add(trio.lowlevel.spawn_system_task(self.call_stop))
        elif self.send(signal.SIGTERM) and self.case.second_signal is not None:
            self.own_tasks.add(trio.lowlevel.spawn_system_task(self.signal_again))

    async def call_stop(self):
        self.top.app.stop()

    async def signal_again(self):
        await trio.sleep(self.case.second_signal)
        self.send(signal.SIGTERM)

    def send(self, number):
        """Raise a signal in this process, but only while the lifecycle handles it."""
        is_handled = signal.getsignal(number) is not self.first_handlers[number]
        if is_handled := is_handled and self.top.app.state is not tl.State.STOPPED:
            self.signals.append((number, self.now()))
            signal.raise_signal(number)
        return is_handled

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
        attempt = Attempt(call, caller, self.world_for(call), self.now())
        self.attempts.append(attempt)
        try:
            with trio.CancelScope() as scope:
                if call.cancel_after is not None:
                    self.agenda[self.step + call.cancel_after].append(scope.cancel)
                attempt.result = await self.make(call, attempt.world)
        except Exception as error:
            attempt.outcome, attempt.error = "raised", error
        except trio.Cancelled:
            attempt.outcome = "stopped"
            raise
        else:
            attempt.outcome = "cancelled" if scope.cancelled_caught else "returned"
            attempt.members = attempt.world.members()
            if call.verb == "readiness":
                ours = (u for u in self.units if u.world is attempt.world and not u.is_member)
                attempt.missing = [u for u in ours if u.part.critical and not self.on_offer(u)]
        finally:
            attempt.ended = self.now()

    def world_for(self, call):
        """Return the latest lifecycle under that host."""
        worlds = [world for world in self.worlds if world.path == call.host]
        # The log could not tell the reloads of two such apart.
        rivals = {each.world for each in self.attempts if each.call.verb == "reload"}
        if call.verb == "reload" and any(w in rivals and w.stopped is NEVER for w in worlds[:-1]):
            return None
        return worlds[-1] if worlds else None

    async def make(self, call, world):
        if world is None:
            raise tl.Unavailable("that host has no lifecycle to call")
        app = world.app
        if call.verb == "hangup":
            if not self.send(signal.SIGHUP):
                raise tl.Unavailable("nobody handles it")
            return None
        if call.verb == "readiness":
            return await app.readiness()
        if call.verb == "reload":
            return await app.reload(timeout=call.timeout)
        if call.verb == "restart":
            return await app.restart(call.target)
        if world.group is None and GROUP in world.services:
            world.group = app.value(world.services[GROUP])
        if world.group is None or (call.verb == "add" and not call.members):
            raise tl.Unavailable("the shrinker has taken what this call needs")

        def a_member(name, part):
            unit = Unit(part, world.path_of(f"{GROUP}/{name}"), world, is_member=True)
            return build(unit, world.before_group)

        if call.verb == "remove":
            return await world.group.remove(call.target)
        if call.verb == "add":
            return await world.group.add(a_member(call.members[0].name, call.members[0]))
        return await world.group.sync({part.name: part for part in call.members}, a_member)
