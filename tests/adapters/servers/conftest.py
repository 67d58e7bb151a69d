import tempfile

import pytest

from .clients import AUTHORITY, Wire

WIRES = {
    "http1": Wire("http1", tls=False),
    "http1-tls": Wire("http1", tls=True),
    "h2": Wire("h2", tls=False),
    "h2-tls": Wire("h2", tls=True),
    "h2c-upgrade": Wire("h2c", tls=False),
}


@pytest.fixture(scope="session")
def certificate(tmp_path_factory):
    """The settings that turn TLS on."""
    issued = AUTHORITY.issue_cert("127.0.0.1", "localhost")
    folder = tmp_path_factory.mktemp("certificate")
    issued.cert_chain_pems[0].write_to_path(folder / "cert.pem")
    issued.private_key_pem.write_to_path(folder / "key.pem")
    return {"certfile": str(folder / "cert.pem"), "keyfile": str(folder / "key.pem")}


@pytest.fixture(params=WIRES)
def wire(request, certificate):
    """Each way to speak HTTP over TCP. Use `only` to choose some."""
    return WIRES[request.param].using(certificate)


@pytest.fixture
def short_path():
    """A place for a Unix socket, whose path has a limit that pytest's folders may exceed."""
    with tempfile.TemporaryDirectory() as folder:
        yield f"{folder}/socket"
