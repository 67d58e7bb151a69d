"""`trio-lifecycle serve` beside other process managers: deploys, requests a second, and balance."""

import http.client
import os
import random
import re
import resource
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
import time
from collections import Counter, namedtuple
from contextlib import ExitStack, closing, contextmanager, suppress
from functools import partial
from pathlib import Path
from statistics import median
from threading import Event

import httpx

from docs.examples.demo import connect, free_ports, in_threads, wait_until

from .measuring import ratio, ratio_row, ratio_table, row, sample, table

OURS = "trio-lifecycle"
COMMANDS = {
    OURS: "trio_lifecycle serve --workers 2 main.py 127.0.0.1:{port}",
    "gunicorn": "gunicorn -k uvicorn_worker.UvicornWorker -w 2 -b 127.0.0.1:{port} app:app",
    "uvicorn": "uvicorn --workers 2 --no-access-log --host 127.0.0.1 --port {port} app:app",
    "Hypercorn": "hypercorn -k trio -w 2 -b 127.0.0.1:{port} app:app",
    # By default, a worker of granian keeps too few connections for the measure of balance.
    "granian": "granian --interface asgi --workers 2 --backpressure 2000 --host 127.0.0.1"
    " --port {port} app:app",
}
CLIENTS, DEPLOYS, CONNECTIONS, REQUESTS = 20, 10, 1000, 1000
QUIET, LONGEST_DEPLOY, AFTER_BROKEN = 0.2, 10, 3  # These are in seconds.

APP = """
import os, signal, threading, time

RELEASE = %s
BODY = b"%%d %%d;" %% (RELEASE, os.getpid())

def give_up():
    with open("failures", "a") as failures:
        print(time.monotonic(), file=failures)
    os.kill(os.getpid(), signal.SIGTERM)

# A release with a negative number stops in order, half a second after its first request.
fuses = [threading.Timer(0.5, give_up)] * (RELEASE < 0)

async def app(scope, receive, send):
    if scope["type"] == "lifespan":
        for _ in range(2):
            await send({"type": (await receive())["type"] + ".complete"})
        return
    if fuses:
        fuses.pop().start()
    while (await receive()).get("more_body"):
        pass
    headers = [(b"content-length", b"%%d" %% len(BODY))]
    await send({"type": "http.response.start", "status": 200, "headers": headers})
    await send({"type": "http.response.body", "body": BODY})
"""
MAIN = """
import sys
from hypercorn import Config
import trio_lifecycle as tl
from trio_lifecycle.adapters import asgi_server, control_socket
from app import app

config = Config.from_mapping(bind=sys.argv[1], max_requests=int(*sys.argv[2:]) or None)
tl.run(control_socket("control"), asgi_server(app, config, main=True))
"""

Answer = namedtuple("Answer", "release pid ended took")
Outcome = namedtuple(
    "Outcome", "requests failed failed_in_faulty back_after failed_in_broken slowest usual"
    " is_serving late"
)  # fmt: skip


