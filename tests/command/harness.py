"""Runs `trio-lifecycle serve` in a folder of its own, and checks that it leaves nothing behind."""

import http.client
import json
import operator
import os
import signal
import socket
import subprocess
import sys
import tempfile
import threading
import time
from collections import namedtuple
from contextlib import closing, contextmanager, suppress
from pathlib import Path

from ..program.scripts import is_gone

PATIENCE = 40
PROGRAM = Path(__file__).with_name("worker.py").read_text()

#: Where a deploy can be held: while new workers import, when one is running and the other only
#: listens, and while the old ones drain.
PHASES = ["import", "start", "drain"]

Event = namedtuple("Event", "name release number pid detail")
Reply = namedtuple("Reply", "release number pid")


class Site:
    """A folder of releases, with a link to the current one, and the master that serves it."""

    def __init__(self, folder):
        self.folder = folder
        self.master = None
        self._ports = set()
        self._seen = set()
        self.files = []
        for name in "queue", "tmp":
            (folder / name).mkdir()

    # Setting the scene

    def release(self, name, code=PROGRAM, **settings):
        (self.folder / name).mkdir()
        (self.folder / name / "program.py").write_text(code)
        (self.folder / name / "settings.json").write_text(json.dumps(settings))
        (self.folder / "next").symlink_to(name)
        (self.folder / "next").replace(self.folder / "current")

    def mark(self, name):
        (self.folder / name).touch()

    def hold(self, release, point, number="all"):
        self.mark(f"hold-{release}-{number}-{point}")

    def fail(self, release, point, number="all"):
        self.mark(f"fail-{release}-{number}-{point}")

    def let_go(self):
        for path in self.folder.glob("hold-*"):
            path.unlink()

    def launch(self, *options, workers=2, program=("current/program.py",), before="", **popen):
        """Start a master. `before` is code for its process to run first, as a launcher would."""
        command = [sys.executable, "-m", "trio_lifecycle", "serve", "--workers", str(workers)]
        # Most tests are about something else, and need not sit out a probation.
        command += ["--probation", "0", *options, *program]
        if before:
            code = f"import os, sys\n{before}\nos.execv(sys.executable, sys.argv[1:])"
            command = [sys.executable, "-c", code, *command]
        env = {k: v for k, v in os.environ.items() if k != "NOTIFY_SOCKET"}
        env |= {"TMPDIR": str(self.folder / "tmp"), "SITE": str(self.folder)}
        env |= popen.pop("env", {})
        self.workers = workers
        with (self.folder / "stdout").open("a") as out, (self.folder / "stderr").open("a") as err:
            usual = {"cwd": self.folder, "stdin": subprocess.DEVNULL, "stdout": out, "stderr": err}
            self.master = subprocess.Popen(
                command, env=env, start_new_session=True, **(usual | popen)
            )

    def start(self, *options, **keywords):
        self.launch(*options, **keywords)
        self.until_ready()

    def deploy_until(self, phase, **settings):
        """Begin a deploy from v1 to v2, hold it at `phase`, and return its pending command."""
        self.release("v2", **settings)
        match phase:
            case "import":
                self.hold("v2", "import")
                awaited = [("import", "v2", 2)]
            case "start":
                self.hold("v2", "start", 1)
                awaited = [("start", "v2", 2), ("running", "v2", 1)]
            case "drain":
                self.hold("v1", "drain")
                awaited = [("drain", "v1", 2)]
        pending = self.begin("reload")
        for each in awaited:
            self.expect(*each)
        return pending

    # Looking

    @property
    def log(self):
        return (self.folder / "stderr").read_text()

    def events(self, name, release=None):
        lines = (self.folder / "stdout").read_text().split("\n")[:-1]
        events = [Event(a, b, int(c), int(d), e) for a, b, c, d, e in map(str.split, lines)]
        return [e for e in events if e.name == name and release in (None, e.release)]

    def pids(self, name, release=None):
        return {event.pid for event in self.events(name, release)}

    def wait_until(self, condition):
        deadline = time.monotonic() + PATIENCE
        while not (result := condition()):
            assert time.monotonic() < deadline, "the wait was in vain"
            time.sleep(0.04)  # a look may read all of /proc, or have every worker report
        return result

    def expect(self, name, release=None, times=1):
        self.wait_until(lambda: len(self.events(name, release)) >= times)
        return sorted(self.events(name, release), key=lambda event: event.number)

    def expect_log(self, text, times=1):
        self.wait_until(lambda: self.log.count(text) >= times)

    def port(self, name="tcp"):
        port = int(self.expect(f"port-{name}")[0].detail)
        self._ports |= listening(port)
        return port

    def processes(self):
        """Return the master and all that it has started, even if they are orphans by now."""
        parents = {}
        for pid in map(int, filter(str.isdecimal, os.listdir("/proc"))):
            with suppress(OSError):
                stat = Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()
                if stat[0] not in "ZX":
                    # With its start time, a PID cannot be taken for a later process.
                    parents[pid, stat[19]] = int(stat[1])
                    if Path(os.readlink(f"/proc/{pid}/cwd")).is_relative_to(self.folder):
                        self._seen.add((pid, stat[19]))
        ours = {pid for pid, _ in self._seen & parents.keys()}
        self._seen |= {each for each, parent in parents.items() if parent in ours}
        return {pid for pid, _ in self._seen & parents.keys()}

    def descriptors(self):
        return len(os.listdir(f"/proc/{self.master.pid}/fd"))

    def footprint(self):
        """Count the master's descriptors, and its children with any zombies."""
        children = 0
        for pid in filter(str.isdecimal, os.listdir("/proc")):
            with suppress(OSError):
                parent = Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[1]
                children += int(parent) == self.master.pid
        return self.descriptors(), children

    def expect_footprint(self, before):
        # The last command's connection may take a moment to close.
        self.wait_until(lambda: all(map(operator.le, self.footprint(), before)))

    # Commands

    def begin(self, command, at="control.sock", **fields):
        """Send a command to the control socket, and return a function that waits for its result."""
        with socket.socket(socket.AF_UNIX) as sock:
            sock.settimeout(PATIENCE)
            sock.connect(str(self.folder / at))
            sock.sendall(json.dumps({"version": 1, "command": command, **fields}).encode() + b"\n")
            answers = sock.makefile()
        self.files.append(answers)

        def result():
            deadline = time.monotonic() + PATIENCE
            with answers:
                for message in map(json.loads, answers):
                    if message["type"] == "result":
                        return message
                    assert time.monotonic() < deadline, message
            return None

        return result

    def deploy(self, name, **settings):
        self.release(name, **settings)
        result = self.begin("reload")()
        assert result["ok"], result

    def until_ready(self):
        """Wait until one whole set is ready and no other is left, and return its PIDs."""

        def ready():
            assert self.master.poll() is None
            with suppress(FileNotFoundError, ConnectionError):
                result = self.begin("status")()
                if result and result["ok"] and len(result["status"]["workers"]) == self.workers:
                    return [worker["pid"] for worker in result["status"]["workers"]]

        return self.wait_until(ready)

    def expect_serving(self, release):
        """Check that all workers run `release`, and that no other worker is alive."""
        pids = set(self.until_ready())
        assert pids <= self.pids("start", release)
        assert {pid for pid in self.pids("import") if not is_gone(pid)} == pids
        return pids

    def send(self, number):
        self.processes()
        self.master.send_signal(number)

    def finish(self):
        """Wait for the master, check that it has left nothing, and return its status."""
        status = self.master.wait(PATIENCE)
        if status != -signal.SIGKILL:  # which gives it no chance to tidy up
            assert [pid for pid in self.pids("import") if not is_gone(pid)] == []
            assert [path for path in self.folder.iterdir() if path.is_socket()] == []
        self.wait_until(lambda: not self.processes())
        assert not self._ports & listening()
        assert list((self.folder / "tmp").iterdir()) == []
        return status

    def stop(self):
        self.send(signal.SIGTERM)
        assert self.finish() == 0


