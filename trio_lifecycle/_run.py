"""Owning the process: signals, log lines, the exit status and the hard exit."""

import atexit
import logging
import signal
import sys
import traceback
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any, NoReturn

import trio

from ._check import Check
from ._controller import Controller, lifecycle
from ._errors import leaves
from ._log import log, logger
from ._service import Service
from ._stacks import stacks
from ._states import Trigger
from ._watchdog import Watchdog


def run(
    *services: Service[Any],
    shutdown_timeout: float = 8.0,
    drain_delay: float = 0.0,
    signals: bool | Iterable[int] = True,
    checks: Iterable[Check] = (),
) -> NoReturn:
    """Run these services as the whole program, then raise :exc:`SystemExit`.

    It takes the arguments of :func:`lifecycle`, with signals on. It logs to stderr unless
    logging is set up already. The exit status is a :exc:`SystemExit`'s own code, else 0 if
    the report is clean, else 1.

    The process is gone within ``shutdown_timeout`` + 1 s of the trigger, even with abandoned
    work, a blocked loop or a stuck thread. Such a hard exit prints the stacks at fault, runs
    no clean-up, and has status 1.
    """
    if trio.lowlevel.in_trio_run():
        raise RuntimeError("Trio is running already: write `await lifecycle(...).run()` instead")
    app = lifecycle(
        *services,
        shutdown_timeout=shutdown_timeout,
        drain_delay=drain_delay,
        signals=signals,
        checks=checks,
    )
    app._signals.check()
    watchdog = Watchdog(lambda: _describe_tasks(app))
    app._watchdog = watchdog.arm
    try:
        with _log_lines(), _signals_held(app):
            status = trio.run(_main, app)
    finally:
        watchdog.hand_back()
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
    log(logging.INFO if report.clean else logging.WARNING, None, "report", "%s", report)
    if report.errors and not logger.isEnabledFor(logging.ERROR):
        for failure in report.errors:
            traceback.print_exception(failure)
    found = list(leaves(raised)) if raised else []
    for leaf in found:
        # One service's sys.exit(0) must not hide another's error.
        if isinstance(leaf, SystemExit) and (leaf.code or len(found) == 1):
            return leaf.code
    return 0 if report.clean else 1


def _describe_tasks(app: Controller) -> str:
    return "".join(
        f"{name!r} is still running:\n{stacks(tasks)}\n" for name, tasks in app._crew.running()
    )


@contextmanager
def _log_lines() -> Iterator[None]:
    if logger.hasHandlers():
        yield
        return
    handler = logging.StreamHandler()
    handler.setFormatter(logging.Formatter("%(asctime)s %(levelname)s %(message)s"))
    level = logger.level
    logger.addHandler(handler)
    logger.setLevel(level or logging.INFO)
    try:
        yield
    finally:
        logger.setLevel(level)
        logger.removeHandler(handler)


@contextmanager
def _signals_held(app: Controller) -> Iterator[None]:
    """Cover the moments before the controller has its handlers, and after it gives them back.

    An idle app stops faster than a wrapper forwards its copy of the signal, and that copy
    would turn a clean exit into death by SIGTERM.
    """
    previous = {
        number: signal.signal(number, lambda number, _: app.stop(signal.Signals(number).name))
        for number in app._signals.signals
    }
    try:
        yield
    finally:
        for number, handler in previous.items():
            if app.token.cause is not None and app.token.cause.trigger is Trigger.SIGNAL:
                atexit.register(signal.signal, number, signal.SIG_IGN)
            signal.signal(number, signal.SIG_DFL if handler is None else handler)
