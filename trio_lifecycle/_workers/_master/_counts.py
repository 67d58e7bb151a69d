"""How the workers of a set know which of them is the busiest."""

import mmap
import tempfile

# Its size is fixed, so it has room for a set that grows.
_ROOM_AT_LEAST = 128


class Counts:
    """Memory that the workers of a set share, in which each keeps its number of connections."""

    def __init__(self, workers: int) -> None:
        self._room = max(workers, _ROOM_AT_LEAST)
        self._file = tempfile.TemporaryFile()  # noqa: SIM115  (closed by `close`)
        self._file.truncate(4 * self._room)
        self._memory = mmap.mmap(self._file.fileno(), 0)

    def descriptors_for(self, number: int) -> list[int]:
        """A worker for which there is no room goes without, and never holds back."""
        return [self._file.fileno()] if number < self._room else []

    def clear(self, number: int) -> None:
        if number < self._room:
            self._memory[4 * number : 4 * number + 4] = bytes(4)

    def close(self) -> None:
        self._memory.close()
        self._file.close()
