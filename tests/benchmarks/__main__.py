"""Measure everything side by side, and print one table. docs/performance.md has the method."""

import gc
import platform
import random
import socket
import subprocess
import sys
import time
import tracemalloc
from contextlib import ExitStack, contextmanager
from functools import partial
from itertools import pairwise
from pathlib import Path
from statistics import median

import trio

from trio_lifecycle.testing import ManualToken

from .contenders import CONTENDERS

SIZES = (100, 1_000, 10_000)
STACK, PARALLEL = "ours, as a stack", "ours, after=()"


def sample(measures, rounds):
    """Take the measures in turn, again and again, so that a noisy moment hits all alike."""
    samples = {name: [] for name in measures}
    order = list(measures)
    for _ in range(rounds + 1):
        for name in order:
            gc.collect()
            samples[name].append(measures[name]())
        order.reverse()
    return {name: values[1:] for name, values in samples.items()}


def ratio(these, those):
    """Compare within each round, since a shared machine changes speed between rounds."""
    return median(this / that for this, that in zip(these, those, strict=True))


def seconds(fn, *args):
    began = time.perf_counter()
    fn(*args)
    return time.perf_counter() - began


def bytes_each(contender, n):
    sizes = []

    def measure():
        gc.collect()
        sizes.append(tracemalloc.get_traced_memory()[0])

    gc.collect()
    tracemalloc.start()
    contender(n, measure)
    tracemalloc.stop()
    return sizes[0] / n


async def pass_items(iterate, n=20_000):
    send, receive = trio.open_memory_channel(100)

    async def produce():
        with send:
            for item in range(n):
                await send.send(item)

    async with trio.open_nursery() as nursery:
        nursery.start_soon(produce)
        async for _ in iterate(receive):
            pass


@contextmanager
def program(name):
    command = [sys.executable, Path(__file__).with_name("programs.py"), name]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL) as process:
        try:
            yield process, process.stdout.readline().decode().strip()
        finally:
            process.kill()


def ask(connections, rounds=5):
    for _ in range(rounds):
        for connection in connections:
            connection.sendall(b"GET / HTTP/1.1\r\nhost: x\r\n\r\n")
        for connection in connections:
            while not (chunk := connection.recv(4096)).endswith(b"ok"):
                if not chunk:
                    raise ConnectionError("the server hung up")


def request_rates(names):
    """Start these servers side by side. Return each one's rate against the first's."""
    with ExitStack() as stack:
        measures = {}
        for i, name in random.sample(list(enumerate(names)), len(names)):
            _, url = stack.enter_context(program(name))
            address = ("127.0.0.1", int(url.rsplit(":", 1)[1]))
            clients = [
                stack.enter_context(socket.create_connection(address, 20)) for _ in range(10)
            ]
            measures[i] = partial(seconds, ask, clients)
        times = sample(measures, 21)
    return [ratio(times[0], times[i]) for i in range(1, len(names))]


def time_to_exit(name):
    with program(name) as (process, _):
        time.sleep(0.05)
        began = time.perf_counter()
        process.terminate()
        process.wait()  # with a timeout it would poll, which would blur the figure
        return time.perf_counter() - began


def main():
    times = {
        n: sample({k: partial(seconds, c, n, list) for k, c in CONTENDERS.items()}, rounds)
        for n, rounds in zip(SIZES, (201, 61, 11), strict=True)
    }
    memory = {name: bytes_each(contender, SIZES[-1]) for name, contender in CONTENDERS.items()}
    loops = {"plain": aiter, "drain": ManualToken().drain}
    items = sample({k: partial(seconds, trio.run, pass_items, f) for k, f in loops.items()}, 9)
    names = "our_idle_app", "bare_signal_handler"
    exits = sample({name: partial(time_to_exit, name) for name in names}, 61)
    sigterm = ratio(exits["our_idle_app"], exits["bare_signal_handler"])

    # A process may be lucky for its whole life, so use many. The third shows the noise left.
    servers = "bare_hypercorn", "our_asgi_server", "bare_hypercorn"
    rates = [request_rates(servers) for _ in range(41)]
    requests, noise = map(median, zip(*rates, strict=True))

    print(f"Python {platform.python_version()}, Trio {trio.__version__}, {platform.machine()}\n")
    row("measure", *(f"{n:,}" for n in SIZES), "must reach", "aim")
    row(*["---"] * 6)
    for name in CONTENDERS:
        row(f"{name}: ms", *(f"{median(times[n][name]) * 1000:,.1f}" for n in SIZES), "", "")
    for name in CONTENDERS:
        row(f"{name}: bytes a service", "", "", f"{memory[name]:,.0f}", "", "")

    def against(ours, theirs):
        return [ratio(times[n][ours], times[n][theirs]) for n in SIZES]

    def growth(name):
        typical = [median(times[n][name]) for n in SIZES]
        return [larger / smaller for smaller, larger in pairwise(typical)]

    ratios("stack, against by hand", against(STACK, "by hand, in order"), 1.0, 0.7)
    ratios("parallel, against a bare nursery", against(PARALLEL, "bare nursery"), 2.5, 2.0)
    ratios("memory, against by hand", [memory[STACK] / memory["by hand, in order"]], 1.0, 0.75)
    ratios("ten times the services, stack", growth(STACK), 14, 11)
    ratios("ten times the services, parallel", growth(PARALLEL), 14, 11)
    ratios("drain, against async for", [ratio(items["drain"], items["plain"])], 1.2, 1.05)
    ratios("requests a second, against Hypercorn", [requests], 0.95, 0.99)
    ratios("control: Hypercorn against itself", [noise], "", "")
    ratios("SIGTERM to exit, against a handler", [sigterm], 1.2, 1.05)


def ratios(label, values, must, aim):
    cells = [f"{value:.2f}" for value in values]
    row(label, *[""] * (len(SIZES) - len(cells)), *cells, must, aim)


def row(label, *cells):
    print(f"| {label:38} |", *(f"{cell:>10} |" for cell in cells))


main()
