"""Drawing the order graph as Mermaid text."""

from collections.abc import Iterable, Sequence

from .._base._text import one_line
from .._data._states import ServiceState
from ._entry import Entry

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


def diagram(boxes: Sequence[Entry], arrows: Iterable[tuple[int, int, bool]]) -> str:
    """Each arrow is the index of two boxes, and whether it carries a value."""
    lines = ["flowchart TD"]
    for i, box in enumerate(boxes):
        lines.append(f'    s{i}["{_quote(box.name)}<br/>({box.state.value})"]:::{box.state.value}')
    for earlier, later, carries_value in arrows:
        lines.append(f"    s{earlier} {'==>' if carries_value else '-->'} s{later}")
    used = {box.state for box in boxes}
    for state, colour in _COLOURS.items():
        if state in used:
            lines.append(f"    classDef {state.value} fill:{colour},stroke:#495057,color:#000000")
    return "\n".join(lines) + "\n"


def _quote(name: str) -> str:
    # A label may hold HTML, Markdown and directives, so only letters and digits go in as they are.
    return "".join(c if c.isalnum() or c == " " else f"#{ord(c)};" for c in one_line(name))
