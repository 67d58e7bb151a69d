"""All that a child process prints is either read or counted."""

import os
import re
import signal
import subprocess
import sys

import pytest
import trio

import trio_lifecycle as tl
from trio_lifecycle.adapters import _process_lines, _process_pipe, file_lock, leader, process

from ..helpers import steady

UP = "echo up; while :; do sleep 0.02 & wait; done"
LINE = "x" * 99


def last_words(lines, status=0):
    """A command that prints this many lines of 100 bytes when it is asked to stop."""
    return ["sh", "-c", f"trap 'yes {LINE} | head -n {lines}; exit {status}' TERM; {UP}"]


def python(code):
    return [sys.executable, "-S", "-c", f"import os, sys, time\n{code}"]


async def until(condition):
    with trio.fail_after(30):
        while not condition():  # noqa: ASYNC110
            await trio.sleep(0.01)


def losses(caplog):
    return [message for message in caplog.messages if "cut short" in message]


@pytest.mark.parametrize("graceful", [True, False])
@pytest.mark.parametrize("is_async", [False, True])
async def test_output_gets_what_is_printed_after_sigterm(is_async, graceful):
    lines = []

    async def keep(line):
        await trio.lowlevel.checkpoint()
        lines.append(line)

    service = process(
        last_words(2000), output=keep if is_async else lines.append, graceful=graceful
    )
    async with tl.lifecycle(service, shutdown_timeout=40) as app:
        await until(lambda: lines)
    assert (lines, app.report.clean) == (["up", *[LINE] * 2000], True)


@pytest.mark.parametrize("status", [0, 3])
@pytest.mark.parametrize("place", ["subtree", "group", "leader"])
async def test_the_last_lines_and_the_status_count_wherever_the_child_is(place, status, tmp_path):
    lines = []
    service = process(last_words(1000, status), output=lines.append)
    host = {
        "subtree": lambda: tl.resource(lambda: tl.lifecycle(service), name="host"),
        "group": lambda: tl.group(name="host"),
        "leader": lambda: leader(file_lock(tmp_path / "lock"), service, name="host"),
    }[place]()
    async with tl.lifecycle(host, shutdown_timeout=40) as app:
        if place == "group":
            await app.value(host).add(service)
        await until(lambda: lines)
    assert (len(lines), app.report.cut_short) == (1001, ("host/process",) * bool(status))


@pytest.mark.parametrize(
    ("writes", "expected"),
    [
        ([], []),
        ([b"a\n\nlast"], ["a", "", "last"]),
        ([b"a\r\nb\r", b"\n1%\r2%\r\n"], ["a", "b", "1%\r2%"]),
        ([b"caf\xc3", b"\xa9 \xff\x00\n\xe2\x82"], ["café \\xff\0", "\\xe2\\x82"]),
        (["a\u2028b\x0cc \n".encode()], ["a\u2028b\x0cc "]),
    ],
)
async def test_lines_are_text_without_their_endings(writes, expected):
    lines = []
    code = f"for data in {writes!r}: os.write(1, data); time.sleep(0.05)"
    report = await tl.lifecycle(process(python(code), output=lines.append, main=True)).run()
    assert (lines, report.clean) == (expected, True)


@pytest.mark.parametrize(("longest", "pieces"), [(None, 1), (200_000, 5)])
async def test_a_long_line_comes_whole_and_an_endless_one_in_pieces(longest, pieces, monkeypatch):
    if longest:
        monkeypatch.setattr(_process_lines, "_LONGEST", longest)
    lines = []
    code = r"sys.stdout.buffer.write('\u20ac'.encode() * 1_000_000 + b'\r\n')"
    await tl.lifecycle(process(python(code), output=lines.append, main=True)).run()
    assert ("".join(lines) == "€" * 1_000_000, len(lines)) == (True, pieces)


async def test_the_two_streams_do_not_split_each_others_lines_and_calls_never_overlap():
    calls = []

    async def keep(line):
        calls.append(line)
        await trio.sleep(0.1)
        calls.append(line)

    script = "printf ou; echo err >&2; echo t"
    await tl.lifecycle(process(["sh", "-c", script], output=keep, main=True)).run()
    assert calls in (["out", "out", "err", "err"], ["err", "err", "out", "out"])


@pytest.mark.parametrize(
    ("streams", "expected"),
    [
        ({"stdout": subprocess.DEVNULL}, ["2"]),
        ({"stderr": subprocess.DEVNULL}, ["1", "3"]),
        ({"stderr": subprocess.STDOUT}, ["1", "2", "3"]),
    ],
)
async def test_a_stream_can_still_be_redirected(streams, expected):
    lines = []
    command = ["sh", "-c", "echo 1; echo 2 >&2; echo 3"]
    await tl.lifecycle(process(command, output=lines.append, main=True, **streams)).run()
    assert lines == expected


@pytest.mark.parametrize(
    ("options", "error", "text"),
    [
        ({"output": "out.log"}, TypeError, "output must be a function"),
        ({"output": lambda: None}, TypeError, "must take a positional argument"),
        ({"output": print, "stdout": 1, "stderr": 2}, ValueError, "would get nothing"),
    ],
)
def test_a_useless_output_is_refused(options, error, text):
    with pytest.raises(error, match=text):
        process(["true"], **options)


async def test_each_run_is_heard_to_its_end_before_the_next():
    lines = []
    command = ["sh", "-c", "echo first; printf last; exit 3"]
    with pytest.RaisesGroup(subprocess.CalledProcessError):
        await tl.lifecycle(process(command, output=lines.append, restart=steady(0, limit=1))).run()
    assert lines == ["first", "last"] * 2


