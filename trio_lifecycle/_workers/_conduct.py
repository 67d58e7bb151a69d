"""What a worker answers when its master asks how it is doing, in a deploy's probation."""

from collections.abc import Callable, Iterator

import trio

from .._base._wire import Message
from .._data._states import State
from .._data._statistics import Fact
from .._engine._controller import Controller
from .._engine._health import NO_RESULT, why_unready


class Conduct:
    """Remembers what happens between two questions, so that the master misses nothing."""

    def __init__(self, app: Controller) -> None:
        self._app = app
        self._unready: str | None = None
        #: For each delay, its reason and its end.
        self._delays: dict[object, tuple[str, float]] = {}

    def begin(self) -> None:
        """The worker is put in service, and what went before does not count."""
        self._unready = None

    def note(self, fact: Fact) -> None:
        if fact.kind in ("error", "check_error") and self._unready is None:
            self._unready = self._why_unready()

    def delay(self, why: str, seconds: float) -> Callable[[], None]:
        key, now = object(), trio.current_time()
        # Outside a deploy nobody asks, so those that are over must not pile up.
        self._delays = {other: delay for other, delay in self._delays.items() if delay[1] > now}
        self._delays[key] = why, now + seconds

        def end() -> None:
            if key in self._delays:
                self._delays[key] = why, min(self._delays[key][1], trio.current_time())

        return end

    async def answer(self, *, with_readiness: bool) -> Message:
        if with_readiness:
            await self._app.readiness()  # this runs the checks that have no interval
        delays, now = self._delays, trio.current_time()
        self._delays = {key: delay for key, delay in delays.items() if delay[1] > now}
        reasons = [why for why, _ in (self._delays or delays).values()]
        if with_readiness:  # an interval check may have yet to end its first probe
            reasons += [why for why in why_unready(self._app._lifecycle) if why.endswith(NO_RESULT)]
        unready = self._unready or self._why_unready()
        delay, unstarted = next(iter(reasons), None), next(self._unstarted(), None)
        return {"unready": unready, "delay": delay, "unstarted": unstarted}

    def _unstarted(self) -> Iterator[str]:
        """Yield what keeps a leader's services from starting, but for a job that is at its work."""
        for prefix, subtree in self._app._lifecycle.tree():
            if subtree.made_by is not None and subtree.state is State.STARTING:
                for runner in subtree.entry_runners:
                    is_at_work = runner.spec.kind == "job" and runner.entry.last_error is None
                    has_begun = runner.run.started_at is not None
                    if has_begun and runner.is_critical and not (runner.is_up or is_at_work):
                        yield f"{prefix + runner.name!r} is {runner.entry.state.value}"

    def _why_unready(self) -> str | None:
        known = (text for text in why_unready(self._app._lifecycle) if not text.endswith(NO_RESULT))
        return next(known, None)
