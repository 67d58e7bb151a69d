"""Each bad argument fails at construction, and says what to write instead."""

import contextlib
import functools
import re
import signal
import sys
from math import inf, nan

import pytest
import trio
from hypercorn import Config
from starlette.applications import Starlette

import trio_lifecycle as tl
from trio_lifecycle import Backoff, Check, Restart, Service, adapters, lifecycle, testing
from trio_lifecycle.prometheus import LifecycleCollector


async def plain():
    pass


async def full(task_status, stop_token):
    pass


async def takes_pool(pool):
    pass


async def generator():
    yield


opener = contextlib.asynccontextmanager(generator)
db = Service(plain, name="db")
timers = tl.Timers(trio.sleep)

# fmt: off
MISTAKES = [
    (lambda: Service(plain()), TypeError, "write plain, or functools.partial(plain, ...)"),
    (lambda: tl.job(plain()), TypeError, "got a coroutine object"),
    (lambda: Service(5), TypeError, "a service must be a function, not 5"),
    (lambda: Service(generator), TypeError, "decorate it with @contextlib.asynccontextmanager"),
    (lambda: tl.resource(opener()), TypeError, "write resource(lambda: ..., name=...)"),
    (lambda: tl.resource(lifecycle()), TypeError, "so that it can run again"),
    (lambda: tl.resource(plain), TypeError, "plain is an async function"),
    (lambda: Service(plain, name=""), ValueError, "name must not be empty"),
    (lambda: Service(plain, name=1), TypeError, "name must be a string"),
    (lambda: Service(plain, timeout=1), TypeError, "no option 'timeout'; those that all"),
    (lambda: Service(takes_pool), TypeError, "nothing fills the parameter 'pool'"),
    (lambda: tl.job(full), TypeError, "nothing fills the parameter 'task_status'"),
    (lambda: Service(plain, needs={"pool": db}), TypeError, "has no parameter 'pool'"),
    (lambda: Service(plain, needs=[db]), TypeError, "write after=[db]"),
    (lambda: Service(plain, needs={db: "pool"}), TypeError, "needs maps keywords to services"),
    (lambda: Service(takes_pool, needs={"pool": plain}), TypeError, "must be a Service(...)"),
    (lambda: Service(plain, after=db), TypeError, "write after=[...]"),
    (lambda: Service(plain, after=["db"]), TypeError, "each item of after must be a Service"),
    (lambda: Service(plain, stop=plain()), TypeError, "stop must be a function"),
    (lambda: Service(plain, stop=full), TypeError, "stop may require one positional parameter"),
    (lambda: Service(full, start_timeout=-1), ValueError, "start_timeout must be a number"),
    (lambda: Service(full, stop_timeout=nan), ValueError, "not negative or NaN"),
    (lambda: Service(full, stop_timeout="5"), TypeError, "such as stop_timeout=5, not '5'"),
    (lambda: Service(plain, start_timeout=1), ValueError, "it takes no task_status"),
    (lambda: Service(plain, stop_timeout=1), ValueError, "Give it a stop_token parameter"),
    (lambda: Service(plain, restart=True), TypeError, "restart must be a Restart(...)"),
    (lambda: Service(plain, restart=Restart), TypeError, "write Restart(), with parentheses"),
    (lambda: Service(plain, checks=Check(plain)), TypeError, "write checks=[...]"),
    (lambda: Service(plain, checks=[plain]), TypeError, "must be a Check(...)"),
    (lambda: Service(plain, restart=Restart(unhealthy_after=1), checks=[Check(full.__call__)]),
     ValueError, "has no interval check"),
    (lambda: lifecycle(db, db), ValueError, "duplicate name 'db'"),
    (lambda: lifecycle(db, checks=[Check(plain, name="db")]), ValueError, "with name=..."),
    (lambda: lifecycle(Service(plain, checks=[Check(plain)])), ValueError, "duplicate name"),
    (lambda: lifecycle(Service(plain, after=[db]), db), ValueError, "not listed before it"),
    (lambda: lifecycle(Service(takes_pool, needs={"pool": db})), ValueError, "waits for 'db'"),
    (lambda: lifecycle(plain), TypeError, "wrap it in Service(), resource() or job()"),
    (lambda: lifecycle([db]), TypeError, "as in lifecycle(*services)"),
    (lambda: lifecycle(shutdown_timeout=0), ValueError, "must be more than 0 seconds"),
    (lambda: lifecycle(shutdown_timeout="8"), TypeError, "must be a number of seconds"),
    (lambda: lifecycle(drain_delay=-1), ValueError, "drain_delay must be a number"),
    (lambda: lifecycle(drain_delay=10), ValueError, "raise shutdown_timeout to 12.5 or more"),
    (lambda: lifecycle(signals=signal.SIGTERM), TypeError, "such as {signal.SIGTERM}"),
    (lambda: lifecycle(signals=["SIGTERM"]), TypeError, "such as {signal.SIGTERM}"),
    (lambda: lifecycle(signals={signal.SIGKILL}), ValueError, "SIGKILL cannot be caught"),
    (lambda: lifecycle(checks=[Check(takes_pool)]), TypeError, "move it to that service's"),
    (lambda: lifecycle(db).value("db"), TypeError, "must be a Service(...)"),
    (lambda: lifecycle().token.drain([]), TypeError, "the receiving end of a memory channel"),
    (lambda: Backoff(initial=-1), ValueError, "initial must be a number"),
    (lambda: Backoff(initial=inf), ValueError, "initial must be finite"),
    (lambda: Backoff(initial=60), ValueError, "raise maximum"),
    (lambda: Backoff(factor=0.5), ValueError, "factor must be 1 (a constant delay) or more"),
    (lambda: Backoff(jitter=1.5), ValueError, "jitter must be a fraction from 0 to 1"),
    (lambda: Backoff(jitter=nan), ValueError, "jitter must be a fraction from 0 to 1"),
    (lambda: Restart(limit=-1), ValueError, "limit must be at least 0"),
    (lambda: Restart(limit=1.5), TypeError, "limit must be a whole number"),
    (lambda: Restart(backoff=1), TypeError, "backoff must be a Backoff(...)"),
    (lambda: Restart(reset_after=-1), ValueError, "reset_after must be a number"),
    (lambda: Restart(unhealthy_after=0), ValueError, "unhealthy_after must be at least 1"),
    (lambda: Restart(on=[OSError]), TypeError, "an exception class or a tuple of them"),
    (lambda: Restart(on=SystemExit), ValueError, "SystemExit is never restarted"),
    (lambda: Restart(on=()), ValueError, "restarts nothing"),
    (lambda: Check(plain, interval=-1), ValueError, "interval must be a number"),
    (lambda: Check(plain, timeout=0), ValueError, "timeout must be more than 0"),
    (lambda: tl.Timers(plain()), TypeError, "wake must be a function"),
    (lambda: timers.hold("k", nan), ValueError, "must not be NaN"),
    (lambda: timers.hold("k", None), TypeError, "trio.current_time() + 5"),
    (lambda: tl.periodic(plain, every=0), ValueError, "every must be more than 0"),
    (lambda: tl.periodic(takes_pool, every=1), TypeError, "nothing fills the parameter 'pool'"),
    (lambda: adapters.asgi_server(plain, {}), TypeError, "config must be Hypercorn's"),
    (lambda: adapters.asgi_server("main:app", Config()), TypeError, "app must be a function"),
    (lambda: adapters.asgi_server(takes_pool, Config()), TypeError, "is no ASGI app"),
    (lambda: adapters.asgi_server(plain, Config(), needs={"db": db}), TypeError, "after=[...]"),
    (lambda: adapters.asgi_server(Starlette(), Config(), needs={"db": db}), TypeError,
     "pass a function that makes the app"),
    (lambda: adapters.probe_server(host="::1", port="80"), TypeError, "write int(...)"),
    (lambda: adapters.probe_server(host=None, port=80), TypeError, "host must be a string"),
    (lambda: adapters.probe_app(None), TypeError, "controller must be a Controller"),
    (lambda: adapters.tcp_server(takes_pool, host=None, port=-1), ValueError, "from 0"),
    (lambda: adapters.tcp_server(plain, host=None, port=0), TypeError, "a positional argument"),
    (lambda: adapters.process("sleep 1"), TypeError, "shlex.split()"),
    (lambda: adapters.process([]), ValueError, "command is empty"),
    (lambda: adapters.process(["true"], kill_after=-1), ValueError, "kill_after must be"),
    (lambda: adapters.thread(takes_pool), TypeError, "pass an async function to Service()"),
    (lambda: adapters.thread(lambda: None), TypeError, "must take a positional argument"),
    (lambda: LifecycleCollector(db), TypeError, "controller must be a Controller"),
    (lambda: testing.fake("a", failures=1), ValueError, "unless fail_after says when"),
    (lambda: testing.fake("a", hang_time=inf), ValueError, "hang_time must be finite"),
    (lambda: testing.fake("a").times("stopped"), ValueError, "a fake records launched,"),
    (lambda: testing.explore(plain, schedules=0), ValueError, "schedules must be at least 1"),
    (lambda: testing.sweep(lifecycle()), TypeError, "takes a function that makes one"),
    (lambda: testing.sweep(lifecycle, trigger="kill"), ValueError, 'must be "stop", "cancel"'),
]
# fmt: on


