"""Drawing the order graph as Mermaid text."""

from .._base._text import one_line
from .._data._states import ServiceState

#: The kinds of arrow: one that only orders, one that carries a value, and one for a `Live`.
WAITS, HOLDS, LIVE = "-->", "==>", "-.->"

_COLOURS = {
    ServiceState.PENDING: "#eeeeee",
    ServiceState.STARTING: "#fff3bf",
    ServiceState.RUNNING: "#d3f9d8",
    ServiceState.FINISHED: "#d0ebff",
    ServiceState.STOPPING: "#ffe8cc",
    ServiceState.RESTARTING: "#ffd8a8",
    ServiceState.STOPPED: "#dee2e6",
    ServiceState.FAILED: "#ffc9c9",
    ServiceState.SKIPPED: "#ffffff",
    ServiceState.ABANDONED: "#ff8787",
}


class Diagram:
    """A flowchart, written from top to bottom."""

    def __init__(self) -> None:
        self._lines = ["flowchart TD"]
        self._used: set[ServiceState] = set()
        self._boxes = 0
        self._frames = 0
        self._depth = 1

    def box(self, name: str, state: ServiceState) -> str:
        """Draw a box, and return what arrows know it by."""
        box = f"s{self._boxes}"
        self._boxes += 1
        self._used.add(state)
        self._write(f'{box}["{_quote(name)}<br/>({state.value})"]:::{state.value}')
        return box

    def arrow(self, earlier: str, kind: str, later: str) -> None:
        self._write(f"{earlier} {kind} {later}")

    def open_frame(self, title: str) -> str:
        frame = f"f{self._frames}"
        self._frames += 1
        self._write(f'subgraph {frame} ["{title}"]')
        self._depth += 1
        return frame

    def close_frame(self, frame: str, owner: str) -> None:
        self._depth -= 1
        self._write("end")
        self._write(f"{owner} --- {frame}")

    def text(self) -> str:
        styles = [
            f"    classDef {state.value} fill:{colour},stroke:#495057,color:#000000"
            for state, colour in _COLOURS.items()
            if state in self._used
        ]
        return "\n".join(self._lines + styles) + "\n"

    def _write(self, line: str) -> None:
        self._lines.append("    " * self._depth + line)


def _quote(name: str) -> str:
    # A label may hold HTML, Markdown and directives, so only letters and digits go in as they are.
    return "".join(c if c.isalnum() or c == " " else f"#{ord(c)};" for c in one_line(name))
