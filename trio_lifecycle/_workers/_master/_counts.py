"""How the workers of a set know which of them is the busiest."""

import mmap
import tempfile


class Counts:
    """Memory that the workers of a set share, in which each keeps its number of connections."""

    def __init__(self, workers: int) -> None:
        self._file = tempfile.TemporaryFile()  # noqa: SIM115  (closed by `close`)
        self._file.truncate(4 * workers)
        self.fileno = self._file.fileno()
        self._memory = mmap.mmap(self.fileno, 0)

    def clear(self, number: int) -> None:
        self._memory[4 * number : 4 * number + 4] = bytes(4)

    def close(self) -> None:
        self._memory.close()
        self._file.close()
