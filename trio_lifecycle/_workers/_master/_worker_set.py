"""A set of workers that run the same release. A deploy replaces one set with another."""

from collections import Counter, deque
from collections.abc import AsyncIterator, Callable, Iterable
from contextlib import asynccontextmanager, closing

import trio

from ... import Backoff
from ..._base._text import one_line
from ._child import Child, Peers
from ._counts import Counts
from ._phases import (
    ENDING,
    PROVEN,
    SOUND,
    UNPROVEN,
    SetCue,
    SetPhase,
    next_for_set,
    should_serve,
)
from ._release import Release
from ._settings import Settings, WorkerFailed, logger
from ._shared import Shared

_BACKOFF = Backoff(0.25, maximum=15)
# A worker that has lasted this long is replaced as if it were the first to fail.
_RESET_AFTER = 30.0
LOSSES_KEPT = 20


class WorkerSet:
    def __init__(
        self,
        settings: Settings,
        release: Release,
        shared: Shared,
        old: "WorkerSet | None",
        on_loss: Callable[[str], None],
        on_wear: Callable[[], None],
    ) -> None:
        self._settings = settings
        self.release = release
        self._shared = shared
        #: The set that it is to replace, until that is decided.
        self.old = old
        self._on_loss, self._on_wear = on_loss, on_wear
        self.phase = SetPhase.FIRST if old is None else SetPhase.CANDIDATE
        #: For each number, the worker that has it, even if that is gone and awaits its replacement.
        self.workers: dict[int, Child] = {}
        #: All that it has launched and is not done with, those that come or go beside others too.
        self.children: list[Child] = []
        #: The worker for which it was rejected.
        self.culprit: Child | None = None
        #: The latest of what its workers have lost, since a deploy last began.
        self.losses: deque[str] = deque(maxlen=LOSSES_KEPT)
        self._failures: Counter[int] = Counter()
        self._changed = trio.Event()

    @asynccontextmanager
    async def running(self, count: int) -> AsyncIterator[None]:
        """Launch the workers. The set must be ending by the end of the block, which awaits them."""
        with closing(Counts(count)) as counts:
            self._peers = Peers(
                self._settings, self.release, self._shared, counts, self.review, self._note_loss
            )
            async with trio.open_nursery() as self._nursery:
                self.workers = {number: self._launch(number) for number in range(count)}
                self.review()
                yield
        await self._shared.take_back(self._peers, *((self._peers, n) for n in self.workers))

    # Its phases

    def move(self, cue: SetCue) -> None:
        self.phase = next_for_set(self.phase, cue)
        if self.phase in ENDING:
            for child in self.children:
                child.dismiss(is_last=self.phase is SetPhase.LAST)
        if self.phase not in UNPROVEN:
            self.old = None
        self.review()

    def reject(self, culprit: Child) -> None:
        """Put the old set back, and stop this one, in one step."""
        self.culprit = culprit
        for child in self.children:
            child.is_rejected = True
        if self.old is not None and self.phase is SetPhase.ON_PROBATION:
            self.old.move(SetCue.PUT_IN)
        self.move(SetCue.FAIL)

    def review(self) -> None:
        """Do whatever is due, now that something has changed."""
        if self.phase in UNPROVEN:
            for child in self.workers.values():
                if child.phase not in SOUND:
                    return self.reject(child)
        any_is_running = any(child.is_running for child in self.children)
        for child in (child for child in self.children if child.phase in SOUND):
            serving = child.is_in_service and child.has_called_run
            child.set_in_service(
                should_serve(
                    self.phase, child.phase, is_serving=serving, any_is_running=any_is_running
                )
            )
            if child.wear is not None:
                self._on_wear()
        changed, self._changed = self._changed, trio.Event()
        changed.set()

    async def until(self, condition: Callable[[], bool]) -> None:
        while not condition():
            await self._changed.wait()

    async def until_running(self, children: Iterable[Child]) -> bool:
        """Wait until all of these are running, or one never will. Tell whether they are."""
        children = list(children)

        def are_running() -> bool:
            return all(child.is_running for child in children)

        await self.until(lambda: are_running() or any(c.phase not in SOUND for c in children))
        return are_running()

    # Changes to a set that is current

    async def add(self, numbers: Iterable[int]) -> list[str]:
        """Start workers, all or none, and then stop any that had these numbers.

        Return what those have lost. Raise `WorkerFailed` if a new one cannot start.
        """
        new = [self._launch(number) for number in numbers]
        self.review()
        # A set that is ending dismisses them, though they may have been running a moment ago.
        if await self.until_running(new):
            old = [self.workers[child.number] for child in new if child.number in self.workers]
            self.workers |= {child.number: child for child in new}
            return await self._stop(old)
        culprit = next(child for child in new if child.phase not in SOUND)
        losses = await self._stop(new)
        raise WorkerFailed("; ".join([culprit.fault, *losses]))

    async def remove(self, numbers: Iterable[int]) -> list[str]:
        """Stop these workers for good, and return what they have lost."""
        old = [self.workers.pop(number) for number in numbers]
        losses = await self._stop(old)
        await self._shared.take_back(*((self._peers, child.number) for child in old))
        return losses

    async def _stop(self, children: list[Child]) -> list[str]:
        children = [child for child in children if child in self.children]
        for child in children:
            child.dismiss()
        self.review()
        await self.until(lambda: not any(child in self.children for child in children))
        return [child.loss for child in children if child.loss is not None]

    # Each worker

    def _launch(self, number: int) -> Child:
        self.children.append(child := Child(self._peers, number))
        self._nursery.start_soon(self._attend, child, name=f"worker {number}")
        return child

    async def _attend(self, child: Child) -> None:
        await child.run()
        number = child.number
        if child.loss is not None:
            self._note_loss(child.loss)
        if self.workers.get(number) is child:
            self._peers.counts.clear(number)
        if self._is_missed(child):
            # Its replacement will want the same, so that clients only wait.
            self._shared.hand_over(child, (self._peers, number))
        else:
            await self._shared.take_back(child)
        self.children.remove(child)
        self.review()
        if self._is_missed(child):
            await self._launch_again(child)

    def _note_loss(self, loss: str) -> None:
        self.losses.append(loss)
        self._on_loss(loss)

    def _is_missed(self, child: Child) -> bool:
        return self.phase in PROVEN and self.workers.get(child.number) is child

    async def _launch_again(self, child: Child) -> None:
        number = child.number
        logger.warning("%s; it is replaced", one_line(child.fault))
        if child.was_running and trio.current_time() > child.launched_at + _RESET_AFTER:
            self._failures[number] = 0
        with trio.move_on_after(_BACKOFF.delay(self._failures[number])):
            await self.until(lambda: not self._is_missed(child))
        if self._is_missed(child):
            self._failures[number] += 1
            self.workers[number] = self._launch(number)
            self.review()
