import errno
import os

import pytest
import trio

import trio_lifecycle as tl
from trio_lifecycle.adapters import _file_lock, file_lock, leader

from ...program.scripts import linux_only
from .candidate import (
    Candidate,
    descriptors,
    every_text,
    lead_once,
    start_error,
    until,
    until_degraded,
)
from .contest import microseconds

pytestmark = linux_only

#: A number that the clock will not reach.
AHEAD = 9 * 10**17


@pytest.fixture
def path(tmp_path):
    return tmp_path / "sweep.lock"


@pytest.mark.parametrize("path", [None, 3, ""])
def test_what_is_no_path_is_refused_at_once(path):
    with pytest.raises((TypeError, ValueError)):
        file_lock(path)


async def test_the_file_stays_and_holds_the_latest_number(path):
    before = microseconds()
    first, second = [await lead_once(file_lock(each)) for each in (path, str(path))]
    assert before <= first < second <= microseconds()
    assert path.read_bytes() == b"%d\n" % second
    assert os.listdir(path.parent) == [path.name]


@pytest.mark.parametrize("content", [b"", b"\n", b"41\n", b" 007 "])
async def test_a_low_number_gives_way_to_the_clock(path, content, autojump_clock):
    path.write_bytes(content)
    before = microseconds()
    async with tl.lifecycle(lock := file_lock(path)) as app:
        number = app.value(lock)
    assert number >= before
    assert path.read_bytes() == b"%d\n" % number


@pytest.mark.parametrize("form", [b"%d", b"%d\n", b"%d\r\n", b"\xef\xbb\xbf%d\r\n", b" 00%d "])
async def test_a_number_is_read_as_an_editor_leaves_it(path, form):
    path.write_bytes(form % AHEAD)
    assert await lead_once(file_lock(path)) == AHEAD + 1
    assert path.read_bytes() == b"%d\n" % (AHEAD + 1)


@pytest.mark.parametrize(
    "content",
    [b"port = 80\n", b"-1\n", b"1\n2\n", b"\xff\xfe4\x00", b"1" * 5000, b"1" + b"\n" * 5000 + b"x"],
    ids=["text", "negative", "two", "utf-16", "huge", "late text"],
)
async def test_a_file_with_other_content_is_left_alone(path, content):
    path.write_bytes(content)
    before = descriptors()
    assert f"{path.name}' holds something other" in str(await start_error(file_lock(path)))
    assert path.read_bytes() == content
    assert descriptors() <= before


@pytest.mark.parametrize(
    ("name", "kind", "words"),
    [
        ("run/lock", FileNotFoundError, "make its folder"),
        ("file/lock", NotADirectoryError, "no folder"),
        ("folder", IsADirectoryError, "name a file"),
        ("loop", OSError, "links"),
        ("pipe", ValueError, "no lock file"),
    ],
)
async def test_a_path_that_cannot_work_fails_the_start(tmp_path, name, kind, words):
    (tmp_path / "file").touch()
    (tmp_path / "folder").mkdir()
    (tmp_path / "loop").symlink_to("loop")
    os.mkfifo(tmp_path / "pipe")
    error = await start_error(file_lock(tmp_path / name))
    assert type(error) is kind and words in str(error) and name in str(error)


def refuse_to_open(monkeypatch, number):
    """The tests may run as root, whom no permission stops."""

    def opened(path, flags):
        raise OSError(number, os.strerror(number), path)

    monkeypatch.setattr(_file_lock, "_opened", opened)


@pytest.mark.parametrize("number", [errno.EACCES, errno.EPERM, errno.EROFS])
async def test_a_file_that_may_not_be_written_fails_the_start(path, monkeypatch, number):
    refuse_to_open(monkeypatch, number)
    assert (await start_error(file_lock(path))).errno == number


@pytest.mark.parametrize("number", [errno.EMFILE, errno.ENOSPC])
async def test_a_passing_error_only_degrades(path, monkeypatch, number):
    refuse_to_open(monkeypatch, number)
    candidate = Candidate(file_lock(path))
    async with tl.lifecycle(candidate.service) as app:
        assert os.strerror(number) in await until_degraded(app)
        monkeypatch.undo()
        await candidate.term()
    assert (app.report.clean, app.report.errors) == (True, ())


async def test_a_folder_that_goes_later_is_degraded_until_it_is_back(tmp_path):
    (tmp_path / "run").mkdir()
    candidate = Candidate(file_lock(tmp_path / "run" / "lock"))
    async with tl.lifecycle(candidate.service) as app:
        first = await candidate.term()
        (tmp_path / "run").rename(tmp_path / "gone")
        await until_degraded(app)
        (tmp_path / "run").mkdir()
        assert await candidate.term(2) > first
        assert (await app.health()).results["leader"].status is tl.CheckStatus.OK
    assert (app.report.clean, app.report.errors) == (True, ())


