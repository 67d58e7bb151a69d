"""The master as a process: its signals, its log and its exit status."""

import logging
import signal
from functools import partial

import trio

from ...adapters._listen import Server
from ._master import Master
from ._output import Stderr
from ._release import pin, working_directory
from ._settings import Settings, logger

_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGUSR1)


def serve(settings: Settings) -> int:
    """Run the workers until they are stopped, and return the exit status."""
    logger.addHandler(stderr := Stderr(as_json=settings.logs_json))
    logger.setLevel(logging.INFO)
    # The master says in its own words all that the user needs of its lifecycle.
    logging.getLogger("trio_lifecycle").disabled = True
    Server.prepare()
    for number in _SIGNALS:  # Trio hands a signal that comes too late back to this handler
        signal.signal(number, lambda *_: None)
    status = trio.run(_run, settings)
    for number in _SIGNALS:
        signal.signal(number, signal.SIG_IGN)
    stderr.finish()
    return status


async def _run(settings: Settings) -> int:
    master = Master(settings, directory := working_directory())
    with trio.open_signal_receiver(*_SIGNALS) as signals:

        async def heed_signals() -> None:
            async for number in signals:
                master.heed_signal(number)

        if not settings.watches:
            return await master.run(heed_signals)
        from ._watching import watch  # here, since it needs the extra

        deploy = partial(master.heed_signal, signal.SIGHUP)
        release = pin(settings.program, directory)
        return await master.run(heed_signals, partial(watch, release, deploy))
