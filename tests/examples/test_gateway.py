"""The gateway example, in real processes, with a real Redis and a receiver of its own."""

import importlib.util
import itertools
import json
import logging
import os
import secrets
import signal
import subprocess
import sys
import threading
import time
import traceback
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from functools import partial
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from typing import NamedTuple

import httpx
import pytest
import trio
from prometheus_client import REGISTRY

from docs.examples import demo
from tests.redis_server import RedisServer, needs_redis

EXAMPLES = Path(__file__).parents[2] / "docs" / "examples"
COMMAND = [sys.executable, "-m", "trio_lifecycle"]
PATIENCE = 90
SLOW_RATE = 5
TOKEN = "s3cr3t"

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
            path = self.path.removesuffix(f"?key={TOKEN}")
            self.server.taken.append(Delivery(path, event_id, body, time.monotonic()))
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
        # Below the range from which the system gives ports to the clients of other tests.
        metrics = 20_000 + 2 * secrets.randbelow(6_000)
        with suppress(OSError):
            for port in metrics, metrics + 1:
                ThreadingHTTPServer(("127.0.0.1", port), Receive).server_close()
            return *demo.free_ports(2), metrics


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
            f'[{name}]\nurl = "{url}/{name}/{version}?key={TOKEN}"\nrate = {rate}\n'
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


@pytest.fixture(scope="module")
def webhooks():
    """The example's module, with what it does to the whole process undone afterwards."""
    levels = {name: logging.getLogger(name).level for name in ("httpx", "httpcore")}
    spec = importlib.util.spec_from_file_location("webhooks", EXAMPLES / "webhooks.py")
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    yield module
    REGISTRY.unregister(module.deliveries)
    for name, level in levels.items():
        logging.getLogger(name).setLevel(level)


@pytest.fixture
def read_plans(webhooks, tmp_path, monkeypatch):
    path = tmp_path / "tenants.toml"
    monkeypatch.setattr(webhooks, "TENANTS", trio.Path(path))

    def read(content):
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return trio.run(webhooks.read_plans)

    return read


SAMPLE = (EXAMPLES / "tenants.toml").read_text()
AS_TABLES = """
[acme]
url = "http://127.0.0.1:9000/acme"
rate = 50

[globex]
url = "http://127.0.0.1:9000/globex"
rate = 0.5
"""
URL = f"http://127.0.0.1/{TOKEN}"


@pytest.mark.parametrize("text", [SAMPLE, AS_TABLES], ids=["list", "tables"])
def test_the_sample_tenants_are_valid_as_people_save_them(text, read_plans, webhooks):
    expected = {
        "acme": webhooks.Plan("http://127.0.0.1:9000/acme", 50),
        "globex": webhooks.Plan("http://127.0.0.1:9000/globex", 0.5),
    }
    windows = text.replace("\n", "\r\n").encode("utf-8-sig")
    for content in text, windows, text.rstrip(), text.replace('/acme"', '/acme "'):
        assert read_plans(content) == expected


def test_the_sample_is_refused_wherever_it_is_cut_off(read_plans):
    for length in range(len(SAMPLE.rstrip())):
        with pytest.raises(ValueError, match=r"tenants\.toml is .*cut off"):
            read_plans(SAMPLE[:length])


def test_having_no_tenants_can_be_said(read_plans):
    assert read_plans("tenants = []") == {}


