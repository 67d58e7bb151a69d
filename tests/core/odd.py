"""Objects that misbehave when they are looked at."""

import dataclasses


def refuse(*args, **kwargs):
    raise KeyError("do not look at me")


class OddText(str):
    __str__ = __repr__ = __format__ = __eq__ = __hash__ = __bool__ = __len__ = refuse
    __add__ = __radd__ = __iter__ = isprintable = refuse


class Nameless(type):
    @property
    def __name__(cls):
        refuse()


@dataclasses.dataclass(frozen=True)
class Frozen(Exception):
    why: str


#: The attributes that make an exception class odd.
HABITS = {
    "false": {"__bool__": lambda self: False},
    "empty": {"__len__": lambda self: 0},
    "bool": {"__bool__": refuse},
    "unprintable": {"__str__": refuse, "__repr__": refuse},
    "str_is_no_text": {"__str__": lambda self: 7},
    "str_is_odd_text": {"__str__": lambda self: OddText("odd")},
    "getattr": {"__getattr__": refuse},
    "notes": {"__notes__": property(refuse)},
    "notes_are_no_list": {"__notes__": 7},
    "add_note": {"add_note": refuse},
    "eq": {"__eq__": refuse, "__hash__": refuse},
    "equals_all": {"__eq__": lambda self, other: True, "__hash__": lambda self: 0},
    "class": {"__class__": property(refuse)},
}
GROUP_HABITS = {
    "derive": {"derive": refuse},
    "derive_gives_no_group": {"derive": lambda self, errors: 7},
    "split": {"split": refuse, "subgroup": refuse},
    "exceptions": {"exceptions": property(refuse)},
}
KINDS = [*HABITS, *GROUP_HABITS, "frozen", "nameless"]


def make(kind, base=Exception):
    if kind == "frozen":
        return Frozen("odd")
    if kind == "nameless":
        return Nameless("Odd", (base,), {})("odd")
    if kind in GROUP_HABITS:
        return type("Odd", (ExceptionGroup,), GROUP_HABITS[kind])("odd", [base("inside")])
    return type("Odd", (base,), HABITS[kind])("odd")
