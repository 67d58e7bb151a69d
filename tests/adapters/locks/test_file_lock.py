import pytest
import trio

import trio_lifecycle as tl
from trio_lifecycle.adapters import file_lock

from ...program.scripts import linux_only
from .candidate import Candidate, descriptors, lead_once, until, until_degraded

pytestmark = linux_only


@pytest.fixture
def path(tmp_path):
    return tmp_path / "sweep.lock"


@pytest.mark.parametrize("path", [None, 3, ""])
def test_what_is_no_path_is_refused_at_once(path):
    with pytest.raises((TypeError, ValueError)):
        file_lock(path)


async def test_the_file_stays_and_holds_the_latest_number(path):
    assert [await lead_once(file_lock(each)) for each in (path, str(path))] == [1, 2]
    assert path.read_bytes() == b"2\n"


@pytest.mark.parametrize(
    ("content", "number"),
    [(b"", 1), (b"\n", 1), (b"9", 10), (b"41\r\n", 42), (b"\xef\xbb\xbf41\r\n", 42), (b" 007 ", 8)],
)
async def test_a_number_is_read_as_an_editor_leaves_it(path, content, number):
    path.write_bytes(content)
    assert await lead_once(file_lock(path)) == number
    assert path.read_bytes() == b"%d\n" % number


@pytest.mark.parametrize(
    "content",
    [b"port = 80\n", b"-1\n", b"1\n2\n", b"\xff\xfe4\x00", b"1" * 5000, b"1" + b"\n" * 5000 + b"x"],
    ids=["text", "negative", "two", "utf-16", "huge", "late text"],
)
async def test_a_file_with_other_content_is_left_alone(path, content):
    path.write_bytes(content)
    before, candidate = descriptors(), Candidate(file_lock(path))
    async with tl.lifecycle(candidate.service) as app:
        assert path.name in await until_degraded(app)
    assert (path.read_bytes(), candidate.numbers, app.report.clean) == (content, [], True)
    assert descriptors() <= before


async def test_a_missing_folder_is_degraded_until_it_appears(tmp_path):
    candidate = Candidate(file_lock(tmp_path / "run" / "lock"))
    async with tl.lifecycle(candidate.service) as app:
        await until_degraded(app)
        (tmp_path / "run").mkdir()
        assert await candidate.term() == 1
        assert (await app.health()).results["leader"].status is tl.CheckStatus.OK
    assert (app.report.clean, app.report.errors) == (True, ())


@pytest.mark.parametrize("how", ["deleted", "replaced"])
async def test_a_holder_whose_file_is_gone_has_lost_the_lock(path, how):
    candidate = Candidate(file_lock(path))
    async with tl.lifecycle(candidate.service) as app:
        await candidate.term()
        if how == "deleted":
            path.unlink()
        else:
            path.with_name("new").write_text("70\n")
            path.with_name("new").replace(path)
        number = await candidate.term(2)
    assert path.read_text() == f"{number}\n"
    assert how == "deleted" or number == 71
    assert (app.report.clean, app.report.errors) == (True, ())


async def test_a_standby_does_not_take_a_file_that_has_been_replaced(path):
    standby = Candidate(file_lock(path))
    first = Candidate(file_lock(path))
    async with tl.lifecycle(first.service) as app:
        await first.term()
        async with tl.lifecycle(standby.service):
            await trio.sleep(0.05)
            app.stop()
            path.with_name("new").write_text("70\n")
            path.with_name("new").replace(path)
            await until(lambda: standby.leading)
    assert standby.numbers == [71]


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
