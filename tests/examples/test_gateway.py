"""The gateway example, in real processes, with a real Redis and a receiver of its own."""

import itertools
import json
import os
import signal
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from functools import partial
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from typing import NamedTuple

import httpx
import pytest

from docs.examples import demo
from tests.redis_server import RedisServer, needs_redis

EXAMPLES = Path(__file__).parents[2] / "docs" / "examples"
COMMAND = [sys.executable, "-m", "trio_lifecycle"]
PATIENCE = 90
SLOW_RATE = 5

pytestmark = pytest.mark.timeout(600)
wait_until = partial(demo.wait_until, seconds=PATIENCE)


class Delivery(NamedTuple):
    path: str
    id: str
    body: bytes
    time: float


class Receive(BaseHTTPRequestHandler):
    """Takes every event, but one whose body ends in "!" only at the second attempt."""

    def do_POST(self):
        body = self.rfile.read(int(self.headers["Content-Length"]))
        event_id = self.headers["Webhook-Id"]
        if body.endswith(b"!") and event_id not in self.server.refused:
            self.server.refused.add(event_id)
            self.send_response(500)
        else:
            self.server.taken.append(Delivery(self.path, event_id, body, time.monotonic()))
            self.send_response(204)
        self.end_headers()

    def log_message(self, *args):
        pass


@pytest.fixture
def receiver():
    with ThreadingHTTPServer(("127.0.0.1", 0), Receive) as server:
        server.socket.listen(128)
        server.taken, server.refused = [], set()
        thread = threading.Thread(target=server.serve_forever, args=[0.05])
        thread.start()
        yield server
        server.shutdown()
        thread.join()


@pytest.fixture
def redis(tmp_path):
    with RedisServer(tmp_path / "redis", persistent=True) as server:
        yield server


def free_ports():
    """Return ports for the API, the probes and the metrics, with the one after the last free."""
    while True:
        ports = demo.free_ports(3)
        with suppress(OSError, OverflowError):
            ThreadingHTTPServer(("127.0.0.1", ports[2] + 1), Receive).server_close()
            if ports[2] + 1 not in ports:
                return ports


class Gateway:
    def __init__(self, folder, redis, receiver, client):
        self.folder, self.redis, self.receiver, self.client = folder, redis, receiver, client
        self.port, self.probe_port, self.metrics_port = free_ports()
        self.tenants = folder / "tenants.toml"
        self.log = folder / "gateway.log"
        self.acknowledged = {}  # by id: the tenant and the body
        self.process = None

    def configure(self, **plans):
        url = f"http://127.0.0.1:{self.receiver.server_port}"
        tables = (
            f'[{name}]\nurl = "{url}/{name}/{version}"\nrate = {rate}\n'
            for name, (version, rate) in plans.items()
        )
        self.tenants.write_text("".join(tables))

    def start(self, *runner):
        settings = {
            "HOST": "127.0.0.1",
            "PORT": self.port,
            "PROBE_PORT": self.probe_port,
            "METRICS_PORT": self.metrics_port,
            "REDIS_URL": self.redis.url,
            "TENANTS": self.tenants,
            "RETRY_AFTER": 1,
            "no_proxy": "*",
        }
        with self.log.open("wb") as log:
            self.process = subprocess.Popen(
                [*runner, EXAMPLES / "gateway.py"],
                cwd=self.folder,
                env=os.environ | {key: str(value) for key, value in settings.items()},
                stdout=log,
                stderr=log,
            )
        wait_until(lambda: self.probe("readyz") == 200, "readiness")

    def terminate(self):
        self.process.terminate()
        return self.process.wait(PATIENCE)

    def probe(self, name):
        assert self.process.poll() is None
        with suppress(httpx.TransportError):
            return self.client.get(f"http://127.0.0.1:{self.probe_port}/{name}").status_code

    def command(self, name, *args):
        words = [*COMMAND, name, "--timeout", str(PATIENCE), "gateway.sock", *args]
        return subprocess.run(words, cwd=self.folder, capture_output=True, text=True, timeout=180)

    def workers(self):
        return json.loads(self.command("status", "--json").stdout)["workers"]

    def metrics(self):
        ports = self.metrics_port, self.metrics_port + 1
        return [self.client.get(f"http://127.0.0.1:{port}/").text for port in ports]

    def post(self, tenant, body=b"{}"):
        response = self.client.post(f"http://127.0.0.1:{self.port}/events/{tenant}", content=body)
        if response.status_code == 202:
            self.acknowledged[response.json()["id"]] = tenant, body
        return response.status_code

    @contextmanager
    def load(self, *tenants):
        """Post to each tenant all through the block. Yield the statuses, as they come."""
        statuses, done = [], threading.Event()

        def send(tenant):
            for number in itertools.count():
                body = f"{tenant} {number}{'' if number % 20 else '!'}"
                statuses.append(self.post(tenant, body.encode()))
                if done.wait(0.04):
                    return

        with ThreadPoolExecutor(len(tenants)) as pool:
            senders = [pool.submit(send, tenant) for tenant in tenants]
            try:
                yield statuses
            finally:
                done.set()
            for sender in senders:
                sender.result()

    def wait_for_deliveries(self, path, count=10):
        """Wait until `path` has had `count` more."""
        taken, start = self.receiver.taken, len(self.receiver.taken)
        wait_until(lambda: sum(each.path == path for each in taken[start:]) >= count, path)

    def wait_for_all(self):
        def missing():
            taken = {(e.id, (e.path.split("/")[1], e.body)) for e in self.receiver.taken[:]}
            return self.acknowledged.items() - taken

        wait_until(lambda: not missing(), "every acknowledged event, at its own tenant's URL")


