"""Services and shorthands for the tests of changes."""

from contextlib import asynccontextmanager

import trio

import trio_lifecycle as tl

from ...helpers import hang

now = trio.current_time


class Numbered(tl.Service):
    """A service whose value is the number of its run, from 1. Make one with `numbered`."""

    def times(self, what):
        return {run: time for time, run, happening in self.history if happening == what}

    @property
    def open(self):
        return self.times("ready").keys() - self.times("ended").keys()


def numbered(name, *, start=0, stop_time=0, bad=(), slow=(), stuck=(), dies=None, **options):
    """Runs in `bad` fail to start, in `slow` never start, and in `stuck` cannot be stopped.

    `dies` maps runs to the seconds after which they crash, once they are ready.
    """

    async def run(*, task_status, stop_token, **needs):
        service.given.append(needs)
        number = len(service.given)

        def note(what):
            service.history.append((now(), number, what))

        note("launched")
        try:
            if start:
                await trio.sleep(start)
            if number in bad:
                raise OSError(f"{name} {number}")
            if number in slow:
                await trio.sleep_forever()
            note("ready")
            task_status.started(number)
            with trio.move_on_after((dies or {}).get(number, float("inf"))):
                await stop_token.wait()
                note("asked")
                service.triggers.append(stop_token.cause.trigger)
                await (hang(100) if number in stuck else trio.sleep(stop_time))
                return
            raise OSError(f"{name} {number}")
        finally:
            note("ended")

    service = Numbered(run, name=name, **options)
    service.history, service.given, service.triggers = [], [], []
    return service


def reader(*results, name="settings", **options):
    """A reloadable job that gives or raises each result in turn, and then repeats the last."""
    left = list(results)

    async def read(**needs):
        result = left.pop(0) if len(left) > 1 else left[0]
        if isinstance(result, BaseException):
            raise result
        return result

    return tl.job(read, name=name, **{"reloadable": True} | options)


def handle(provider):
    """A job whose result is the `Live` of `provider`."""

    async def keep(it):
        return it

    return tl.job(keep, name=f"live {provider.name}", needs={"it": tl.live(provider)})


def subtree(*services, name="host", **options):
    return tl.resource(lambda **needs: tl.lifecycle(*services), name=name, **options)


async def outcome(function, *args):
    """Return the result of the call, or its error."""
    try:
        return await function(*args)
    except Exception as error:
        return error


class Call:
    """A call in a task of its own, with its `result` or error and the `time` of that."""

    def __init__(self, nursery, function, *args, after=0):
        self.result = self.time = None
        nursery.start_soon(self._run, after, function, args)

    async def _run(self, after, function, args):
        if after:
            await trio.sleep(after)
        self.result = await outcome(function, *args)
        self.time = now()


@asynccontextmanager
async def calls():
    """Give a function that begins a `Call`, and wait for them all."""
    async with trio.open_nursery() as nursery:
        yield lambda *args, **options: Call(nursery, *args, **options)


async def use_for(live, seconds):
    with live.use() as value:
        await trio.sleep(seconds)
    return value


def states(app):
    return {name: each.state.value for name, each in app.statistics().services.items()}
