"""Reading a Hypercorn `Config`: its addresses, and what has no effect here."""

import logging
from collections.abc import Iterator
from dataclasses import replace

from hypercorn import Config

from ... import Address, ServiceContext
from ..._base._log import log
from .._listen import Endpoint, ListenerSet, parse_bind
from . import _hypercorn

_NO_EFFECT = {
    "application_path": "the app is the one passed to asgi_server()",
    "daemon": "there are no worker processes",
    "debug": "it is for Hypercorn's own command",
    "graceful_timeout": "the lifecycle's budget takes its place; to cap that, pass stop_timeout=",
    "pid_path": "it is for Hypercorn's own command",
    "use_reloader": "it is for Hypercorn's own command",
    "workers": "there is one process, though it does turn on SO_REUSEPORT",
    "wsgi_max_body_size": "pass it to Hypercorn's WSGI middleware instead",
}


def warn_of_ignored(config: Config, server: str) -> None:
    default = Config()
    for name, why in _ignored(config):
        if getattr(config, name, None) != getattr(default, name, None):
            text = "%r ignores Hypercorn's setting %s: %s"
            log(logging.WARNING, server, "ignored_setting", text, server, name, why)


def _ignored(config: Config) -> Iterator[tuple[str, str]]:
    yield from _NO_EFFECT.items()
    if config.worker_class != "trio":
        yield "worker_class", "it runs on Trio"
    if not any(str(bind).startswith("unix:") for bind in [*config.bind, *config.insecure_bind]):
        yield from ((name, "it is for unix: sockets") for name in ("umask", "user", "group"))
    elif config.user is None or config.group is None:
        yield from ((name, "set both user and group") for name in ("user", "group"))
    if config.max_requests is None:
        yield "max_requests_jitter", "max_requests is not set"
    if config.statsd_host is None:
        yield from (
            (name, "statsd_host is not set") for name in ("statsd_prefix", "dogstatsd_tags")
        )


async def open_sockets(config: Config, context: ServiceContext, *, has_tls: bool) -> ListenerSet:
    plain = Address(
        "",
        backlog=config.backlog,
        reuse_port=config.workers > 1,
        umask=config.umask,
        user=config.user,
        group=config.group,
    )
    kinds = replace(plain, tls=True), plain, replace(plain, tls=True, datagram=True)

    def ready_made() -> list[Endpoint]:
        pairs = zip(kinds, _hypercorn.sockets_of_subclass(config), strict=True)
        return [Endpoint(kind, sock) for kind, sockets in pairs for sock in sockets]

    async def wanted() -> list[Address]:
        binds = [[], config.bind, []]
        if has_tls:
            binds = [config.bind, config.insecure_bind, config.quic_bind]
        return [
            await parse_bind(replace(kind, label=str(label)))
            for kind, labels in zip(kinds, binds, strict=True)
            for label in labels
        ]

    return await ListenerSet.make(
        context, wanted, ready_made if _hypercorn.makes_sockets(config) else None
    )
