"""Programs that once broke a rule, kept because random ones come upon them only now and then."""

from .cases import Call, Part, Program

GROUP = Part("g", "group")
PROVIDER = Part("s0", reloadable=True)


def sync(time, *members):
    return Call("sync", members=members, time=time)


LATE = Part("y", reloadable=True, callback="quick", fault="late", fault_runs=(1,))
FAILS_IN_ITS_SECOND_RUN = Part(
    "s0", reloadable=True, critical=False, restart_limit=2, start_time=1,
    fault="crash", fault_runs=(1,), fault_time=1,
)  # fmt: skip
FAILS_TO_START = Part("b", start_time=0.5, fault="start", fault_runs=(0, 1))
SLOW_SUBTREE = Part("a", "subtree", needs=("s0",), inner=(Part("y", start_time=0.5),))
HOLDER = Part(
    "b", needs=("s0",), reloadable=True, start_time=0.5, stop_time=0.5, callback="quick",
    fault="late", fault_runs=(2,), fault_time=2,
)  # fmt: skip
CRASHES_IN_A_NEW_HOST = Part("z", fault="crash", fault_runs=(1,), counts_hosts=True)
FOUND = {
    "a job that takes a member's place, and so leaves at the switch": Program(
        (GROUP,),
        calls=(
            sync(0.5, Part("b", reloadable=True)),
            sync(1, Part("b", "job", reloadable=True)),
            sync(2),
        ),
    ),
    "a new host that has yet to raise the error of its subtree": Program(
        (Part("s0", "subtree", reloadable=True, inner=(CRASHES_IN_A_NEW_HOST,)),),
        calls=(Call("reload", time=2),),
    ),
    "a shutdown after the switch": Program(
        (Part("s0", reloadable=True, stop_time=0.5, callback="quick"),),
        calls=(Call("reload", time=2), Call("reload")),
        stop_after=12,
    ),
    "a reload while an old run hangs": Program(
        (Part("s0", reloadable=True, stop_time=50, hang_time=50),),
        calls=(Call("reload", time=1), Call("reload", time=2)),
    ),
    "a member whose provider gave up": Program(
        (Part("s0", critical=False, fault="crash"), GROUP),
        calls=(sync(1, Part("a", needs=("s0",), restart_limit=2)),),
    ),
    "a removal during a replacement": Program(
        (GROUP,),
        calls=(sync(0.5, Part("a", stop_time=3)), sync(2, Part("a")), Call("remove", "a", time=3)),
    ),
    "a reload from an old run": Program(
        (PROVIDER,), calls=(Call("reload", time=1), Call("reload", caller="s0", where="stopping"))
    ),
    "a reload while a holder leaves": Program(
        (PROVIDER, GROUP),
        calls=(sync(1, Part("a", "job", needs=("s0",), callback="slow")), Call("reload", time=2)),
    ),
    "a subtree that is removed during its reload": Program(
        (GROUP, Part("s0", reloadable=True)),
        calls=(
            sync(0.5, Part("a", "subtree", inner=(LATE,))),
            Call("reload", time=3),
            Call("remove", "a", time=15),
        ),
    ),
    "a switch while a holder waits for the old run's restart": Program(
        (FAILS_IN_ITS_SECOND_RUN, Part("s1", needs=("s0",), start_time=0.5)),
        calls=(Call("reload", time=4), Call("reload", time=3)),
    ),
    "a shutdown before the turn of a job that is to restart": Program(
        (Part("s0", "job", restart_limit=1, during_shutdown=True, callback="quick"), GROUP),
        calls=(
            sync(1, Part("b", needs=("s0",))),
            Call("restart", "s0", time=1, pause=2),
            Call("restart", pause=4),
        ),
        stop_after=6,
    ),
    "a second sync while a member fails to start": Program(
        (GROUP,), calls=(sync(0.5, FAILS_TO_START), sync(1, FAILS_TO_START)), seed=27554
    ),
    "a sync from a holder that keeps the gate closed": Program(
        (Part("s0", restart_limit=2, fault="crash", fault_runs=(0, 1), fault_time=0.5), GROUP),
        calls=(sync(1, HOLDER), Call("sync", members=(Part("a"), HOLDER), caller="g/b")),
    ),
    "a removal while a replaced run still hangs": Program(
        (GROUP,),
        calls=(
            sync(0.5, Part("b", reloadable=True)),
            sync(1, Part("b", reloadable=True, callback="hangs")),
            sync(1, Part("b", reloadable=True, use_time=50, fault="crash", fault_runs=(0, 1))),
            Call("remove", "b", time=15),
        ),
        seed=61090,
    ),
    "a finished job whose provider falls with its own": Program(
        (
            Part("s0", critical=False, fault="crash", fault_time=0.5),
            Part("s1", needs=("s0",), critical=False),
            Part("s2", "job", needs=("s1",), callback="slow"),
        )
    ),
    "a sync from a run that a job has replaced": Program(
        (GROUP,),
        calls=(
            sync(0.5, Part("a", reloadable=True)),
            sync(2, Part("a", "job", reloadable=True)),
            Call("sync", members=(Part("a"),), caller="g/a", where="stopping"),
        ),
    ),
    "a reload from a holder's holder, in a restart": Program(
        (PROVIDER, Part("s1", needs=("s0",)), Part("s2", needs=("s1",))),
        calls=(Call("restart", "s1", time=1), Call("reload", caller="s2", where="stopping")),
    ),
    "a replacement while an old run waits": Program(
        (GROUP, Part("s0", reloadable=True, stop_time=3)),
        calls=(sync(0.5, Part("a", reloadable=True)), Call("reload", time=1), sync(2, Part("a"))),
    ),
    "a restart whose new run gets ready as its provider crashes": Program(
        (
            Part("s0", restart_limit=1, fault="crash", fault_time=1),
            GROUP,
            Part("s1", in_line=False),
        ),
        calls=(
            Call("sync", members=(SLOW_SUBTREE,), time=0.5, cancel_after=3),
            Call("restart", "g/a", time=0.5),
        ),
        seed=4938,
    ),
    "a finished job whose provider waits for a member before it closes": Program(
        (
            Part("s0", critical=False, start_time=0.5, fault="crash", fault_time=1),
            Part("s1", needs=("s0",), critical=False),
            GROUP,
            Part("s2", "constant", needs=("s1",), callback="quick"),
        ),
        calls=(sync(1, Part("b", needs=("s1",))),),
    ),
    "a finished job that must run again without a provider": Program(
        (
            Part("s0", restart_limit=1, fault="crash", fault_time=1),
            Part("s1", critical=False, fault="crash"),
            Part("s2", "constant", needs=("s0", "s1")),
        )
    ),
    "a restart behind a reload that waits for its caller": Program(
        (Part("s1", reloadable=True), Part("s2", reloadable=True)),
        calls=(
            Call("reload", time=4),
            Call("restart", "s2", time=4),
            Call("restart", "s1", caller="s2", where="stopping"),
        ),
    ),
    "a reload that fails as a member on trial is being removed": Program(
        (Part("s0", reloadable=True), GROUP, Part("s1", reloadable=True, start_time=1)),
        calls=(
            sync(0.5, Part("b", "subtree", needs=("s0",), reloadable=True)),
            Call("remove", "b", time=2),
            Call("reload", time=1, timeout=1),
        ),
    ),
    "a batch whose callback is cut short while its host restarts": Program(
        (Part("s0", "leader", losses=(1,), inner=(Part("x", callback="slow", main=True),)),),
        calls=(Call("restart", "s0", time=0.5),),
    ),
    "a finished main service whose value is in use at its restart": Program(
        (Part("s0", callback="quick", main=True), Part("s1", lives=("s0",), main=True)),
        calls=(Call("restart", "s0", time=2),),
    ),
}
