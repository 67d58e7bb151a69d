import json
import re

import pytest
import trio

import trio_lifecycle as tl
from trio_lifecycle._base._columns import columns
from trio_lifecycle._engine._views import snapshot
from trio_lifecycle._observe._status import render
from trio_lifecycle.testing import fake

from ..helpers import hang, steady
from .test_deep import host


def lines(text):
    """Check the width, and leave out what depends on the layout of this file."""
    assert all(columns(line) <= 80 and line.isprintable() for line in text.split("\n"))
    return [" ".join(re.sub(r"\.py:\d+", "", line).split()) for line in text.split("\n")]


async def idle():
    await trio.sleep_forever()


async def stuck(task_status):
    await trio.sleep_forever()


def test_before_the_start_it_needs_no_trio():
    assert lines(tl.lifecycle().status()) == ["lifecycle is new"]
    assert lines(tl.lifecycle(fake("a")).status())[2] == "a pending - 0"


async def test_a_stuck_start_shows_its_line_and_the_end_its_cause(autojump_clock):
    app = tl.lifecycle(host("h", tl.Service(stuck)), fake("b"))
    async with trio.open_nursery() as nursery:
        nursery.start_soon(app.run)
        await trio.sleep(7)
        during = app.status()
        app.stop("enough")
    assert lines(during) == [
        "lifecycle is starting (for 7.0s)",
        "service state for restarts waits at",
        "h starting 7.0s 0",
        "- its subtree is starting (for 7.0s)",
        "stuck starting 7.0s 0 stuck (test_status)",
        "b pending 7.0s 0",
    ]
    assert lines(app.status())[0] == "lifecycle is stopped (for 0.0s); cause: stop (enough)"


async def test_it_shows_errors_checks_and_children_and_survives_json(autojump_clock):
    async def parent():
        async with trio.open_nursery() as nursery:
            nursery.start_soon(idle)

    checks = [tl.Check(lambda i=i: i != 4, name=f"c{i}") for i in range(5)]
    flaky = fake("flaky", fail_after=1, failures=1, restart=steady(), checks=checks)
    async with tl.lifecycle(tl.Service(parent), flaky, checks=[tl.Check(bool, name="own")]) as app:
        unasked = app.status()
        await trio.sleep(10)
        await app.health()
        text, data = app.status(), snapshot(app._lifecycle)
    assert "- check own has no result" in unasked
    assert lines(text)[3:] == [
        "parent running 10.0s 0 idle (test_status)",
        "flaky running 8.0s 1",
        "- last error: RuntimeError: flaky failed, as scripted",
        "- check c4 is error: the probe returned False",
        "- check c0 is ok",
        "- check c1 is ok",
        "- and 2 more checks: 2 ok",
    ]
    assert json.loads(json.dumps(data)) == data
    assert render(data) == text


async def test_abandoned_work_is_shown_after_the_end(autojump_clock):
    async with tl.lifecycle(tl.Service(hang), shutdown_timeout=1) as app:
        pass
    assert lines(app.status())[2] == "hang abandoned 0.0s 0 hang (helpers)"


async def test_runs_on_trial_and_leaving_are_mentioned(autojump_clock):
    async def slow(task_status, stop_token):
        await trio.sleep(2)
        task_status.started()
        await stop_token.wait()
        await trio.sleep(2)

    seen = []
    async with tl.lifecycle(tl.Service(slow, reloadable=True)) as app, trio.open_nursery() as n:
        n.start_soon(app.reload)
        for wait in 1, 2:
            await trio.sleep(wait)
            seen += lines(app.status())[3:]
    assert seen == [
        "- another run is on trial, at slow (test_status)",
        "- another run is leaving, at slow (test_status)",
    ]


async def test_a_crowd_is_counted_and_its_troubled_are_shown(autojump_clock):
    def make(name, i):
        if i % 10 == 0:
            return fake(name, fail_after=1)
        sick = [tl.Check(lambda: False, name="ping", interval=60)] if i == 777 else []
        return tl.Service(idle, checks=sick)

    group = tl.group(name="g")
    async with tl.lifecycle(group, fake("last")) as app:
        await app.value(group).sync({f"m{i}": i for i in range(1000)}, make)
        await trio.sleep(5)
        shown = lines(app.status())
    assert len(shown) < 40
    assert "g/m777 running 5.0s 0 idle (test_status)" in shown
    assert shown[-2:] == ["... 988 more: 899 running, 89 failed", "last running 5.0s 0"]


def service(name, **fields):
    empty = {key: [] for key in ("waits_at", "checks", "other_runs", "members", "subtrees")}
    calm = {"state": "running", "seconds": 1, "restarts": 0, "last_error": None}
    return {"name": name, **empty, **calm, **fields}


def tree(*services, state="running"):
    return {"state": state, "seconds": 1, "cause": None, "checks": [], "services": list(services)}


@pytest.mark.parametrize("text", ["a\nb\x1b[2J", "漢" * 500, "word " * 10_000, "{0} %s \ud800"])
def test_users_text_stays_text_at_any_depth(text):
    line = {"function": text, "file": text, "line": 1}
    check = {"name": text, "status": "error", "detail": text}
    inner = tree()
    for _ in range(20):
        fields = {"last_error": text, "waits_at": [line], "checks": [check], "subtrees": [inner]}
        inner = {**tree(service(text, **fields)), "cause": text}
    assert len(lines(render(inner))) < 150


def test_the_count_tells_of_trouble_that_there_was_no_room_for():
    kinds = [
        {"checks": [{"name": "c", "status": "degraded", "detail": ""}]},
        {"other_runs": [{"role": "leaving", "waits_at": []}] * 5},
        {"subtrees": [tree(state="stopping")]},
    ]
    members = [service("m", **fields) for fields in kinds * 10]
    text = " ".join(lines(render(tree(service("g", members=members)))))
    assert "- and 2 more runs" in text
    assert text.endswith(
        "18 more: 18 running; 6 with a bad check, 6 with another run, 6 with trouble inside"
    )


def test_a_long_list_of_calm_services_is_cut():
    shown = lines(render(tree(*[service(f"s{i}") for i in range(1000)])))
    assert (len(shown), shown[-1]) == (27, "... 976 more: 976 running")


@pytest.mark.parametrize(
    ("seconds", "text"),
    [(59.99, "1m00s"), (3725, "1h02m"), (90_000, "1d01h"), (86_400 * 400, "400d")],
)
def test_times_fit_their_column(seconds, text):
    assert lines(render(tree(service("a", seconds=seconds))))[2] == f"a running {text} 0"
