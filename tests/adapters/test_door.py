"""Adapters use only what is public, so anybody could have written them."""

import ast
from functools import partial
from pathlib import Path

import hypercorn
import pytest
import trio

import trio_lifecycle as tl
from trio_lifecycle import adapters

PACKAGE = Path(tl.__file__).parent
# These objects are Hypercorn's, and have private names that some of ours have too.
HYPERCORNS = "config", "output"


def nodes_in(paths):
    return [node for path in paths for node in ast.walk(ast.parse(path.read_text()))]


def private_members(nodes):
    """Return the private attributes and methods that this code defines."""
    found = set()
    for node in nodes:
        if isinstance(node, ast.Attribute) and isinstance(node.ctx, ast.Store):
            if ast.unparse(node.value) == "self":
                found.add(node.attr)
        elif isinstance(node, ast.ClassDef):
            for member in node.body:
                if isinstance(member, ast.FunctionDef | ast.AsyncFunctionDef):
                    found.add(member.name)
                elif isinstance(member, ast.AnnAssign):
                    found.add(ast.unparse(member.target))
    return {name for name in found if name.startswith("_") and not name.endswith("__")}


def test_no_adapter_touches_a_private_attribute_of_the_library():
    ours = set((PACKAGE / "adapters").rglob("*.py"))
    private = private_members(nodes_in(set(PACKAGE.rglob("*.py")) - ours))
    assert {"_spec", "_lifecycle", "_runner", "_app"} <= private
    touched = []
    for path in sorted(ours):
        nodes = nodes_in([path])
        foreign = private - private_members(nodes)
        touched += [
            f"{path.name}:{node.lineno}: {ast.unparse(node)}"
            for node in nodes
            if isinstance(node, ast.Attribute) and node.attr in foreign
            if ast.unparse(node.value) not in ("self", "super()", *HYPERCORNS)
        ]
    assert touched == []


async def answer():
    return b"42"


async def test_need_reaches_a_thread():
    db, seen = tl.job(answer), []
    work = partial(lambda stop, db: seen.append(db), db=tl.need(db))
    with trio.fail_after(30):
        report = await tl.lifecycle(db, adapters.thread(work, main=True)).run()
    assert report.clean
    assert seen == [b"42"]


async def test_need_reaches_a_tcp_handler():
    async def handle(stream, stop_token, db):
        await stream.send_all(db)

    db = tl.job(answer)
    server = adapters.tcp_server(partial(handle, db=tl.need(db)), host="127.0.0.1", port=0)
    with trio.fail_after(30):
        async with tl.lifecycle(db, server) as app:
            address = app.value(server)[0].socket.getsockname()
            async with await trio.open_tcp_stream(*address) as stream:
                got = await stream.receive_some()
    assert got == b"42"


async def test_need_reaches_the_function_that_makes_an_asgi_app():
    def make(db):
        seen.append(db)
        return adapters.probe_app(tl.current_controller())

    db, seen = tl.job(answer), []
    config = hypercorn.Config.from_mapping(bind="127.0.0.1:0")
    with trio.fail_after(30):
        async with tl.lifecycle(db, adapters.asgi_server(partial(make, db=tl.need(db)), config)):
            pass
    assert seen == [b"42"]


async def test_a_program_with_no_master_has_no_worker():
    assert tl.current_worker() is None
    assert await trio.to_thread.run_sync(tl.current_worker) is None


@pytest.mark.parametrize(
    ("words", "ok", "text"),
    [
        (["restart", "answer"], True, "'answer' has restarted"),
        (["restart", "nobody"], False, "nobody"),
        (["restart"], False, "restart needs the name of a service"),
        (["scale", None, 2], False, "run the program with trio-lifecycle serve"),
        (["scale", None, True], False, "scale needs a number of workers"),
        (["progress"], False, "there are status, restart, reload, stop"),
        ([["stop"]], False, "there is no command ['stop']"),
        (["stop"], True, "the stop command"),
    ],
)
async def test_anybody_can_take_commands(words, ok, text, autojump_clock):
    async with trio.open_nursery() as nursery:
        app = await nursery.start(tl.lifecycle(tl.job(answer)).run)
        result = await tl.Commands(app).obey(*words)
        app.stop()
    assert result["ok"] is ok
    assert text in result["text"]
