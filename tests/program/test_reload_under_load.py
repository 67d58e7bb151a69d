"""A real process takes new settings, members and certificates, and its clients notice nothing."""

import itertools
import json
import signal
import ssl
import subprocess
import sys
from collections import Counter
from contextlib import contextmanager
from pathlib import Path

import pytest
import trio

from ..adapters.servers.clients import AUTHORITY, Wire, address_of
from .scripts import Script

HTTP1, HTTP2 = Wire("http1", tls=True), Wire("h2", tls=True)
RELOADS = 20
STEADY = ["acme", "globex"]
GUESTS = ["guest0", "guest1", "guest2"]

# What is broken at five of the reloads, and the words with which the log must name the cause.
# The last two fail only after other services have made new runs from sound settings.
BROKEN = {
    3: ("syntax", "JSONDecodeError"),
    7: ("meaning", "tenants must map names to plans"),
    8: ("absence", "No such file or directory: 'settings.json'"),
    13: ("database", "nowhere/saved.txt"),
    17: ("certificate", "cannot set up TLS with certfile 'certificate.pem'"),
}
GOOD = [version for version in range(RELOADS + 1) if version not in BROKEN]


def tenants_of(version):
    """Two never change, one changes its plan each time, and the guests come and go."""
    guest = GUESTS[GOOD.index(version) % len(GUESTS)] if version in GOOD else "intruder"
    return {**dict.fromkeys(STEADY, "basic"), "fickle": f"plan{version}", guest: "trial"}


def write_files(folder, version):
    """Write this version's files, and return its certificate as a client sees it."""
    fault = BROKEN[version][0] if version in BROKEN else None
    text = json.dumps(
        {
            "version": version,
            "database": "nowhere/saved.txt" if fault == "database" else "saved.txt",
            "tenants": STEADY if fault == "meaning" else tenants_of(version),
        }
    )
    (folder / "settings.json").write_text(text[:-9] if fault == "syntax" else text)
    if fault == "absence":
        (folder / "settings.json").unlink()
    issued = AUTHORITY.issue_cert("localhost")
    pem = issued.private_key_and_cert_chain_pem.bytes()
    (folder / "certificate.pem").write_bytes(pem[:-200] if fault == "certificate" else pem)
    return ssl.PEM_cert_to_DER_cert(issued.cert_chain_pems[0].bytes().decode())


@contextmanager
def gateway(folder):
    command = [sys.executable, "-W", "error", Path(__file__).with_name("gateway.py")]
    with (folder / "stdout").open("a") as out, (folder / "stderr").open("a") as err:
        with subprocess.Popen(command, cwd=folder, stdout=out, stderr=err) as process:
            try:
                yield Script(process, folder)
            finally:
                process.kill()


def said(program, word):
    return [words[1:] for words in map(str.split, program.out.splitlines()) if words[:1] == [word]]


def records(program, *beginnings):
    """Return the log records, tracebacks included, that begin with a level and perhaps an event."""
    return [text for text in ("\n" + program.err).split("\n@ ") if text.startswith(beginnings)]


