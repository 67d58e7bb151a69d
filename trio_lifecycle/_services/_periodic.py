"""A service that calls a function at a steady beat."""

import logging
from collections.abc import Callable
from functools import partial
from math import inf
from typing import Unpack

import trio

from .._base import _arguments
from .._base._call_back import call_back
from .._base._errors import describe
from .._base._log import log
from .._base._stacks import position
from .._data._service import Options, Service
from .._data._token import StopToken
from ._beat import ALLOWANCE, Beat
from ._footing import Footing


def periodic(
    fn: Callable[..., object],
    *,
    every: float,
    delay: float = 0,
    timeout: float = inf,
    **options: Unpack[Options],
) -> Service[None]:
    """Make a service that calls ``await fn()`` once in ``every`` seconds.

    The first call comes ``delay`` seconds after the first launch. The beat does not drift, and
    outlasts restarts and reloads; only a restart that is asked for by name begins a new one.
    Calls never overlap: one that is still running at its next beat is warned of and
    ``DEGRADED``, and the beats that it misses are skipped. A call in progress at its turn to stop
    may finish. An error is the service's failure, and so is a call that outlasts ``timeout``
    seconds, which is cancelled. It takes the options of :class:`Service`; ``fn`` gets the
    ``needs``, and the ``stop_token`` if it names one.
    """
    _arguments.function("fn", fn)
    _arguments.seconds("every", every, zero=False, forever=False)
    _arguments.seconds("delay", delay, forever=False)
    _arguments.seconds("timeout", timeout, zero=False)
    name = options["name"] = _arguments.name_for(fn, options.get("name"))

    async def beat(*, stop_token: StopToken, **needs: object) -> None:
        if "stop_token" in keywords:
            needs["stop_token"] = stop_token
        await _Caller(partial(fn, **needs), every, delay, timeout).run(stop_token)

    service: Service[None] = Service(beat, **options)
    keywords = _arguments.check_call(fn, name, ["stop_token"], options.get("needs", {}))
    return service


class _History:
    """What the runs of one periodic service share. In a reload there are two at once."""

    def __init__(self) -> None:
        self.beat: Beat | None = None
        self.runs: list[Footing] = []
        self.calling = trio.Lock()
        #: Why the last call failed, until one succeeds.
        self.trouble: str | None = None
        #: A call has failed, and no run has been launched since.
        self.is_backing_off = False
        self.last_asked_restart: object = None

    @classmethod
    def find(cls, footing: Footing) -> "_History":
        # Subtrees side by side in one host share a memory, and may hold services of one name.
        histories: list[_History] = footing.memory.setdefault(cls, [])
        for history in histories:
            if not any(_are_namesakes(footing, other) for other in history.runs):
                return history
        histories.append(cls())
        return histories[-1]


def _are_namesakes(one: Footing, other: Footing) -> bool:
    """Tell two services from the old and the new run of one."""
    return other.is_in_service if one.is_in_service else other.is_on_trial


class _Caller:
    """One run of a periodic service."""

    def __init__(
        self, fn: Callable[[], object], every: float, delay: float, timeout: float
    ) -> None:
        self._fn, self._every, self._delay, self._timeout = fn, every, delay, timeout
        self._footing = Footing()
        self._history = _History.find(self._footing)
        self._task = trio.lowlevel.current_task()
        self._has_timed_out = False

    async def run(self, token: StopToken) -> None:
        footing, history = self._footing, self._history
        history.runs.append(footing)
        try:
            with token.scope():
                # A reload that fails must leave the beat as it was.
                await footing.until_trial_is_over()
            if token.cancelled:
                return
            beat = self._take_up_beat()
            while await self._until_due(beat, token):
                await self._call(beat)
                if self._has_timed_out:
                    await token.wait()
                # Calls that never wait may leave a short beat always due.
                await trio.lowlevel.checkpoint()
        finally:
            history.runs.remove(footing)

    def _take_up_beat(self) -> Beat:
        history, now = self._history, trio.current_time()
        asked = self._footing.asked_restart
        if history.beat is None or asked not in (None, history.last_asked_restart):
            history.beat, history.last_asked_restart = Beat(now + self._delay, self._every), asked
        history.beat.set_pace(self._every, now)
        if history.is_backing_off:
            history.is_backing_off = False
            history.beat.skip_to(now)
        if history.trouble is not None:
            # Or the wait for the next beat would reset its failures, and no limit be reached.
            self._footing.count_as_healthy(False)
        return history.beat

    async def _until_due(self, beat: Beat, token: StopToken) -> bool:
        """Wait until it is for this run to make a call. Return false if it is to stop instead."""
        history = self._history
        with token.scope():
            while True:
                self._footing.set_trouble(history.trouble)
                if beat.due_at > trio.current_time():
                    await trio.sleep_until(beat.due_at)
                elif history.calling.locked():
                    self._footing.set_trouble("a call of the run before it is still running")
                    async with history.calling:
                        pass
                else:
                    break
        return not token.cancelled

    async def _call(self, beat: Beat) -> None:
        footing, history, now = self._footing, self._history, trio.current_time()
        history.calling.acquire_nowait()
        skipped = beat.use(now)
        scope = trio.CancelScope()
        overdue, timed_out = _Alarm(self._warn), _Alarm(partial(self._time_out, scope))
        footing.alarms.set(overdue, beat.due_at + self._every * ALLOWANCE)
        footing.alarms.set(timed_out, now + self._timeout)
        try:
            with scope:
                await call_back(self._fn)
        except Exception as error:
            self._note_failure(error)
            raise
        finally:
            footing.alarms.clear(overdue)
            footing.alarms.clear(timed_out)
            skipped += beat.skip_to(trio.current_time())
            history.calling.release()
        if self._has_timed_out:
            return
        if history.trouble is not None:
            history.trouble, history.is_backing_off = None, False
            footing.count_as_healthy(True)
        if skipped:
            self._log("beats_skipped", f"fell behind, and skips {skipped} of its beats")

    def _warn(self) -> None:
        if not self._has_timed_out:
            why = f"a call is still running at its next beat, at {position([self._task])}"
            self._footing.set_trouble(why)
            self._log("call_overdue", f"is behind: {why}")

    def _time_out(self, scope: trio.CancelScope) -> None:
        error = TimeoutError(
            f"a call of {self._footing.name!r} did not end within its timeout of "
            f"{self._timeout:g}s; it was waiting at {position([self._task])}"
        )
        self._has_timed_out = True
        self._note_failure(error)
        scope.cancel("the call's timeout has passed")
        # It fails now, and not once it has unwound: it may never do that.
        self._footing.fail(error)

    def _note_failure(self, error: Exception) -> None:
        self._history.trouble = f"its last call failed: {describe(error)}"
        self._history.is_backing_off = True

    def _log(self, event: str, text: str) -> None:
        name = self._footing.name
        log(logging.WARNING, name, event, "%r %s", name, text)


class _Alarm:
    def __init__(self, on_alarm: Callable[[], None]) -> None:
        self._on_alarm = on_alarm

    def on_alarm(self) -> None:
        self._on_alarm()
