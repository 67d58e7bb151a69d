"""No setting for TLS ever leads to plain text."""

import socket
import ssl
from pathlib import Path

import pytest
from hypercorn.config import Config, Sockets

from trio_lifecycle.adapters import asgi_server

from .apps import Site, hosting
from .clients import OK, PLAIN, Wire, only
from .http3 import Http3, quic_address
from .test_sockets import failure_of

FOR_TLS = {
    "alpn_protocols": ["h2"],
    "ca_certs": "ca.pem",
    "ciphers": "ALL",
    "insecure_bind": "127.0.0.1:0",
    "keyfile": "key.pem",
    "keyfile_password": "hunter2",
    "quic_bind": "127.0.0.1:0",
    "ssl_handshake_timeout": 1,
    "verify_flags": ssl.VERIFY_X509_STRICT,
    "verify_mode": ssl.CERT_REQUIRED,
}


@pytest.fixture(params=["key first", "key last", "saved on Windows"])
def both(request, certificate, tmp_path):
    parts = [Path(certificate[name]).read_bytes() for name in ("certfile", "keyfile")]
    text = b"".join(reversed(parts) if request.param == "key first" else parts)
    if request.param == "saved on Windows":
        text = text.replace(b"\n", b"\r\n")
    (tmp_path / "both.pem").write_bytes(text)
    return str(tmp_path / "both.pem")


@only("http1-tls", "h2-tls")
async def test_a_certfile_alone_is_one_pem_with_the_key(wire, both):
    site = Site()
    async with hosting(site, PLAIN.config(certfile=both)) as (_, url):
        secure, plain = await wire.ask(url, "/version"), await PLAIN.ask(url)
    assert (url[:6], secure.body[:6], plain.status) == ("https:", b"https ", None)
    assert site.paths == ["/version"]


async def test_it_serves_http3_too(both):
    async with (
        hosting(Site(), PLAIN.config(certfile=both, quic_bind="127.0.0.1:0")) as (_, url),
        Http3(await quic_address([url])) as client,
    ):
        reply = await client.ask()
    assert reply.outcome == OK


async def test_a_certfile_alone_that_lacks_the_key_fails_the_start(certificate):
    error = await failure_of(asgi_server(Site(), PLAIN.config(certfile=certificate["certfile"])))
    assert certificate["certfile"] in str(error)
    assert "must hold the key too" in str(error)


@pytest.mark.parametrize("name", FOR_TLS)
async def test_a_setting_for_tls_with_no_certfile_fails_the_start(name):
    site = Site()
    error = await failure_of(asgi_server(site, PLAIN.config(**{name: FOR_TLS[name]})))
    assert f"({name}) but no certfile" in str(error)
    assert ("hunter2" in str(error), site.lifespan) == (False, [])


async def test_a_config_that_makes_its_own_context_gets_tls(certificate):
    class Own(Config):
        def create_ssl_context(self):
            return Config.from_mapping(certificate).create_ssl_context()

    async with hosting(Site(), Own.from_mapping(bind="127.0.0.1:0", errorlog=None)) as (_, url):
        secure, plain = await Wire("http1", tls=True).ask(url), await PLAIN.ask(url)
    assert (secure.outcome, plain.status) == (OK, None)


async def test_a_config_that_makes_no_context_for_its_certificate_fails_the_start(certificate):
    class Own(Config):
        def create_ssl_context(self):
            return None

    config = Own.from_mapping(certificate, bind="127.0.0.1:0")
    assert "returned None" in str(await failure_of(asgi_server(Site(), config)))


@pytest.mark.parametrize("has_certificate", [True, False])
async def test_own_sockets_that_disagree_about_tls_fail_the_start(has_certificate, certificate):
    class Own(Config):
        def create_sockets(self):
            return Sockets([], [sock], []) if has_certificate else Sockets([sock], [], [])

    with socket.create_server(("127.0.0.1", 0)) as sock:
        config = Own.from_mapping(certificate if has_certificate else {})
        error = await failure_of(asgi_server(Site(), config))
    assert (type(error), "secure" in str(error)) == (ValueError, True)