class Load:
    """Clients that send each item once, and fail the test at the first bad answer."""

    def __init__(self, url):
        self.url = url
        self.going = True
        self.accepted = []
        self.answers = Counter()
        self._work = enumerate(itertools.cycle([*STEADY, "fickle", *GUESTS, "intruder"]))

    async def send(self, connection, at_once=1):
        work = list(itertools.islice(self._work, at_once))
        replies = [await connection.start(f"/{tenant}/{item}") for item, tenant in work]
        for (item, tenant), reply in zip(work, replies, strict=True):
            await connection.finish(reply)
            assert reply.whole and reply.status in (202, 404), (item, reply)
            version = int(reply.body)
            assert version in GOOD
            assert (reply.status == 202) == (tenant in tenants_of(version))
            if reply.status == 202:
                self.accepted.append(item)
        return reply

    async def keep_alive(self):
        while self.going:
            async with HTTP1.connect(self.url) as connection:
                while self.going:
                    reply = await self.send(connection)
                    self.answers["keep-alive"] += 1
                    if reply.headers.get(b"connection") == b"close":
                        break

    async def reconnect(self, wire, at_once):
        while self.going:
            async with wire.connect(self.url) as connection:
                await self.send(connection, at_once)
                self.answers[wire.protocol] += 1

    async def carry_on(self):
        """Wait until each kind of client has had more answers, however slow the machine is."""
        goals = {kind: self.answers[kind] + 3 for kind in ("keep-alive", "http1", "h2")}
        with trio.fail_after(20):
            while any(self.answers[kind] < goal for kind, goal in goals.items()):  # noqa: ASYNC110
                await trio.sleep(0.005)

    async def look(self):
        """Return the version of the settings, and the certificate, that a new client gets."""
        async with HTTP1.connect(self.url) as connection:
            reply = await self.send(connection)
            return int(reply.body), connection.stream.getpeercert(binary_form=True)


def reload(program, version):
    """Change the files, send SIGHUP, and wait for the outcome."""
    certificate = write_files(program.folder, version)
    program.send(signal.SIGHUP)
    outcomes = "INFO reloaded ", "ERROR reload_failed "
    program.wait_until(lambda: len(records(program, *outcomes)) >= version)
    outcome = records(program, *outcomes)[-1]
    if version in BROKEN:
        assert outcome.startswith("ERROR") and BROKEN[version][1] in outcome, outcome
    else:
        assert outcome.startswith("INFO"), outcome
        program.expect("synced", times=GOOD.index(version) + 1)
    return certificate


@pytest.mark.timeout(180)
async def test_twenty_reloads_under_load_fail_no_request_and_lose_no_item(tmp_path):
    in_force = 0, write_files(tmp_path, 0)
    with gateway(tmp_path) as program:
        (url,) = await trio.to_thread.run_sync(program.expect, "listening")
        assert address_of(url)[0] == "127.0.0.1"
        load = Load(url)
        async with trio.open_nursery() as nursery:
            for _ in range(2):
                nursery.start_soon(load.keep_alive)
                nursery.start_soon(load.reconnect, HTTP1, 1)
                nursery.start_soon(load.reconnect, HTTP2, 4)
            for version in range(1, RELOADS + 1):
                await load.carry_on()
                certificate = await trio.to_thread.run_sync(reload, program, version)
                if version in GOOD:
                    in_force = version, certificate
                assert await load.look() == in_force
            await load.carry_on()
            load.going = False
        program.send(signal.SIGTERM)
        status, _, err = await trio.to_thread.run_sync(program.finish)

    # The report is clean, and the five bad reloads are all that the log complains of.
    assert status == 0, err
    assert len(records(program, "INFO report ")) == 1
    complaints = records(program, "WARNING", "ERROR", "CRITICAL")
    events = [text.split()[1] for text in complaints]
    assert events == ["error", "reload_failed"] * len(BROKEN), err

    # Each accepted item was saved once, and nothing else was.
    saved = (tmp_path / "saved.txt").read_text().split()
    assert sorted(map(int, saved)) == sorted(load.accepted)

    # The members followed the good files alone, and only those that changed were started.
    assert said(program, "synced") == [[str(v), *sorted(tenants_of(v))] for v in GOOD]
    starts = [(name, "basic") for name in STEADY]
    starts += [pair for v in GOOD for pair in tenants_of(v).items() if pair[0] not in STEADY]
    assert Counter(map(tuple, said(program, "consuming"))) == Counter(starts)

    # Each pool was closed once, even the one that was opened beside the bad certificate.
    pools = [[str(version)] for version in sorted([*GOOD, 17])]
    assert said(program, "opened") == pools
    assert sorted(said(program, "closed")) == sorted(pools)
