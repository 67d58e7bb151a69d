"""Jobs, batches and starts that do not get to their end."""

import signal
import subprocess
import sys
import textwrap
from math import inf

import pytest
import trio

import trio_lifecycle as tl
from trio_lifecycle import Commands
from trio_lifecycle.testing import fake, sweep

from ..helpers import explored, steady
from .places import Queue, ends, everywhere, said


@everywhere
@pytest.mark.parametrize(
    ("takes", "options", "over_at"),
    [(5, {}, 5), (5, {"graceful": False}, 1), (5, {"main": True}, 1), (50, {"stop_timeout": 2}, 3)],
)
@explored(2)
async def test_a_job_finishes_or_is_counted(place, takes, options, over_at):
    path, services = place(tl.job(lambda: trio.sleep(takes), name="migrate", **options))
    report = await ends(tl.lifecycle(*services), after=1)
    if path.startswith("group") or (path == "host/" and not options):
        assert trio.current_time() <= 9
    else:
        assert trio.current_time() == over_at
    assert (f"{path}migrate" in report.cut_short) == (over_at != takes)


@explored(2)
async def test_a_job_keeps_its_start_timeout_in_its_turn():
    report = await ends(tl.lifecycle(tl.job(trio.sleep_forever, start_timeout=3)), after=1)
    assert trio.current_time() == 3 and not report.clean


@everywhere
@explored(2)
async def test_a_main_service_that_is_asked_has_not_finished(place):
    path, services = place(fake("batch", main=True))
    assert (await ends(tl.lifecycle(*services), after=1)).cut_short == (f"{path}batch",)


@explored(2)
async def test_one_that_cannot_tell_that_it_was_asked_has():
    batch = tl.Service(lambda: trio.sleep(2), main=True, graceful=True)
    assert (await ends(tl.lifecycle(batch), after=1)).clean


@explored(2)
async def test_an_optional_main_service_that_fails_makes_the_report_unclean():
    good = tl.job(trio.lowlevel.checkpoint, main=True)
    report = await ends(tl.lifecycle(good, fake("bad", main=True, critical=False, fail_after=1)))
    assert report.cut_short == ("bad",) and "failed: RuntimeError" in said(report)


@pytest.mark.parametrize("error", [SystemExit(0), KeyboardInterrupt()])
@explored(2)
async def test_an_exit_that_ends_a_graceful_stop_cuts_it_short(error):
    worker = fake("worker", stop_time=5, fail_after=2, error=error)
    assert (await ends(tl.lifecycle(worker), after=1)).cut_short == ("worker",)


@explored(2)
async def test_the_timeline_says_who_was_cancelled():
    report = await ends(tl.lifecycle(fake("polite"), tl.Service(trio.sleep_forever)), after=1)
    assert [line.split()[-1] for line in str(report).splitlines()[2:]] == ["stopped", "cancelled"]


@pytest.mark.parametrize("command", ["restart", "reload"])
@explored(2)
async def test_a_command_that_loses_work_says_so(command):
    async with tl.lifecycle(fake("slow", stop_time=100, reloadable=True)) as app:
        commands = Commands(app)
        result = await (commands.restart("slow") if command == "restart" else commands.reload())
    assert not result["ok"] and "but 'slow' was cut short" in result["text"]


@explored(2)
async def test_a_second_lifecycle_in_one_run_remembers_nothing_of_the_first():
    calls = []
    hourly = tl.periodic(lambda: calls.append(trio.current_time()), every=3600)

    async def twice():
        for _ in range(2):
            async with tl.lifecycle(hourly):
                await trio.sleep(1)

    await ends(tl.lifecycle(tl.job(twice, main=True)))
    assert calls == [0, 1]


def test_sweep_accepts_a_batch_that_it_has_interrupted():
    sweep(lambda: tl.lifecycle(fake("batch", main=True), tl.job(trio.sleep_forever, main=True)))


def test_sweep_still_finds_what_else_such_a_batch_loses():
    def make():
        return tl.lifecycle(tl.Service(Queue(5, pace=10).worker, main=True))

    with pytest.raises(AssertionError, match="the report is not clean"):
        sweep(make)