@pytest.mark.parametrize(("mistake", "kind", "message"), MISTAKES, ids=[m[2] for m in MISTAKES])
def test_mistake(mistake, kind, message):
    with pytest.raises(kind, match=re.escape(message)):
        mistake()


def test_four_fifths_exactly_is_allowed():
    for timeout, drain_delay in (3, 2.4), (8, 6.4), (0.7, 0.56):
        assert lifecycle(shutdown_timeout=timeout, drain_delay=drain_delay).state is tl.State.NEW


def test_a_decorator_may_supply_arguments():
    @functools.wraps(takes_pool)
    async def supplied():
        await takes_pool(None)

    assert Service(supplied).name == "takes_pool"


def test_a_built_in_may_have_no_signature():
    assert Check(min).name == "min"


@pytest.mark.skipif(sys.version_info < (3, 14), reason="annotations are lazy from 3.14 on")
def test_annotations_are_not_evaluated():
    async def worker(stop_token: OnlyForTypeCheckers):  # noqa: F821
        pass

    assert Service(worker).name == "worker"


def test_a_service_keeps_no_reference_to_its_arguments():
    needs, after = {"pool": db}, [db]
    service = Service(takes_pool, needs=needs, after=after)
    needs.clear()
    after.append(Service(plain))
    assert "s0 ==> s1" in lifecycle(db, service).diagram()
