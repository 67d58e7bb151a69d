"""A lock for many hosts: a Redis key with an expiry, which its holder renews."""

import logging
import secrets
from dataclasses import dataclass
from math import inf
from typing import TYPE_CHECKING, Any, Unpack
from urllib.parse import parse_qs, urlsplit

import trio

from .._base import _arguments
from .._base._errors import describe, leaves
from .._base._log import log
from .._base._text import one_line
from .._core._inside import Inside
from .._data._service import Options, Service
from ._campaign import note_reached
from ._common import named

if TYPE_CHECKING:
    from coredis import Redis

_POLL = 0.25
_ANSWER_WITHIN = 5.0
_RELEASE_WITHIN = 1.0

# It answers {whether it took the lock, the fencing number}. A number that is lower than the caller
# has seen means that Redis has lost data, and with it perhaps a lease that is still in use. Then
# the number is put back, and the key is left to run out as that lease would have.
_TAKE = """
local number = tonumber(redis.call('GET', KEYS[2]) or '0')
if not number then return redis.error_reply(KEYS[2] .. ' holds something other than a number') end
if number < tonumber(ARGV[3]) then
    redis.call('SET', KEYS[2], ARGV[3])
    redis.call('SET', KEYS[1], 'unknown', 'NX', 'PX', ARGV[2])
    return {0, tonumber(ARGV[3])}
end
if redis.call('SET', KEYS[1], ARGV[1], 'NX', 'PX', ARGV[2]) then
    return {1, redis.call('INCR', KEYS[2])}
end
return {0, number}
"""
_RENEW = """
if redis.call('GET', KEYS[1]) ~= ARGV[1] then return 0 end
return redis.call('PEXPIRE', KEYS[1], ARGV[2])
"""
_RELEASE = """
if redis.call('GET', KEYS[1]) ~= ARGV[1] then return 0 end
return redis.call('DEL', KEYS[1])
"""


def redis_lock(url: str, key: str, *, ttl: float = 15, **options: Unpack[Options]) -> Service[int]:
    """Make a lock for :func:`leader`, which one client of a Redis server holds at a time.

    Its value is a number that grows with each new holder. It needs the ``redis`` extra.

    Args:
        url: Such as ``redis://:password@host:6379/0``, ``rediss://...`` or ``unix:///path``.
        key: The lock's key. The number is kept in ``key + ":fence"``.
        ttl: The seconds for which a holder that dies keeps others out. The lock counts as lost
            once two thirds of this have passed since the last good renewal was sent.
        options: Those of :class:`~trio_lifecycle.Service`.
    """
    _arguments.instance("url", url, str)
    _arguments.instance("key", key, str)
    _arguments.seconds("ttl", ttl, zero=False, forever=False)
    url = _checked(url.strip())
    if not key:
        raise ValueError("key must not be empty")
    try:
        store = _Store(url, key, ttl)
        store.client()  # so that a URL that coredis cannot read is refused now
    except ImportError as error:
        raise ImportError(
            "redis_lock() needs coredis: install the extra trio-lifecycle[redis]"
        ) from error
    named(options, "redis_lock")

    async def hold(task_status: trio.TaskStatus[int]) -> None:
        await _Lease(store).hold(task_status)

    return Service(hold, **options)


def _checked(url: str) -> str:
    """Return the URL to give coredis. No error quotes any of it, since it may hold a password."""
    try:
        parts = urlsplit(url)
        has_place = parts.path if parts.scheme == "unix" else parts.hostname and parts.port != 0
    except ValueError:
        raise ValueError(
            "url has no valid host and port: any / ? # [ ] in its password must be percent-encoded"
        ) from None
    if parts.scheme not in ("redis", "rediss", "unix"):
        raise ValueError("url must begin with redis://, rediss:// or unix://")
    if not has_place:
        raise ValueError("url must name a host and port, or the path of a socket after unix://")
    database = parts.path.strip("/")
    if parts.scheme != "unix" and database and not database.isdecimal():
        # coredis would use database 0 instead, and say nothing.
        raise ValueError("the path of url must be the number of a database, as in redis://host/0")
    query = parse_qs(parts.query)
    is_decided = "ssl_check_hostname" in query or query.get("ssl_cert_reqs") == ["none"]
    if parts.scheme == "rediss" and not is_decided:
        # By default coredis accepts a certificate that was issued for any other host.
        return parts._replace(query=f"{parts.query}&ssl_check_hostname=true").geturl()
    return url


