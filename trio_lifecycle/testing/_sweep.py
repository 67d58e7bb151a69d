"""Interrupting a lifecycle at every step."""

import itertools
from collections.abc import Awaitable, Callable, Iterable
from functools import partial
from typing import Literal

import trio
from trio.lowlevel import Task, disable_ki_protection

from .. import Controller, Ending, Report, State, Unavailable
from .._base import _arguments
from .._base._errors import describe, is_a, leaves
from .._base._stacks import position, stacks
from .._data._loss import Kind
from ._trial import run_trial

Interruption = Literal["stop", "cancel"]
Change = Callable[[Controller], Awaitable[object]]
Kinds = tuple[type[Exception], ...]


def sweep(
    make: Callable[[], Controller],
    *,
    run_for: float = 1.0,
    check: Callable[[Report], object] | None = None,
    change: Change | None = None,
    allow: Iterable[type[Exception]] = (),
    seed: int = 0,
    step: int | None = None,
    trigger: Interruption | None = None,
    timeout: float = 20.0,
) -> None:
    """Run a lifecycle again and again, and interrupt it one scheduler step later each time.

    Each run is on an autojumping mock clock. It must raise no error, abandon and leak
    nothing, and pass ``check``.

    Args:
        make: Builds a fresh controller. It is called inside Trio, once for each run.
        run_for: How many mock seconds from the start to cover.
        check: Gets each run's report, and fails by raising. Default: the report is clean, but
            for ``main`` services that the interruption itself left unfinished.
        change: ``await change(app)`` is begun at each step, in place of the interruption. The
            app is stopped once that has returned and ``run_for`` is over.
        allow: Types of error that the lifecycle or ``change`` may raise. The default ``check``
            accepts them in the report too.
        seed: Fixes the order of tasks.
        step: Try only this step, to replay a failure.
        trigger: Try only ``"stop"`` (a call of :meth:`~trio_lifecycle.Controller.stop`) or
            ``"cancel"`` (cancellation of an enclosing scope). With ``change``, it says how
            each run ends, by default ``"stop"``.
        timeout: Real seconds for each run.

    Raises:
        AssertionError: With the step, trigger and seed, where each service was, and the call
            that replays it.
    """
    if isinstance(make, Controller):
        raise TypeError("a controller runs once, so sweep() takes a function that makes one")
    _arguments.function("make", make)
    _arguments.seconds("run_for", run_for, forever=False)
    _arguments.seconds("timeout", timeout, zero=False)
    _arguments.count("step", step, least=0)
    if change is not None:
        _arguments.function("change", change)
    allowed = _kinds(allow)
    judge = check or partial(_is_clean, allowed)
    triggers: list[Interruption] = ["stop"] if change else ["stop", "cancel"]
    if trigger not in (None, "stop", "cancel"):
        raise ValueError(f'trigger must be "stop", "cancel" or None, not {trigger!r}')
    for at in itertools.count() if step is None else [step]:
        for how in [trigger] if trigger else triggers:
            run = _Run(make, judge, run_for, at, how, change, allowed)
            try:
                run_trial(run.main, seed, timeout)
                run.raise_failure()
            except Exception as error:
                cause = run.failure or error
                arguments = [_arguments.name_for(make, None), f"run_for={run_for!r}"]
                arguments += [f"check={_arguments.name_for(check, None)}"] if check else []
                arguments += [f"change={_arguments.name_for(change, None)}"] if change else []
                if allowed:
                    arguments.append(f"allow=[{', '.join(kind.__name__ for kind in allowed)}]")
                arguments += [f"seed={seed}", f"step={at}", f"trigger={how!r}"]
                raise AssertionError(
                    f"sweep failed at step {at}, trigger {how!r}, seed {seed}\n{describe(cause)}\n"
                    f"{run.scene}\nTo replay it: sweep({', '.join(arguments)})"
                ) from cause
        if not run.reached_its_step:
            break


def _kinds(allow: Iterable[type[Exception]]) -> Kinds:
    if isinstance(allow, Iterable):
        kinds = tuple(allow)
        if all(isinstance(kind, type) and issubclass(kind, Exception) for kind in kinds):
            return kinds
    raise TypeError(f"allow takes a list of error types, such as allow=[OSError], not {allow!r}")


def _is_allowed(error: BaseException, allowed: Kinds) -> bool:
    return is_a(error, allowed) or all(is_a(leaf, allowed) for leaf in leaves(error))


