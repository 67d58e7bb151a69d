import contextlib
import errno
import os
import socket
import subprocess
import sys
import time
import uuid

import pytest
import trio

import trio_lifecycle as tl
from trio_lifecycle.adapters import systemd
from trio_lifecycle.testing import fake, sweep

from ..children import run
from ..helpers import all_tasks, run_for, steady


class Manager(trio.abc.Instrument):
    """Stands in for systemd, and notes the mock time of each assignment that it gets."""

    def __init__(self, sock):
        self.sock = sock
        self.heard = []
        self.busy_until = 0

    def fill(self, seconds):
        """Leave the socket full, and read nothing, for this long."""
        self.busy_until = trio.current_time() + seconds
        sent = True
        while sent:  # a sender's own buffer may fill up first
            sent = False
            with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as other:
                other.setblocking(False)
                with contextlib.suppress(BlockingIOError):
                    while True:
                        sent = other.sendto(b"OTHER=1", self.sock.getsockname())

    def before_task_step(self, task):
        self.after_task_step(task)

    def after_task_step(self, task):
        if trio.current_time() < self.busy_until:
            return
        with contextlib.suppress(BlockingIOError):
            while True:
                lines = self.sock.recv(4096).decode().split("\n")
                self.heard += [(trio.current_time(), line) for line in lines]

    def times(self, line):
        return [time for time, heard in self.heard if heard == line]


@pytest.fixture(params=["path", "abstract"])
def manager(request, monkeypatch, tmp_path_factory):
    path = str(tmp_path_factory.mktemp("systemd") / "socket")
    address = path if request.param == "path" else f"@{uuid.uuid4()}"
    with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as sock:
        sock.bind(address.replace("@", "\0"))
        sock.setblocking(False)
        monkeypatch.setenv("NOTIFY_SOCKET", address)
        monkeypatch.delenv("WATCHDOG_PID", raising=False)
        monkeypatch.setenv("WATCHDOG_USEC", "4000000")
        yield Manager(sock)


@pytest.mark.parametrize(("first", "after"), [(True, None), (True, ()), (False, None)])
async def test_stopping_comes_at_once_and_pings_go_on_to_the_end(
    manager, autojump_clock, first, after
):
    before = all_tasks()
    services = [systemd(), fake("a", start_time=1, stop_time=10, after=after)]
    app = tl.lifecycle(*services[:: 1 if first else -1], shutdown_timeout=20)
    async with app:
        await trio.sleep(3.5)
    assert (manager.times("READY=1"), manager.times("STOPPING=1")) == ([1], [4.5])
    assert manager.times("EXTEND_TIMEOUT_USEC=21000000") == [4.5]
    assert manager.times("WATCHDOG=1") == list(range(0 if first else 1, 15, 2))
    assert (app.report.clean, all_tasks()) == (True, before)


async def test_pings_pause_while_liveness_fails(manager, autojump_clock):
    check = tl.Check(lambda: not 3 < trio.current_time() < 7, liveness=True)
    await run_for(9, tl.lifecycle(systemd(), checks=[check], shutdown_timeout=float("inf")))
    assert manager.times("WATCHDOG=1") == pytest.approx([0, 2, 7], abs=0.21)


@pytest.mark.parametrize("trouble", ["liveness", "socket"])
async def test_a_missed_ping_is_made_up_in_time(manager, autojump_clock, trouble):
    def alive():
        return trouble != "liveness" or not 1.9 < trio.current_time() < 2.3

    async with tl.lifecycle(systemd(), checks=[tl.Check(alive, liveness=True)]):
        await trio.sleep(1.9)
        manager.fill(0.4 if trouble == "socket" else 0)
        await trio.sleep(3)
    assert manager.times("WATCHDOG=1") == pytest.approx([0, 2.4, 4.4])


async def test_ready_waits_for_room_and_then_nothing_spins(manager, autojump_clock, monkeypatch):
    monkeypatch.delenv("WATCHDOG_USEC")
    manager.fill(1.01)
    async with tl.lifecycle(systemd()):
        await trio.sleep(2)
        next_deadline = trio.lowlevel.current_statistics().seconds_to_next_deadline
    assert manager.times("READY=1") == pytest.approx([1.05])
    assert next_deadline == float("inf")


@pytest.mark.parametrize("graceful", [True, False])
@pytest.mark.parametrize(("full_for", "stop_time"), [(1.31, 0), (3.01, 5)])
async def test_announcements_keep_their_order_to_the_very_end(
    manager, autojump_clock, graceful, full_for, stop_time
):
    before = all_tasks()
    manager.fill(full_for)
    app = tl.lifecycle(fake("a", stop_time=stop_time), systemd(graceful=graceful))
    async with app:
        await trio.sleep(1)
    heard = [line for _, line in manager.heard if line in ("READY=1", "STOPPING=1")]
    assert heard == ["READY=1", "STOPPING=1"]
    assert manager.times("STOPPING=1") == pytest.approx([full_for], abs=0.051)
    assert (app.report.clean, all_tasks()) == (True, before)


