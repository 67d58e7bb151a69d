"""Turning TLS on, so that a config that asks for it never gets plain text."""

import re
import ssl
import tempfile
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from pathlib import Path

from hypercorn import Config

from ... import Address

_NEED_A_CERTIFICATE = (
    "alpn_protocols",
    "ca_certs",
    "ciphers",
    "insecure_bind",
    "keyfile",
    "keyfile_password",
    "quic_bind",
    "ssl_handshake_timeout",
    "verify_flags",
    "verify_mode",
)
_CERTIFICATE = re.compile(rb"-----BEGIN CERTIFICATE-----.+?-----END CERTIFICATE-----", re.DOTALL)


def load_certificate(config: Config) -> ssl.SSLContext | None:
    """Return the context, or None if nothing asks for TLS. This fills in `config.keyfile`."""
    files = {name: getattr(config, name) for name in ("certfile", "keyfile", "ca_certs")}
    files = {name: path for name, path in files.items() if path is not None}
    if config.keyfile is None:
        config.keyfile = config.certfile
    try:
        context = config.create_ssl_context()
    except OSError as error:
        raise _naming_the_file(error, files) from error
    if context is None:
        default = Config()
        asked = [n for n in _NEED_A_CERTIFICATE if getattr(config, n) != getattr(default, n)]
        if asked and config.certfile is None:
            raise ValueError(
                f"the config has settings for TLS ({', '.join(asked)}) but no certfile: "
                "set certfile, or remove them to serve plain text"
            )
        if config.certfile is not None or config.ssl_enabled:
            raise ValueError("the config asks for TLS, but its create_ssl_context() returned None")
    return context


def _naming_the_file(error: OSError, files: dict[str, str]) -> OSError:
    # The ssl module never says which file it means.
    for name, path in files.items():
        try:
            open(path, "rb").close()
        except OSError as unreadable:
            why = f"cannot read the {name}: {unreadable.strerror}"
            return OSError(unreadable.errno, why, str(path))
    named = ", ".join(f"{name} {str(path)!r}" for name, path in files.items())
    hint = "" if "keyfile" in files else "; with no keyfile, the certfile must hold the key too"
    return ssl.SSLError(error.errno, f"cannot set up TLS with {named}: {error}{hint}")


def check_sockets(
    config: Config, context: ssl.SSLContext | None, addresses: Collection[Address]
) -> None:
    """Refuse sockets, from a config that makes its own, which disagree with it about TLS."""
    has_secure = any(address.tls for address in addresses)
    if has_secure and context is None:
        raise ValueError(
            "the config's create_sockets() made secure sockets, but it has no certfile"
        )
    if context is not None and not has_secure and not config.insecure_bind:
        raise ValueError("the config asks for TLS, but none of its sockets is a secure one")


@contextmanager
def certificates_alone(certfile: str) -> Iterator[str]:
    """Yield a copy of a PEM file without its key, since aioquic trips over most kinds of key."""
    chain = _CERTIFICATE.findall(Path(certfile).read_bytes().replace(b"\r\n", b"\n"))
    with tempfile.TemporaryDirectory() as folder:
        copy = Path(folder, "chain.pem")
        copy.write_bytes(b"".join(each + b"\n" for each in chain))
        yield str(copy)
