"""Checked by mypy and pyright, never run: `need()` lets both see wrong wiring.

Each checker heeds only its own comments here, and fails on one that it does not need.
"""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from functools import partial
from typing import assert_type

import trio_lifecycle as tl


class Pool: ...


class Cache: ...


@asynccontextmanager
async def open_pool() -> AsyncIterator[Pool]:
    yield Pool()


@asynccontextmanager
async def open_cache(pool: Pool) -> AsyncIterator[Cache]:
    yield Cache()


async def count(pool: Pool) -> int:
    return 1


async def work(pool: Pool, stop_token: tl.StopToken) -> None: ...


async def serve(pool: tl.Live[Pool]) -> None: ...


db = tl.resource(open_pool)
cache = tl.resource(partial(open_cache, pool=tl.need(db)))

# Right wiring is accepted, and keeps the type of the value.
assert_type(tl.need(db), Pool)
assert_type(tl.need(tl.live(db)), tl.Live[Pool])
assert_type(cache, tl.Service[Cache])
assert_type(tl.job(partial(count, pool=tl.need(db))), tl.Service[int])
tl.Service(partial(work, pool=tl.need(db)))
tl.Service(partial(serve, pool=tl.need(tl.live(db))))
tl.periodic(partial(count, pool=tl.need(db)), every=1)

# fmt: off
# A value of the wrong type.
tl.Service(partial(work, pool=tl.need(cache)))  # type: ignore[arg-type]  # pyright: ignore[reportArgumentType]
tl.job(partial(count, pool=tl.need(cache)))  # type: ignore[arg-type]  # pyright: ignore[reportArgumentType]
tl.resource(partial(open_cache, pool=tl.need(cache)))  # type: ignore[arg-type]  # pyright: ignore[reportArgumentType]
tl.periodic(partial(count, pool=tl.need(cache)), every=1)  # type: ignore[arg-type]  # pyright: ignore[reportArgumentType]

# A `Live` in place of a value, the reverse, and a `Live` of the wrong type.
tl.Service(partial(work, pool=tl.need(tl.live(db))))  # type: ignore[arg-type]  # pyright: ignore[reportArgumentType]
tl.Service(partial(serve, pool=tl.need(db)))  # type: ignore[arg-type]  # pyright: ignore[reportArgumentType]
tl.Service(partial(serve, pool=tl.need(tl.live(cache))))  # type: ignore[arg-type]  # pyright: ignore[reportArgumentType]

# The service itself, and a parameter that is not there.
tl.Service(partial(work, pool=db))  # type: ignore[arg-type]  # pyright: ignore[reportArgumentType]
tl.Service(partial(work, db=tl.need(db)))  # type: ignore[call-arg]  # pyright: ignore[reportCallIssue]
