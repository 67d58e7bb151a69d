"""A resource is left as `async with` would leave it, so half a transaction never commits."""

import traceback
from contextlib import asynccontextmanager

import pytest
import trio

import trio_lifecycle as tl
from trio_lifecycle.adapters import leader
from trio_lifecycle.testing import fake

from ..helpers import explored, logged, steady
from .places import ends, everywhere, in_leader, in_subtree


class Bank:
    def __init__(self, error=None, takes=1):
        self.error, self.takes = error, takes
        self.committed, self.left_with = [], []
        self.service = tl.resource(self.transaction)

    @asynccontextmanager
    async def transaction(self):
        try:
            yield (writes := [])
        except BaseException as error:
            self.left_with.append(error)
            await trio.sleep(0.1)  # a rollback may wait
            raise
        self.committed += writes

    async def move(self, writes):
        writes.append("debit")
        await trio.sleep(self.takes)
        if self.error is not None:
            raise self.error
        writes.append("credit")

    def job(self, **options):
        return tl.job(self.move, needs={"writes": self.service}, **options)


@everywhere
@explored(3)
async def test_a_holders_error_rolls_it_back_and_is_reported_once(place, caplog):
    bank = Bank(ValueError("half way"))
    _, services = place(bank.service, bank.job())
    await ends(tl.lifecycle(*services), after=5)
    assert bank.committed == [] and bank.left_with == [bank.error]
    assert not [line for line in logged(caplog, "error") if line.service.endswith("transaction")]
    assert "transaction" not in [
        frame.name for frame in traceback.extract_tb(bank.error.__traceback__)
    ]


@everywhere
@pytest.mark.parametrize("options", [{}, {"graceful": False}, {"main": True}])
@explored(3)
async def test_a_holder_that_is_cut_short_rolls_it_back(place, options):
    bank = Bank(takes=100)
    path, services = place(bank.service, bank.job(**options))
    report = await ends(tl.lifecycle(*services), after=1)
    assert bank.committed == [] and f"{path}move" in report.cut_short
    (error,) = bank.left_with
    assert type(error) is tl.Interrupted and str(error).startswith("'move' was cut short: ")


@explored(3)
async def test_a_job_that_has_begun_finishes_and_commits():
    bank = Bank(takes=5)
    report = await ends(tl.lifecycle(bank.service, bank.job(), fake("api")), after=1)
    assert bank.committed == ["debit", "credit"] and report.clean
    assert [each.state.value for each in report.services.values()][1:] == ["finished", "skipped"]


@explored(3)
async def test_the_failure_of_another_service_leaves_it_alone():
    bank = Bank()
    await ends(tl.lifecycle(bank.service, bank.job(), fake("other", fail_after=1)))
    assert bank.committed == ["debit", "credit"]


@explored(3)
async def test_a_failure_that_is_retried_leaves_it_alone():
    bank = Bank()
    holder = fake("holder", fail_after=1, failures=1, needs={"_": bank.service}, restart=steady())
    assert (await ends(tl.lifecycle(bank.service, holder), after=5)).clean and not bank.left_with


@explored(3)
async def test_the_error_passes_through_whatever_lies_between():
    bank, closed = Bank(ValueError()), []

    @asynccontextmanager
    async def cursor(writes):
        async with trio.open_nursery() as nursery:  # this wraps the error in a group
            nursery.start_soon(trio.sleep_forever)
            try:
                yield writes
            finally:
                closed.append("cursor")

    between = tl.resource(cursor, needs={"writes": bank.service})
    report = await ends(
        tl.lifecycle(bank.service, between, tl.job(bank.move, needs={"writes": between}))
    )
    assert bank.left_with == [bank.error] and report.errors == (bank.error,) and closed


@explored(3)
async def test_an_error_of_the_rollback_is_its_own():
    @asynccontextmanager
    async def broken():
        try:
            yield []
        finally:
            raise OSError("cannot roll back")

    bank, db = Bank(ValueError()), tl.resource(broken)
    report = await ends(tl.lifecycle(db, tl.job(bank.move, needs={"writes": db})))
    assert [type(error) for error in report.errors] == [ValueError, OSError]


@explored(3)
async def test_a_subtree_whose_holder_fails_stops_in_order():
    bank, first, last = Bank(ValueError()), fake("first"), fake("last", stop_time=1)
    _, (host,) = in_subtree(first, bank.service, last)

    async def move(inner):
        move.inner = inner
        await bank.move(inner.value(bank.service))

    report = await ends(tl.lifecycle(host, tl.job(move, needs={"inner": host})))
    assert report.errors == (bank.error,) and not report.cut_short and move.inner.report.clean
    assert first.times("asked")[0] > last.times("returned")[0]
    assert bank.committed == [] and bank.left_with == [bank.error]


@pytest.mark.parametrize(
    ("error", "options"), [(ValueError(), {}), (ValueError(), {"critical": False}), (None, {})]
)
@explored(3)
async def test_a_holder_inside_a_leader_rolls_back_what_is_outside(error, options):
    bank = Bank(error, takes=1 if error else 100)
    _, services = in_leader(bank.job(**options))
    await ends(tl.lifecycle(bank.service, *services), after=5)
    assert bank.committed == [] and bank.left_with


@explored(3)
async def test_so_does_a_lost_lock():
    bank = Bank(takes=3)
    lock = fake("lock", fail_after=1, failures=1)
    await ends(tl.lifecycle(bank.service, leader(lock, bank.job())), after=10)
    assert bank.committed == []


@pytest.mark.parametrize("how", ["raises", "is cancelled", "returns"])
@explored(3)
async def test_the_body_holds_what_it_has_read(how):
    bank, unread = Bank(ValueError() if how == "raises" else None), Bank()
    with trio.move_on_after(0.5 if how == "is cancelled" else 100):
        try:
            async with tl.lifecycle(unread.service, named(bank)) as app:
                await bank.move(app.value(bank.service))
        except ValueError:
            pass
    assert bank.committed == (["debit", "credit"] if how == "returns" else [])
    assert not unread.left_with


def named(bank):
    bank.service = tl.resource(bank.transaction, name="bank")
    return bank.service


@explored(3)
async def test_a_failed_reload_leaves_it_untouched():
    bank = Bank()
    async with tl.lifecycle(bank.service, bank.job(reloadable=True)) as app:
        bank.error = ValueError()
        with pytest.raises(ValueError):
            await app.reload()
    assert not bank.left_with
