import threading

import trio

import trio_lifecycle as tl
from trio_lifecycle.prometheus import LifecycleCollector
from trio_lifecycle.testing import fake

from ..helpers import read_all, steady


def host(name, *services, checks=(), **options):
    return tl.resource(lambda: tl.lifecycle(*services, checks=checks), name=name, **options)


async def test_statistics_cover_subtrees_and_lose_no_name(autojump_clock):
    inner = host("h", fake("a"), host("i", fake("b")), checks=[tl.Check(lambda: True, name="c")])
    async with tl.lifecycle(inner, fake("h/a")) as app:
        await app.health()
        own, deep = app.statistics(), app.statistics(deep=True)
    assert (list(own.services), list(own.checks)) == (["h", "h/a"], [])
    assert list(deep.services) == ["h", "h/a", "h/a (2)", "h/i", "h/i/b"]
    assert list(deep.checks) == ["h/c"]


async def test_channels_cover_subtrees_that_start_later(autojump_clock):
    flaky = fake("a", fail_after=1, failures=1, restart=steady())
    app = tl.lifecycle(host("h", host("i", flaky)))
    channels = app.events(), app.errors(), app.events(deep=True), app.errors(deep=True)
    async with app:
        await trio.sleep(5)
    own_events, own_errors, events, errors = map(read_all, channels)
    assert ({event.service for event in own_events}, own_errors) == ({None, "h"}, [])
    assert [(error.service, error.will_restart) for error in errors] == [("h/i/a", True)]
    assert tl.ServiceState.RESTARTING in [e.state for e in events if e.service == "h/i/a"]
    lifecycles = [event.service for event in events if event.state is tl.State.RUNNING]
    assert lifecycles == ["h/i", "h", None]


async def test_a_deep_channel_covers_a_subtree_that_runs_already(autojump_clock):
    async with tl.lifecycle(host("h", fake("a"))) as app:
        events = app.events(deep=True)
    assert [e.state.value for e in read_all(events) if e.service == "h/a"][-1] == "stopped"


async def test_the_diagram_shows_members_live_values_and_subtrees(autojump_clock):
    db, group = fake("db"), tl.group(name="g")
    api = host("api", fake("a"), fake("b"))
    async with tl.lifecycle(db, group, api, fake("c", needs={"db": tl.live(db)})) as app:
        await app.value(group).add(fake("m", needs={"db": db}))
        await app.value(group).add(fake("n", needs={"db": tl.live(db)}, after=[db]))
        own, deep = app.diagram(), app.diagram(deep=True)
    assert [line.partition("<br/>")[0].strip() for line in deep.splitlines()[1:-1]] == [
        's0["db', 's1["g', 's2["api', 's3["c', "s0 --> s1", "s1 --> s2", "s0 -.-> s3", "s2 --> s3",
        'subgraph f0 ["members"]', 's4["g#47;m', 's5["g#47;n', "end", "s1 --- f0",
        'subgraph f1 ["subtree"]', 's6["api#47;a', 's7["api#47;b', "s6 --> s7", "end", "s2 --- f1",
        "s0 ==> s4", "s0 -.-> s5",
    ]  # fmt: skip
    assert ("members" in own, "subtree" in own) == (True, False)


async def test_the_diagram_draws_the_troubled_of_a_large_group(autojump_clock):
    group = tl.group(name="g")
    async with tl.lifecycle(group) as app:
        await app.value(group).sync(dict.fromkeys(map(str, range(50))), lambda name, _: fake(name))
        await app.value(group).add(fake("bad", fail_after=1))
        await trio.sleep(2)
        text = app.diagram()
    assert (text.count("<br/>"), "bad<br/>(failed)" in text) == (21, True)
    assert "20 of 51 members" in text


async def test_another_thread_may_look_while_members_change():
    group, done, seen = tl.group(name="g"), threading.Event(), set()

    def look():
        while not done.is_set():
            for metric in LifecycleCollector(app).collect():
                seen.update(sample.labels.get("service") for sample in metric.samples)
            app.status()

    async with tl.lifecycle(group, host("h", fake("a"))) as app, trio.open_nursery() as nursery:
        nursery.start_soon(trio.to_thread.run_sync, look)
        try:
            for i in range(10):
                wanted = dict.fromkeys(map(str, range(i, i + 5)), i)
                await app.value(group).sync(wanted, lambda name, _: host(name, fake("x")))
            while "g/13/x" not in seen:  # noqa: ASYNC110  (a thread fills it)
                await trio.sleep(0.01)
        finally:
            done.set()
    assert {"h/a", "g/13/x"} <= seen
