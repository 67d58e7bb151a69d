"""Making a case smaller, for as long as it still shows what it showed."""

from dataclasses import MISSING, fields, is_dataclass, replace

from .cases import Case, Script, tidy


def shrink(case, still_shows):
    """Keep each simpler case that `still_shows`, until none does."""
    while smaller := next(filter(still_shows, simpler_cases(case)), None):
        case = smaller
    return case


def simpler_cases(case):
    if not isinstance(case, Case):
        yield from simpler_throughout(case)
        return
    for scripts in simpler_graphs(case.scripts):
        yield replace(case, scripts=scripts)
    yield from simpler_fields(case)


def simpler_graphs(scripts):
    for index in reversed(range(len(scripts))):
        yield without_script(scripts, index)
    for index, script in enumerate(scripts):
        hosts = (replace(script, inner=inner) for inner in simpler_graphs(script.inner))
        for simpler in map(tidy, (*simpler_fields(script), *hosts)):
            if simpler != script:
                yield (*scripts[:index], simpler, *scripts[index + 1 :])


def simpler_fields(thing):
    """Reset one field, or drop one item from it. New fields are covered with no change here."""
    for field in fields(thing):
        value = getattr(thing, field.name)
        if field.default is MISSING or value == field.default:
            continue
        yield replace(thing, **{field.name: field.default})
        if isinstance(value, tuple) and not (field.name == "inner" and isinstance(thing, Script)):
            for index in range(len(value)):
                yield replace(thing, **{field.name: value[:index] + value[index + 1 :]})


def simpler_throughout(thing):
    """Simplify it at any depth. This suits a program, whose items do not refer to positions."""
    yield from simpler_fields(thing)
    for field in fields(thing):
        items = getattr(thing, field.name)
        for index, item in enumerate(items if isinstance(items, tuple) else ()):
            for simpler in simpler_throughout(item) if is_dataclass(item) else ():
                yield replace(thing, **{field.name: (*items[:index], simpler, *items[index + 1 :])})


def without_script(scripts, gone):
    def renumber(indices):
        return indices and tuple(i - (i > gone) for i in indices if i != gone)

    return tuple(
        replace(script, name=f"s{i}", after=renumber(script.after), needs=renumber(script.needs))
        for i, script in enumerate(scripts[:gone] + scripts[gone + 1 :])
    )
