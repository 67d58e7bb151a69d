"""Recycling and scaling under load, and how soon `--watch` answers with a file that was saved."""

import http.client
import subprocess
import sys
import time
from contextlib import suppress
from statistics import median

from docs.examples.demo import wait_until

from .deploys import OURS, http1, serving, under_load
from .measuring import ratio_row, ratio_table, row, table

PROGRAM = "main.py 127.0.0.1:{port}"
RECYCLES, SCALES, SAVES = 20, (3, 1, 4, 2, 1, 2, 3, 1, 3, 2), 7
# With the default probation, a deploy is over this long after its switch.
SETTLED_AFTER = 3


def recycles():
    with (
        serving(OURS, f"trio_lifecycle serve --workers 2 {PROGRAM} 500") as server,
        under_load(server, http1) as (answers, failures, _),
    ):
        log = server.folder / "log"
        wait_until(lambda: log.read_text().count("is recycled") > RECYCLES, "recycling", 120)
    row(f"{RECYCLES} recycles", f"{len(answers) + len(failures):,}", len(failures))


def scales():
    with serving(OURS) as server, under_load(server, http1) as (answers, failures, _):
        for count in SCALES:
            command = [sys.executable, "-m", "trio_lifecycle", "scale", "control", str(count)]
            subprocess.run(command, cwd=server.folder, check=True, capture_output=True, timeout=60)
    row(f"{len(SCALES)} changes of scale", f"{len(answers) + len(failures):,}", len(failures))


def answers_with(server, release):
    with suppress(OSError, http.client.HTTPException), http1(server.port, False) as post:
        return int(post()[1].split()[0]) == release


def watching():
    starts, saves = [], []
    with serving(OURS, f"trio_lifecycle serve --watch {PROGRAM}", workers=1) as server:
        for release in range(1, SAVES + 1):
            with serving(OURS, PROGRAM.replace(".py", ""), workers=1) as alone:
                starts.append(time.monotonic() - alone.launched_at)
            began = time.monotonic()
            server.install(release)
            wait_until(lambda release=release: answers_with(server, release), "the new answer")
            saves.append(time.monotonic() - began)
            time.sleep(SETTLED_AFTER)
    return median(starts), median(saves)


def main():
    table("under load", "requests", "failed")
    recycles()
    scales()
    start, save = watching()
    table("until the first answer", "ms")
    row("from starting the program alone", f"{start * 1000:,.0f}")
    row("from saving a file, with --watch", f"{save * 1000:,.0f}")
    ratio_table()
    ratio_row("a save, against a start", [save / start], 1.5)
