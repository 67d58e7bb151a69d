"""Blocking code as a service."""

import inspect
import logging
import sys
import threading
import traceback
from collections.abc import Callable
from typing import Unpack

import outcome
import trio

from .. import Options, Service, StopToken, take_needs
from .._base import _arguments
from .._base._log import log
from ._common import named


def thread(fn: Callable[..., object], **options: Unpack[Options]) -> Service[None]:
    """Run ``fn(stop)`` in a thread, where ``stop`` is a :class:`threading.Event` set at its turn.

    ``fn`` also gets the ``needs``, and its error is the service's failure. If it ignores the
    event, its thread's stack is logged and it is abandoned. It takes no place in Trio's default
    thread limiter. The options are those of :class:`~trio_lifecycle.Service`.
    """
    _arguments.function("fn", fn)
    fn = take_needs(fn, options)
    if inspect.iscoroutinefunction(fn):
        raise TypeError("thread() is for blocking code: pass an async function to Service()")
    name = named(options, "thread")

    async def run(*, stop_token: StopToken, **needs: object) -> None:
        stop = threading.Event()
        done = trio.Event()
        ident = 0

        def work() -> None:
            nonlocal ident
            ident = threading.get_ident()
            fn(stop, **needs)

        async def relay_stop() -> None:
            try:
                await stop_token.wait()
                stop.set()
                await trio.sleep_forever()
            finally:
                stop.set()
                if stop_token.cause is not None:
                    with trio.move_on_at(stop_token.deadline, shield=True):
                        await done.wait()
                if not done.is_set() and (frame := sys._current_frames().get(ident)):
                    stack = "".join(traceback.format_stack(frame)).rstrip()
                    text = "the thread of %r has not heeded its stop event, and is at\n%s"
                    log(logging.WARNING, name, "thread_stuck", text, name, stack)

        async def in_thread() -> None:
            # Never abandon_on_cancel: the task must live as long as the thread does, so that
            # the report is true, a restart cannot overlap it, and a late error is seen.
            await trio.to_thread.run_sync(work, limiter=trio.CapacityLimiter(1), thread_name=name)

        # Carried past the nursery, which would wrap an error, or replace it with a Cancelled.
        result: outcome.Outcome[None] = outcome.Value(None)
        try:
            async with trio.open_nursery() as nursery:
                nursery.start_soon(relay_stop)
                result = await outcome.acapture(in_thread)
                done.set()
                nursery.cancel_scope.cancel()
        finally:
            result.unwrap()

    service: Service[None] = Service(run, **options)
    _arguments.check_call(fn, "fn", [], options.get("needs", {}), leading=1)
    return service
