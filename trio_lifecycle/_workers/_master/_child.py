"""One worker, as its master sees it, from its launch to its exit."""

import signal
from collections.abc import Callable
from dataclasses import dataclass
from math import inf

import trio

from ..._base._errors import describe
from ..._base._text import one_line
from ..._base._wire import BadMessage, Message
from .._link import Link
from .._worker import STACKS
from ._counts import Counts
from ._patience import Patience
from ._phases import SOUND, WorkerCue, WorkerPhase, next_for_worker
from ._process import TIME_TO_PRINT, WorkerProcess, launch
from ._release import Release
from ._settings import Settings, logger
from ._shared import Shared

# Past its own budget a worker ends itself within a second. This allows for a slow machine too.
_KILL_AFTER_BUDGET = 2.0
# A worker whose loop is blocked may have let the link fill up.
_SEND_WITHIN = 1.0


@dataclass(eq=False)
class Peers:
    """What the workers of one set have in common."""

    settings: Settings
    release: Release
    shared: Shared
    counts: Counts
    #: Called whenever one of them has moved, or wants something.
    on_change: Callable[[], None]
    on_loss: Callable[[str], None]


class Child:
    def __init__(self, peers: Peers, number: int) -> None:
        self._peers = peers
        self._settings = peers.settings
        self.number = number
        self.phase = WorkerPhase.IMPORTING
        self._history = {self.phase}
        self.link = Link()
        self.process: WorkerProcess | None = None
        self.launched_at = trio.current_time()
        self.progress = "it has not called run() yet"
        self.is_in_service = self._was_in_service = False
        #: Why it should be recycled, and no sooner than when.
        self.wear: str | None = None
        self.recycle_at = -inf
        #: Its set has failed, so a failure of its own is only more of the same, and no loss.
        self.is_rejected = False
        #: The last message that it sent, which has its report.
        self.farewell: Message = {}
        self._status: int | None = None
        self._fault: str | None = None
        self._budget = 0.0
        self._is_last = self._is_hurried = self._is_taken_out = False
        self._patience = Patience(peers.settings.beat_every)
        self._until_dismissed = trio.CancelScope()
        self._has_hung_up = trio.Event()

    @property
    def has_called_run(self) -> bool:
        return not self._history.isdisjoint({WorkerPhase.STARTING, WorkerPhase.DISMISSED})

    @property
    def is_running(self) -> bool:
        return self.phase is WorkerPhase.RUNNING

    @property
    def was_running(self) -> bool:
        return WorkerPhase.RUNNING in self._history

    def _move(self, cue: WorkerCue) -> bool:
        before, self.phase = self.phase, next_for_worker(self.phase, cue)
        self._history.add(self.phase)
        return self.phase is not before

    # What its set asks

    def set_in_service(self, value: bool) -> None:
        if value != self.is_in_service:
            self.is_in_service = value
            if self.has_called_run:
                self._was_in_service |= value
                self._is_taken_out = self.is_running and not value
                self.link.tell(type="in_service", value=value)

    def dismiss(self, *, is_last: bool = False, fault: str | None = None) -> None:
        """Have it stop. With `is_last`, all are stopping, and it serves to its end."""
        self._fault = self._fault or fault
        if self._move(WorkerCue.DISMISS):
            self._is_last, self.progress = is_last, "it is stopping"
            self.is_in_service &= is_last
            self._until_dismissed.cancel()
            self._tell_to_stop()

    def hurry(self) -> None:
        """Pass on a second signal, which ends its budget."""
        self._is_hurried = True
        self._patience.shorten(_KILL_AFTER_BUDGET)
        if self.process is not None and self.has_called_run:
            self.link.tell(type="hurry")
            self.process.terminate()

    async def command(self, command: str, **fields: object) -> Message | None:
        """Return its answer, or None if it can give none."""
        if not self.has_called_run:
            return None
        return await self.link.ask(type="command", command=command, **fields)

    @property
    def time_to_stop(self) -> float:
        budget = self._budget
        if budget == inf and not self._is_last:  # or old workers could pile up
            budget = self._settings.stall_timeout
        return (0 if self._is_hurried else budget) + _KILL_AFTER_BUDGET

    # How it has ended

    @property
    def was_clean(self) -> bool:
        # One that was stopped before it called `run` had no work to lose.
        return self._status == 0 or (self._is_called_off and self._status != -signal.SIGKILL)

    @property
    def _is_called_off(self) -> bool:
        return WorkerPhase.CALLED_OFF in self._history and not self.has_called_run

    @property
    def fault(self) -> str:
        """Say why it could not go on."""
        return f"worker {self.number} {self._fault or self._explain_exit()}"

    @property
    def loss(self) -> str | None:
        """Say what work it has lost, if there is reason to think that it has lost any."""
        if lost := self.farewell.get("lost"):
            return f"worker {self.number}: {lost}"
        if self.was_clean or self.farewell.get("is_all_told") or not self._was_in_service:
            return None
        has_stopped_itself = WorkerPhase.STOPPING in self._history
        was_asked = WorkerPhase.DISMISSED in self._history and not has_stopped_itself
        was_asked_first = was_asked and not self.farewell.get("has_failed_unasked")
        # One that is taken out of service is asked to stop what runs under its leaders.
        if self.farewell and (was_asked_first or self._is_taken_out) and not self.is_rejected:
            return f"worker {self.number} {self._explain_exit()}"
        if not self.farewell and (was_asked or has_stopped_itself):
            return f"worker {self.number} {self._explain_exit()} before it had finished its stop"
        return None

    def _explain_exit(self) -> str:
        status = self._status or 0
        how = f"was ended by signal {-status}" if status < 0 else f"exited with status {status}"
        if self.farewell:
            return f"{how}: {self.farewell.get('why')}"
        if self.has_called_run:
            return how
        last_words = self.process.last_words if self.process and status else ()
        return f"{how} without calling trio_lifecycle.run()" + "".join(f": {w}" for w in last_words)

    # Its life

    async def run(self) -> None:
        """Launch it, and return when it has gone."""
        release, logs_json = self._peers.release, self._settings.logs_json
        try:
            async with launch(release, self.number, logs_json=logs_json) as self.process:
                await self._attend(self.process)
        except OSError as error:
            self._fault = f"could not be launched: {describe(error)}"
        self._end()

    def _end(self) -> None:
        self.link.close()
        self.is_in_service = False
        self._move(WorkerCue.EXIT)
        self._peers.on_change()

    async def _attend(self, process: WorkerProcess) -> None:
        if self.phase in SOUND:
            self._patience.reset(self._settings.start_timeout)
        async with trio.open_nursery() as nursery:
            nursery.start_soon(self.link.write, process.wire)
            nursery.start_soon(self._listen, process)
            nursery.start_soon(self._enforce_limits, process)
            self._status = await process.wait()
            # Something that it started may keep the link open, so its end may never come.
            with trio.move_on_after(TIME_TO_PRINT):
                await self._has_hung_up.wait()
            nursery.cancel_scope.cancel()
        self._end()

    async def _enforce_limits(self, process: WorkerProcess) -> None:
        with self._until_dismissed:
            await self._patience.run_out()
        if self.phase in SOUND:
            await self._give_up_on(process)
        if self.phase is not WorkerPhase.STOPPING:  # or else its budget is over already
            # It must have heard why, by the time that it gets the signal.
            with trio.move_on_after(_SEND_WITHIN):
                await self.link.flush()
            if not self.farewell:
                process.terminate()
            await self._patience.run_out()
        if self._status is None:
            logger.warning("worker %d has outlasted its budget, and is killed", self.number)
            process.send_signal(signal.SIGKILL)

    async def _give_up_on(self, process: WorkerProcess) -> None:
        fault = f"was not running after {self._settings.start_timeout:g}s: {self.progress}"
        if self.is_running:
            fault = f"has been blocked, or not live, for {self._settings.stall_timeout:g}s"
        has_stacks = self.has_called_run
        if has_stacks:
            logger.warning("worker %d %s; its stacks follow", self.number, one_line(fault))
            process.send_signal(STACKS)
            self.link.tell(type="stalled")
        self.dismiss(fault=fault)
        self._peers.on_change()
        await trio.sleep(TIME_TO_PRINT if has_stacks else 0)

    def _tell_to_stop(self) -> None:
        self._patience.reset(self.time_to_stop)
        if self.has_called_run:
            self.link.tell(type="stop" if self._is_last else "replaced")

    # What it says

    async def _listen(self, process: WorkerProcess) -> None:
        try:
            while (message := await self.link.receive(process.wire)) is not None:
                await self._heed(message, process)
        except (BadMessage, KeyError, TypeError, ValueError) as error:
            self.dismiss(fault=f"cannot run under this master: {error}")
            self._peers.on_change()
        self.link.close()
        self._has_hung_up.set()

    async def _heed(self, message: Message, process: WorkerProcess) -> None:
        peers, shared = self._peers, self._peers.shared
        match message.get("type"):
            case "hello" if self._move(WorkerCue.HELLO):
                self._welcome(message, process)
            case "borrow":
                await self._lend(message)
            case "give_back":
                await shared.take_back(self, peers, only=message["key"])
            case "poll":
                shared.traffic.note_poll(trio.current_time())
            case "traffic":
                silence = shared.silence_needed if self._is_last else 0
                self.link.tell(type="answer", id=message["id"], silence=silence)
            case "progress":
                self.progress = str(message["text"]) or self.progress
            case "running" if self._move(WorkerCue.RUNNING):
                self._patience.reset(self._settings.stall_timeout)
                peers.on_change()
                await shared.take_back((peers, self.number))  # what was kept for it
            case "beat" if self.is_running:
                self._patience.reset(self._settings.stall_timeout)
            case "recycle":
                self.wear = str(message["why"])
                peers.on_change()
            case "stopping" if self._move(WorkerCue.STOPPING) or self.phase is WorkerPhase.STOPPING:
                self.progress, self.is_in_service = "it is stopping", False
                self._patience.reset(self._budget + _KILL_AFTER_BUDGET)
                peers.on_change()
            case "lost":
                peers.on_loss(f"worker {self.number}: {message['text']}")
            case "stopped":
                self.farewell = message

    def _welcome(self, hello: Message, process: WorkerProcess) -> None:
        self._budget = inf if hello.get("budget") is None else float(hello["budget"])
        self._was_in_service = self.is_in_service
        self.link.tell(
            self._peers.counts.descriptors_for(self.number),
            type="welcome",
            in_service=self.is_in_service,
            beat_every=self._settings.beat_every,
            stderr_inode=process.stderr_inode,
            recycles=True,
        )
        if self.phase is WorkerPhase.DISMISSED:
            self._tell_to_stop()
        else:
            self.progress = "its services are starting"

    async def _lend(self, request: Message) -> None:
        users = [self, self._peers] if request.get("for_set") else [self]
        try:
            key, fds = await self._peers.shared.lend(users, request)
        except (OSError, RuntimeError) as error:
            why = getattr(error, "strerror", None) or str(error)
            self.link.tell(type="answer", id=request["id"], error=why)
        else:
            self.link.tell(fds, type="answer", id=request["id"], key=key)
