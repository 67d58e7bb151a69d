"""Calling a user's function that may be sync or async."""

import inspect
from collections.abc import Callable

from trio.lowlevel import disable_ki_protection


@disable_ki_protection  # protection from Ctrl-C would otherwise pass down from our bookkeeping
async def call_back(fn: Callable[..., object], *args: object) -> object:
    result = fn(*args)
    return await result if inspect.isawaitable(result) else result
