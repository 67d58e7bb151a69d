"""The orders example, as a real process under real load."""

import re
import shutil
import subprocess
import sys
import time
from pathlib import Path

import pytest
import yaml

from docs.examples.demo import Orders, demonstrate, load, wait_until

EXAMPLES = Path(__file__).parents[2] / "docs" / "examples"
UNITS = ["orders.service", "orders.socket", "orders-workers.service"]
DEFAULT_BUDGET = 8


# httpx leaves a request's body unclosed when the server has gone before it could be sent.
@pytest.mark.filterwarnings("ignore:Async generator 'httpx:ResourceWarning")
def test_sigterm_under_load_loses_no_order(capsys):
    assert demonstrate(stall=False)
    out = capsys.readouterr().out
    assert "Terminated, clean" in out
    assert "missing 0, unacknowledged 0\nexit status 0" in out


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
@pytest.mark.parametrize("name", UNITS)
def test_the_systemd_units_are_valid(name, tmp_path):
    for unit in UNITS:
        text = (EXAMPLES / unit).read_text()
        (tmp_path / unit).write_text(text.replace("/opt/orders/.venv/bin/python", sys.executable))
    command = ["systemd-analyze", "verify", tmp_path / name]
    verify = subprocess.run(command, capture_output=True, text=True, timeout=50)
    assert (verify.returncode, name in verify.stderr) == (0, False), verify.stderr


def test_the_socket_unit_listens_where_the_example_binds():
    program = (EXAMPLES / "orders.py").read_text()
    host, port = (
        re.search(rf"get\(.{name}., \"?([\d.]+)", program)[1] for name in ("HOST", "PORT")
    )
    assert f"\nListenStream={host}:{port}\n" in (EXAMPLES / "orders.socket").read_text()


@pytest.mark.parametrize(("name", "margin"), [("orders.service", 1), ("orders-workers.service", 2)])
def test_the_service_unit_outlasts_the_budget(name, margin):
    text = (EXAMPLES / name).read_text()
    settings = dict(
        line.removeprefix("Environment=").split("=", 1) for line in text.splitlines() if "=" in line
    )
    assert not {"SHUTDOWN_TIMEOUT", "DRAIN_DELAY"} & settings.keys()
    assert int(settings["TimeoutStopSec"]) > DEFAULT_BUDGET + margin


def test_the_kubernetes_manifest_has_the_services_that_it_needs():
    workload, *services = yaml.safe_load_all((EXAMPLES / "orders.yaml").read_text())
    template = workload["spec"]["template"]
    (container,) = template["spec"]["containers"]
    env = {variable["name"]: variable["value"] for variable in container["env"]}
    addresses = {each["metadata"]["name"]: each["spec"].get("clusterIP") for each in services}
    assert addresses == {workload["spec"]["serviceName"]: "None", "orders": None}
    for service in services:
        assert service["kind"] == "Service"
        assert service["spec"]["selector"] == template["metadata"]["labels"]
        assert [port["targetPort"] for port in service["spec"]["ports"]] == [int(env["PORT"])]


def test_the_kubernetes_manifest_keeps_the_rules_of_the_manual():
    workload, *_ = yaml.safe_load_all((EXAMPLES / "orders.yaml").read_text())
    pod = workload["spec"]["template"]["spec"]
    (container,) = pod["containers"]
    env = {variable["name"]: variable["value"] for variable in container["env"]}
    readiness = container["readinessProbe"]
    assert not {"SHUTDOWN_TIMEOUT", "DRAIN_DELAY"} & env.keys()
    assert pod.get("terminationGracePeriodSeconds", 30) > DEFAULT_BUDGET + 1
    assert readiness["httpGet"]["path"] == "/readyz"
    assert readiness["httpGet"]["port"] == int(env["PROBE_PORT"])