@dataclass(repr=False)
class _Store:
    url: str
    key: str
    ttl: float
    #: The highest fencing number that this process has seen, in any run.
    seen: int = 0

    def client(self) -> "Redis[bytes]":
        from coredis import Redis
        from coredis.retry import NoRetryPolicy

        # A script that was sent again in secret would spoil the count of time since it was sent.
        return Redis.from_url(self.url, decode_components=True, retry_policy=NoRetryPolicy())


class _Lease:
    def __init__(self, store: _Store) -> None:
        self._store = store
        self._token = secrets.token_hex(16)
        self._patience = min(store.ttl / 3, _ANSWER_WITHIN)
        #: Whether Redis may have our token, which includes a request that got no answer.
        self._may_hold = False

    async def hold(self, task_status: trio.TaskStatus[int]) -> None:
        try:
            number, sent_at = await self._take()
            task_status.started(number)
            await self._keep(sent_at)
        finally:
            if self._may_hold:
                await self._release()

    async def _take(self) -> tuple[int, float]:
        store = self._store
        with trio.CancelScope(relative_deadline=self._patience) as scope:
            async with store.client() as client:
                while True:
                    self._may_hold, sent_at = True, trio.current_time()
                    scope.deadline = sent_at + self._patience
                    is_ours, number = await self._run(client, _TAKE)
                    self._may_hold, store.seen = bool(is_ours), max(store.seen, number)
                    if is_ours:
                        return number, sent_at
                    note_reached()
                    scope.deadline = inf
                    await trio.sleep(_POLL)
        raise TimeoutError(f"Redis did not answer within {self._patience:.3g}s")

    async def _keep(self, sent_at: float) -> None:
        """Renew the lease, and raise once it is lost."""
        ttl, why = self._store.ttl, "Redis did not answer in time"
        with trio.move_on_at(sent_at + ttl * 2 / 3) as lease:
            while True:
                await trio.sleep_until(sent_at + ttl / 3)
                now = trio.current_time()
                try:
                    # A new connection each time, since the last may have died in silence.
                    with trio.fail_after(self._patience / 2):
                        is_renewed = await self._run_once(_RENEW)
                except Exception as error:
                    why = describe(next(leaves(error)))
                    await trio.sleep(min(_POLL, ttl / 20))
                    continue
                if not is_renewed:
                    why = "its key is gone, or is another's"
                    break
                sent_at, lease.deadline = now, now + ttl * 2 / 3
        # The leader must hear of this now, and not after an attempt to release it.
        self._may_hold = False
        raise TimeoutError(f"the lease on {self._store.key!r} could not be renewed: {why}")

    async def _release(self) -> None:
        try:
            with trio.fail_after(_RELEASE_WITHIN, shield=True):
                await self._run_once(_RELEASE)
        except Exception as error:
            why = one_line(describe(next(leaves(error))))
            text = "the lock %r may stay taken until it runs out: %s"
            log(logging.INFO, Inside().name, "lock_not_released", text, self._store.key, why)

    async def _run_once(self, script: str) -> Any:
        async with self._store.client() as client:
            return await self._run(client, script)

    async def _run(self, client: "Redis[bytes]", script: str) -> Any:
        store = self._store
        arguments: list[str | int] = [self._token, max(round(store.ttl * 1000), 1), store.seen]
        return await client.eval(script, [store.key, f"{store.key}:fence"], arguments)