@pytest.fixture
def gateway(tmp_path, redis, receiver):
    no_reuse = httpx.Limits(max_keepalive_connections=0)
    with httpx.Client(timeout=PATIENCE, limits=no_reuse, trust_env=False) as client:
        gateway = Gateway(tmp_path, redis, receiver, client)
        yield gateway
    if gateway.process is not None:
        try:
            gateway.terminate()
        finally:
            gateway.process.kill()
            print(gateway.log.read_text())


def service(worker, name):
    [found] = (each for each in worker["lifecycle"]["services"] if each["name"] == name)
    return found


def restarts(workers, tenant):
    members = (member for worker in workers for member in service(worker, "tenants")["members"])
    return [member["restarts"] for member in members if member["name"] == f"tenants/{tenant}"]


def sweepers(gateway):
    return sum('sweep",state="running"} 1.0' in text for text in gateway.metrics())


def test_the_plumbing_is_under_25_lines():
    _, rest = (EXAMPLES / "gateway.py").read_text().split("# The plumbing begins.\n")
    plumbing, after = rest.split("# The plumbing ends.\n")
    assert len([line for line in plumbing.splitlines() if line]) < 25
    assert not after


def read_plans(path):
    command = [sys.executable, "-c", "import trio, webhooks; print(*trio.run(webhooks.read_plans))"]
    env = os.environ | {"TENANTS": str(path)}
    return subprocess.run(command, cwd=EXAMPLES, env=env, text=True, capture_output=True)


def test_the_sample_tenants_are_valid_also_as_windows_saves_them(tmp_path):
    sample, copy = EXAMPLES / "tenants.toml", tmp_path / "tenants.toml"
    copy.write_text(sample.read_text(), "utf-8-sig", newline="\r\n")
    assert read_plans(sample).stdout == read_plans(copy).stdout == "acme globex\n"


def test_a_rate_in_quotes_is_refused_with_its_cause(tmp_path):
    path = tmp_path / "tenants.toml"
    path.write_text('acme = {url = "http://127.0.0.1/", rate = "50"}')
    assert "tenant 'acme': rate must be a number" in read_plans(path).stderr