@pytest.mark.parametrize(("budget", "least", "most"), [(8, 0.5, 0.5), (0.2, 0.01, 0.1)])
async def test_a_socket_that_stays_full_delays_the_end_only_briefly(
    manager, autojump_clock, budget, least, most
):
    before = all_tasks()
    manager.fill(100)
    async with tl.lifecycle(systemd(), shutdown_timeout=budget) as app:
        await trio.sleep(1)
    assert least <= round(trio.current_time() - 1, 6) <= most
    assert (app.report.clean, all_tasks()) == (True, before)


@pytest.mark.parametrize(("short_for", "ready"), [(0.12, [0.15]), (100, [])])
async def test_the_socket_is_opened_once_a_descriptor_is_free(
    manager, autojump_clock, monkeypatch, short_for, ready
):
    def scarce(*arguments, real=socket.socket):
        if trio.current_time() < short_for:
            raise OSError(errno.EMFILE, "Too many open files")
        return real(*arguments)

    with monkeypatch.context() as patch:
        patch.setattr(socket, "socket", scarce)
        async with tl.lifecycle(systemd()) as app:
            await trio.sleep(1)
    assert (manager.times("READY=1"), app.report.clean) == (pytest.approx(ready), True)


def test_running_out_of_descriptors_drops_no_message(manager):
    status, _, err = run("""
        import resource
        from trio_lifecycle.adapters import systemd
        async def main():
            limits = resource.getrlimit(resource.RLIMIT_NOFILE)
            async def use_up():
                await trio.sleep(0.01)
                resource.setrlimit(resource.RLIMIT_NOFILE, (0, limits[1]))
            async with tl.lifecycle(systemd(), tl.job(use_up)) as app:
                await trio.sleep(0.01)
            resource.setrlimit(resource.RLIMIT_NOFILE, limits)
        trio.run(main)
    """)
    assert status == 0, err
    trio.run(trio.lowlevel.checkpoint, instruments=[manager])
    assert (len(manager.times("READY=1")), len(manager.times("STOPPING=1"))) == (1, 1)


async def test_the_status_tells_of_trouble_in_one_line(manager, autojump_clock, monkeypatch):
    monkeypatch.setenv("WATCHDOG_PID", str(os.getpid() + 1))  # so the watchdog is not ours
    flaky = fake("a\nREADY=1", fail_after=1, failures=1, restart=steady())
    async with tl.lifecycle(systemd(), flaky) as app:
        await trio.sleep(5)
        app.stop("bye\nWATCHDOG=1")
    assert [(time, line[7:]) for time, line in manager.heard if line.startswith("STATUS=")] == [
        (0, "starting"),
        (0, "running"),
        (1, r"running; a\nREADY=1 is restarting"),
        (2, "running"),
        (5, "stopping: stop"),
    ]
    assert (manager.times("READY=1"), manager.times("WATCHDOG=1")) == ([0], [])


async def test_children_do_not_inherit_the_variables(manager):
    async with tl.lifecycle(systemd()):
        during = [name for name in ("NOTIFY_SOCKET", "WATCHDOG_USEC") if name in os.environ]
    assert (during, os.environ["WATCHDOG_USEC"]) == ([], "4000000")


async def test_it_survives_a_restart_of_its_own(manager, autojump_clock):
    flaky = fake("flaky", fail_after=1, failures=1, restart=steady())
    await run_for(5, tl.lifecycle(flaky, systemd(needs={"flaky": flaky})))
    assert manager.times("WATCHDOG=1") == [0, 2, 4]


async def test_a_bad_watchdog_interval_is_named(manager, monkeypatch):
    monkeypatch.setenv("WATCHDOG_USEC", "4s")
    with pytest.RaisesGroup(pytest.RaisesExc(ValueError, match="WATCHDOG_USEC.*'4s'")):
        await tl.lifecycle(systemd()).run()


@pytest.mark.parametrize("address", ["", "/nonexistent/socket"])
def test_outside_systemd_or_with_nobody_listening_it_does_no_harm(address, monkeypatch):
    monkeypatch.setenv("NOTIFY_SOCKET", address)
    monkeypatch.setenv("WATCHDOG_USEC", "400000")
    reports = []
    sweep(lambda: tl.lifecycle(fake("a", stop_time=1), systemd(), fake("b")), check=reports.append)
    assert all(report.clean for report in reports)


def announcements(manager):
    return [line for _, line in manager.heard if line in ("READY=1", "RELOADING=1", "STOPPING=1")]


def statuses(manager):
    return [line[7:] for _, line in manager.heard if line.startswith("STATUS=")]


