"""Whatever grows with uptime or with size is bounded, and says how much it left out."""

import gc
import logging

import pytest
import trio

import trio_lifecycle as tl

from ..helpers import explored, hang, logged, read_all, run_for, steady

both_channels = pytest.mark.parametrize("channel", ["events", "errors"])


def restless():
    """In 400 seconds this overfills any channel that is not read."""

    async def crash():
        await trio.sleep(0.5)
        raise OSError

    return tl.lifecycle(tl.Service(crash, restart=steady(0.5), critical=False))


@pytest.fixture
def quiet(caplog):
    caplog.set_level(logging.CRITICAL, "trio_lifecycle")


@both_channels
@explored(2)
async def test_a_dropped_channel_is_unsubscribed(channel, quiet):
    async with restless() as app:
        getattr(app, channel)()
        gc.collect()
        await trio.sleep(400)
    assert app.statistics().dropped == 0


@both_channels
@explored(2)
async def test_a_channel_that_is_kept_stays_subscribed(channel, quiet):
    async with restless() as app:
        kept = getattr(app, channel)()
        for _ in range(10):
            getattr(app, channel)()
        gc.collect()
        await trio.sleep(400)
    assert app.statistics().dropped > 0
    assert len(read_all(kept)) == 260


@both_channels
@pytest.mark.parametrize("original", ["dropped", "closed"])
@explored(2)
async def test_a_clone_outlives_its_original(channel, original, quiet):
    async with restless() as app:
        first = getattr(app, channel)()
        clone = first.clone()
        if original == "closed":
            first.close()
        del first
        gc.collect()
        await trio.sleep(5)
        heard = clone.statistics().current_buffer_used
        clone.close()
        await trio.sleep(400)
    assert heard >= 5
    assert app.statistics().dropped == 0


@explored(2)
async def test_a_reader_with_no_other_reference_hears_the_end(quiet):
    heard = []

    async def listen():
        async for event in app.events():
            heard.append(event.state)

    app = restless()
    async with trio.open_nursery() as nursery, app:
        nursery.start_soon(listen)
        await trio.sleep(2)
        gc.collect()
        await trio.sleep(2)
    assert heard[-1] is tl.State.STOPPED


def losing(name):
    async def run(stop_token):
        await stop_token.wait()
        stop_token.note_cut_short("no time")

    return tl.Service(run, name=name)


@pytest.mark.parametrize(("losses", "omitted"), [(1002, 0), (1010, 8)])
@explored(1)
async def test_old_losses_are_omitted_but_none_of_the_shutdown(losses, omitted, quiet):
    async def server():
        for i in range(losses):
            async with tl.lifecycle(losing(f"request {i}")):
                pass
        await trio.sleep_forever()

    report = await run_for(10, tl.lifecycle(tl.Service(server), losing("last")))
    assert report.cut_short == (*(f"server/request {i}" for i in range(1002)), "last")
    assert report.omitted == omitted
    assert ("left out" in str(report) or "omitted" in str(report)) == bool(omitted)


@explored(1)
async def test_one_name_cut_short_again_and_again_takes_one_place(quiet):
    async def server():
        for _ in range(1010):
            async with tl.lifecycle(losing("request")):
                pass
        await trio.sleep_forever()

    report = await run_for(10, tl.lifecycle(tl.Service(server)))
    assert (report.cut_short, report.omitted) == (("server/request",), 0)


@explored(1)
async def test_old_errors_are_omitted_but_not_the_one_that_ends_it(quiet):
    fatal = ValueError("fatal")

    async def crash():
        await trio.sleep(1)
        raise OSError

    def fail_to_stop():
        raise OSError

    async def idle(value):
        await trio.sleep_forever()

    async def last():
        await trio.sleep(5)
        raise fatal

    # Each holder has two errors: it loses its provider, and then its callback raises.
    db = tl.Service(crash, critical=False)
    options = {"needs": {"value": db}, "stop": fail_to_stop, "graceful": False, "critical": False}
    holders = [tl.Service(idle, name=str(i), after=(), **options) for i in range(1010)]
    app = tl.lifecycle(db, *holders, tl.Service(last))
    with pytest.raises(ExceptionGroup):
        await app.run()
    *kept, final = app.report.errors
    assert final is fatal
    assert len(kept) == 1000 + 1012
    assert app.report.omitted == 1 + 2 * 1010 - len(kept)


@pytest.mark.parametrize("count", [100, 130])
@explored(2)
async def test_a_shutdown_logs_a_hundred_losses_of_each_kind(count, caplog):
    async def stuck(stop_token):
        await hang()

    names = [f"stuck {i}" for i in range(count)]
    services = [tl.Service(stuck, name=name, after=()) for name in names]
    async with tl.lifecycle(*services, shutdown_timeout=2) as app:
        await trio.sleep(1)
    await app.wait_unwound()
    assert app.report.duration == pytest.approx(2)
    for event in "cut_short", "abandoned":
        assert sorted(getattr(app.report, event)) == sorted(names)
        records = logged(caplog, event, logging.WARNING)
        assert sum(record.service is not None for record in records) == 100
        summaries = [record.getMessage() for record in records if record.service is None]
        assert ["has 30 more" in line for line in summaries] == [True] * (count > 100)
    assert app.report.omitted == 0


@explored(1)
async def test_the_report_names_every_loss_of_a_large_subtree(quiet):
    inner = [losing(str(i)) for i in range(1100)]
    async with tl.lifecycle(tl.resource(lambda: tl.lifecycle(*inner), name="host")) as app:
        pass
    assert (len(app.report.cut_short), app.report.omitted) == (1100, 0)


@explored(2)
async def test_losses_before_the_shutdown_are_all_logged(caplog):
    async def crash(stop_token):
        await trio.sleep(0.5)
        stop_token.note_cut_short("no time")
        raise OSError

    await run_for(120.75, tl.lifecycle(tl.Service(crash, restart=steady(0.5))))
    assert len(logged(caplog, "cut_short")) >= 120