async def test_a_reload_fails_for_an_unusable_lock_and_takes_no_good_one(path):
    candidate = Candidate(file_lock(path))
    host = tl.resource(lambda: tl.lifecycle(candidate.service), name="host", reloadable=True)
    async with tl.lifecycle(host) as app:
        first = await candidate.term()
        path.write_text("port = 80\n")
        with pytest.raises(Exception) as caught:
            await app.reload()
        assert (candidate.numbers, candidate.leading) == ([first], True)
        path.write_text("1\n")
        await app.reload()
        assert await candidate.term(2) > first
    assert "no lock file" in every_text(caught.value)


def take_away(path, how):
    if how == "deleted":
        path.unlink()
    elif how == "replaced":
        path.with_name("new").write_text("70\n")
        path.with_name("new").replace(path)
    else:
        path.parent.rename(path.parent.with_name("old"))
        path.parent.mkdir()


@pytest.mark.parametrize("how", ["deleted", "replaced"])
async def test_a_holder_whose_file_is_gone_has_lost_the_lock(path, how, caplog):
    path.write_text(f"{AHEAD}\n")
    candidate = Candidate(file_lock(path))
    async with tl.lifecycle(candidate.service) as app:
        await candidate.term()
        take_away(path, how)
        await candidate.term(2)
    assert candidate.numbers == [AHEAD + 1, AHEAD + 2]
    assert path.read_text() == f"{AHEAD + 2}\n"
    assert [r.lifecycle_event for r in caplog.records].count("lock_lost") == 1
    assert (app.report.clean, app.report.errors) == (True, ())


@pytest.mark.parametrize(("how", "slowness"), [("deleted", 5), ("replaced", 5), ("folder", 0.2)])
async def test_a_newcomer_waits_for_the_holder_of_a_file_that_is_gone(
    tmp_path, autojump_clock, how, slowness
):
    path, log, began = tmp_path / "run" / "lock", [], trio.Event()
    path.parent.mkdir()

    async def work():
        log.append("began")
        began.set()
        try:
            await trio.sleep_forever()
        finally:
            with trio.CancelScope(shield=True):
                await trio.sleep(slowness)
            log.append("ended")

    async def count_at_once(fn):
        fn()  # the mock clock would run on while a thread worked

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(_file_lock, "in_own_thread", count_at_once)
        async with tl.lifecycle(leader(file_lock(path), tl.Service(work))):
            await began.wait()
            take_away(path, how)
            async with tl.lifecycle(leader(file_lock(path), tl.Service(work))):
                await trio.sleep(10)
                seen = list(log)
    assert seen == ["began", "ended", "began"]


async def test_locks_in_one_folder_do_not_exclude_each_other(tmp_path):
    async with tl.lifecycle(file_lock(tmp_path / "one")):
        await lead_once(file_lock(tmp_path / "two"))


async def test_it_is_taken_while_every_thread_is_busy(path):
    limiter = trio.to_thread.current_default_thread_limiter()
    limiter.total_tokens = 1
    async with limiter:
        await lead_once(file_lock(path))


async def test_a_standby_does_not_take_a_file_that_has_been_replaced(path):
    standby = Candidate(file_lock(path))
    first = Candidate(file_lock(path))
    async with tl.lifecycle(first.service) as app:
        await first.term()
        async with tl.lifecycle(standby.service):
            await trio.sleep(0.05)
            app.stop()
            path.with_name("new").write_text(f"{AHEAD}\n")
            path.with_name("new").replace(path)
            await until(lambda: standby.leading)
    assert standby.numbers == [AHEAD + 1]


async def test_a_cancelled_wait_leaks_no_lock_and_no_descriptor(path):
    before = descriptors()
    holder, standby = Candidate(file_lock(path)), Candidate(file_lock(path))
    async with tl.lifecycle(holder.service):
        await holder.term()
        async with tl.lifecycle(standby.service) as app:
            await trio.sleep(0.15)
    assert (standby.numbers, app.report.clean) == ([], True)
    for steps in range(20):
        with trio.CancelScope() as scope:
            async with tl.lifecycle(Candidate(file_lock(path)).service):
                for _ in range(steps):
                    await trio.lowlevel.checkpoint()
                scope.cancel()
    assert descriptors() <= before
    await lead_once(file_lock(path))
