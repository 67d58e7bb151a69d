"""Start orders.py, load it with 20 clients, send SIGTERM mid-load, and count the orders."""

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
from pathlib import Path

CLIENTS = 20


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
        command = [sys.executable, Path(__file__).with_name("orders.py")]
        with self.log.open("a") as log:
            self.process = subprocess.Popen(command, env=self.env, stderr=log)
        wait_until(self.is_ready, "the service to be ready")

    def is_ready(self):
        if self.process.poll() is not None:
            raise RuntimeError(f"the service has exited:\n{self.log.read_text()}")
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
def load(port, clients=CLIENTS):
    """Post orders until the block ends. Yield the lists of ids acknowledged, and of failures."""
    acknowledged, failures, done = [], [], threading.Event()

    def client(keep_alive):
        with connect(port) as connection:
            while not done.is_set():
                try:
                    connection.request("POST", "/orders", b'{"item": "tea"}')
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

    threads = [threading.Thread(target=client, args=[i % 2]) for i in range(clients)]
    for thread in threads:
        thread.start()
    try:
        yield acknowledged, failures
    finally:
        done.set()
        for thread in threads:
            thread.join()


def demonstrate(stall):
    """Return whether the service did what it should."""
    with tempfile.TemporaryDirectory() as folder, Orders(folder) as service:
        service.start()
        with load(service.port) as (acknowledged, _), service.open_db() as db:
            wait_until(lambda: len(acknowledged) >= 500, "500 orders")
            if stall:
                db.execute("BEGIN EXCLUSIVE")  # the worker's thread now waits for this lock
            began = time.monotonic()
            status = service.terminate()
            took = time.monotonic() - began
        stored, log = service.stored(), service.log.read_text()
    missing = set(acknowledged) - stored
    print(log)
    print(f"acknowledged {len(acknowledged)}, stored {len(stored)}, missing {len(missing)}")
    print(f"exit status {status}, {took:.2f}s after SIGTERM\n")
    return status == 1 if stall else status == 0 and not missing


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--runs", type=int, default=1)
    parser.add_argument("--stall", action="store_true", help="lock the database before SIGTERM")
    arguments = parser.parse_args()
    good = sum(demonstrate(arguments.stall) for _ in range(arguments.runs))
    print(f"{good} of {arguments.runs} runs went as they should")
    sys.exit(good != arguments.runs)
