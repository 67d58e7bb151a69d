"""Drawing the order graph as Mermaid text."""

from .._base._text import one_line
from .._core._crew import Crew
from .._data._states import ServiceState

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


def diagram(crew: Crew) -> str:
    lines = ["flowchart TD"]
    for s in crew.supervisors:
        lines.append(f'    s{s.index}["{_quote(s.name)}<br/>({s.state.value})"]:::{s.state.value}')
    for earlier, later in crew.graph.edges():
        providers = crew.supervisors[later].providers.values()
        holds = any(provider.index == earlier for provider in providers)
        lines.append(f"    s{earlier} {'==>' if holds else '-->'} s{later}")
    used = {supervisor.state for supervisor in crew.supervisors}
    for state, colour in _COLOURS.items():
        if state in used:
            lines.append(f"    classDef {state.value} fill:{colour},stroke:#495057,color:#000000")
    return "\n".join(lines) + "\n"


def _quote(name: str) -> str:
    # A label may hold HTML, Markdown and directives, so only letters and digits go in as they are.
    return "".join(c if c.isalnum() or c == " " else f"#{ord(c)};" for c in one_line(name))