class Server:
    def __init__(self, folder):
        self.folder = Path(folder)
        (self.port,) = free_ports(1)

    def install(self, release):
        (self.folder / "next").write_text(APP % release)
        (self.folder / "next").replace(self.folder / "app.py")

    def deploy(self, release):
        self.install(release)
        self.process.send_signal(signal.SIGHUP)

    def pids(self, connections, at_once):
        """Open connections, keep them all, and count them by the process that answers."""
        pids, address = Counter(), ("127.0.0.1", self.port)
        with ExitStack() as stack:
            for _ in range(connections // at_once):
                batch = [
                    stack.enter_context(socket.create_connection(address, 5))
                    for _ in range(at_once)
                ]
                for sock in batch:
                    sock.sendall(b"GET / HTTP/1.1\r\nhost: x\r\n\r\n")
                for sock in batch:
                    data = b""
                    while not (found := re.search(rb"\r\n\r\n\d+ (\d+);", data)):
                        if not (chunk := sock.recv(4096)):
                            raise ConnectionError("the server hung up")
                        data += chunk
                    pids[found[1]] += 1
        return pids


@contextmanager
def serving(name, command=None, workers=2):
    with tempfile.TemporaryDirectory() as folder, Path(folder, "log").open("w") as log:
        server = Server(folder)
        server.install(0)
        Path(folder, "main.py").write_text(MAIN)
        words = (command or COMMANDS[name]).format(port=server.port).split()
        command, server.launched_at = [sys.executable, "-m", *words], time.monotonic()
        # Bytecode could hide a release that was written within a second of the last.
        env = os.environ | {"PYTHONDONTWRITEBYTECODE": "1"}
        env |= {"HOME": folder, "XDG_RUNTIME_DIR": folder}  # gunicorn keeps a socket there.
        process = server.process = subprocess.Popen(
            command, cwd=folder, env=env, stdout=log, stderr=log, start_new_session=True
        )
        seen = set()

        def all_answer():
            if process.poll() is not None:
                raise RuntimeError(f"{name} did not start:\n{Path(log.name).read_text()}")
            with suppress(OSError):
                seen.update(server.pids(CLIENTS, CLIENTS))
            return len(seen) >= workers

        try:
            wait_until(all_answer, f"the workers of {name}")
            yield server
        finally:
            process.terminate()
            with suppress(subprocess.TimeoutExpired):
                process.wait(3)
            with suppress(ProcessLookupError):  # A master that has died may have left workers.
                os.killpg(process.pid, signal.SIGKILL)
            process.wait()


@contextmanager
def http1(port, keep_alive):
    def post():
        try:
            connection.request("POST", "/", b"tea")
            response = connection.getresponse()
            body = response.read()
        except BaseException:
            connection.close()
            raise
        if not keep_alive:
            connection.close()
        return response.status, body

    with connect(port) as connection:
        yield post


@contextmanager
def http2(port, keep_alive):
    def post():
        request = httpx.Request("POST", url, content=b"tea", extensions={"timeout": timeout})
        with closing(transport.handle_request(request)) as response:
            return response.status_code, response.read()

    url, timeout = f"http://127.0.0.1:{port}/", httpx.Timeout(20).as_dict()
    limits = httpx.Limits(max_keepalive_connections=int(keep_alive))
    # There is no TLS here, and loading certificates for each client would take long.
    with httpx.HTTPTransport(http1=False, http2=True, limits=limits, verify=False) as transport:
        yield post


@contextmanager
def under_load(server, protocol):
    """Yield the answers and the failures so far, and an event that ends the load."""
    answers, failures, done = [], [], Event()

    def client(keep_alive):
        with protocol(server.port, keep_alive) as post:
            while not done.is_set():
                began = time.monotonic()
                try:
                    status, body = post()
                    if status != 200:
                        raise http.client.HTTPException(status)
                except (OSError, http.client.HTTPException, httpx.HTTPError) as error:
                    failures.append(repr(error))
                    done.wait(0.02)
                else:
                    now = time.monotonic()
                    answers.append(Answer(*map(int, body[:-1].split()), now, now - began))

    with in_threads(done, *(partial(client, i % 2) for i in range(CLIENTS))):
        yield answers, failures, done


def deploy_under_load(server, protocol):
    late = 0

    def wait_for(release):
        """Go by the answers, since a signal has no outcome to wait for."""
        read, pids, old_at = len(answers), set(), time.monotonic()

        def has_taken_over():
            nonlocal read, old_at
            fresh = answers[read:]
            read += len(fresh)
            pids.update(each.pid for each in fresh if each.release == release)
            old_at = max([old_at, *(each.ended for each in fresh if each.release != release)])
            # One new worker may take every client, so the other need not be heard from.
            quiet = QUIET if len(pids) >= 2 else 10 * QUIET
            return pids and time.monotonic() > old_at + quiet

        wait_until(has_taken_over, f"release {release}", LONGEST_DEPLOY)

    def deploy_a_faulty_one():
        """Return how long after its first failure the release before it answers again."""
        server.deploy(-1)
        with suppress(TimeoutError):
            wait_until((server.folder / "failures").exists, "the failure", LONGEST_DEPLOY)
            time.sleep(AFTER_BROKEN)
            failed_at = float((server.folder / "failures").read_text().split()[0])
            if answers[-1].release != DEPLOYS:  # an old worker may only have been slow to go
                return None
            old = [each.ended for each in answers[:] if each.release == DEPLOYS]
            return min((ended - failed_at for ended in old if ended > failed_at), default=None)

    with under_load(server, protocol) as (answers, failures, done):
        time.sleep(1)
        for release in range(1, DEPLOYS + 1):
            server.deploy(release)
            try:
                wait_for(release)
            except TimeoutError:
                late += 1  # The next deploy may still work, and the failures count all the same.
        times, failed = [each.took for each in answers[:]], len(failures)
        back_after = deploy_a_faulty_one()
        server.deploy(DEPLOYS + 1)
        with suppress(TimeoutError):
            wait_for(DEPLOYS + 1)
        time.sleep(AFTER_BROKEN)
        in_faulty = len(failures) - failed
        server.deploy("1 / 0")
        time.sleep(AFTER_BROKEN)
        is_serving = answers[-1].ended > time.monotonic() - 0.5
        # A server that is down may leave clients waiting in its backlog until they give up.
        done.set()
        if not is_serving:
            with suppress(ProcessLookupError):
                os.killpg(server.process.pid, signal.SIGKILL)
    requests, in_broken = len(answers) + len(failures), len(failures) - failed - in_faulty
    times = max(times), median(times)
    return Outcome(requests, failed, in_faulty, back_after, in_broken, *times, is_serving, late)


def deploys():
    """Return the outcomes, and the busiest worker's shares of the connections."""
    outcomes, shares = {}, {}
    headings = "requests", "failed, good", "failed, faulty", "old is back, s", "failed, broken"
    headings += "median ms", "slowest ms", "afterwards"
    table(f"{DEPLOYS} good deploys, a faulty one and a broken one", *headings)
    for name, protocol in [(OURS, http2), *((name, http1) for name in COMMANDS)]:
        label = name if protocol is http1 else f"{name}, HTTP/2"
        with serving(name) as server:
            if protocol is http1:
                counts = [server.pids(CONNECTIONS, at_once) for at_once in (1, 50)]
                shares[name] = [max(each.values()) / CONNECTIONS for each in counts]
            got = outcomes[label] = deploy_under_load(server, protocol)
        if got.late:
            label += f" ({got.late} not done in {LONGEST_DEPLOY} s)"
        times = (f"{time * 1000:,.0f}" for time in (got.usual, got.slowest))
        state = "serving" if got.is_serving else "down"
        faulty = (
            got.failed_in_faulty,
            "never" if got.back_after is None else f"{got.back_after:.2f}",
        )
        row(label, f"{got.requests:,}", got.failed, *faulty, got.failed_in_broken, *times, state)
    return outcomes, shares


def rate(port):
    """Go by h2load's own clock, which leaves out its start."""
    command = ["h2load", "--h1", f"-n{REQUESTS}", f"-c{CLIENTS}", f"http://127.0.0.1:{port}/"]
    out = subprocess.run(command, capture_output=True, text=True, check=True, timeout=60).stdout
    # h2load counts no success without a reason phrase, which Hypercorn leaves out.
    if f" {REQUESTS} done" not in out or " 0 errored" not in out:
        raise ConnectionError(out)
    return float(re.search(r"([\d.]+) req/s", out)[1])


def rates():
    names = {"bare": "Hypercorn", "ours": OURS, "control": "Hypercorn"}
    with ExitStack() as stack:
        order = random.sample(list(names), len(names))
        ports = {key: stack.enter_context(serving(names[key])).port for key in order}
        return sample({key: partial(rate, port) for key, port in ports.items()}, 5)


def requests():
    # A process may be lucky for its whole life, so use several. The control shows the noise left.
    sets = [rates() for _ in range(3)]
    table("requests a second", "Hypercorn", "ours", "ratio", "control", "limit", "aim")
    medians = [median(median(each[key]) for each in sets) for key in ("bare", "ours")]
    ratios = [median(ratio(s[key], s["bare"]) for s in sets) for key in ("ours", "control")]
    cells = *(f"{value:,.0f}" for value in medians), *(f"{value:.2f}" for value in ratios)
    row("2 workers, HTTP/1, kept alive", *cells, 0.97, 1.05)


def main():
    if not shutil.which("h2load"):
        sys.exit("The deploys topic needs h2load, from Debian's nghttp2-client.")
    # The children inherit this limit.
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, min(hard, 4 * CONNECTIONS)), hard))
    outcomes, shares = deploys()
    table(f"the busiest worker's share of {CONNECTIONS:,}", "one at a time", "50 at a time")
    for name, values in shares.items():
        row(name, *(f"{value:.2f}" for value in values))
    ratio_table()
    ratio_row("our busiest worker's share", shares[OURS], 0.65, 0.55)
    slowest = outcomes[OURS].slowest / outcomes["gunicorn"].slowest
    ratio_row("our slowest request against gunicorn's", [slowest])
    requests()
