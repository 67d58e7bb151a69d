"""Running a lifecycle as the whole program."""

import os
import signal
import sys
import threading
import time
from collections.abc import Awaitable, Callable, Iterable, Mapping
from functools import partial
from typing import Any, NoReturn, cast

import trio

from .._base._errors import is_a, leaves
from .._data._check import Check
from .._data._report import Report
from .._data._service import Service
from .._data._states import Trigger
from .._engine._controller import Controller
from .._engine._lifecycle import Lifecycle
from . import _culprits, _output
from ._exit_hook import after_exit_handlers, before_threads_are_joined
from ._lifecycle import lifecycle
from ._signals import Signals
from ._watchdog import Watchdog


def run(
    *services: Service[Any],
    shutdown_timeout: float | None = None,
    drain_delay: float | None = None,
    signals: bool | Iterable[int] = True,
    checks: Iterable[Check] = (),
    overrides: Mapping[Service[Any], Service[Any]] | None = None,
) -> NoReturn:
    """Run these services as the whole program, then raise :exc:`SystemExit`.

    It takes the arguments of :func:`lifecycle`, with signals on. It logs to stderr unless
    logging is set up already. The exit status is 0 only if the report is clean. Otherwise it is
    128 plus the number of a signal that interrupted a ``main`` service, or else 1. The code of a
    :exc:`SystemExit` comes first, unless it is 0.

    The process is gone within ``shutdown_timeout`` + 1 s of the trigger, even with abandoned
    work, a blocked loop or a stuck thread. Such a hard exit prints the stacks at fault, runs
    no clean-up, and has status 1. It never comes from a thread or an interactive prompt.
    """
    if trio.lowlevel.in_trio_run():
        raise RuntimeError("Trio is running already: write `await lifecycle(...).run()` instead")
    handler = Signals(signals, time.monotonic)
    app = lifecycle(
        *services,
        shutdown_timeout=shutdown_timeout,
        drain_delay=drain_delay,
        checks=checks,
        overrides=overrides,
    )
    handler.check()
    main: Callable[[], Awaitable[str | int | None]] = partial(_main, app)
    # These are imported late, since only a worker needs them.
    from .._workers._environment import take_link

    if (inherited := take_link()) is not None:
        from .._workers._worker import as_worker

        main = as_worker(main, app, inherited, partial(handler.force, signal.SIGTERM))
        handler.has_master = True
    ownership = _Ownership(app._lifecycle, handler)
    try:
        ownership.take()
        with _output.log_lines(as_json=inherited is not None and inherited.logs_json):
            status = trio.run(main)
    finally:
        ownership.hand_back()
    sys.exit(status)


async def _main(app: Controller) -> str | int | None:
    # All reporting is done here, since trio.run waits for abandoned work before it returns.
    raised = None
    try:
        await app.run()
    except BaseException as error:
        raised = error
    report = app.report
    assert report is not None, raised
    if threading.current_thread() is threading.main_thread():
        # Trio closes this socket before it unsets it. A signal in between can deadlock Python.
        signal.set_wakeup_fd(-1)
    _output.give_account(report)
    for leaf in () if raised is None else leaves(raised):
        if is_a(leaf, SystemExit) and (code := cast(SystemExit, leaf).code) not in (None, 0):
            return code
    return _status(report)


def _status(report: Report) -> int:
    if report.clean:
        return 0
    is_interrupted = any(loss.is_main for loss in report._losses)
    if is_interrupted and report.cause.trigger is Trigger.SIGNAL:
        # The reason is the signal's name, unless it came as a KeyboardInterrupt.
        return 128 + signal.Signals.__members__.get(report.cause.reason, signal.SIGINT)
    return 1


class _Ownership:
    """Holds the process while `run` runs, and again while the interpreter exits.

    In between it belongs to the caller, who may catch our SystemExit and carry on.
    """

    def __init__(self, lifecycle: Lifecycle, handler: Signals) -> None:
        self._lifecycle = lifecycle
        self._handler = handler
        self._watchdog = Watchdog(partial(_culprits.describe, lifecycle))
        self._pid = os.getpid()
        is_interactive = hasattr(sys, "ps1") or sys.flags.inspect or sys.flags.interactive
        self._is_ours = threading.current_thread() is threading.main_thread() and not is_interactive

    def take(self) -> None:
        if self._is_ours:
            self._watchdog.start()
            self._lifecycle.shutdown.on_deadline = self._on_deadline
        self._handler.install(self._lifecycle)

    def hand_back(self) -> None:
        if self._is_ours:
            self._watchdog.stand_down()
            _output.restore_streams()
            before_threads_are_joined(self._take_again)
        self._handler.retire()

    def _take_again(self) -> None:
        if os.getpid() != self._pid:
            return
        _output.forgive_lost_readers()
        if not self._watchdog.is_late:
            self._handler.install(self._lifecycle)
            self._watchdog.resume()
        after_exit_handlers(self._handler.ignore)

    def _on_deadline(self, seconds_left: float, is_on_the_loop: bool) -> None:
        _output.forgive_lost_readers()
        self._watchdog.expect_within(seconds_left)
        if is_on_the_loop:
            self._watchdog.set_backstop()
