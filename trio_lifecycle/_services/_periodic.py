"""A service that calls a function at a steady beat."""

import logging
import math
from collections.abc import Callable
from functools import partial
from typing import Unpack

import trio

from .._base import _arguments
from .._base._call_back import call_back
from .._base._log import log
from .._data._service import Options, Service
from .._data._token import StopToken


def periodic(
    fn: Callable[..., object], *, every: float, delay: float = 0, **options: Unpack[Options]
) -> Service[None]:
    """Make a service that calls ``await fn()`` once in ``every`` seconds.

    The first call of each run comes ``delay`` seconds after its launch.
    The beat does not drift, and calls never overlap: beats missed during a long call are
    skipped, with a warning. A call in progress at its turn to stop may finish. An error is
    the service's failure. It takes the options of :class:`Service`; ``fn`` gets the
    ``needs``, and the ``stop_token`` if it names one.
    """
    _arguments.function("fn", fn)
    _arguments.seconds("every", every, zero=False, forever=False)
    _arguments.seconds("delay", delay, forever=False)
    name = options["name"] = _arguments.name_for(fn, options.get("name"))

    async def beat(*, stop_token: StopToken, **needs: object) -> None:
        if "stop_token" in keywords:
            needs["stop_token"] = stop_token
        start = trio.current_time() + delay
        if delay:
            with stop_token.scope():
                await trio.sleep_until(start)
        count = 0
        while not stop_token.cancelled:
            await call_back(partial(fn, **needs))
            # The allowance keeps rounding from costing a call of exactly `every` its next beat.
            following = max(count + 1, math.ceil((trio.current_time() - start) / every - 1e-9))
            if skipped := following - count - 1:
                text = "%r fell behind, and skips %d of its beats"
                log(logging.WARNING, name, "beats_skipped", text, name, skipped)
            count = following
            with stop_token.scope():
                await trio.sleep_until(start + count * every)

    service: Service[None] = Service(beat, **options)
    keywords = _arguments.check_call(fn, name, ["stop_token"], options.get("needs", {}))
    return service
