"""Checking the URL of a Redis server. No error quotes any of it, since it may hold a password."""

from contextlib import suppress
from urllib.parse import SplitResult, parse_qs, parse_qsl, urlencode, urlsplit

_ENCODE = "any / ? # @ [ ] in its password must be percent-encoded"
_MAY_HOLD_AT = ("password", "username", "client_name", "ssl_")


def checked(url: object) -> str:
    """Return the URL to give coredis."""
    if not isinstance(url, str):
        raise TypeError(f"url must be a str, not a {type(url).__name__}")
    parts = _split(url.strip())
    if parts.scheme not in ("redis", "rediss", "unix"):
        raise ValueError("url must begin with redis://, rediss:// or unix://")
    if _is_cut_in_password(parts):
        raise ValueError(f"url has an @ after its host: {_ENCODE}")
    if not (parts.path if parts.scheme == "unix" else parts.hostname and parts.port != 0):
        raise ValueError("url must name a host and port, or the path of a socket after unix://")
    database = parts.path.strip("/")
    if parts.scheme != "unix" and database and not database.isdecimal():
        # coredis would use database 0 instead, and say nothing.
        raise ValueError("the path of url must be the number of a database, as in redis://host/0")
    if parts.scheme != "rediss":
        return url.strip()
    query = {name: values[0] for name, values in parse_qs(parts.query).items()}
    if query.get("ssl_cert_reqs") != "none":
        # By default coredis accepts a certificate that was issued for any other host.
        query.setdefault("ssl_check_hostname", "true")
    if "ssl_certfile" in query:
        # It would ignore a file that holds both the certificate and its key.
        query.setdefault("ssl_keyfile", query["ssl_certfile"])
    return parts._replace(query=urlencode(query)).geturl()


def _split(url: str) -> SplitResult:
    # Python's own error quotes the URL, so it must not even be the context of ours.
    with suppress(ValueError):
        parts = urlsplit(url)
        if parts.scheme != "unix":
            _ = parts.port, (parts.hostname or "").encode("idna")
        return parts
    raise ValueError(f"url has no valid host and port: {_ENCODE}")


def _is_cut_in_password(parts: SplitResult) -> bool:
    """Tell whether a piece of the password would pass for the address, which errors do show."""
    if parts.scheme == "unix" and parts.netloc.rpartition("@")[2] and "@" in parts.path:
        return True
    return "@" in parts.fragment or any(
        "@" in name or ("@" in value and not name.startswith(_MAY_HOLD_AT))
        for name, value in parse_qsl(parts.query, keep_blank_values=True)
    )
