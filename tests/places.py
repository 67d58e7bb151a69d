"""Running one service in each kind of place that can hold it."""

from contextlib import asynccontextmanager

import trio
from trio.testing import wait_all_tasks_blocked

import trio_lifecycle as tl
from trio_lifecycle.adapters import leader

PLACES = ["listed", "group", "subtree", "graceful host", "leader"]


@asynccontextmanager
async def placed(where, service):
    """Run `service` there. Yield the outermost controller, and the service's path."""

    async def host(stop_token, task_status):
        async with tl.lifecycle(service):
            task_status.started()
            await stop_token.wait()

    outer = {
        "listed": service,
        "group": tl.group(name="host"),
        "subtree": tl.resource(lambda: tl.lifecycle(service), name="host"),
        "graceful host": tl.Service(host),
        "leader": leader(tl.Service(trio.sleep_forever, name="lock"), service, name="host"),
    }[where]
    async with tl.lifecycle(outer) as app:
        if where == "group":
            await app.value(outer).add(service)
        await wait_all_tasks_blocked()
        yield app, service.name if where == "listed" else f"host/{service.name}"