@needs_redis
def test_two_workers_deliver_every_acknowledged_event(gateway, redis, receiver):
    plans = {"acme": ("v1", 200), "globex": ("v1", 200), "slow": ("v1", SLOW_RATE)}
    gateway.configure(**plans)
    gateway.start(*COMMAND, "serve", "--workers", "2")
    wait_until(lambda: gateway.command("status").returncode == 0, "both workers")

    with gateway.load("acme", "globex") as statuses:
        # The workers share one rate. A slow machine can only make this take longer.
        began = time.monotonic()
        assert [gateway.post("slow") for _ in range(11)] == [202] * 11
        wait_until(lambda: sum(e.path == "/slow/v1" for e in receiver.taken) >= 11, "the backlog")
        # Each worker may have taken a turn before the first event came, which leaves 8 gaps.
        assert max(e.time for e in receiver.taken if e.path == "/slow/v1") - began >= 8 / SLOW_RATE
        wait_until(lambda: sweepers(gateway) == 1, "one sweeper")
        assert any('gateway_deliveries_total{outcome="delivered"' in m for m in gateway.metrics())

        # One tenant restarts, in each worker.
        before = gateway.workers()
        assert gateway.command("restart", "tenants/acme").returncode == 0
        after = gateway.workers()
        assert restarts(after, "acme") == [count + 1 for count in restarts(before, "acme")]
        assert restarts(after, "globex") == restarts(before, "globex")
        pids = {worker["pid"] for worker in after}
        assert len(pids) == 2

        # A bad file changes nothing.
        gateway.configure(acme=("v1", -1))
        failed = gateway.command("reload")
        assert failed.returncode == 1
        assert "tenant 'acme': rate must be a number above 0" in failed.stdout + failed.stderr
        gateway.wait_for_deliveries("/globex/v1")
        assert {w["pid"] for w in gateway.workers() if w["role"] == "current"} == pids

        # SIGHUP adds one tenant and changes another.
        assert gateway.post("initech") == 404
        gateway.configure(**plans | {"globex": ("v2", 300), "initech": ("v1", 200)})
        gateway.process.send_signal(signal.SIGHUP)
        wait_until(lambda: not pids & {w["pid"] for w in gateway.workers()}, "new workers")
        gateway.wait_for_deliveries("/globex/v2")
    assert set(statuses) == {202}

    with gateway.load("acme", "globex", "initech") as statuses:
        gateway.wait_for_deliveries("/initech/v1")
        redis.kill()
        wait_until(lambda: 503 in statuses, "a refusal")
        wait_until(lambda: gateway.probe("readyz") == 503, "unreadiness")
        assert gateway.probe("livez") == 200
        redis.start()
        wait_until(lambda: gateway.command("status").returncode == 0, "readiness")
        gateway.wait_for_deliveries("/initech/v1")
    assert set(statuses) == {202, 503}

    with gateway.load("acme", "globex", "initech") as statuses:
        deployed = gateway.command("reload")
        assert deployed.returncode == 0, deployed
        gateway.wait_for_deliveries("/acme/v1")
    assert set(statuses) == {202}

    gateway.wait_for_all()
    assert receiver.refused  # which only the sweep brings back
    wait_until(lambda: sweepers(gateway) == 1, "one sweeper")
    assert gateway.terminate() == 0
    assert not (gateway.folder / "gateway.sock").exists()
    print(len(gateway.acknowledged), "events acknowledged;", len(receiver.taken), "deliveries")


@needs_redis
def test_one_process_reloads_its_tenants_in_place(gateway):
    gateway.configure(acme=("v1", 200), globex=("v1", 200), gone=("v1", 200))
    gateway.start(sys.executable)
    assert gateway.post("acme", bytes(256 * 1024 + 1)) == 413

    with gateway.load("acme", "globex") as statuses:
        gateway.tenants.write_text("[acme")
        gateway.process.send_signal(signal.SIGHUP)
        wait_until(lambda: "TOMLDecodeError" in gateway.log.read_text(), "the error")
        gateway.wait_for_deliveries("/globex/v1")

        gateway.configure(acme=("v1", 200), globex=("v2", 200), initech=("v1", 200))
        gateway.process.send_signal(signal.SIGHUP)
        gateway.wait_for_deliveries("/globex/v2")
        assert (gateway.post("initech"), gateway.post("gone")) == (202, 404)
    assert set(statuses) == {202}

    gateway.wait_for_all()
    assert gateway.log.read_text().count("'tenants/acme' is running") == 1
    assert gateway.terminate() == 0
