"""The main file of each release in deploy.py. It runs the orders.py beside it, with additions."""

import os
import runpy
import secrets
import uuid
from pathlib import Path
from types import SimpleNamespace

import trio

import trio_lifecycle as tl
from trio_lifecycle.adapters import control_socket

FOLDER = Path(__file__).resolve().parent
run = tl.run


async def fail(urls):
    await trio.sleep(1)  # Clients would reach this release now, if it let them in.
    raise RuntimeError(f"this release is broken, though it listens on {urls[0]}")


def run_with_additions(*services, **options):
    server = services[-1]
    faults = [tl.job(fail, needs={"urls": server})] if FOLDER.name == "broken" else []
    run(control_socket(os.environ["CONTROL"]), *services, *faults, **options)


if __name__ == "__main__":
    # Each order's id names the release, so that clients can tell which one has answered.
    uuid.uuid4 = lambda: SimpleNamespace(hex=f"{FOLDER.name}-{secrets.token_hex(16)}")
    tl.run = run_with_additions
    runpy.run_path(str(FOLDER / "orders.py"), run_name="__main__")
