"""Users see only public paths, and can import every type that a signature names."""

import enum
import inspect
import pickle
import traceback
import typing

import pytest

import trio_lifecycle as tl

from ..helpers import explored
from ..test_api import NOT_CONSTRUCTED, public

PUBLIC = [
    pytest.param(module, value, id=name)
    for module, name, value in public()
    if inspect.isclass(value) or inspect.isfunction(value)
]


@pytest.mark.parametrize(("module", "value"), PUBLIC)
def test_reprs_and_pickles_show_the_public_path(module, value):
    assert value.__module__ == module.__name__
    if inspect.isclass(value) and not issubclass(value, enum.Enum):
        assert repr(value) == f"<class '{module.__name__}.{value.__name__}'>"
    assert b"trio_lifecycle._" not in pickle.dumps(value)
    assert pickle.loads(pickle.dumps(value)) is value


@pytest.mark.parametrize(
    "value",
    [
        tl.Restart(limit=2),
        tl.State.RUNNING,
        tl.Shutdown(tl.Trigger.STOP, "enough"),
        tl.CheckResult(tl.CheckStatus.OK),
        tl.Event(1.0, "db", tl.ServiceState.RUNNING),
    ],
    ids=lambda value: type(value).__name__,
)
def test_values_are_pickled_under_the_public_path(value):
    assert b"trio_lifecycle._" not in pickle.dumps(value)
    assert pickle.loads(pickle.dumps(value)) == value


@explored(1)
async def test_tracebacks_show_the_public_path():
    app = tl.lifecycle()
    app.stop()
    with pytest.raises(tl.Interrupted) as caught:
        async with app:
            pass
    assert traceback.format_exception(caught.value)[-1].startswith("trio_lifecycle.Interrupted: ")
    assert traceback.format_exception(tl.Degraded("slow")) == ["trio_lifecycle.Degraded: slow\n"]


def annotated_parts(value):
    yield value
    if inspect.isclass(value):
        for name, member in vars(value).items():
            member = member.fget if isinstance(member, property) else member
            is_constructor = name == "__init__" and value.__name__ not in NOT_CONSTRUCTED
            is_public = name[0] != "_" or name in ("__aenter__", "__aexit__", "__call__")
            if inspect.isfunction(member) and (is_public or is_constructor):
                yield member


def classes_in(hint):
    if inspect.isclass(origin := typing.get_origin(hint) or hint):
        yield origin
    for each in hint if isinstance(hint, list) else typing.get_args(hint):
        yield from classes_in(each)


@pytest.mark.parametrize(("module", "value"), PUBLIC)
def test_every_type_in_a_signature_can_be_imported(module, value):
    exported = [each for _, _, each in public()]
    private = [
        f"{part.__qualname__}({name}): {cls.__module__}.{cls.__qualname__}"
        for part in annotated_parts(value)
        for name, hint in typing.get_type_hints(part).items()
        for cls in classes_in(hint)
        if name[0] != "_" and cls.__module__.startswith("trio_lifecycle") and cls not in exported
    ]
    assert private == []