def _is_clean(allowed: Kinds, report: Report) -> None:
    # An error that ended it was raised too, and so has been held against `allow` already.
    has_failed = report.ending is Ending.FAILED and not allowed
    if has_failed or any(loss.kind is not Kind.INTERRUPTED for loss in report._losses):
        raise AssertionError(f"the report is not clean:\n{report}")


class _Run(trio.abc.Instrument):
    def __init__(
        self,
        make: Callable[[], Controller],
        check: Callable[[Report], object],
        run_for: float,
        step: int,
        how: Interruption,
        change: Change | None,
        allowed: Kinds,
    ) -> None:
        self._make = make
        self._check = check
        self._run_for = run_for
        self._steps_left = step
        self._how = how
        self._change = change
        self._allowed = allowed
        self._change_is_due = trio.Event()
        self._change_is_over = trio.Event()
        self._scope = trio.CancelScope()
        self._tasks: set[Task] = set()
        self._interrupted = False
        self.reached_its_step = False
        self.scene = "It ended before it was interrupted."
        # Kept, not raised: the run may go on to hang, and that would hide the cause.
        self.failure: Exception | None = None

    def raise_failure(self) -> None:
        if self.failure is not None:
            raise self.failure

    async def main(self) -> None:
        self._app = self._make()
        if not isinstance(self._app, Controller) or self._app.state is not State.NEW:
            raise TypeError(f"make() must return a new lifecycle(...), not {self._app!r}")
        async with trio.open_nursery() as nursery:
            nursery.start_soon(self._interrupt_at_the_end, name="sweep")
            if self._change is not None:
                nursery.start_soon(self._make_change, self._change, name="sweep's change")
            trio.lowlevel.add_instrument(self)
            self._count_down()
            try:
                await self._run_app()
                if self._change_is_due.is_set():
                    await self._change_is_over.wait()
                self._judge()
            except Exception as error:
                self.failure = self.failure or error
            trio.lowlevel.remove_instrument(self)
            nursery.cancel_scope.cancel()

    async def _run_app(self) -> None:
        try:
            with self._scope:
                await self._app.run()
        except Exception as error:
            if not _is_allowed(error, self._allowed):
                raise

    async def _make_change(self, change: Change) -> None:
        await self._change_is_due.wait()
        too_early = self._app.state in (State.NEW, State.STARTING)
        try:
            await change(self._app)
        except Exception as error:
            # Some steps fall outside the time in which a lifecycle takes changes.
            refusal = (Unavailable,) if too_early or self._app.token.cancelled else ()
            if not _is_allowed(error, self._allowed + refusal):
                self.failure = self.failure or error
        self._change_is_over.set()

    def _judge(self) -> None:
        report = self._app.report
        assert report is not None
        if report.abandoned:
            raise AssertionError(f"it abandoned {', '.join(report.abandoned)}:\n{report}")
        if self._tasks:
            raise AssertionError(f"it leaked tasks:\n{stacks(self._tasks)}")
        verdict = self._check(report)
        if verdict is not None and verdict is not True:  # False, or a coroutine, would be lost
            raise AssertionError(f"check returned {verdict!r}; it must be a plain def that raises")

    def task_spawned(self, task: Task) -> None:
        self._tasks.add(task)

    def task_exited(self, task: Task) -> None:
        self._tasks.discard(task)

    def after_task_step(self, task: Task) -> None:
        self._count_down()

    def _count_down(self) -> None:
        if self._steps_left == 0 and self._interrupt():
            self.reached_its_step = True
        self._steps_left -= 1

    async def _interrupt_at_the_end(self) -> None:
        await trio.sleep(self._run_for)
        self._interrupt()
        if self._change is not None:
            await self._change_is_over.wait()
            self._end()

    @disable_ki_protection  # or stop() would put its work off to a later step
    def _interrupt(self) -> bool:
        if self._interrupted:
            return False
        self._interrupted = True
        statistics = self._app.statistics()
        lines = [f"At mock time {trio.current_time():g} it was {statistics.state.value}:"]
        for name, service in statistics.services.items():
            tasks = [task for task in self._tasks if task.name == name]
            where = f" at {position(tasks)}" if tasks and service.started_at is not None else ""
            lines.append(f"  {name!r} was {service.state.value}{where}")
        self.scene = "\n".join(lines)
        if self._change is None:
            self._end()
        else:
            self._change_is_due.set()
        return True

    def _end(self) -> None:
        if self._how == "stop":
            self._app.stop("sweep")
        else:
            self._scope.cancel()
