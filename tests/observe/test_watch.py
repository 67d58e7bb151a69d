"""`app.watch`: the one stream from which logs, events and errors are made."""

import logging

import pytest
import trio

import trio_lifecycle as tl
from trio_lifecycle.testing import fake

from ..core.change.parts import numbered, outcome, subtree
from ..helpers import explored, logged, read_all, steady
from ..losses.places import ends, everywhere


@everywhere
@explored(2)
async def test_logs_events_and_errors_are_all_in_it(place, caplog):
    caplog.set_level(logging.DEBUG, "trio_lifecycle")
    prefix, services = place(fake("db", fail_after=1, failures=1, restart=steady()))
    app, facts = tl.lifecycle(*services), []
    events, errors = app.events(deep=True), app.errors(deep=True)
    with app.watch(facts.append):
        await ends(app, after=5)
    # A leader writes this line itself.
    lines = [r for r in caplog.records if r.lifecycle_event != "leading"]
    assert [(r.service, r.lifecycle_event, r.levelno) for r in lines] == [
        (fact.service, fact.kind, fact.level) for fact in facts if fact.level
    ]
    assert [(e.time, e.service, e.state) for e in read_all(events)] == [
        (fact.time, fact.service, fact.state) for fact in facts if fact.state
    ]
    (failure,), (fact,) = read_all(errors), [each for each in facts if each.kind == "error"]
    assert (fact.service, fact.error, fact.time) == (f"{prefix}db", failure.error, 1)
    assert fact.depth == bool(prefix)


@everywhere
@pytest.mark.parametrize("is_hosted", [False, True])
@explored(2)
async def test_it_tells_of_the_runs_of_a_reload(place, is_hosted):
    db, facts = numbered("db", bad=[2], start=1, stop_time=1, reloadable=not is_hosted), []
    _, services = place(subtree(db, name="site", reloadable=True) if is_hosted else db)
    async with tl.lifecycle(*services) as app:
        await trio.sleep(5)
        with app.watch(facts.append):
            await outcome(app.reload)
            await app.reload()
    seen = [(fact.role, fact.kind) for fact in facts if (fact.service or "").endswith("db")]
    assert [each for each in seen if each[1] in ("starting", "error", "running", "stopped")] == [
        ("candidate", "starting"),
        ("candidate", "error"),
        ("candidate", "starting"),
        ("candidate", "running"),
        ("retiring", "stopped"),
    ]


@everywhere
@explored(2)
async def test_a_listener_that_raises_upsets_nothing(place, caplog):
    app, facts = tl.lifecycle(*place(fake("db"))[1]), []
    with app.watch(lambda fact: 1 / 0), app.watch(facts.append):
        report = await ends(app, after=1)
    assert (report.clean, facts[-1].state) == (True, tl.State.STOPPED)
    assert len(logged(caplog, "listener_error", logging.ERROR)) == len(facts)


@everywhere
@explored(2)
async def test_a_listener_may_look_and_may_stop_the_lifecycle(place, caplog):
    app = tl.lifecycle(*place(fake("db", start_time=1), fake("api", start_time=1))[1])

    def listener(fact):
        assert app.status()
        assert app.statistics(deep=True).services
        if (fact.service or "").endswith("db") and fact.kind == "running":
            app.stop("seen enough")

    with app.watch(listener):
        report = await ends(app)
    assert report.cause.reason == "seen enough"
    assert not logged(caplog, "listener_error")


@pytest.mark.parametrize(
    ("listener", "message"),
    [
        (trio.sleep, "write `def`, and not `async def`"),
        ([], "listener must be a function"),
        (lambda: None, r"listener\(fact\)"),
    ],
)
def test_a_wrong_listener_is_shown_the_right_one(listener, message):
    with pytest.raises(TypeError, match=message):
        tl.lifecycle().watch(listener)
