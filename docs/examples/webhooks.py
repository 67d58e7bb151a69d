"""The webhook gateway's own logic: its tenants, API, consumer and sweep. gateway.py runs them."""

import logging
import math
import os
import re
import tomllib
import uuid
from contextlib import suppress
from dataclasses import dataclass, field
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
for library in "httpx", "httpcore":  # below this level they log URLs and headers, tokens and all
    logging.getLogger(library).setLevel(logging.WARNING)
deliveries = Counter("gateway_deliveries", "Attempts to deliver", ["tenant", "outcome"])


@dataclass(frozen=True)
class Plan:
    url: str = field(repr=False)  # it often holds the receiver's token, so no text may quote it
    rate: float

    def __post_init__(self) -> None:
        if not is_http_url(self.url):
            raise ValueError('url must be an HTTP URL in quotes, such as "https://example.com/in"')
        if type(self.rate) not in (int, float) or not 0 < self.rate <= 1000:
            raise ValueError("rate must be a number above 0 and at most 1000, without quotes")
        if self.rate < 1e-9:
            raise ValueError("rate is too small to ever deliver: remove the tenant instead")


Plans = dict[str, Plan]


def is_http_url(text: object) -> bool:
    if not isinstance(text, str) or re.search(r"\s", text):
        return False
    try:
        url = httpx.URL(text)
        return url.scheme in ("http", "https") and bool(url.host) and 0 < (url.port or 80) < 65536
    except (httpx.InvalidURL, ValueError):
        return False


async def read_plans() -> Plans:
    """Check everything here, where an error still fails the reload or the deploy."""
    try:
        document = tomllib.loads(await TENANTS.read_text("utf-8-sig"))
    except UnicodeDecodeError:
        raise ValueError(f"{TENANTS} is not UTF-8: save it in that encoding") from None
    except tomllib.TOMLDecodeError as error:
        raise ValueError(f"{TENANTS} is cut off, or is not valid TOML: {error}") from None
    if not document:
        raise ValueError(f"{TENANTS} is empty or cut off: to have no tenants, write tenants = []")
    listed = document.pop("tenants") if isinstance(document.get("tenants"), list) else []
    if not all(isinstance(table, dict) and "name" in table for table in listed):
        raise ValueError(f"{TENANTS}: each item of tenants must have a name, a url and a rate")
    plans = {}
    for name, table in [*((table.pop("name"), table) for table in listed), *document.items()]:
        try:
            if not (isinstance(name, str) and re.fullmatch(r"[A-Za-z0-9_-]+", name)):
                raise ValueError("a name is in quotes, and may have only letters, digits, _ and -")
            if name in plans:
                raise ValueError("it is in the file twice")
            plans[name] = read_plan(table)
        except ValueError as error:
            raise ValueError(f"{TENANTS}: tenant {name!r}: {error}") from None
    return plans


def read_plan(table: object) -> Plan:
    if not isinstance(table, dict):
        raise ValueError("it must be a table with a url and a rate")
    if unknown := table.keys() - {"url", "rate"}:
        raise ValueError(f"there is no setting {min(unknown)!r}, only url and rate")
    if missing := {"url", "rate"} - table.keys():
        raise ValueError(f"it has no {min(missing)}; is the file cut off?")
    url = table["url"]
    return Plan(url.strip() if isinstance(url, str) else url, table["rate"])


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
        failure = None if response.is_success else f"status {response.status_code}"
    except (httpx.HTTPError, httpx.InvalidURL, trio.TooSlowError) as error:
        failure = type(error).__name__  # its text may quote the URL, or a receiver's echo of it
    if failure is not None:
        log.warning("event %s of %s is left for the sweep: %s", event_id, name, failure)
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