async def test_an_error_of_output_stops_the_child_in_order_and_harms_no_other_line(caplog):
    lines = []

    def keep(line):
        if line == "up":
            raise ValueError(line)
        lines.append(line)

    app = tl.lifecycle(process(last_words(3), output=keep))
    with pytest.RaisesGroup(pytest.RaisesExc(ValueError, match="up")):
        await app.run()
    assert (lines, app.report.cut_short) == ([LINE] * 3, ("process",))
    assert "raised for 1 line:" in losses(caplog)[0]


async def test_output_that_hangs_does_not_block_the_stop_and_is_counted(caplog):
    lines = []

    async def hang(line):
        lines.append(line)
        await trio.sleep_forever()

    service = process(last_words(5000), output=hang, stop_timeout=3)
    async with tl.lifecycle(service) as app:
        await until(lambda: lines)
        child = app.value(service)
    assert (child.returncode, app.report.abandoned) == (0, ())
    assert any("no time for 5,001 lines" in each for each in losses(caplog))


async def test_slow_output_holds_a_running_child_back_and_loses_nothing(tmp_path):
    lines, ran_ahead = [], []

    async def keep(line):
        if not lines:
            await trio.sleep(0.5)
            ran_ahead.append((tmp_path / "done").exists())
        lines.append(line)

    command = ["sh", "-c", f"yes {LINE * 10} | head -n 1000; : > done"]
    report = await tl.lifecycle(process(command, output=keep, cwd=tmp_path, main=True)).run()
    assert (len(lines), ran_ahead, report.clean) == (1000, [False], True)


async def test_a_daemon_that_keeps_the_pipe_open_does_not_hold_up_the_end():
    lines = []
    code = "import subprocess as s; print(s.Popen(['sleep', '90'], start_new_session=True).pid)"
    report = await tl.lifecycle(process(python(code), output=lines.append, main=True)).run()
    os.kill(int(lines[0]), signal.SIGKILL)
    assert report.clean


@pytest.mark.skipif(sys.platform != "linux", reason="needs /proc")
async def test_no_descriptor_is_left_open():
    before = os.listdir("/proc/self/fd")
    options = {"output": print, "stdout": subprocess.PIPE, "main": True}
    await tl.lifecycle(process(["true"], **options)).run()
    with pytest.RaisesGroup(FileNotFoundError):
        await tl.lifecycle(process(["no-such-program"], **options)).run()
    assert set(os.listdir("/proc/self/fd")) <= set(before)


# Pipes that the program reads itself


@pytest.mark.parametrize(("lines", "room"), [(0, None), (1, None), (2000, None), (9000, 2**16)])
async def test_a_pipe_whose_reader_has_had_its_turn_never_blocks_and_is_counted(
    lines, room, caplog, monkeypatch
):
    if room:
        monkeypatch.setattr(_process_pipe, "_ROOM_AT_A_STOP", room)
    heard = []

    async def read(child):
        async for chunk in child.stdout:
            heard.append(chunk)

    service = process(last_words(lines), stdout=subprocess.PIPE)
    async with tl.lifecycle(service, tl.Service(read, needs={"child": service})) as app:
        await until(lambda: heard)
        child = app.value(service)
    counts = re.findall(r"nobody read ([\d,]+) bytes of its stdout", "".join(losses(caplog)))
    assert (child.returncode, app.report.clean) == (0, not lines)
    assert counts == [f"{lines * 100:,}"] * bool(lines)


async def test_a_reader_that_outlasts_the_child_gets_all_of_it():
    heard = bytearray()

    async def read(stream):
        async for chunk in stream:
            heard.extend(chunk)
            await trio.sleep(0.05)

    service = process(last_words(5000), stdout=subprocess.PIPE)
    async with trio.open_nursery() as nursery, tl.lifecycle(service) as app:
        nursery.start_soon(read, app.value(service).stdout)
        await until(lambda: heard)
    assert (len(heard), app.report.clean) == (3 + 500_000, True)


async def test_a_pipe_that_was_closed_never_blocks_and_is_counted(caplog):
    async def close(child):
        await child.stderr.aclose()
        with pytest.raises(trio.ClosedResourceError):
            await child.stderr.receive_some()

    command = ["sh", "-c", f"yes {LINE} | head -n 9000 >&2"]
    service = process(command, stderr=subprocess.PIPE, main=True)
    report = await tl.lifecycle(service, tl.job(close, needs={"child": service})).run()
    assert (report.cut_short, report.errors) == (("process",), ())
    assert "900,000 bytes of its stderr" in losses(caplog)[0]


@pytest.mark.parametrize("reads", [True, False])
async def test_what_a_main_child_has_left_is_counted_only_after_its_readers(reads):
    heard, stopped = [], []

    async def read(child):
        await child.wait()
        await trio.sleep(1.3)
        if reads:
            heard.append(await child.stdout.receive_some())

    def stop(child):
        stopped.append(child.returncode)

    service = process(["echo", "hi"], stdout=subprocess.PIPE, main=True, stop=stop)
    reader = tl.Service(read, needs={"child": service}, main=True)
    report = await tl.lifecycle(service, reader).run()
    assert (heard, stopped, report.clean) == ([b"hi\n"] * reads, [0], reads)


async def test_a_child_can_be_talked_to():
    service = process(["cat"], stdin=subprocess.PIPE, stdout=subprocess.PIPE)
    async with tl.lifecycle(service) as app, app.value(service).stdio as stream:
        await stream.send_all(b"ping")
        answer = await stream.receive_some(1), await stream.receive_some()
        app.stop()
    assert (answer, app.report.clean) == ((b"p", b"ing"), True)
