"""Two copies of the orders example behind real HAProxy, restarted in turn under load."""

import subprocess
import time
from contextlib import contextmanager, suppress

import pytest

from docs.examples.demo import Orders, connect, free_ports, load, wait_until

pytestmark = [pytest.mark.haproxy, pytest.mark.timeout(300)]

CONFIG = """
defaults
    mode http
    retries 0
    timeout connect 5s
    timeout client 20s
    timeout server 20s
listen orders
    bind 127.0.0.1:{port}
    balance roundrobin
    option httpchk GET /readyz
    timeout check 2s
    stats uri /stats
    default-server check inter 1s fall 2 rise 2
    server a 127.0.0.1:{a.port} port {a.probe_port}
    server b 127.0.0.1:{b.port} port {b.probe_port}
"""


@contextmanager
def haproxy(folder, a, b):
    (port,) = free_ports(1)
    config = folder / "haproxy.cfg"
    config.write_text(CONFIG.format(port=port, a=a, b=b))
    with subprocess.Popen(["haproxy", "-db", "-f", config], stderr=subprocess.DEVNULL) as process:
        try:
            yield port
        finally:
            process.kill()


def both_are_up(port):
    with suppress(OSError), connect(port) as connection:
        connection.request("GET", "/stats;csv")
        rows = [row.split(",") for row in connection.getresponse().read().decode().splitlines()]
        return sum(row[1] in ("a", "b") and "UP" in row for row in rows) == 2


def roll(folder, **settings):
    """Return the failed requests."""
    with Orders(folder, **settings) as a, Orders(folder, **settings) as b:
        a.start()
        b.start()
        with haproxy(folder, a, b) as port:
            wait_until(lambda: both_are_up(port), "HAProxy")
            time.sleep(3)  # HAProxy takes a copy for up before it has polled it even once
            statuses = []
            with load(port) as (acknowledged, failures):
                while len(statuses) < 4 or len(acknowledged) < 5000:
                    time.sleep(0.5)
                    copy = (a, b)[len(statuses) % 2]
                    statuses.append(copy.terminate())
                    copy.start()
                    wait_until(lambda: both_are_up(port), "HAProxy to see the new copy")
        statuses += [a.terminate(), b.terminate()]
    print(
        f"\n{settings or 'defaults'}: {len(statuses) - 2} restarts, "
        f"{len(acknowledged)} orders acknowledged, {len(failures)} requests failed"
    )
    assert set(statuses) == {0}
    assert set(acknowledged) <= a.stored() | b.stored()
    return failures


def test_a_rolling_restart_fails_no_request(tmp_path):
    assert roll(tmp_path) == []


def test_without_a_drain_delay_requests_do_fail(tmp_path):
    assert roll(tmp_path, DRAIN_DELAY=0)
