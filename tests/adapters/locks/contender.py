"""A program that contends for a lock, and keeps its own record of when it leads.

Its arguments are the file of records, then a path, or else a URL and a ttl.
"""

import os
import sys
import time

import trio

import trio_lifecycle as tl
from trio_lifecycle import adapters


def main(records, where, ttl=None):
    descriptor = os.open(records, os.O_WRONLY | os.O_APPEND)

    def record(event, detail):
        # One write, so that another contender cannot split the line.
        os.write(descriptor, f"{event} {os.getpid()} {detail} {time.monotonic()}\n".encode())

    forked = set()

    def fork_if_asked(number):
        if number not in forked and os.path.exists(f"{records}.fork"):
            forked.add(number)
            if os.fork() == 0:
                record("child", number)
                time.sleep(300)
                os._exit(0)

    async def work(number, stop_token):
        record("begin", number)
        try:
            while not stop_token.cancelled:
                record("beat", number)
                fork_if_asked(number)
                await trio.sleep(0.02)
            # Longer than a standby's poll, so that a lock released too early shows as an overlap.
            await trio.sleep(0.3)
            record("drained", number)
        finally:
            record("end", number)

    async def watch():
        last = None
        while True:
            status = (await tl.current_controller().health()).results["leader"].status
            if status != last:
                record("health", status.value)
                last = status
            await trio.sleep(0.05)

    if ttl is None:
        lock = adapters.file_lock(where)
    else:
        lock = adapters.redis_lock(where, "sweep", ttl=float(ttl))
    leader = adapters.leader(lock, tl.Service(work, needs={"number": lock}), name="leader")
    tl.run(leader, tl.Service(watch), shutdown_timeout=60)


if __name__ == "__main__":
    main(*sys.argv[1:])
