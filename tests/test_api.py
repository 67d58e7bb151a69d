"""Every public name and signature, so that none changes by accident.

`api.txt` has a line for each, and `python -m tests.test_api` writes it anew. A line that changes or
goes needs an upgrade step in docs/changelog.md.
"""

import enum
import importlib
import inspect
import typing
from pathlib import Path

import trio_lifecycle as tl

PINNED = Path(__file__).with_name("api.txt")
MODULES = ["", ".adapters", ".testing", ".testing.plugin", ".prometheus"]
# These are made by the library, so their constructors are not part of the promise.
NOT_CONSTRUCTED = {"Controller", "Group", "Live", "RunLifecycle", "StopToken"}


def public():
    for name in MODULES:
        module = importlib.import_module("trio_lifecycle" + name)
        for each in module.__all__:
            yield module, each, getattr(module, each)


def lines_for_function(path, fn):
    yield f"{path}: {'async ' * inspect.iscoroutinefunction(fn)}function"
    for position, p in enumerate(inspect.signature(fn).parameters.values()):
        if p.name.startswith("_"):
            continue
        kind = p.kind.description
        where = f" at {position}" if p.kind <= p.VAR_POSITIONAL else ""
        default = "" if p.default is p.empty else f" = {p.default!r}"
        yield f"{path}({p.name}): {kind}{where}{default}"


def lines_for_class(path, cls):
    yield f"{path}: class"
    for base in cls.__mro__[1:]:
        if base.__module__.startswith("trio_lifecycle") or issubclass(base, BaseException):
            yield f"{path}: is a {base.__name__}"
    if issubclass(cls, enum.Enum):
        yield from (f"{path}.{member.name} = {member.value!r}" for member in cls)
        return
    yield from (f"{path}.{name}: attribute" for name in cls.__annotations__ if name[0] != "_")
    for name, member in vars(cls).items():
        if name == "__init__" and cls.__name__ in NOT_CONSTRUCTED:
            continue
        if name[0] != "_" or name in ("__init__", "__aenter__", "__aexit__"):
            if inspect.isfunction(member):
                yield from lines_for_function(f"{path}.{name}", member)
            elif isinstance(member, property):
                yield f"{path}.{name}: attribute"


def lines():
    for module, name, value in public():
        path = f"{module.__name__}.{name}".removeprefix("trio_lifecycle.")
        if isinstance(value, type):
            yield from lines_for_class(path, value)
        elif inspect.isfunction(value):
            yield from lines_for_function(path, value)
        else:
            yield f"{path}: object"
    service = typing.get_type_hints(tl.resource, include_extras=True)["options"]
    yield from (f"option {name}" for name in typing.get_args(service)[0].__annotations__)


def test_nothing_pinned_has_changed():
    assert set(PINNED.read_text().splitlines()) - set(lines()) == set()


def test_all_that_is_public_is_pinned():
    """Users come to rely on each name, so adding one must be a decision."""
    assert set(lines()) - set(PINNED.read_text().splitlines()) == set()


if __name__ == "__main__":
    PINNED.write_text("".join(f"{line}\n" for line in sorted(set(lines()))))
