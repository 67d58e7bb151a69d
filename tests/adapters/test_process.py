import os
import signal
import subprocess
import time
from pathlib import Path

import pytest
import trio

import trio_lifecycle as tl
from trio_lifecycle.adapters import process
from trio_lifecycle.testing import sweep

from ..children import child, finish
from ..helpers import logged, steady

# The pid is printed by a fresh shell, since one that has just forked still has its parent's traps.
SLEEPER = "sh -c 'echo $$; exec sleep 600' & wait"
POLITE = f"trap 'sleep 0.1; exit 0' TERM; {SLEEPER}"
STUBBORN = f"trap '' TERM; {SLEEPER}"
STUBBORN_ORPHAN = f"({STUBBORN}) & wait"
SLOW_ORPHAN = f"({POLITE}) & wait"


def shell(script, **options):
    return process(["sh", "-c", script], stdout=subprocess.PIPE, **options)


async def printed_pid(app, service):
    return int(await app.value(service).stdout.receive_some())


def is_alive(pid):
    state = subprocess.run(["ps", "-o", "stat=", "-p", str(pid)], capture_output=True).stdout
    return state.strip()[:1] not in (b"", b"Z")


@pytest.mark.parametrize(
    ("script", "options", "killed"),
    [
        (POLITE, {}, False),
        (SLOW_ORPHAN, {}, False),
        (STUBBORN, {"kill_after": 0.1}, True),
        (STUBBORN, {"kill_after": 600, "stop_timeout": 1}, True),
        (POLITE, {"graceful": False}, False),
        (STUBBORN_ORPHAN, {"kill_after": 0.1}, True),
    ],
)
async def test_the_whole_group_gets_sigterm_then_sigkill(script, options, killed, caplog):
    service = shell(script, **options)
    async with tl.lifecycle(service) as app:
        descendant = await printed_pid(app, service)
        leader = app.value(service)
        assert os.getpgid(descendant) == leader.pid != os.getpgrp()
    assert leader.returncode is not None
    assert leader.returncode == 0 or script != POLITE
    assert not is_alive(descendant)
    assert (app.report.cut_short, app.report.errors) == (("process",) * killed, ())
    assert any("had to be killed" in message for message in caplog.messages) == killed


async def test_a_stopped_process_still_gets_to_act_on_sigterm():
    service = shell(POLITE)
    async with tl.lifecycle(service) as app:
        await printed_pid(app, service)
        app.value(service).send_signal(signal.SIGSTOP)
    assert app.report.clean


@pytest.mark.parametrize("status", [0, 3])
async def test_an_exit_that_nobody_asked_for_is_a_failure_and_can_be_restarted(status, tmp_path):
    script = f"sleep 600 & echo $! >> pids; exit {status}"
    app = tl.lifecycle(process(["sh", "-c", script], cwd=tmp_path, restart=steady(0, limit=1)))
    with pytest.RaisesGroup(pytest.RaisesExc(subprocess.CalledProcessError)) as caught:
        await app.run()
    assert caught.value.exceptions[0].returncode == status
    pids = (tmp_path / "pids").read_text().split()
    assert [is_alive(pid) for pid in pids] == [False, False]


async def test_a_main_process_may_exit_with_0_and_gets_no_systemd_variables(monkeypatch):
    monkeypatch.setenv("NOTIFY_SOCKET", "@ours")
    monkeypatch.setenv("KEPT", "yes")
    test = 'test -z "$NOTIFY_SOCKET" && test "$KEPT" = yes'
    report = await tl.lifecycle(process([Path("/bin/sh"), "-c", test], main=True)).run()
    assert report.ending is tl.Ending.COMPLETED


async def test_a_process_that_was_signalled_along_with_us_is_no_failure():
    service = process(["sleep", "600"])
    async with tl.lifecycle(service, drain_delay=0.5) as app:
        app.stop()
        app.value(service).terminate()
    assert app.report.clean


async def test_a_bad_status_when_asked_is_logged(caplog):
    service = shell(f"trap 'exit 7' TERM; {SLEEPER}")
    async with tl.lifecycle(service) as app:
        await printed_pid(app, service)
    assert "status 7" in logged(caplog, "process_status")[0].message


def test_a_stop_at_any_step_of_the_spawn_is_clean():
    reports = []
    sweep(lambda: tl.lifecycle(process(["sleep", "600"])), run_for=0.05, check=reports.append)
    assert all(report.clean for report in reports)


async def test_cancelling_the_reader_of_its_output_logs_nothing(caplog):
    service = shell("exec sleep 600")
    reader = tl.Service(lambda child: child.stdout.receive_some(), needs={"child": service})
    async with tl.lifecycle(service, reader):
        await trio.sleep(0.05)
    assert caplog.records == []


async def test_a_missing_program_fails_the_start():
    with pytest.RaisesGroup(pytest.RaisesExc(FileNotFoundError, match="no-such-program")):
        await tl.lifecycle(process(["no-such-program"])).run()


def test_ctrl_c_reaches_it_only_at_its_turn():
    with child(
        """
        from trio_lifecycle.adapters import process
        script = "trap 'echo INT' INT; trap 'echo TERM; exit' TERM; sleep 600 & echo up; wait"
        async def user(stop_token):
            await stop_token.wait()
            await trio.sleep(0.2)
            say("user stopped")
        tl.run(process(["sh", "-c", script]), tl.Service(user))
        """,
        start_new_session=True,
    ) as parent:
        assert parent.stdout.readline() == "up\n"
        time.sleep(0.2)
        os.killpg(parent.pid, signal.SIGINT)  # as a terminal does
        assert finish(parent)[:2] == (0, "user stopped\nTERM\n")


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGKILL])
def test_no_descendant_survives_a_hard_exit_or_a_kill(number):
    with child(f"""
        from trio_lifecycle.adapters import process
        async def block():
            say("blocked")
            time.sleep(600)
        tl.run(process(["sh", "-c", {STUBBORN!r}]), tl.Service(block), shutdown_timeout=0.2)
    """) as parent:
        descendant, _ = sorted(parent.stdout.readline() for _ in range(2))
        parent.send_signal(number)
        status, _, _ = finish(parent)  # which reads until all who share its pipes have gone
    assert status == (1 if number == signal.SIGTERM else -number)
    assert not is_alive(int(descendant))
