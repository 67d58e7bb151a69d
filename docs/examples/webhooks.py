"""The webhook gateway's own logic: its tenants, API, consumer and sweep. gateway.py runs them."""

import logging
import math
import os
import re
import tomllib
import uuid
from contextlib import suppress
from dataclasses import dataclass
from typing import cast

import httpx
import trio
from coredis import PureToken, Redis
from coredis.exceptions import RedisError, StreamDuplicateConsumerGroupError
from prometheus_client import Counter
from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import JSONResponse
from starlette.routing import Route

import trio_lifecycle as tl

TENANTS = trio.Path(os.environ.get("TENANTS", "tenants.toml"))
REDIS_URL = os.environ.get("REDIS_URL", "redis://127.0.0.1:6379")
RETRY_AFTER = float(os.environ.get("RETRY_AFTER", 30))
DELIVERY_TIMEOUT = 5  # less than the shutdown's budget, so a delivery in flight can finish
MAX_BODY = 256 * 1024
GROUP = "gateway"
TLS = httpx.create_ssl_context()  # slow to make, so the tenants share it

log = logging.getLogger("gateway")
deliveries = Counter("gateway_deliveries", "Attempts to deliver", ["tenant", "outcome"])


@dataclass(frozen=True)
class Plan:
    url: str
    rate: float

    def __post_init__(self) -> None:
        url = httpx.URL(self.url)
        if url.scheme not in ("http", "https") or not url.host:
            raise ValueError(f"url must be an HTTP URL, not {self.url!r}")
        if not (isinstance(self.rate, int | float) and 0 < self.rate <= 1000):
            raise ValueError(f"rate must be a number above 0 and at most 1000, not {self.rate!r}")


Plans = dict[str, Plan]


async def read_plans() -> Plans:
    """Check everything here, where an error still fails the reload or the deploy."""
    plans = {}
    for name, table in tomllib.loads(await TENANTS.read_text("utf-8-sig")).items():
        try:
            if not re.fullmatch(r"[A-Za-z0-9_-]+", name):
                raise ValueError("a name may have only letters, digits, _ and -")
            plans[name] = Plan(**table)
        except (TypeError, ValueError, httpx.InvalidURL) as error:
            raise ValueError(f"tenant {name!r}: {error}") from None
    return plans


def connect() -> Redis[bytes]:
    """The client reconnects by itself, so it lasts through an outage."""
    return Redis.from_url(REDIS_URL, connect_timeout=5, stream_timeout=5)


async def ping(db: Redis[bytes]) -> None:
    await db.ping()


def make_api(db: Redis[bytes], plans: tl.Live[Plans]) -> Starlette:
    async def accept(request: Request) -> JSONResponse:
        name = request.path_params["tenant"]
        if name not in plans.get():
            raise HTTPException(404)
        body = bytearray()
        async for chunk in request.stream():
            body += chunk
            if len(body) > MAX_BODY:
                raise HTTPException(413)
        event_id = uuid.uuid4().hex
        try:
            await db.xadd(f"events:{name}", {"id": event_id, "body": bytes(body)})
        except (RedisError, OSError):
            raise HTTPException(503) from None
        return JSONResponse({"id": event_id}, status_code=202)

    return Starlette(routes=[Route("/events/{tenant}", accept, methods=["POST"])])


async def consume(name: str, plan: Plan, db: Redis[bytes], stop_token: tl.StopToken) -> None:
    """Deliver one tenant's events. A stop lets the one in hand finish; the rest stay in Redis."""
    stream, pace, me = f"events:{name}", f"pace:{name}", uuid.uuid4().hex

    async def pause(seconds: float) -> None:
        with stop_token.scope():
            await trio.sleep(seconds)

    with suppress(StreamDuplicateConsumerGroupError):
        await db.xgroup_create(stream, GROUP, "0", mkstream=True)
    async with httpx.AsyncClient(verify=TLS) as http:
        while not stop_token.cancelled:
            # Whoever sets this key may make one delivery, so the workers share one rate.
            if not await db.set(pace, me, condition=PureToken.NX, px=math.ceil(1000 / plan.rate)):
                await pause(max(await db.pttl(pace), 1) / 1000)
            elif found := await db.xreadgroup(GROUP, me, {stream: ">"}, count=1):
                [entry] = found[stream.encode()]
                fields = cast(dict[bytes, bytes], entry.field_values)
                if await deliver(http, name, plan, fields[b"id"].decode(), fields[b"body"]):
                    await db.eval(ACKNOWLEDGE, [stream], [GROUP, entry.identifier])
            else:
                await pause(0.2)


async def deliver(
    http: httpx.AsyncClient, name: str, plan: Plan, event_id: str, body: bytes
) -> bool:
    try:
        with trio.fail_after(DELIVERY_TIMEOUT):
            response = await http.post(plan.url, content=body, headers={"Webhook-Id": event_id})
        response.raise_for_status()
    except (httpx.HTTPError, trio.TooSlowError) as error:
        log.warning("event %s of %s is left for the sweep: %r", event_id, name, error)
        deliveries.labels(name, "failed").inc()
        return False
    deliveries.labels(name, "delivered").inc()
    return True


async def sweep(db: Redis[bytes], plans: tl.Live[Plans]) -> None:
    """Queue again what was taken and never acknowledged: it was refused, or its consumer died."""
    for name in plans.get():
        while await db.eval(REQUEUE, [f"events:{name}"], [GROUP, int(RETRY_AFTER * 1000)]):
            pass


# Redis runs a script as one step, so a crash cannot leave an event half moved.
ACKNOWLEDGE = """
redis.call('XACK', KEYS[1], ARGV[1], ARGV[2])
redis.call('XDEL', KEYS[1], ARGV[2])
"""

REQUEUE = """
local stream, group, idle = KEYS[1], ARGV[1], ARGV[2]
redis.pcall('XGROUP', 'CREATE', stream, group, '0', 'MKSTREAM')
local stale = redis.call('XPENDING', stream, group, 'IDLE', idle, '-', '+', 100)
for _, pending in ipairs(stale) do
    for _, entry in ipairs(redis.call('XRANGE', stream, pending[1], pending[1])) do
        redis.call('XADD', stream, '*', unpack(entry[2]))
    end
    redis.call('XACK', stream, group, pending[1])
    redis.call('XDEL', stream, pending[1])
end
for _, consumer in ipairs(redis.call('XINFO', 'CONSUMERS', stream, group)) do
    local name, held, quiet = consumer[2], consumer[4], consumer[6]
    if held == 0 and quiet > tonumber(idle) then
        redis.call('XGROUP', 'DELCONSUMER', stream, group, name)
    end
end
return #stale
"""
