"""What operators expect of a master: scaling, recycling, watching, and logs that suit them."""

import json
import logging
import os
import re
import signal
import threading

import pytest

from trio_lifecycle._workers._master._output import Stderr

from ..program.scripts import is_gone, linux_only
from .harness import PROGRAM, Load, ask, ask_web
from .in_process import command

pytestmark = [linux_only, pytest.mark.timeout(180)]

WEB = {"web": ["127.0.0.1:0"]}


def scale(site, count):
    return command("scale", str(site.folder / "control.sock"), str(count))


def test_scaling_fails_no_request_and_outlasts_a_deploy(site):
    site.release("v1")
    site.start(workers=1)
    site.release("v2")
    with Load(ask, site.port()):
        for count in 3, 3, 2:
            assert scale(site, count).stdout == f"scaled to {count} workers\n"
            site.workers = count
            site.expect_serving("v1")
        assert site.begin("reload")()["text"] == "deployed to 2 workers"
    assert site.pids("closed") == site.pids("start", "v1")
    assert [event.detail for event in site.events("in-service-at-turn")] == ["False"] * 3
    site.stop()


def test_scaling_up_is_all_or_nothing_and_scaling_down_tells_of_losses(site):
    site.release("v1")
    site.start()
    before = site.expect_serving("v1")
    site.fail("v1", "start", 3)
    refused = scale(site, 4)
    assert site.expect_serving("v1") == before
    site.fail("v1", "drain", 1)
    lossy = scale(site, 1)
    site.send(signal.SIGTERM)
    assert (refused.returncode, lossy.returncode, site.finish()) == (1, 1, 1)
    assert re.search("worker 3 .*broken at start.*goes on with 2 workers", refused.stderr)
    assert re.search("scaled to 1 worker, but worker 1 .*broken at drain", lossy.stderr)


def test_workers_that_near_max_requests_together_are_recycled_one_at_a_time(site):
    site.release("v1", max_requests=10, **WEB)
    site.start()
    with Load(ask_web, site.port("web")) as load:
        site.expect("closed", times=3)
    site.stop()
    assert len({reply.pid for reply in load.replies}) >= 4
    lines = (site.folder / "stdout").read_text().splitlines()
    changes = [{"import": 1, "closed": -1}.get(line.split()[0], 0) for line in lines]
    assert max(sum(changes[:end]) for end in range(len(changes))) == 3


def test_a_worker_over_the_limit_on_memory_serves_until_its_replacement_runs(site):
    site.release("v1")
    site.start("--max-memory", "200", workers=1)
    [old] = site.until_ready()
    with Load(ask, site.port()) as load:
        load.more(150)  # so that it has been measured while it was small
        site.hold("v1", "start")
        site.mark("swell")
        site.expect("start", times=2)
        assert {ask(site.port()).pid for _ in range(10)} == {old}
        shown = command("status", str(site.folder / "control.sock")).stdout
        site.let_go()
        site.wait_until(lambda: is_gone(old))
    site.stop()
    assert re.search(r"worker 0 is recycled: it has 2\d\d MB", site.log)
    assert re.search(rf"release {site.folder}/v1, age \d+\.\ds, memory 2\d\d MB", shown)
    assert "new worker 0" in shown


def test_a_limit_that_a_fresh_worker_is_over_starts_no_storm(site):
    site.release("v1")
    site.start("--max-memory", "1", workers=1)
    site.expect_log("from its start: raise --max-memory")
    site.stop()
    assert len(site.events("import")) == 1


def test_watching_deploys_each_save_and_outlasts_broken_code(site):
    site.release("v1", "1 / 0")
    program = site.folder / "v1" / "program.py"
    site.launch("--watch", workers=1)
    site.expect_log("cannot start, and waits for a change: worker 0")
    program.write_text(PROGRAM)
    [first] = site.until_ready()
    program.write_text("def broken(")
    site.expect_log("SyntaxError", 2)
    assert ask(site.port()).pid == first
    program.write_text(PROGRAM)
    site.wait_until(lambda: is_gone(first))
    site.stop()


def test_the_log_can_be_json(site):
    site.release("v1", "import sys; print('early \\x1b \"words\"', file=sys.stderr)\n" + PROGRAM)
    site.start("--log-json", workers=1)
    site.mark("crash")
    site.expect("running", times=2)
    site.until_ready()
    site.stop()
    lines = list(map(json.loads, site.log.splitlines()))
    assert len({tuple(line) for line in lines}) == 1
    [error] = [line for line in lines if line["level"] == "ERROR"]
    assert (error["worker"], error["service"], error["event"]) == (0, "work", "error")
    assert "RuntimeError: a crash" in error["traceback"]
    said = {(line["worker"], line["message"]) for line in lines}
    assert {(0, r'worker 0: early \x1b "words"'), (None, "has stopped, clean")} <= said


def test_sigusr1_reopens_the_access_log(site):
    (folder := site.folder / "logs").mkdir()
    site.release("v1", accesslog="logs/access.log", **WEB)
    site.start(workers=1)
    before = site.until_ready()
    folder.rename(site.folder / "moved")
    site.send(signal.SIGUSR1)
    site.expect_log("cannot reopen a log file")
    folder.mkdir()
    site.send(signal.SIGUSR1)
    site.wait_until((folder / "access.log").exists)
    ask_web(site.port("web"))
    site.wait_until(lambda: "GET" in (folder / "access.log").read_text())
    assert site.until_ready() == before
    site.stop()


def test_lines_that_nobody_reads_are_dropped_and_counted(monkeypatch):
    written, has_room = [], threading.Event()

    def write(fd, data, real=os.write):
        if threading.current_thread().name != "log":
            return real(fd, data)
        has_room.wait(30)
        written.append(data)
        return len(data)

    monkeypatch.setattr(os, "write", write)
    stderr = Stderr(as_json=False)
    for _ in range(10):
        stderr.handle(logging.makeLogRecord({"msg": "x" * 2**20}))
    has_room.set()
    while not (written and written[-1].endswith(b"last\n")):
        stderr.handle(logging.makeLogRecord({"msg": "last"}))
    stderr.finish()
    assert sum(len(line) > 2**20 for line in written) == 4
    assert int(re.search(rb"has dropped ([\d,]+) lines", written[4])[1].replace(b",", b"")) >= 6
