"""Turning what the user wrote into the addresses to listen on."""

import socket
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace

import trio

from ... import Address

_DEFAULT_PORT = 8000


@contextmanager
def naming(label: str) -> Iterator[None]:
    """Turn whatever goes wrong with an address into an OSError that names it."""
    try:
        yield
    except OSError as error:
        text = f"cannot listen on {label}: {error.strerror or error}"
        raise (OSError(error.errno, text) if error.errno else OSError(text)) from error
    except (ValueError, OverflowError) as error:
        raise OSError(f"cannot listen on {label}: {error}") from error


async def parse_bind(wanted: Address) -> Address:
    """Fill in an address from its label, which is in the form of Hypercorn's `bind`."""
    text = wanted.label
    with naming(text):
        if text.startswith("unix:"):
            return replace(wanted, path=text.removeprefix("unix:"))
        if text.startswith("fd://"):
            return replace(wanted, fd=int(text.removeprefix("fd://")))
        host, colon, number = text.strip().rpartition(":")
        if not colon or number.endswith("]"):
            host, number = text.strip(), str(_DEFAULT_PORT)
        if not number.isdecimal() or int(number) > 65535:
            raise ValueError("the port must be a number from 0 to 65535")
        host = host.strip("[]")
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        return replace(wanted, host=(await _hosts(host or None, family))[0], port=int(number))


async def resolve_all(host: str | None, port: int) -> list[Address]:
    """Return every address of `host`, or of this machine if it is None."""
    label = f"{host or '*'}:{port}"
    with naming(label):
        hosts = await _hosts(host, socket.AF_UNSPEC)
    # IPv4 goes first, since a machine without IPv6 is forgiven only once it has another socket.
    hosts.sort(key=lambda each: ":" in each)
    return [Address(label, each, port, v6_only=":" in each) for each in hosts]


async def _hosts(host: str | None, family: int) -> list[str]:
    found = await trio.socket.getaddrinfo(host, 0, family, socket.SOCK_STREAM, 0, socket.AI_PASSIVE)
    # Unlike the first field of an address, getnameinfo keeps the zone of a link-local host.
    numeric = socket.NI_NUMERICHOST | socket.NI_NUMERICSERV
    return list(dict.fromkeys(socket.getnameinfo(each[4], numeric)[0] for each in found))
