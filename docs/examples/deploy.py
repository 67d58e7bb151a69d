"""Run orders.py on two workers under load, and deploy three good releases and two bad."""

import json
import os
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from collections import Counter
from pathlib import Path

from demo import Orders, load, wait_until

COMMAND = [sys.executable, "-m", "trio_lifecycle"]
FIRST, *GOOD = "v1", "v2", "v3", "v4"
# The first cannot start. The second starts, and then its job under a leader fails at once.
BROKEN, FAULTY = "broken", "faulty"
ORDERS, ORDERS_BETWEEN_DEPLOYS = 5000, 500
PATIENCE = 120  # This is in seconds, and allows for a very busy machine.


class Workers(Orders):
    """orders.py under `trio-lifecycle serve`, reached through a symbolic link."""

    def __init__(self, folder):
        self.folder = Path(folder)
        self.control = self.folder / "control"
        super().__init__(folder, CONTROL=self.control, SHUTDOWN_TIMEOUT=60)

    def __exit__(self, *exception):
        # The workers of a master that is killed would still be stopping when their folder goes.
        try:
            if self.process:
                self.terminate()
        finally:
            super().__exit__(*exception)

    def install(self, name):
        release, link = self.folder / name, self.folder / "next"
        release.mkdir()
        shutil.copy(Path(__file__).with_name("orders.py"), release)
        shutil.copy(Path(__file__).with_name("release.py"), release / "main.py")
        link.symlink_to(name)
        link.replace(self.folder / "current")  # A rename leaves no moment without a link.

    def start(self):
        with self.open_db() as db:
            # Without this, the old workers' writes could keep the new ones from even reading.
            db.execute("PRAGMA journal_mode=WAL")
        self.install(FIRST)
        command = [*COMMAND, "serve", "--workers", "2", self.folder / "current" / "main.py"]
        with self.log.open("a") as log:
            self.process = subprocess.Popen(command, env=self.env, stderr=log)
        wait_until(self.is_ready, "the workers to be ready", PATIENCE)

    def ask(self, what, *options):
        command = [*COMMAND, what, self.control, "--timeout", str(PATIENCE), *options]
        return subprocess.run(command, capture_output=True, text=True, timeout=PATIENCE)

    def is_ready(self):
        self.check_alive()
        return self.control.exists() and self.ask("status").returncode == 0

    def deploy(self, name):
        self.install(name)
        began = time.monotonic()
        result = self.ask("reload")
        took = time.monotonic() - began
        print(f"deploy of {name}: reload exits {result.returncode} after {took:.2f}s")
        print(result.stderr + result.stdout, flush=True)
        return result

    def leads(self, name):
        return (self.folder / "leader").read_text() == name

    def kill_a_worker(self):
        """Return the release of its replacement."""

        def first_worker():
            return json.loads(self.ask("status", "--json").stdout)["workers"][0]

        os.kill(pid := first_worker()["pid"], signal.SIGKILL)
        wait_until(lambda: first_worker()["pid"] not in (pid, None), "a replacement", PATIENCE)
        wait_until(self.is_ready, "the replacement to be ready", PATIENCE)
        return Path(first_worker()["release"]).name

    def terminate(self):
        self.process.terminate()
        return self.process.wait(PATIENCE)


def release_of(order_id):
    return order_id.partition("-")[0]


def demonstrate_deploys():
    """Return whether the service did what it should."""
    with tempfile.TemporaryDirectory() as folder, Workers(folder) as service:
        try:
            service.start()
            with load(service.port) as (acknowledged, failures):

                def take_orders(at_least=0):
                    goal = max(at_least, len(acknowledged) + ORDERS_BETWEEN_DEPLOYS)

                    def is_reached():
                        service.check_alive()
                        return len(acknowledged) >= goal

                    wait_until(is_reached, f"{goal} orders", PATIENCE)

                results, serving = [], []
                take_orders()
                for name in *GOOD, BROKEN, FAULTY:
                    results.append(service.deploy(name))
                    take_orders(ORDERS if name == FAULTY else 0)
                    serving.append(release_of(acknowledged[-1]))
                wait_until(lambda: service.leads(GOOD[-1]), "the old release to lead", PATIENCE)
            # A queue in memory does not survive SIGKILL, so it must be empty first.
            wait_until(lambda: service.stored() >= set(acknowledged), "the queues", PATIENCE)
            replacement = service.kill_a_worker()
            status = service.terminate()
        except Exception as error:
            error.add_note(service.log.read_text() if service.process else "")
            raise
        stored, log = service.stored(), service.log.read_text()
    *good, broken, faulty = results
    missing, unacknowledged = set(acknowledged) - stored, stored - set(acknowledged)
    answers = Counter(map(release_of, acknowledged))
    is_good = (
        not (failures or missing or unacknowledged or answers[BROKEN])
        and all(result.returncode == 0 for result in good)
        and (broken.returncode, faulty.returncode) == (1, 1)
        and "this release is broken" in broken.stderr
        and "a bug under its leader" in faulty.stderr
        and serving == [*GOOD, GOOD[-1], GOOD[-1]]
        and replacement == GOOD[-1]
        and status == 0
    )
    # The workers' lines are many, and matter only when something has gone wrong.
    print(*(line for line in log.splitlines() if " master: " in line or not is_good), "", sep="\n")
    print(f"acknowledged {len(acknowledged)}:", ", ".join(f"{answers[n]} by {n}" for n in answers))
    print(f"failed {len(failures)}, answered by the broken release {answers[BROKEN]}")
    for failure, count in Counter(map(repr, failures)).items():
        print(f"  {count} of {failure}")
    print(f"stored {len(stored)}, missing {len(missing)}, unacknowledged {len(unacknowledged)}")
    print(f"serving after each deploy: {', '.join(serving)}")
    print(f"{GOOD[-1]} leads again, and the replacement of a killed worker runs {replacement}")
    print(f"exit status {status}\n")
    return is_good
