"""Reading a Hypercorn `Config`: its addresses, its certificate, and what has no effect here."""

import logging
import ssl
from collections.abc import Iterator
from dataclasses import replace

from hypercorn import Config

from ..._base._log import log
from ..._core._inside import Inside
from .._listen import Address, Claim, Lease, parse_bind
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
_FOR_TLS = (
    "alpn_protocols",
    "ca_certs",
    "certfile",
    "ciphers",
    "insecure_bind",
    "keyfile",
    "keyfile_password",
    "quic_bind",
    "ssl_handshake_timeout",
    "verify_flags",
    "verify_mode",
)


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
    if not config.ssl_enabled:
        yield from ((name, "TLS is off without both certfile and keyfile") for name in _FOR_TLS)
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


def load_certificate(config: Config) -> ssl.SSLContext | None:
    files = {name: getattr(config, name) for name in ("certfile", "keyfile", "ca_certs")}
    files = {name: path for name, path in files.items() if path is not None}
    try:
        return config.create_ssl_context()
    except OSError as error:
        # The ssl module never says which file it means.
        for name, path in files.items():
            try:
                open(path, "rb").close()
            except OSError as unreadable:
                why = f"cannot read the {name}: {unreadable.strerror}"
                raise OSError(unreadable.errno, why, str(path)) from error
        named = ", ".join(f"{name} {str(path)!r}" for name, path in files.items())
        raise ssl.SSLError(error.errno, f"cannot set up TLS with {named}: {error}") from error


async def claim_sockets(config: Config, inside: Inside) -> Claim:
    plain = Address(
        "",
        backlog=config.backlog,
        reuse_port=config.workers > 1,
        umask=config.umask,
        user=config.user,
        group=config.group,
    )
    kinds = replace(plain, tls=True), plain, replace(plain, tls=True, datagram=True)

    def ready_made() -> list[Lease]:
        pairs = zip(kinds, _hypercorn.sockets_of_subclass(config), strict=True)
        return [Lease(kind, sock) for kind, sockets in pairs for sock in sockets]

    async def wanted() -> list[Address]:
        binds = [[], config.bind, []]
        if config.ssl_enabled:
            binds = [config.bind, config.insecure_bind, config.quic_bind]
        return [
            await parse_bind(replace(kind, label=str(label)))
            for kind, labels in zip(kinds, binds, strict=True)
            for label in labels
        ]

    return await Claim.make(
        inside, wanted, ready_made if _hypercorn.makes_sockets(config) else None
    )
