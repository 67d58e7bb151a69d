"""A worker that acts out a `Script`. It stands for the process, and for the link to it."""

import signal
from math import inf

import trio

from .cases import BUDGET

USUAL_PORT = 80


class Worker:
    stderr_inode, last_words = 0, ()

    def __init__(self, stage, script, release, number):
        self.stage, self.script, self.release, self.number = stage, script, release, number
        self.pid, self.wire = len(stage.workers) + 1, self
        self.status = None
        self.signals, self.ports = [], set()
        self.has_said_hello = self.has_run = self.is_blocked = self.is_unready = False
        self.is_stopping = self.is_put_in = self.was_in_service = self.has_lost = False
        self.told = None  # "stop" or "replaced"
        #: Whether all that it is going to do of its own accord is over.
        self.is_settled = False
        self._changed_at = -inf
        self._says, self._said = trio.open_memory_channel(inf)
        self._welcomed, self._gone = trio.Event(), trio.Event()
        self._answers = {}
        self._life, self._work = trio.CancelScope(), trio.CancelScope()

    def __repr__(self):
        return f"<worker {self.number} of release {self.release}, process {self.pid}>"

    @property
    def is_serving(self):
        is_leaving = self.is_stopping or self.told == "replaced"
        return self.status is None and self.is_put_in and not (is_leaving or self.is_blocked)

    @property
    def could_serve(self):
        is_fit = not (self.is_stopping or self.is_blocked or self.told)
        return self.status is None and self.has_run and is_fit

    # As a process

    async def wait(self):
        await self._gone.wait()
        return self.status

    def memory(self):
        return 1

    def terminate(self):
        self.signals.append(signal.SIGTERM)
        if not self.has_said_hello:
            self.exit(-signal.SIGTERM)
        self._work.cancel()

    def send_signal(self, number):
        self.signals.append(number)
        if number == signal.SIGKILL:
            self.has_lost |= self.status is None and self.was_in_service
            self.exit(-number)

    def exit(self, status):
        if self.status is None:
            self.status = status
            self.ports.clear()
            self._says.close()
            self._gone.set()
            self._life.cancel()

    # As a link

    def say(self, **fields):
        if self.status is None:
            self._says.send_nowait({"fds": [], **fields})

    async def receive(self):
        try:
            return await self._said.receive()
        except trio.EndOfChannel:
            return None

    async def send(self, fds=(), **message):
        if self.status is not None:
            raise BrokenPipeError
        assert self._welcomed.is_set() != (message["type"] == "welcome"), "the welcome comes first"
        if self.is_blocked:
            await trio.sleep_forever()  # the link is full
        match message["type"]:
            case "welcome" | "in_service":
                self.is_put_in = message.get("in_service") or message.get("value", False)
                self.was_in_service |= self.is_put_in
                self._changed_at = trio.current_time()
                self._welcomed.set()
            case "stop" | "replaced":
                self.told = message["type"]
            case "answer":
                self.ports.add(message["id"])
                self._answers.pop(message["id"]).set()
            case "command":
                is_busy = trio.current_time() < self._changed_at + self.script.delay
                facts = {"unready": self.is_unready and "a check", "delay": is_busy and "a leader"}
                status = {"ready": self.could_serve and not self.is_unready}
                self.say(type="answer", id=message["id"], ok=True, status=status, **facts)

    # Its life

    async def live(self):
        script = self.script
        with self._life:
            await self._pass(inf if script.fault == "hangs in its import" else script.import_time)
            if script.fault == "fails to import":
                return self.exit(1)
            self.has_said_hello = True
            self.say(type="hello", budget=BUDGET)
            await self._welcomed.wait()
            has_failed = False
            with self._work:
                has_failed = await self._start_and_run()
            if self.is_blocked or script.fault == "hangs in its stop":
                self.is_stopping = True
                await trio.sleep_forever()
            self.is_stopping = True
            self.say(type="stopping")
            await self._pass(script.drain_time)
            self.has_lost = script.loses
            lost = f"process {self.pid} has lost an item" if script.loses else ""
            self.say(type="stopped", why="its script", lost=lost, has_failed_unasked=has_failed)
            self.exit(int(has_failed or script.loses))

    async def _pass(self, seconds):
        if seconds:
            await trio.sleep(seconds)

    async def _start_and_run(self):
        """Return whether it has failed."""
        script = self.script
        for port in USUAL_PORT, *[script.port] * bool(script.port):
            self._answers[port] = answer = trio.Event()
            address = {"label": "", "host": "host", "port": port}
            self.say(type="borrow", id=port, address=address, asker="")
            await answer.wait()
        await self._pass(inf if script.fault == "hangs in its start" else script.start_time)
        if script.fault == "fails to start":
            return True
        self.has_run = True
        self.say(type="running")
        if script.fault not in (None, "hangs in its stop"):
            await self._pass(script.fault_time)
        match script.fault:
            case "fails" | "stops itself":
                return script.fault == "fails"
            case "dies":
                self.exit(-signal.SIGKILL)
            case "blocks":
                self.is_blocked = True
                await trio.sleep_forever()
            case "wears out":
                self.say(type="recycle", why="its script")
        self.is_unready = script.fault == "is unready"
        self.is_settled = script.fault != "wears out"
        while True:
            await trio.sleep(1)
            self.say(type="beat")