class TestARestartThatHangs:
    @staticmethod
    async def launches(*starts, make=tl.Service, **options):
        """Return when each run began. A run takes its entry of `starts` to get ready, and fails."""
        times = []

        async def link(task_status=trio.TASK_STATUS_IGNORED):
            times.append(trio.current_time())
            await trio.sleep(starts[min(len(times), len(starts)) - 1])
            if make is tl.Service:
                task_status.started()
            raise ConnectionError

        await ends(tl.lifecycle(make(link, restart=steady(on=ConnectionError), **options)), 400)
        return times

    @explored(2)
    async def test_it_gets_a_minute(self):
        assert (await self.launches(0, inf))[:4] == [0, 1, 62, 123]

    @explored(2)
    async def test_or_four_times_its_first_start(self):
        assert (await self.launches(30, inf))[:4] == [0, 31, 152, 273]

    @explored(2)
    async def test_the_first_run_has_no_limit(self):
        assert await self.launches(inf) == [0]

    @explored(2)
    async def test_its_own_start_timeout_stands(self):
        assert await self.launches(0, inf, start_timeout=inf) == [0, 1]

    @explored(2)
    async def test_a_long_job_that_has_never_finished_gets_longer_each_time(self):
        assert await self.launches(0, inf, make=tl.job) == [0, 1, 62, 303]

    @explored(2)
    async def test_a_batch_has_no_limit(self):
        assert await self.launches(0, inf, make=tl.job, main=True) == [0, 1]


PRELUDE = """
import os, signal, sys, trio, trio_lifecycle as tl
send, receive = trio.open_memory_channel(500)
def kill(number): os.kill(os.getpid(), number)
"""
PROGRAMS = {
    "a signal in a migration that can finish": (
        0,
        """
        async def migrate():
            kill(signal.SIGTERM)
            await trio.sleep(0.1)
            print("done")
        tl.run(tl.job(migrate))
        """,
    ),
    "a signal in one that cannot": (
        1,
        """
        async def migrate():
            kill(signal.SIGTERM)
            await trio.sleep_forever()
        tl.run(tl.job(migrate, stop_timeout=0.1))
        """,
    ),
    "a signal in a batch": (
        128 + signal.SIGTERM,
        """
        async def batch():
            kill(signal.SIGTERM)
            await trio.sleep_forever()
        tl.run(tl.resource(lambda: tl.lifecycle(tl.job(batch, main=True)), main=True))
        """,
    ),
    "Ctrl-C in a graceful batch": (
        128 + signal.SIGINT,
        """
        async def batch(stop_token):
            for item in range(100):
                if item == 3:
                    kill(signal.SIGINT)
                    await stop_token.wait()
                    return
        tl.run(tl.Service(batch, main=True))
        """,
    ),
    "an exit beside a loss": (
        1,
        """
        async def lossy(stop_token):
            await stop_token.wait()
            stop_token.note_cut_short("12 items")
        async def leave(): sys.exit()
        tl.run(tl.Service(lossy), tl.Service(leave))
        """,
    ),
    "every main job fails": (
        1,
        """
        async def bad(): raise OSError
        tl.run(*(tl.job(bad, name=name, main=True, critical=False) for name in "ab"))
        """,
    ),
    "Ctrl-C reaches a pool's child too": (
        1,
        """
        import multiprocessing, time
        from concurrent.futures import ProcessPoolExecutor
        def save(item):
            if item == 2:
                signal.signal(signal.SIGINT, signal.default_int_handler)
                os.killpg(0, signal.SIGINT)
                time.sleep(10)
        async def worker(stop_token):
            async for item in stop_token.drain(receive):
                await trio.to_thread.run_sync(pool.submit(save, item).result)
        for item in range(20): send.send_nowait(item)
        with ProcessPoolExecutor(1, multiprocessing.get_context("fork")) as pool:
            pool.submit(int).result()
            tl.run(tl.Service(worker))
        """,
    ),
    "a signal while a backlog is being finished": (
        0,
        """
        async def worker(stop_token):
            async for item in stop_token.drain(receive):
                assert stop_token.deadline == float("inf") or item
                await stop_token.wait()
                kill(signal.SIGTERM)
                while stop_token.deadline == float("inf"): await trio.sleep(0.01)
                print("done")
        async def batch(): send.send_nowait(0)
        tl.run(tl.Service(worker), tl.job(batch, main=True))
        """,
    ),
}


@pytest.mark.parametrize("name", PROGRAMS)
def test_the_exit_status(name):
    status, program = PROGRAMS[name]
    command = [sys.executable, "-c", PRELUDE + textwrap.dedent(program)]
    done = subprocess.run(
        command, capture_output=True, text=True, timeout=40, start_new_session=True
    )
    assert done.returncode == status, done.stderr
    assert ("done" in done.stdout) == (status == 0) and ("NOT CLEAN" in done.stderr) == (
        status != 0
    )
