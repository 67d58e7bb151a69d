import pytest
import trio

import trio_lifecycle as tl
from trio_lifecycle.testing import fake, sweep


def make():
    return tl.lifecycle(fake("db", start_time=0.1))


@pytest.mark.parametrize(("trigger", "cause"), [(None, "stop"), ("cancel", "parent")])
def test_a_change_begins_at_each_step_and_the_end_waits_for_it(trigger, cause):
    began, ended, reports = [], [], []

    async def change(app):
        began.append(app.state.value)
        await trio.sleep(5)
        ended.append(app.state.value)

    sweep(make, change=change, check=reports.append, trigger=trigger)
    assert {"starting", "running"} <= set(began)
    assert ended == ["running"] * len(reports)
    assert {report.cause.trigger.value for report in reports} == {cause}


def test_a_refusal_before_the_start_or_in_a_shutdown_is_no_failure():
    async def change(app):
        if app.state is tl.State.RUNNING:
            app.stop()
        await app.restart("db")

    sweep(make, change=change)


@pytest.mark.parametrize("error", [OSError, tl.Unavailable])
def test_an_error_of_the_change_fails_it_unless_it_is_allowed(error):
    async def change(app):
        raise error("no")

    with pytest.raises(AssertionError, match=r"change=change, allow=\[KeyError\], seed=0"):
        sweep(make, change=change, allow=[KeyError])
    sweep(make, change=change, allow=[error])


def test_an_allowed_error_may_end_the_lifecycle():
    def failing():
        return tl.lifecycle(fake("db", fail_after=0.5, error=ConnectionError()))

    sweep(failing, allow=[OSError])
    with pytest.raises(AssertionError, match="ConnectionError"):
        sweep(failing, allow=[KeyError])


def test_allow_excuses_no_loss():
    with pytest.raises(AssertionError, match="not clean"):
        sweep(lambda: tl.lifecycle(fake("slow", stop_time=100)), allow=[Exception])


@pytest.mark.parametrize("allow", [OSError, [OSError()], "OSError"])
def test_a_bad_allow_shows_a_good_one(allow):
    with pytest.raises(TypeError, match=r"allow=\[OSError\]"):
        sweep(make, allow=allow)
