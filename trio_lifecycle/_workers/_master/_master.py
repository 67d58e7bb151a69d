"""The master of `trio-lifecycle serve`: a lifecycle whose reload is a deploy.

Its one reloadable service is a set of workers, so a reload starts a whole new set beside the old.
That run gets ready only when its set has passed its probation, and the old run stops after that.
"""

import os
import signal
from collections import deque
from collections.abc import Awaitable, Callable
from math import inf

import trio

from ... import Ending, Group, Service, State, StopToken, Unavailable, group, lifecycle
from ..._base._errors import describe, leaves
from ..._base._text import one_line
from ...adapters import systemd
from ...adapters._control import serve_commands
from .._commands import CommandResult, Commands, status_result
from . import _status
from ._child import Child
from ._phases import SERVING, SetCue, SetPhase
from ._probation import Probation
from ._recycling import Recycler
from ._release import pin
from ._settings import Settings, WorkerFailed, count_workers, logger
from ._shared import Shared
from ._worker_set import LOSSES_KEPT, WorkerSet

_SAME_SIGNAL_WITHIN = 0.5
_PROGRESS_EVERY = 3.0
_DEPLOYED = "deployed"
_IS_STOPPING = "the master is stopping"


class Master(Commands):
    def __init__(self, settings: Settings, directory: str) -> None:
        self._settings = settings
        self._directory = directory
        self._count = settings.workers
        self._sets: list[WorkerSet] = []
        #: The set that was in service when the master began to stop.
        self._last: WorkerSet | None = None
        self._probation: Probation | None = None
        self._shared = Shared(self._make_control)
        #: Held by the first start, and by each deploy, change of scale and recycling in its turn.
        self._changing = trio.Semaphore(0)
        self._recycler = Recycler(settings, self._serving, self._changing)
        self._deploys = 0
        self._last_deploy: CommandResult = {}
        #: The latest of what any worker has lost.
        self._losses: deque[str] = deque(maxlen=LOSSES_KEPT)
        self._signalled_at = inf
        controls = group(name="control")
        workers = Service(
            self._run_set, name="workers", needs={"controls": controls}, reloadable=True
        )
        super().__init__(lifecycle(systemd(), controls, workers, shutdown_timeout=inf))

    async def run(self, *chores: Callable[[], Awaitable[None]]) -> int:
        """Run until the workers have stopped, with `chores` beside them. Return the exit status."""
        logger.info("process %d starts %s", os.getpid(), count_workers(self._count))
        # Commands are carried out here, so that no service ever waits for one that waits for it.
        async with trio.open_nursery() as self._errands, trio.open_nursery() as nursery:
            for chore in self._narrate, self._recycler.run, *chores:
                nursery.start_soon(chore)
            try:
                async with trio.open_nursery() as running:
                    await running.start(self.app.run)
                    self._changing.release()
            except* Exception as errors:
                logger.error("cannot start: %s", one_line(_why(errors)))
                self._changing.release()
            nursery.cancel_scope.cancel()
        result = self.stopped()
        if self._last is not None:
            logger.info("has stopped, %s", "clean" if result["ok"] else "NOT CLEAN")
        return 0 if result["ok"] else 1

    # Its services

    def _serving(self) -> WorkerSet | None:
        return next((each for each in self._sets if each.phase in SERVING), None)

    def _children(self) -> list[Child]:
        return [child for each in self._sets for child in each.children]

    async def _run_set(
        self, controls: Group, task_status: trio.TaskStatus[None], stop_token: StopToken
    ) -> None:
        if self.app.token.cancelled:
            return
        self._shared.controls = controls
        release, old = pin(self._settings.program, self._directory), self._serving()
        new = WorkerSet(
            self._settings, release, self._shared, old, self._note_loss, self._recycler.wake
        )
        # Even workers whose start is called off get their time, so only the token is heeded.
        with trio.CancelScope(shield=True):
            async with new.running(self._count):
                self._sets.append(new)
                with stop_token.scope():
                    if await self._bring_into_service(new):
                        task_status.started()
                        await trio.sleep_forever()
                if self.app.token.cancelled:
                    self._end_all_sets()
            self._sets.remove(new)
        if new.culprit is None or self.app.token.cancelled:
            return
        error = WorkerFailed("; ".join([new.culprit.fault, *new.losses]))
        if not (self._settings.watches and self.app.state is State.STARTING):
            raise error
        logger.error("cannot start, and waits for a change: %s", one_line(str(error)))
        task_status.started()
        await stop_token.wait()

    async def _bring_into_service(self, new: WorkerSet) -> bool:
        if not await new.until_running(new.workers.values()):
            return False
        pids = ", ".join(str(child.process.pid) for child in new.children if child.process)
        logger.info("%s in service: %s", count_workers(len(new.workers)), pids)
        if new.old is None:
            new.move(SetCue.PASS)
            return True
        self._probation = Probation(self._settings, new, new.old)
        try:
            await self._probation.run()
        finally:
            self._probation = None
        return new.phase is SetPhase.CURRENT

    def _end_all_sets(self) -> None:
        """This is one step, so that exactly one set is the last, whatever fails from here on."""
        self._last = self._last or self._serving()
        for each in self._sets:
            each.move(SetCue.SHUT_DOWN)

    def _note_loss(self, loss: str) -> None:
        logger.warning("work is lost: %s", one_line(loss))
        self._losses.append(loss)

    def _make_control(self, path: str, name: str) -> Service[None]:
        return serve_commands(path, lambda _: self, {"name": name}, self._errands)

    # Signals and waits

    def heed_signal(self, number: int) -> None:
        name, now = signal.Signals(number).name, trio.current_time()
        if number == signal.SIGHUP:
            self._errands.start_soon(self.reload)
        elif number == signal.SIGUSR1:
            logger.info("has its workers reopen their log files")
            for child in self._children():
                if child.has_called_run:
                    child.link.tell(type="reopen_logs")
        elif self._signalled_at == inf:
            self._signalled_at = now
            logger.info("stops, because of %s", name)
            if number == signal.SIGTERM and not self.app.token.cancelled:
                self._shared.silence_needed = self._shared.traffic.silence_needed(now)
            self.app.stop(name)
        elif now > self._signalled_at + _SAME_SIGNAL_WITHIN:
            logger.warning("a second signal (%s) ends the workers' budgets", name)
            for child in self._children():
                child.hurry()

    async def _narrate(self) -> None:
        while True:
            await trio.sleep(_PROGRESS_EVERY)
            if text := self.progress():
                logger.info("waits: %s", text)

    # The commands of the control socket

    def progress(self) -> str:
        slow = _status.slow_workers(self._sets)
        if self._probation is not None:
            slow.append(self._probation.delay or "the new workers are on probation")
        return "; ".join(slow)

    async def status(self) -> CommandResult:
        workers = await _status.ask_workers(self._sets)
        current = [entry["ready"] for entry in workers if entry["role"] == "current"]
        is_ready = self.app.state is State.RUNNING and bool(current) and all(current)
        return status_result(is_ready, None, workers, list(self._losses))

    async def restart(self, name: str) -> CommandResult:
        """Go through the workers one after another, so that the others go on serving."""
        async with self._changing:  # in a probation, a service that is down would fail the deploy
            serving = self._serving()
        count, refusal = 0, "no worker is running"
        for number, child in sorted(serving.workers.items()) if serving else ():
            answer = {"text": "it is not running"}
            if child.is_running:
                seconds = self._settings.start_timeout + child.time_to_stop
                with trio.move_on_after(seconds) as waiting:
                    answer = await child.command("restart", name=name) or answer
                if waiting.cancelled_caught:
                    answer = {"text": f"{name!r} is not back after {seconds:g}s"}
            if answer.get("ok"):
                count += 1
                continue
            refusal = f"in worker {number}: {answer.get('text')}"
            if not answer.get("is_unknown"):  # a leader's services are in one worker only
                return {"ok": False, "text": refusal}
        if not count:
            return {"ok": False, "text": refusal}
        return {"ok": True, "text": f"{name!r} has restarted in {count_workers(count)}"}

    async def reload(self) -> CommandResult:
        logger.info("a deploy is asked for")
        begun_before = self._deploys
        async with self._changing:
            if self._deploys == begun_before:  # or else one that began later answers for it too
                self._deploys += 1
                self._last_deploy = await self._deploy()
            outcome = self._last_deploy
        if outcome["text"].startswith(_DEPLOYED):  # any loss has had a line of its own
            logger.info("the deploy is done")
        else:
            logger.error("the deploy failed: %s", one_line(outcome["text"]))
        return outcome

    async def _deploy(self) -> CommandResult:
        old = self._serving()
        losses = deque[str]() if old is None else old.losses
        losses.clear()
        text, is_done = f"{_DEPLOYED} to {count_workers(self._count)}", False
        try:
            await self.app.reload(timeout=inf)  # each worker has its own start timeout
            is_done = True
        except Unavailable:
            return {"ok": False, "text": _IS_STOPPING}
        except Exception as error:
            rest = "no worker is running" if old is None else "the old workers go on"
            text = f"{_why(error)}; {rest}"
        return _result(text, [f"old {loss}" for loss in losses], is_done=is_done)

    async def scale(self, workers: int) -> CommandResult:
        async with self._changing:
            serving, before, losses = self._serving(), self._count, []
            if self.app.token.cancelled:
                return {"ok": False, "text": _IS_STOPPING}
            logger.info("scales from %d to %s", before, count_workers(workers))
            try:
                if serving is not None and workers > before:
                    await serving.add(range(before, workers))
                elif serving is not None:
                    losses = await serving.remove(range(workers, before))
            except WorkerFailed as error:
                text = f"{error}; it goes on with {count_workers(before)}"
                return {"ok": False, "text": _IS_STOPPING if self.app.token.cancelled else text}
            self._count = workers
        return _result(f"scaled to {count_workers(workers)}", losses, is_done=True)

    def stopped(self) -> CommandResult:
        report = self.app.report
        children = sorted(self._last.workers.items()) if self._last else []
        texts = [
            f"worker {number}: {child.farewell.get('report', 'it left no report')}"
            for number, child in children
        ]
        texts += [f"lost: {one_line(loss)}" for loss in self._losses]
        has_failed = report is None or report.ending is Ending.FAILED
        ok = not (has_failed or self._losses) and all(child.was_clean for _, child in children)
        return {"ok": ok, "text": "\n".join(texts)}


def _result(text: str, losses: list[str], *, is_done: bool) -> CommandResult:
    text += "".join(f", but {loss}" for loss in losses)
    return {"ok": is_done and not losses, "text": text}


def _why(error: BaseException) -> str:
    first = next(leaves(error))
    return str(first) if isinstance(first, WorkerFailed) else describe(first)
