"""The switch to a new set, and the time for which the old one is kept in case the new one fails."""

import trio

from ..._base._text import one_line
from ._child import Child
from ._patience import Patience
from ._phases import SetCue, SetPhase
from ._settings import Settings
from ._worker_set import WorkerSet

_ASK_EVERY = 0.2
_FIRST_QUESTION_AFTER = 0.05
# This is more than the default timeout of a check.
_NEW_ANSWER_WITHIN = 6.0
# An old worker that is blocked must not hold up the deploy that is to cure it.
_OLD_ANSWER_WITHIN = 0.5


class Probation:
    def __init__(self, settings: Settings, new: WorkerSet, old: WorkerSet) -> None:
        self._settings, self._new, self._old = settings, new, old
        #: What keeps its time from counting, as far as the last answers tell.
        self.delay: str | None = None
        self._delays_end_at = trio.current_time() + settings.start_timeout

    async def run(self) -> None:
        """Put the new set in service, and return once it has passed, or is no longer on trial."""
        new, old = self._new, self._old
        old.move(SetCue.TAKE_OUT)
        new.move(SetCue.PUT_IN)
        async with trio.open_nursery() as nursery:
            nursery.start_soon(self._sit_out)
            await new.until(lambda: new.phase is not SetPhase.ON_PROBATION)
            nursery.cancel_scope.cancel()

    async def _sit_out(self) -> None:
        counts_from = trio.current_time()
        await trio.sleep(_FIRST_QUESTION_AFTER)
        while True:
            asked_at = trio.current_time()
            await self._ask_all()
            now = trio.current_time()
            if self._new.phase is not SetPhase.ON_PROBATION:
                return
            if self.delay is not None and asked_at < self._delays_end_at:
                counts_from = now
                await trio.sleep(_ASK_EVERY)
            elif asked_at < (ends_at := counts_from + self._settings.probation):
                await trio.sleep_until(min(ends_at, now + _ASK_EVERY))
            else:
                self._new.move(SetCue.PASS)
                self._old.move(SetCue.RETIRE)
                return

    async def _ask_all(self) -> None:
        delays: list[str] = []
        async with trio.open_nursery() as nursery:
            for child in self._new.children:
                nursery.start_soon(self._ask_new, child, delays)
            for child in self._old.children:
                nursery.start_soon(self._ask_old, child, delays)
        self.delay = min(delays, default=None)

    async def _ask_new(self, child: Child, delays: list[str]) -> None:
        is_judged = self._settings.probation > 0
        async with trio.open_nursery() as nursery:
            nursery.start_soon(self._fail_if_silent, child)
            answer = await child.command("conduct", with_readiness=is_judged)
            if answer is None:  # it has gone, and its set is about to be rejected
                await trio.sleep_forever()
            nursery.cancel_scope.cancel()
        assert answer is not None
        if is_judged and answer.get("unready"):
            self._fail(child, f"is not ready: {answer['unready']}")
        elif is_judged and answer.get("unstarted") and trio.current_time() >= self._delays_end_at:
            seconds = self._settings.start_timeout
            self._fail(child, f"was not running after {seconds:g}s: {answer['unstarted']}")
        elif answer.get("delay"):
            delays.append(one_line(f"worker {child.number}: {answer['delay']}"))

    async def _fail_if_silent(self, child: Child) -> None:
        patience = Patience(self._settings.beat_every)
        patience.reset(_NEW_ANSWER_WITHIN)
        await patience.run_out()
        self._fail(child, f"has not said within {_NEW_ANSWER_WITHIN:g}s that it is ready")

    def _fail(self, child: Child, fault: str) -> None:
        if self._new.phase is SetPhase.ON_PROBATION:
            child.dismiss(fault=fault)
            self._new.review()

    async def _ask_old(self, child: Child, delays: list[str]) -> None:
        with trio.move_on_after(_OLD_ANSWER_WITHIN):
            answer = await child.command("conduct", with_readiness=False)
            if answer is not None and answer.get("delay"):
                delays.append(one_line(f"old worker {child.number}: {answer['delay']}"))
