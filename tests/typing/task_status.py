"""Checked by mypy, never run: a service's type follows from Trio's own `TaskStatus`."""

from typing import assert_type

import trio

import trio_lifecycle as tl


async def serve(*, stop_token: tl.StopToken, task_status: trio.TaskStatus[list[str]]) -> None: ...


async def simple(task_status: trio.TaskStatus[int] = trio.TASK_STATUS_IGNORED) -> None: ...


assert_type(tl.lifecycle().value(tl.Service(serve)), list[str])
assert_type(tl.lifecycle().value(tl.Service(simple, name="simple")), int)
