"""`need()`, and the options of a service as data."""

import copy
from contextlib import asynccontextmanager
from functools import partial

import pytest
import trio

import trio_lifecycle as tl
from trio_lifecycle.testing import fake

from ..helpers import explored
from ..losses.places import ends, everywhere
from .change.parts import subtree


def _service(seen):
    async def use(tag, *, db, cache):
        seen.append((tag, db, cache.get()))
        await trio.sleep_forever()

    return tl.Service, use


def _resource(seen):
    @asynccontextmanager
    async def use(tag, *, db, cache):
        yield seen.append((tag, db, cache.get()))

    return tl.resource, use


def _job(seen):
    async def use(tag, *, db, cache):
        seen.append((tag, db, cache.get()))

    return tl.job, use


def _periodic(seen):
    return partial(tl.periodic, every=100), _job(seen)[1]


async def work(db=None, size=0):
    return db, size


@everywhere
@pytest.mark.parametrize("kind", [_service, _resource, _job, _periodic])
@explored(2)
async def test_need_fills_a_keyword_in_each_kind_of_service(place, kind):
    db, cache, seen = fake("db", value="rows"), fake("cache", value="hits"), []
    make, use = kind(seen)
    user = make(partial(use, "tag", db=tl.need(db), cache=tl.need(tl.live(cache))))
    await ends(tl.lifecycle(*place(db, cache, user)[1]), after=1)
    assert seen == [("tag", "rows", "hits")]
    assert user.name == "use"
    assert user.options["needs"]["db"] is db


def _unflattened(fn, **keywords):
    inner = partial(fn, **keywords)
    inner.note = "Before 3.13, Python does not merge a partial that has attributes into another."
    return inner


@pytest.mark.parametrize("inner", [partial, _unflattened])
@explored(2)
async def test_nested_partials(inner):
    db, other = fake("db", value="rows"), fake("other", value=9)
    jobs = [
        tl.job(partial(inner(work, db=tl.need(db)), size=2), name="a"),
        tl.job(partial(inner(work, db=tl.need(db)), size=tl.need(other)), name="b"),
        tl.job(inner(work, db=tl.need(db)), needs={"size": other}, name="c"),
        # As always, an outer keyword takes the place of an inner one.
        tl.job(partial(inner(work, db=tl.need(db)), db="mine"), name="d"),
        tl.job(partial(inner(work, db=tl.need(db)), db=tl.need(other)), name="e"),
        tl.job(partial(inner(work, db="mine"), db=tl.need(other)), name="f"),
    ]
    async with tl.lifecycle(db, other, *jobs) as app:
        values = [app.value(each) for each in jobs]
    assert values == [("rows", 2), ("rows", 9), ("rows", 9), ("mine", 0), (9, 0), (9, 0)]


def test_take_needs_changes_nothing_but_the_options():
    db, plain = fake("db"), partial(work, size=1)
    wired, needs = partial(plain, db=tl.need(db)), {}
    options = tl.Options(needs=needs)
    assert tl.take_needs(work, options) is work
    assert tl.take_needs(plain, options) is plain
    assert tl.take_needs(wired, options).keywords == {"size": 1}
    assert (options, needs) == ({"needs": {"db": db}}, {})
    assert repr(copy.copy(wired.keywords["db"])) == "need(<Service 'db'>)"


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda db: tl.need(work), r"the argument of need\(\) must be a Service\(\.\.\.\)"),
        (lambda db: tl.need(tl.need(db)), r"must be a Service\(\.\.\.\), not need\("),
        (lambda db: tl.live(tl.need(db)), r"must be a Service\(\.\.\.\), not need\("),
        (lambda db: tl.need(db).execute, r"has no 'execute'.*partial\(work, db=need\(db\)\)"),
        (lambda db: tl.job(partial(work, tl.need(db))), r"positional.*db=need\(db\)"),
        (lambda db: tl.job(work, needs={"db": tl.need(db)}), "takes the service itself"),
        (lambda db: tl.job(partial(work, db=tl.need(db)), needs={"db": db}), "keep one of them"),
        (lambda db: tl.job(partial(work, pool=tl.need(db))), "has no parameter 'pool'"),
        (lambda db: fake("a", stop=partial(work, db=tl.need(db))), r"stop gets no need\(\)"),
        (lambda db: tl.Check(partial(work, db=tl.need(db))), r"gets no need\(\)"),
        (lambda db: tl.take_needs(partial(work), db), r"take_needs\(fn, options\)"),
        (lambda db: db.replace(critcal=False), "there is no option 'critcal'.*critical"),
        (lambda db: db.replace(endless="yes"), "endless must be True or False"),
        (lambda db: tl.live(db).replace(name="a"), "pass the service itself"),
    ],
)
def test_a_wrong_call_is_shown_the_right_one(call, message):
    with pytest.raises(TypeError, match=message):
        call(fake("db"))


class TestReplace:
    def test_options_are_a_copy_with_the_defaults_worked_out(self):
        db = fake("db")
        job = tl.job(work, needs={"db": db, "size": tl.live(db)})
        job.options["needs"].clear()
        options = job.options
        assert (options["name"], options["graceful"], options["after"]) == ("work", True, None)
        assert repr(options["needs"]) == "{'db': <Service 'db'>, 'size': live(<Service 'db'>)}"
        assert "start_timeout" not in options
        assert job.replace(start_timeout=5).options["start_timeout"] == 5

    def test_it_keeps_the_rest_and_the_original(self):
        db = fake("db", critical=False, start_timeout=5, graceful=False)
        other = db.replace(name="other")
        assert (type(other), db.name) == (type(db), "db")
        assert other.options == db.options | {"name": "other"}

    def test_a_default_follows_the_new_options(self):
        async def batch(stop_token):
            pass

        assert tl.Service(work).replace(stop=print).options["graceful"]
        assert not tl.job(work).replace(main=True).options["graceful"]
        assert tl.job(batch, main=True, stop_timeout=5).replace(name="a").name == "a"

    @explored(2)
    async def test_each_kind_stays_what_it_is(self):
        db = fake("db", value="rows")
        job = tl.job(partial(work, db=tl.need(db))).replace(name="job")
        group, host = tl.group().replace(name="tenants"), subtree(fake("a")).replace(name="site")
        async with tl.lifecycle(db, job, group, host) as app:
            await app.value(group).add(fake("acme"))
            names = list(app.statistics(deep=True).services)
        assert app.value(job) == ("rows", 0)
        assert names == ["db", "job", "tenants", "site", "tenants/acme", "site/a"]


@everywhere
@pytest.mark.parametrize("endless", [False, True])
@explored(2)
async def test_stopping_an_endless_main_service_is_no_loss(place, endless):
    _, services = place(fake("server", main=True, endless=endless))
    report = await ends(tl.lifecycle(*services), after=1)
    assert report.clean is endless