@contextmanager
def site_in_a_folder():
    # The folders of pytest are too deep for the path of a Unix socket.
    with tempfile.TemporaryDirectory() as name:
        site = Site(Path(name).resolve())
        try:
            yield site
        finally:
            while pids := site.processes():
                for pid in pids:
                    with suppress(ProcessLookupError):
                        os.kill(pid, signal.SIGKILL)
                time.sleep(0.01)
            for file in site.files:
                file.close()
            if site.master is not None:
                site.master.wait()
                # Pytest shows this if the test has failed.
                print((site.folder / "stdout").read_text(), site.log, sep="\n")


def listening(port=None):
    """Return the inodes of listening sockets. A freed port may be anyone's, so none is called."""
    rows = [line.split() for line in Path("/proc/net/tcp").read_text().splitlines()[1:]]
    return {r[9] for r in rows if r[3] == "0A" and port in (None, int(r[1].split(":")[1], 16))}


def connect(port):
    return socket.create_connection(("127.0.0.1", port), PATIENCE)


def parse(data):
    release, number, pid = data.decode().split()
    return Reply(release, int(number), int(pid))


def ask_on(sock):
    sock.sendall(b"?")
    return parse(sock.recv(100))


def ask(port):
    with connect(port) as sock:
        return ask_on(sock)


def get(port, path="/"):
    with closing(http.client.HTTPConnection("127.0.0.1", port, timeout=PATIENCE)) as connection:
        connection.request("GET", path)
        response = connection.getresponse()
        return response.status, response.read()


def ask_web(port):
    status, body = get(port)
    assert status == 200
    return parse(body)


class Load:
    """A client that asks again and again. Leaving the block fails if any request has."""

    def __init__(self, request, *arguments):
        self._request = lambda: request(*arguments)
        self._done = threading.Event()
        self._thread = threading.Thread(target=self._run, daemon=True)
        self._errors = []
        self.replies = []

    def _run(self):
        try:
            while not self._done.wait(0.005):
                self.replies.append(self._request())
        except Exception as error:
            self._errors.append(error)

    def more(self, count=10):
        """Wait for this many more replies."""
        goal = len(self.replies) + count
        while len(self.replies) < goal and self._thread.is_alive():
            time.sleep(0.005)

    @property
    def releases(self):
        return {reply.release for reply in self.replies}

    def __enter__(self):
        self._thread.start()
        self.more(1)
        return self

    def __exit__(self, kind, *_):
        if kind is None:
            self.more()
        self._done.set()
        if kind is None:
            self._thread.join()
            assert self._errors == []
