"""Mixing further features into a random program. Each takes a program, and returns another."""

from dataclasses import replace
from random import Random

from .cases import GROUP, MEMBERS, PLACES, TEMPERS, Call, Part, a_call, a_part, a_program, paths_of

TIMES = [0.5, 1, 1, 2, 2, 3, 4, 15]


def throughout(program, change):
    """Put each service to `change`, at any depth. Equal members stay equal, as `sync` compares."""
    done = {}

    def changed(part):
        if part not in done and part.kind != "group":
            done[part] = change(replace(part, inner=tuple(map(changed, part.inner))))
        return done.get(part, part)

    calls = [replace(call, members=tuple(map(changed, call.members))) for call in program.calls]
    return replace(program, parts=tuple(map(changed, program.parts)), calls=tuple(calls))


def with_calls(program, *calls):
    return replace(program, calls=(*program.calls, *calls))


def with_host(random, program, mood, **traits):
    """Make a host of one of its services. Return the program, and that host."""
    parts = list(program.parts)
    index = random.choice([i for i, part in enumerate(parts) if part.kind != "group"])
    if not parts[index].inner:
        names = "xy"[: random.randint(1, 2)]
        inner = [a_part(random, n, names[:i], mood, may_nest=False) for i, n in enumerate(names)]
        parts[index] = replace(parts[index], kind="subtree", inner=tuple(inner))
    parts[index] = replace(parts[index], **traits)
    return replace(program, parts=tuple(parts)), parts[index]


def instead(program, old, new):
    return replace(program, parts=tuple(new if part is old else part for part in program.parts))


def a_leader(random, program, mood):
    losses = tuple(random.choice([0, 0.5, 1, 2, 3]) for _ in range(random.randint(0, 2)))
    program, host = with_host(random, program, mood, kind="leader", losses=losses)
    first, *rest = host.inner
    first = replace(first, needs=host.needs[: random.randint(0, 1)])
    return instead(program, host, replace(host, inner=(first, *rest)))


def an_inner_group(random, program, mood):
    program, host = with_host(random, program, mood)
    place = random.randint(0, len(host.inner))
    earlier = [part.name for part in host.inner[:place]]
    inner = (*host.inner[:place], Part(GROUP, "group"), *host.inner[place:])
    pool = [[a_part(random, name, earlier, mood, may_nest=False) for _ in "12"] for name in MEMBERS]
    paths = [*paths_of(inner), *(f"{GROUP}/{name}" for name in MEMBERS)]
    calls = []
    for verbs in [["sync"], ["add", "remove", "sync", "restart"]]:
        call = a_call(random, {"verb": verbs, "time": TIMES}, paths, pool)
        calls.append(
            replace(call, host=host.name, caller=call.caller and f"{host.name}/{call.caller}")
        )
    return with_calls(instead(program, host, replace(host, inner=inner)), *calls)


def inner_reloads(random, program, mood):
    program, host = with_host(random, program, mood | {"reloadable": [True, True, False]})
    paths = list(paths_of(program.parts))
    for _ in range(random.randint(1, 2)):
        call = a_call(random, {"verb": ["reload"]}, paths, [])
        program = with_calls(program, replace(call, host=host.name))
    return program


def a_new_subtree_that_fails(random, program, mood):
    """Have it fail in a reload, which may still be waiting for another service."""
    program, host = with_host(random, program, mood, reloadable=True)
    crashes = Part(
        "z",
        fault="crash",
        fault_runs=(1,),
        counts_hosts=True,
        fault_time=random.choice([0, 0.5, 1]),
    )
    slow = Part("slow", reloadable=True, start_time=random.choice([0, 0.5, 1]), in_line=False)
    program = instead(program, host, replace(host, inner=(*host.inner, crashes)))
    program = replace(program, parts=(*program.parts, slow))
    return with_calls(program, Call("reload", time=random.choice(TIMES)))


def main_services(random, program, mood):
    def change(part):
        if part.kind == "resource" or random.random() < 0.6:
            return part
        return replace(part, main=True, work_time=random.choice([0, *TIMES]))

    return throughout(program, change)


def checks(random, program, mood):
    def change(part):
        check = random.choice([None, "inline", "cached", "cached"])
        probe = random.choice(["passes", "fails", "fails", "fails", "sleeps", "hangs"])
        return replace(part, check=check, probe=probe) if check else part

    asks = [Call("readiness", time=random.choice(TIMES), pause=random.randint(0, 4)) for _ in "12"]
    return with_calls(throughout(program, change), *asks)


def signals(random, program, mood):
    paths = [None] * 6 + list(paths_of(program.parts))
    for _ in range(random.randint(0, 2)):
        time, pause, caller = random.choice(TIMES), random.randint(0, 4), random.choice(paths)
        where = random.choice(PLACES) if caller else "running"
        call = Call("hangup", time=time, pause=pause, caller=caller, where=where)
        program = with_calls(program, call)
    return replace(program, stop_by="signal", second_signal=random.choice([None, 0.25, 1, 2]))


# With the odds of each. About one program in three gets none.
FEATURES = {
    a_leader: 0.15,
    an_inner_group: 0.12,
    inner_reloads: 0.12,
    a_new_subtree_that_fails: 0.05,
    main_services: 0.18,
    checks: 0.18,
    signals: 0.18,
}


def generate(seed):
    random = Random(f"changes {seed}")
    program, mood = a_program(random), random.choice(TEMPERS)
    for feature, odds in FEATURES.items():
        if random.random() < odds:
            program = feature(random, program, mood)
    return program
