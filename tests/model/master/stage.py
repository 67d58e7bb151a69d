"""Runs a real master over scripted workers, makes the calls, and keeps the records."""

import signal
from contextlib import ExitStack, asynccontextmanager
from dataclasses import dataclass, field
from types import SimpleNamespace
from unittest.mock import patch

import trio

from trio_lifecycle._workers._master import _child, _master, _shared, _worker_set
from trio_lifecycle._workers._master._release import Release
from trio_lifecycle._workers._master._settings import Settings

from .cases import STALL_TIMEOUT, START_TIMEOUT, Script
from .workers import Worker

LOOK_EVERY = 0.5
FIRST_LOOK = 0.37  # nothing else happens at these times, so nothing is caught half done
LAST_LOOK = 200
NO_COUNTS = SimpleNamespace(descriptors_for=lambda _: [], clear=lambda _: None, close=lambda: None)


@dataclass
class Attempt:
    """A command, and how things stood when it was given and when it had its outcome."""

    verb: str
    workers: int
    releases_before: int
    alive_before: list
    result: dict | None = None
    release: int = 0
    alive: list = field(default_factory=list)
    was_stopping: bool = False


class Master(_master.Master):
    """It notes each command, those that a signal gives too."""

    async def reload(self):
        return await self.stage.note("reload", super().reload())

    async def scale(self, workers):
        return await self.stage.note("scale", super().scale(workers), workers)


class Stage:
    def __init__(self, case):
        self.case = case
        self.workers, self.attempts, self.outcomes, self.looks = [], [], [], []
        self.releases = 0
        self.bound, self.bindings, self.closed_under = set(), [], []
        self.stop_signals, self.is_stopping, self.is_over = 0, False, False
        self.at_rest = self.status = None
        self.was_stopped_by_a_call = True
        self._calls_left = len(case.calls)

    @property
    def alive(self):
        return [worker for worker in self.workers if worker.status is None]

    async def main(self):
        case = self.case
        settings = Settings([], case.workers, START_TIMEOUT, STALL_TIMEOUT, case.probation)
        with ExitStack() as stack:
            stack.enter_context(patch.object(_child, "launch", self.launch))
            stack.enter_context(patch.object(_master, "pin", self.pin))
            stack.enter_context(patch.object(_shared, "obtain", self.obtain))
            stack.enter_context(patch.object(_worker_set, "Counts", lambda _: NO_COUNTS))
            stack.enter_context(patch.object(_master.logger, "disabled", True))
            stack.enter_context(patch("random.random", lambda: 0))  # a backoff's jitter
            self.master = Master(settings, "")
            self.master.stage = self
            async with trio.open_nursery() as self.nursery:
                self.status = await self.master.run(self.watch)
                self.is_over, self.left_alive = True, self.alive

    # In place of the operating system

    def pin(self, program, directory):
        self.releases += 1
        return Release([], "", {}, str(self.releases))

    @asynccontextmanager
    async def launch(self, release, number, logs_json):
        await trio.lowlevel.checkpoint()
        script = (*self.case.scripts[len(self.workers) :], Script())[0]
        self.workers.append(worker := Worker(self, script, int(release.folder), number))
        self.nursery.start_soon(worker.live)
        yield worker

    async def obtain(self, address, held, asker):
        def close():
            self.bound.remove(port)
            self.closed_under += [worker for worker in self.alive if port in worker.ports]

        port = address.port
        assert port not in self.bound
        self.bound.add(port)
        self.bindings.append(port)
        return [SimpleNamespace(socket=SimpleNamespace(fileno=int), close=close)]

    # The operator

    async def watch(self):
        for call in self.case.calls:
            self.nursery.start_soon(self.attempt, call)
        await trio.sleep(FIRST_LOOK)
        while trio.current_time() < LAST_LOOK and not self.is_stopping:
            await trio.testing.wait_all_tasks_blocked()
            alive = self.alive
            if not self.is_stopping:
                self.looks.append([(each, each.is_serving, each.could_serve) for each in alive])
            is_calm = not self._calls_left and all(each.result for each in self.attempts)
            if is_calm and alive and all(each.is_settled and each.is_serving for each in alive):
                status = (await self.master.status())["status"]
                if all(each["pid"] for each in status["workers"]):
                    self.at_rest = alive
                    break
            await trio.sleep(LOOK_EVERY)
        if not self.is_stopping:
            self.was_stopped_by_a_call = False
            self.send(signal.SIGTERM)

    def send(self, number):
        self.is_stopping |= number != signal.SIGHUP
        self.stop_signals += number != signal.SIGHUP
        self.master.heed_signal(number)

    async def attempt(self, call):
        await trio.sleep_until(call.time)
        for _ in range(call.steps):
            await trio.lowlevel.checkpoint()
        if self.master.app.report is not None:
            pass
        elif call.verb == "pause":
            trio.lowlevel.current_clock().jump(2 * STALL_TIMEOUT)
        elif call.verb.startswith("SIG"):
            self.send(signal.Signals[call.verb])
        elif call.verb in ("reload", "scale"):
            result = await self.master.obey(call.verb, None, call.workers)
            assert any(each.result is result for each in self.attempts), result
        else:
            self.is_stopping |= call.verb == "stop"
            await self.note(call.verb, self.master.obey(call.verb, "service"))
        self._calls_left -= 1

    async def note(self, verb, command, workers=0):
        self.attempts.append(attempt := Attempt(verb, workers, self.releases, self.alive))
        attempt.result = await command
        attempt.release, attempt.alive = self.releases, self.alive
        attempt.was_stopping = self.master.app.token.cancelled
        self.outcomes.append(attempt)
        return attempt.result
