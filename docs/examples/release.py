"""The main file of each release in deploy.py. It runs the orders.py beside it, with additions."""

import runpy
import secrets
import uuid
from pathlib import Path
from types import SimpleNamespace

import trio

import trio_lifecycle as tl
from trio_lifecycle.adapters import file_lock, leader

FOLDER = Path(__file__).resolve().parent
run = tl.run


async def fail(urls):
    await trio.sleep(1)  # Clients would reach this release now, if it let them in.
    raise RuntimeError(f"this release is broken, though it listens on {urls[0]}")


async def tidy_up():
    # Only the worker that leads gets here, and so only after the switch.
    await trio.Path(FOLDER.parent / "leader").write_text(FOLDER.name)
    if FOLDER.name == "faulty":
        raise RuntimeError("this release has a bug under its leader")


def run_with_additions(*services, **options):
    server = services[-1]
    faults = [tl.job(fail, needs={"urls": server})] if FOLDER.name == "broken" else []
    chores = leader(file_lock(FOLDER.parent / "lock"), tl.job(tidy_up))
    run(*services, chores, *faults, **options)


if __name__ == "__main__":
    # Each order's id names the release, so that clients can tell which one has answered.
    uuid.uuid4 = lambda: SimpleNamespace(hex=f"{FOLDER.name}-{secrets.token_hex(16)}")
    tl.run = run_with_additions
    runpy.run_path(str(FOLDER / "orders.py"), run_name="__main__")
