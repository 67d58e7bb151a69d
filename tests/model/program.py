"""A random program for `run()`, which changes as it runs and prints a line of JSON for each fact.

Its argument is a seed. A job feeds a queue, and every worker must finish what it takes from it.
"""

import itertools
import json
import os
import random
import sys
from contextlib import asynccontextmanager, suppress

import trio

import trio_lifecycle as tl

dice = random.Random(int(sys.argv[1]))
send, receive = trio.open_memory_channel(20)
runs = itertools.count()
restart = tl.Restart(backoff=tl.Backoff(0.01, maximum=0.02))


def say(*fact):
    os.write(1, (json.dumps(fact) + "\n").encode())


async def dawdle():
    await trio.sleep(dice.choice([0, 0, 0.002, 0.02]))


@asynccontextmanager
async def connect():
    run = next(runs)
    await dawdle()
    if run > 0 and dice.random() < 0.2:
        raise ConnectionError("this reload fails")
    say("opened", run)
    try:
        yield run
    finally:
        say("closed", run)


async def work(db, stop_token):
    run = next(runs)
    say("began", run, db)
    try:
        async for item in stop_token.drain(receive):
            await dawdle()
            say("done", item)
            if dice.random() < 0.03 and not stop_token.cancelled:
                raise ValueError("this run fails")
    finally:
        say("ended", run)


async def produce():
    say("ready")
    for item in itertools.count():
        await send.send(item)
        say("accepted", item)
        await trio.sleep(0.002)


async def meddle(members):
    app = tl.current_controller()
    while True:
        await dawdle()
        wanted = {name: dice.randrange(2) for name in dice.sample("abcd", dice.randrange(4))}
        with suppress(tl.Unavailable, ConnectionError, ValueError, ExceptionGroup):
            if dice.random() < 0.8:
                await members.sync(wanted, lambda name, _: worker(name))
            else:
                await app.restart(dice.choice(["db", "last"]))


async def stubborn():
    with trio.CancelScope(shield=True):
        await trio.sleep_forever()


def worker(name, policy=restart):
    reloadable = dice.random() < 0.5
    return tl.Service(work, name=name, needs={"db": db}, restart=policy, reloadable=reloadable)


db = tl.resource(connect, name="db", reloadable=True, restart=restart)
members = tl.group()
last = worker("last", tl.Restart(backoff=restart.backoff, during_shutdown=True))
services = [db, last, members, tl.Service(meddle, needs={"members": members}), tl.Service(produce)]
is_stuck = dice.random() < 0.2
if is_stuck:
    say("stuck")
    services.insert(0, tl.Service(stubborn))
tl.run(*services, shutdown_timeout=1 if is_stuck else 20)
