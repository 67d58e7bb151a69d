"""Start orders.py, load it over HTTP/1 and HTTP/2, send SIGTERM mid-load, and count the orders."""

import argparse
import http.client
import json
import os
import socket
import sqlite3
import subprocess
import sys
import tempfile
import threading
import time
from contextlib import ExitStack, closing, contextmanager, suppress
from functools import partial
from pathlib import Path

import httpx
import trio

CLIENTS = 20
ORDER = b'{"item": "tea"}'
UPGRADE = b"GET / HTTP/1.1\r\nhost: x\r\nconnection: upgrade\r\nupgrade: "
BROKEN = [
    b"",
    b"POST /orders HTTP/1.1\r\nhost",
    b"\x00\xff is not HTTP\r\n\r\n",
    UPGRADE + b"h2c\r\nhttp2-settings: abc\r\n\r\n",
    UPGRADE + b"websocket\r\nsec-websocket-version: 13\r\nsec-websocket-key: a\r\n\r\nearly",
]


def free_ports(count):
    with ExitStack() as stack:
        sockets = [
            stack.enter_context(socket.create_server(("127.0.0.1", 0))) for _ in range(count)
        ]
        return [sock.getsockname()[1] for sock in sockets]


def connect(port):
    return closing(http.client.HTTPConnection("127.0.0.1", port, timeout=20))


def wait_until(condition, what, seconds=30):
    deadline = time.monotonic() + seconds
    while not condition():
        if time.monotonic() > deadline:
            raise TimeoutError(f"gave up waiting for {what}")
        time.sleep(0.02)


class Orders:
    """orders.py as a child process on loopback."""

    program = Path(__file__).with_name("orders.py")

    def __init__(self, folder, **settings):
        self.port, self.probe_port = free_ports(2)
        self.db = Path(folder, f"{self.port}.db")
        self.log = self.db.with_suffix(".log")
        settings.update(HOST="127.0.0.1", PORT=self.port, PROBE_PORT=self.probe_port)
        self.env = os.environ | {key: str(value) for key, value in settings.items()}
        self.env["ORDERS_DB"] = str(self.db)
        self.process = None

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        if self.process:
            self.process.kill()
            self.process.wait()

    def start(self):
        command = [sys.executable, self.program]
        with self.log.open("a") as log:
            self.process = subprocess.Popen(command, env=self.env, stderr=log)
        wait_until(self.is_ready, "the service to be ready")

    def check_alive(self):
        if self.process.poll() is not None:
            raise RuntimeError(f"the service has exited:\n{self.log.read_text()}")

    def is_ready(self):
        self.check_alive()
        with suppress(OSError), connect(self.probe_port) as connection:
            connection.request("GET", "/readyz")
            return connection.getresponse().status == 200

    def terminate(self):
        """Send SIGTERM, and return the exit status."""
        self.process.terminate()
        return self.process.wait(30)

    def open_db(self):
        return closing(sqlite3.connect(self.db, timeout=20, isolation_level=None))

    def stored(self):
        with self.open_db() as db:
            return {order_id for (order_id,) in db.execute("SELECT id FROM orders")}


@contextmanager
def in_threads(done, *clients):
    """Run each client in a thread. When the block ends, set `done` and wait for them."""
    threads = [threading.Thread(target=client) for client in clients]
    for thread in threads:
        thread.start()
    try:
        yield
    finally:
        done.set()
        for thread in threads:
            thread.join()


@contextmanager
def load(port, clients=CLIENTS):
    """Post orders over HTTP/1 until the block ends. Yield the ids acknowledged, and failures."""
    acknowledged, failures, done = [], [], threading.Event()

    def client(keep_alive):
        with connect(port) as connection:
            while not done.is_set():
                try:
                    connection.request("POST", "/orders", ORDER)
                    response = connection.getresponse()
                    body = response.read()
                    if response.status != 202:
                        raise http.client.HTTPException(response.status)
                    acknowledged.append(json.loads(body)["id"])
                except (OSError, http.client.HTTPException) as error:
                    failures.append(error)
                    connection.close()
                    done.wait(0.02)
                if not keep_alive:
                    connection.close()

    with in_threads(done, *(partial(client, i % 2) for i in range(clients))):
        yield acknowledged, failures


def http2_options(port):
    url = f"http://127.0.0.1:{port}"
    return {"base_url": url, "http1": False, "http2": True, "timeout": 20, "trust_env": False}


@contextmanager
def http2_load(port, connections=2, streams=5):
    """Post orders over HTTP/2 until the block ends. Yield the ids acknowledged."""
    acknowledged, done = [], threading.Event()

    async def post(client):
        while not done.is_set():
            try:
                response = await client.post("/orders", content=ORDER)
                acknowledged.append(response.raise_for_status().json()["id"])
            except httpx.HTTPError:
                await trio.sleep(0.02)

    async def connection():
        async with (
            httpx.AsyncClient(**http2_options(port)) as client,
            trio.open_nursery() as nursery,
        ):
            for _ in range(streams):
                nursery.start_soon(post, client)

    with in_threads(done, *[partial(trio.run, connection)] * connections):
        yield acknowledged


def broken_clients(port):
    """Misbehave until the block ends, without ever placing an order."""
    done = threading.Event()

    def send_and_fall_silent(data):
        with suppress(OSError), socket.create_connection(("127.0.0.1", port), 20) as sock:
            sock.sendall(data)
            done.wait()

    def upload_to_nowhere():
        with httpx.Client(**http2_options(port)) as client:
            while not done.wait(0.1):
                with suppress(httpx.HTTPError):
                    client.post("/nowhere", content=bytes(300_000))

    silent = [partial(send_and_fall_silent, data) for data in BROKEN]
    return in_threads(done, upload_to_nowhere, *silent)


def demonstrate(stall):
    """Return whether the service did what it should."""
    with tempfile.TemporaryDirectory() as folder, Orders(folder) as service:
        service.start()
        with (
            broken_clients(service.port),
            load(service.port) as (http1, _),
            http2_load(service.port) as http2,
            service.open_db() as db,
        ):

            def is_loaded():
                service.check_alive()
                return len(http1) >= 400 and len(http2) >= 100

            wait_until(is_loaded, "500 orders")
            if stall:
                db.execute("BEGIN EXCLUSIVE")  # the worker's thread now waits for this lock
            began = time.monotonic()
            status = service.terminate()
            took = time.monotonic() - began
        stored, log = service.stored(), service.log.read_text()
    acknowledged = {*http1, *http2}
    missing, unacknowledged = acknowledged - stored, stored - acknowledged
    print(log)
    print(f"acknowledged {len(acknowledged)}: {len(http1)} on HTTP/1, {len(http2)} on HTTP/2")
    print(f"stored {len(stored)}, missing {len(missing)}, unacknowledged {len(unacknowledged)}")
    print(f"exit status {status}, {took:.2f}s after SIGTERM\n")
    if stall:
        return status == 1
    return status == 0 and stored == acknowledged and "Terminated, clean" in log


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--runs", type=int, default=1)
    kinds = parser.add_mutually_exclusive_group()
    kinds.add_argument("--stall", action="store_true", help="lock the database before SIGTERM")
    kinds.add_argument("--deploy", action="store_true", help="deploy new code to two workers")
    arguments = parser.parse_args()
    from deploy import demonstrate_deploys  # It imports this file, so it cannot come first.

    run = demonstrate_deploys if arguments.deploy else partial(demonstrate, arguments.stall)
    good = sum(run() for _ in range(arguments.runs))
    print(f"{good} of {arguments.runs} runs went as they should")
    sys.exit(good != arguments.runs)
