"""Finding the living members of process groups in Linux's /proc, without stalling the loop."""

import os
from collections.abc import Iterator
from contextlib import suppress

import trio

# A member may fork and exit behind a scan's back, so the scan looks again for newcomers.
_PASSES = 3
_PIDS_PER_STEP = 100


def lives_in(pid: int, group: int) -> bool:
    """Tell whether this process is in that group, and is no zombie."""
    with suppress(ProcessLookupError, FileNotFoundError, PermissionError):  # gone, or not ours
        if os.getpgid(pid) == group:
            with open(f"/proc/{pid}/stat", "rb", buffering=0) as file:
                fields = file.read().rpartition(b")")[2].split()
            state, threads = fields[0], int(fields[17])
            # A process whose main thread has ended shows as a zombie while its others run on.
            return state not in (b"Z", b"X") or threads > 1
    return False


class _Scan:
    """One look through the table, for all the groups that asked before it began."""

    def __init__(self) -> None:
        self.wanted: set[int] = set()
        self.found: dict[int, int] = {}
        self.error: OSError | None = None

    async def run(self) -> None:
        steps = self._steps()
        try:
            # A limiter of its own, since the program may have used up the default one.
            await trio.to_thread.run_sync(list, steps, limiter=trio.CapacityLimiter(1))
        except RuntimeError:  # no thread can be started
            for _ in steps:
                await trio.lowlevel.checkpoint()

    def _steps(self) -> Iterator[None]:
        seen: set[int] = set()
        try:
            for _ in range(_PASSES):
                for pid in _pids():
                    if pid not in seen:
                        seen.add(pid)
                        self._consider(pid)
                        if len(seen) % _PIDS_PER_STEP == 0:
                            yield
                if not self.wanted:
                    return
        except OSError as error:
            self.error = error

    def _consider(self, pid: int) -> None:
        with suppress(ProcessLookupError, PermissionError):
            if (group := os.getpgid(pid)) in self.wanted and lives_in(pid, group):
                self.wanted.remove(group)
                self.found[group] = pid


def _pids() -> Iterator[int]:
    with os.scandir("/proc") as entries:
        yield from (int(entry.name) for entry in entries if entry.name.isdecimal())


class _Scanner:
    def __init__(self) -> None:
        self.lock = trio.Lock()
        self.next = _Scan()


_scanner = trio.lowlevel.RunVar[_Scanner]("process table scanner")


async def find_living(group: int) -> int | None:
    """Return a member that is no zombie, or raise OSError if the table cannot be read."""
    try:
        scanner = _scanner.get()
    except LookupError:
        _scanner.set(scanner := _Scanner())
    scan = scanner.next
    scan.wanted.add(group)
    # Shielded, since others rely on this scan, and a cancelled service must still see its group go.
    with trio.CancelScope(shield=True):
        async with scanner.lock:
            if scan is scanner.next:
                scanner.next = _Scan()
                await scan.run()
    if scan.error is not None:
        raise OSError("cannot read the process table") from scan.error
    return scan.found.get(group)
