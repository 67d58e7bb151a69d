"""One run of an ASGI server: sockets and certificate, lifespan startup, clients, and the end."""

import copy
import os
import socket

import trio
from hypercorn import Config

from ... import Address
from .._common import AsgiApp
from .._listen import Claim, Connection, Lease, Server
from . import _hypercorn, _settings, _tls
from ._connection import HttpConnection
from ._lifespan import Lifespan
from ._quic import QuicSocket
from ._site import Site

# The end of the turn is kept for the lifespan shutdown.
_LIFESPAN_SHARE = 0.05
_LIFESPAN_AT_MOST = 1.0


async def run_site(
    app: AsgiApp,
    config: Config,
    server: Server,
    task_status: trio.TaskStatus[list[str]],
    *,
    is_main: bool,
) -> None:
    config = copy.copy(config)
    site = Site(app, config, server, is_main=is_main)
    if Claim.kept_by(server.context) is None and not server.context.is_candidate:
        _settings.warn_of_ignored(config, server.context.name)
    tls = _tls.load_certificate(config)
    claim = await _settings.claim_sockets(config, server.context, has_tls=tls is not None)
    addresses = claim.addresses
    _tls.check_sockets(config, tls, addresses.values())
    datagrams = [lease for lease in addresses if lease.address.datagram]
    _hypercorn.advertise_quic(config, [lease.socket for lease in datagrams])
    quic = {lease: QuicSocket(site, lease) for lease in datagrams}

    def connect(lease: Lease, sock: trio.socket.SocketType) -> Connection:
        return quic.get(lease) or HttpConnection(site, sock, tls if addresses[lease].tls else None)

    async def serve() -> None:
        for lease in addresses:
            kind = " (QUIC)" if lease in quic else ""
            await config.log.info(
                "Running on %s%s (CTRL + C to quit)", _url(lease, addresses[lease]), kind
            )
        task_status.started(
            [_url(lease, addresses[lease]) for lease in addresses if lease not in quic]
        )
        try:
            await server.serve(
                claim, connect, time_to_keep=_time_for_lifespan, waits_of=lambda each: each.waits()
            )
        finally:
            site.own_up_to_losses()

    with _hypercorn.logging_for(config):
        await Lifespan(site).around(serve)


def _time_for_lifespan(seconds_left: float) -> float:
    return min(seconds_left * _LIFESPAN_SHARE, _LIFESPAN_AT_MOST)


def _url(lease: Lease, address: Address) -> str:
    name = lease.socket.getsockname()
    if lease.socket.family == socket.AF_INET:
        where = f"{name[0]}:{name[1]}"
    elif lease.socket.family == socket.AF_INET6:
        where = f"[{name[0]}]:{name[1]}"
    else:
        where = f"unix:{os.fsdecode(name)}"
    return f"{'https' if address.tls else 'http'}://{where}"