async def test_a_reload_is_announced_and_ends_in_ready_even_if_it_fails(manager, autojump_clock):
    broken = iter([False, True, False])

    async def settings():
        await trio.sleep(1)
        if next(broken):
            raise ValueError("bad\nSTOPPING=1")

    before = time.monotonic_ns() // 1000
    async with tl.lifecycle(systemd(), tl.job(settings, reloadable=True)) as app:
        with pytest.raises(ValueError, match="bad"):
            await app.reload()
        await app.reload()
    assert (manager.times("RELOADING=1"), manager.times("READY=1")) == ([1, 2], [1, 2, 3])
    assert announcements(manager) == ["READY=1", *["RELOADING=1", "READY=1"] * 2, "STOPPING=1"]
    stamps = [int(line[15:]) for _, line in manager.heard if line.startswith("MONOTONIC_USEC=")]
    assert before <= stamps[0] <= stamps[1] <= time.monotonic_ns() // 1000
    assert statuses(manager)[2:-1] == [
        "running; reloading",
        "running; the last reload failed: ValueError",
        "running; reloading",
        "running",
    ]


async def test_a_reload_that_a_shutdown_overtakes_is_not_followed_by_ready(manager, autojump_clock):
    async def reload():
        with pytest.raises(tl.Unavailable):
            await app.reload()

    slow = fake("a", start_time=2, reloadable=True)
    async with trio.open_nursery() as nursery, tl.lifecycle(systemd(), slow) as app:
        nursery.start_soon(reload)
        await trio.sleep(1)
    assert announcements(manager) == ["READY=1", "RELOADING=1", "STOPPING=1"]


async def test_reloads_do_not_pile_up_behind_a_full_socket(manager, autojump_clock, monkeypatch):
    monkeypatch.delenv("WATCHDOG_USEC")
    async with tl.lifecycle(systemd(), fake("a", reloadable=True)) as app:
        await trio.sleep(1)
        manager.fill(1.01)
        for _ in range(5):
            await app.reload()
        await trio.sleep(5)
    assert announcements(manager) == ["READY=1", "RELOADING=1", "READY=1", "STOPPING=1"]
    assert manager.times("READY=1") == pytest.approx([0, 2.05])


def test_it_cannot_be_reloadable():
    with pytest.raises(ValueError, match="cannot take part"):
        systemd(reloadable=True)


async def test_members_that_have_gone_leave_the_status(manager, autojump_clock, monkeypatch):
    monkeypatch.delenv("WATCHDOG_USEC")
    group = tl.group(name="g")
    async with tl.lifecycle(systemd(), group) as app:
        for i in range(30):
            await app.value(group).add(fake(f"m{i}", fail_after=1))
        await trio.sleep(2)
        during = statuses(manager)[-1]
        for i in range(30):
            await app.value(group).remove(f"m{i}")
        await trio.sleep(1)
        after = statuses(manager)[-1]
    assert (len(during), "is failed" in during, after) == (200, True, "running")


DSN = "cannot reach: postgres://shop:hunter2@db/shop"


@pytest.mark.parametrize(
    ("error", "shown"),
    [
        (OSError(DSN), "stopping: failure (db: OSError)"),
        (ExceptionGroup(DSN, [KeyError(), OSError(DSN)]), "failure (db: KeyError; OSError)"),
        (ExceptionGroup(DSN, [OSError(DSN), KeyError(DSN)]), "failure (db: OSError)"),
        (KeyboardInterrupt(DSN), "stopping: signal (db: KeyboardInterrupt)"),
        (SystemExit(DSN), "stopping: stop"),
    ],
)
@pytest.mark.parametrize("is_nested", [False, True])
async def test_the_cause_of_a_shutdown_names_an_errors_type_alone(
    manager, autojump_clock, error, shown, is_nested
):
    async def db():
        await trio.sleep(1)
        raise error

    service = tl.Service(db)
    host = tl.resource(lambda: tl.lifecycle(service), name="db")
    with pytest.raises((BaseExceptionGroup, type(error))):
        await tl.lifecycle(systemd(), host if is_nested else service).run()
    assert shown in statuses(manager)[-1]
    assert "hunter2" not in str(manager.heard)


@pytest.mark.parametrize(("reason", "shown"), [(DSN, "stop"), ("SIGTERM", "stop (SIGTERM)")])
async def test_a_reason_for_stop_is_shown_only_if_it_is_a_signal(
    manager, autojump_clock, reason, shown
):
    async with tl.lifecycle(systemd()) as app:
        app.stop(reason)
    assert statuses(manager)[-1] == f"stopping: {shown}"


def test_the_master_names_a_workers_error_by_its_type_alone(manager, tmp_path):
    (tmp_path / "app.py").write_text(f"raise OSError({DSN!r})")
    command = [sys.executable, "-m", "trio_lifecycle", "serve", tmp_path / "app.py"]
    master = subprocess.run(command, capture_output=True, text=True, timeout=50)
    trio.run(trio.lowlevel.checkpoint, instruments=[manager])
    assert "hunter2" in master.stderr
    assert "(workers: WorkerFailed)" in statuses(manager)[-1]
    assert "hunter2" not in str(manager.heard)
