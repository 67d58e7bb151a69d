"""The orders example, as a real process under real load."""

import shutil
import subprocess
import sys
import time
from pathlib import Path

import pytest
import yaml

from docs.examples.demo import Orders, demonstrate, load, wait_until

EXAMPLES = Path(__file__).parent.parent / "docs" / "examples"


def test_sigterm_under_load_loses_no_order(capsys):
    assert demonstrate(stall=False)
    out = capsys.readouterr().out
    assert "Terminated, clean" in out
    assert "missing 0\nexit status 0" in out


def test_a_stalled_worker_is_named_and_the_process_still_ends(tmp_path):
    with Orders(tmp_path, SHUTDOWN_TIMEOUT=1) as service:
        service.start()
        with service.open_db() as db, load(service.port, 2) as (acknowledged, _):
            db.execute("BEGIN EXCLUSIVE")
            wait_until(lambda: len(acknowledged) > 5, "orders")
            status = service.terminate()
    assert status == 1
    assert "abandoned: worker" in service.log.read_text()
    assert "in save" in service.log.read_text().split("hard exit")[1]


def test_a_crashed_worker_comes_back_and_empties_the_queue(tmp_path):
    with Orders(tmp_path) as service:
        service.start()
        with service.open_db() as db, load(service.port, 2) as (acknowledged, failures):
            db.execute("ALTER TABLE orders RENAME TO hidden")
            wait_until(lambda: "'worker' is restarting" in service.log.read_text(), "the crash")
            db.execute("ALTER TABLE hidden RENAME TO orders")
            time.sleep(0.2)
        wait_until(service.is_ready, "the restart")
        wait_until(lambda: service.stored() == set(acknowledged), "an empty queue")
        assert service.terminate() == 0
    assert acknowledged
    assert not failures
    assert "no such table: orders" in service.log.read_text()


@pytest.mark.skipif(not shutil.which("systemd-analyze"), reason="needs systemd-analyze")
def test_the_systemd_unit_is_valid_and_outlasts_the_budget(tmp_path):
    text = (EXAMPLES / "orders.service").read_text()
    unit = tmp_path / "orders.service"
    unit.write_text(text.replace("/opt/orders/.venv/bin/python", sys.executable))
    verify = subprocess.run(["systemd-analyze", "verify", unit], capture_output=True, text=True)
    assert (verify.returncode, "orders.service" in verify.stderr) == (0, False), verify.stderr
    settings = dict(
        line.removeprefix("Environment=").split("=", 1) for line in text.splitlines() if "=" in line
    )
    assert int(settings["TimeoutStopSec"]) > int(settings["SHUTDOWN_TIMEOUT"]) + 1


def test_the_kubernetes_manifest_keeps_the_rules_of_the_manual():
    pod = yaml.safe_load((EXAMPLES / "orders.yaml").read_text())["spec"]["template"]["spec"]
    (container,) = pod["containers"]
    env = {variable["name"]: variable["value"] for variable in container["env"]}
    budget, delay = float(env["SHUTDOWN_TIMEOUT"]), float(env["DRAIN_DELAY"])
    readiness = container["readinessProbe"]
    assert pod["terminationGracePeriodSeconds"] > budget + 1
    assert readiness["periodSeconds"] * readiness["failureThreshold"] < delay < 0.8 * budget
    assert readiness["httpGet"]["port"] == int(env["PROBE_PORT"])
