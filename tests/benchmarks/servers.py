"""asgi_server: requests a second beside bare Hypercorn, and a stop with idle clients."""

import random
import re
import resource
import shutil
import socket
import subprocess
import sys
from contextlib import ExitStack, contextmanager
from functools import partial
from statistics import median

from .measuring import program, ratio, ratio_row, ratio_table, row, sample, seconds, table

SERVERS = {"bare": "bare_hypercorn", "ours": "our_asgi_server", "control": "bare_hypercorn"}
LOADS = "HTTP/1, kept alive", "HTTP/1, a new connection each", "HTTP/2"
CLIENTS, REQUESTS = 10, 50  # at once, and in a round
IDLE = 1, 500, 5_000


@contextmanager
def server(name):
    with program(name) as (process, url):
        yield process, int(url.rsplit(":", 1)[1])


def connect(stack, port):
    address = "127.0.0.1", port
    return [stack.enter_context(socket.create_connection(address, 20)) for _ in range(CLIENTS)]


def ask(connections, headers=b""):
    for connection in connections:
        connection.sendall(b"GET / HTTP/1.1\r\nhost: x\r\n%s\r\n" % headers)
    for connection in connections:
        while not (chunk := connection.recv(4096)).endswith(b"ok"):
            if not chunk:
                raise ConnectionError("the server hung up")


def kept_alive(connections):
    for _ in range(REQUESTS // CLIENTS):
        ask(connections)


def new_connections(port, requests=REQUESTS):
    for _ in range(requests // CLIENTS):
        with ExitStack() as stack:
            connections = connect(stack, port)
            ask(connections, b"connection: close\r\n")
            for connection in connections:
                connection.recv(1)  # the server's close is part of the work


def http2_seconds(port):
    """Go by h2load's own clock, which leaves out its start."""
    command = ["h2load", f"-n{2 * REQUESTS}", f"-m{CLIENTS}", f"http://127.0.0.1:{port}/"]
    out = subprocess.run(command, capture_output=True, text=True, check=True, timeout=60).stdout
    if f" {2 * REQUESTS} succeeded" not in out:
        raise ConnectionError(out)
    return REQUESTS / float(re.search(r"([\d.]+) req/s", out)[1])


def request_times():
    """Start the servers side by side. Return the times of their rounds, for each load."""
    with ExitStack() as stack:
        loads = {load: {} for load in LOADS}
        for key in random.sample(list(SERVERS), len(SERVERS)):
            _, port = stack.enter_context(server(SERVERS[key]))
            loads[LOADS[0]][key] = partial(seconds, kept_alive, connect(stack, port))
            loads[LOADS[1]][key] = partial(seconds, new_connections, port)
            loads[LOADS[2]][key] = partial(http2_seconds, port)
        return {load: sample(measures, 9) for load, measures in loads.items()}


def requests():
    # A process may be lucky for its whole life, so use many. The control shows the noise left.
    sets = [request_times() for _ in range(11)]
    table("requests a second", "bare", "ours", "ratio", "control", "limit", "aim")
    for load in LOADS:
        times = [each[load] for each in sets]
        rates = [REQUESTS / median(median(t[key]) for t in times) for key in ("bare", "ours")]
        ratios = [median(ratio(t["bare"], t[key]) for t in times) for key in ("ours", "control")]
        row(load, *(f"{rate:,.0f}" for rate in rates), *(f"{r:.2f}" for r in ratios), 0.97, 1.05)


def stop_with_idle(count):
    """Return the seconds that the stop took: on the clock, and on the processor."""
    with server("our_timed_stop") as (process, port), ExitStack() as stack:
        for _ in range(0, count, CLIENTS):
            connections = connect(stack, port)
            ask(connections)
        for connection in connections[count:]:
            connection.close()
        process.terminate()
        clean, clock, processor = process.stdout.readline().split()
    if clean != b"True":
        raise RuntimeError(f"the stop with {count} idle connections was not clean")
    return float(clock), float(processor)


def stops():
    samples = sample({count: partial(stop_with_idle, count) for count in IDLE}, 3)
    clock, processor = ([median(s[i] for s in samples[n]) for n in IDLE] for i in range(2))
    table("to stop, with idle connections", *(f"{count:,}" for count in IDLE))
    row("ms on the clock", *(f"{time * 1000:,.0f}" for time in clock))
    row("ms on the processor", *(f"{time * 1000:,.0f}" for time in processor))
    # The linger is spent asleep, and overlaps with the work, so only the processor leaves it out.
    ratio_table()
    ratio_row("5,000 against 500, on the processor", [processor[2] / processor[1]], 14)


def main():
    if not shutil.which("h2load"):
        sys.exit("The servers topic needs h2load, from Debian's nghttp2-client.")
    # The children inherit this limit.
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, min(hard, 4 * max(IDLE))), hard))
    requests()
    stops()
