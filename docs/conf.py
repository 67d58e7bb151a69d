"""Sphinx configuration."""

import pkgutil
from pathlib import Path

from docutils import nodes

import trio_lifecycle.adapters
import trio_lifecycle.testing  # noqa: F401
from trio_lifecycle._base._public import ORIGINS
from trio_lifecycle._rules._machine import visible_moves

# Sphinx finds the comments on attributes only in the module that has their source.
for public, module in ORIGINS.items():
    public.__module__ = module

project = "trio_lifecycle"
copyright = "The trio_lifecycle contributors"
extensions = ["myst_parser", "sphinx.ext.autodoc", "sphinx.ext.graphviz", "sphinx.ext.napoleon"]
exclude_patterns = ["_build"]
html_theme = "furo"
myst_heading_anchors = 3
autodoc_member_order = "bysource"
autodoc_typehints = "none"
graphviz_output_format = "svg"

_TRIO_PAGES = {"lowlevel": "lowlevel", "testing": "testing"}
_TRIO_IO = ("Process", "SocketListener", "SocketStream", "open_tcp_listeners")


def draw_states(app):
    moves = visible_moves()
    edges = "".join(sorted(f"{old.name} -> {new.name};" for old in moves for new in moves[old]))
    ends = "".join(f"{state.name} [peripheries=2];" for state in moves if not moves[state])
    path = Path(app.srcdir, "_build", "states.dot")
    path.parent.mkdir(exist_ok=True)
    path.write_text(f"digraph {{ node [shape=box, style=rounded, fontname=sans]; {ends}{edges} }}")


def link_to_trio(app, env, node, text):
    """Link Trio's names without fetching its index, so that the build works offline."""
    name = node["reftarget"]
    if not name.startswith("trio."):
        return None
    pkgutil.resolve_name(name)  # a name that Trio lacks fails the build
    part = name.split(".")[1]
    page = "io" if part in _TRIO_IO else _TRIO_PAGES.get(part, "core")
    url = f"https://trio.readthedocs.io/en/stable/reference-{page}.html#{name}"
    return nodes.reference("", "", text, refuri=url, internal=False)


def setup(app):
    app.connect("builder-inited", draw_states)
    app.connect("missing-reference", link_to_trio)
