"""A `unix:` address under a master."""

import socket


def release_at(path):
    with socket.socket(socket.AF_UNIX) as sock:
        sock.settimeout(20)
        sock.connect(str(path))
        sock.sendall(b"GET / HTTP/1.0\r\n\r\n")
        with sock.makefile("rb") as answer:
            return answer.read().partition(b"\r\n\r\n")[2].split()[0]


def test_workers_and_deploys_share_a_socket_file_but_take_no_other_programs(site):
    site.release("v1", web=["unix:web.sock"])
    site.start()
    site.deploy("v2", web=["unix:web.sock"])
    site.expect_serving("v2")
    with socket.socket(socket.AF_UNIX) as other:
        other.bind(str(site.folder / "other.sock"))
        other.listen()
        site.release("v3", web=["unix:other.sock"])
        result = site.begin("reload")()
    (site.folder / "other.sock").unlink()
    assert (result["ok"], "another program is answering" in result["text"]) == (False, True)
    assert release_at(site.folder / "web.sock") == b"v2"
    site.stop()
