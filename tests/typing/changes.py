"""Checked by mypy, never run: the types of live values and groups."""

from typing import assert_type

import trio_lifecycle as tl


class Pool: ...


async def connect() -> Pool:
    return Pool()


async def serve(pool: tl.Live[Pool]) -> None:
    assert_type(pool.get(), Pool)
    with pool.use() as value:
        assert_type(value, Pool)


def consumer(name: str, plan: int) -> tl.Service[Pool]:
    return tl.job(connect)


async def main() -> None:
    db = tl.job(connect, reloadable=True)
    tenants = tl.group(name="tenants", after=[db])
    assert_type(tl.live(db), tl.Service[tl.Live[Pool]])
    api = tl.Service(serve, needs={"pool": tl.live(db)}, restart=tl.Restart(during_shutdown=True))
    async with tl.lifecycle(db, tenants, api, overrides={db: tl.job(connect)}) as app:
        group = assert_type(app.value(tenants), tl.Group)
        await group.add(consumer("acme", 1))
        await group.sync({"acme": 2}, consumer)
        await group.sync({"acme": "two"}, consumer)  # type: ignore[arg-type]
        assert_type(await group.remove("acme"), tl.Report)
        group.members["acme"] = db  # type: ignore[index]
        await app.restart(db)
        await app.restart("tenants/acme")
        await app.reload(timeout=5)