@pytest.mark.parametrize(
    ("content", "message"),
    [
        *(
            (f'acme = {{url = "{URL}", rate = {rate}}}', "tenant 'acme': rate must be a number")
            for rate in ("true", "false", '"50"', "nan", "inf", "0", "1001", "[5]", f'"{URL}"')
        ),
        *(
            (f"acme = {{url = {url}, rate = 1}}", "tenant 'acme': url must be an HTTP URL")
            for url in (
                "true",
                f'["{URL}"]',
                f'"127.0.0.1/{TOKEN}"',
                f'"http://user:{TOKEN}/"',
                f'"http://127.0.0.1:99999/{TOKEN}"',
                f'"{URL} {TOKEN}"',
            )
        ),
        (f'acme = {{url = "{URL}", rate = 1e-300}}', "rate is too small"),
        (f'[acme]\nurl = "{URL}"\n', "tenant 'acme': it has no rate"),
        (f'[acme]\nurl = "{URL}', "is cut off"),
        (f'[acme]\nURL = "{URL}"\nrate = 1', "there is no setting 'URL'"),
        (f'acme = "{URL}"', "it must be a table"),
        (f'tenants = ["{URL}"]', "must have a name"),
        (f'tenants = [{{name = 1, url = "{URL}", rate = 1}}]', "a name is in quotes"),
        (SAMPLE.replace('"globex"', '"acme"'), "tenant 'acme': it is in the file twice"),
        (SAMPLE.encode("utf-16"), "is not UTF-8"),
        (bytes(100), "is cut off"),
    ],
)
def test_a_bad_file_is_refused_with_its_cause_and_without_its_tokens(content, message, read_plans):
    with pytest.raises(ValueError, match=message) as caught:
        read_plans(content)
    assert TOKEN not in "".join(traceback.format_exception(caught.value))


@pytest.mark.parametrize(
    ("answer", "logged"),
    [
        (b"HTTP/1.1 204 No Content\r\nX-Echo: %s\r\n\r\n", None),
        (b"HTTP/1.1 500 %s\r\nContent-Length: 0\r\n\r\n", "status 500"),
        (b"HTTP/1.1 302 Found\r\nLocation: /%s\r\nContent-Length: 0\r\n\r\n", "status 302"),
        (b"HTTP/1.1 302 Found\r\nLocation: x:%s\r\nContent-Length: 0\r\n\r\n", "InvalidURL"),
        (b"no such hook: %s\r\n\r\n", "RemoteProtocolError"),
    ],
)
async def test_no_token_is_logged_at_any_level(answer, logged, webhooks, caplog, monkeypatch):
    async def receive(stream):
        await stream.receive_some()
        await stream.send_all(answer % TOKEN.encode())
        with suppress(trio.BrokenResourceError):
            async for _ in stream:
                pass

    caplog.set_level(logging.DEBUG)
    monkeypatch.setattr(webhooks, "DELIVERY_TIMEOUT", PATIENCE)
    async with trio.open_nursery() as nursery:
        [listener] = await nursery.start(partial(trio.serve_tcp, receive, 0, host="127.0.0.1"))
        port = listener.socket.getsockname()[1]
        plan = webhooks.Plan(f"http://me:{TOKEN}@127.0.0.1:{port}/{TOKEN}?key={TOKEN}", 1)
        async with httpx.AsyncClient(verify=webhooks.TLS, trust_env=False) as http:
            delivered = await webhooks.deliver(http, "acme", plan, "1", b"{}")
        nursery.cancel_scope.cancel()
    assert delivered == (logged is None)
    assert delivered or f"event 1 of acme is left for the sweep: {logged}" in caplog.text
    assert TOKEN not in caplog.text + repr(plan)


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
    assert TOKEN not in gateway.log.read_text()
    print(len(gateway.acknowledged), "events acknowledged;", len(receiver.taken), "deliveries")


@needs_redis
def test_one_process_reloads_its_tenants_in_place(gateway):
    gateway.configure(acme=("v1", 200), globex=("v1", 200), gone=("v1", 200))
    gateway.start(sys.executable)
    assert gateway.post("acme", bytes(256 * 1024 + 1)) == 413

    with gateway.load("acme", "globex") as statuses:
        gateway.tenants.write_text("[acme")
        gateway.process.send_signal(signal.SIGHUP)
        wait_until(lambda: "is not valid TOML" in gateway.log.read_text(), "the error")
        gateway.wait_for_deliveries("/globex/v1")

        gateway.configure(acme=("v1", 200), globex=("v2", 200), initech=("v1", 200))
        gateway.process.send_signal(signal.SIGHUP)
        gateway.wait_for_deliveries("/globex/v2")
        assert (gateway.post("initech"), gateway.post("gone")) == (202, 404)
    assert set(statuses) == {202}

    gateway.wait_for_all()
    assert gateway.log.read_text().count("'tenants/acme' is running") == 1
    assert gateway.terminate() == 0
    assert TOKEN not in gateway.log.read_text()
