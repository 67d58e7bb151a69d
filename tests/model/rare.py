"""Cases that reach every transition between them, whatever the generator comes to draw.

Each is headed by the phases and cues that it is here for. To add one, shrink a random case for
as long as `counting` still sees the transition.
"""

from .cases import Case, Script
from .changes.cases import Call, Part, Program

RARE = [
    # STALE_STARTING/DONE_FOR_GOOD, STALE_STARTING/ENDED, DOWN/CALL_OFF, and commoner ones
    Case(
        (
            Script("s0", fault="crash_once", fault_time=1, restart_limit=1),
            Script(
                "s1",
                kind="main_job",
                needs=(0,),
                start_time=2,
                critical=False,
                fault="crash_once",
                restart_limit=1,
            ),
            Script("s2", needs=(0,), stop_time=3),
        )
    ),
    # DOOMED/ENDED, RUNNING/LAST_TURN, STALE_STARTING/GIVE_UP, STOPPING/ENDED
    Case(
        (
            Script("s0", fault="crash_once", fault_time=1, restart_limit=1),
            Script(
                "s1",
                needs=(0,),
                start_time=2,
                critical=False,
                fault="crash_once",
                start_timeout=1,
                restart_limit=1,
            ),
            Script("s2", needs=(0,), stop_time=3),
        )
    ),
    # STALE_STARTING/LAST_TURN
    Case(
        (
            Script("s0", fault="crash_once", fault_time=1, restart_limit=1),
            Script(
                "s1", needs=(0,), start_time=5, critical=False, fault="crash_once", restart_limit=1
            ),
            Script("s2", needs=(0,), stop_time=3),
        ),
        body="leave",
        body_time=2,
    ),
    # RECYCLING/DONE_FOR_GOOD, STALE_STARTING/TURN
    Case(
        (
            Script("s0", fault="crash_once", fault_time=1, restart_limit=1),
            Script(
                "s1",
                kind="main_job",
                needs=(0,),
                start_time=2,
                token=False,
                graceful=False,
                fault="swallow",
            ),
        )
    ),
    # ABANDONED/ENDED, RECYCLING/OUT_OF_TIME, STALE_RUNNING/GIVE_UP
    Case(
        (
            Script("s0", fault="return", fault_time=0.5, restart_limit=3),
            Script("s1", needs=(0,), fault="crash", fault_time=4),
            Script("s2", needs=(1,), hang_time=50, graceful=False),
        )
    ),
    # STARTING/ENDED
    Case((Script("s0", start_time=2, fault="return"),), triggers=((8, "signal"),)),
    # RUNNING/GIVE_UP, STALE_STARTING/READY
    Case(
        (
            Script("s0", start_time=0.5),
            Script("s1", fault="crash", fault_time=2, restart_limit=3, check="hangs"),
            Script("s2", needs=(1,), start_time=2, critical=False),
            Script("s3", needs=(1,)),
        ),
        seed=57125,
    ),
    # FAILED/TURN, FINISHED/GIVE_UP, DOWN/TURN, and commoner ones
    Case(
        (Script("s0", kind="job", critical=False, restart_limit=3, callback="raises", check="bad"),)
    ),
    # STALE_RUNNING/DONE_FOR_GOOD
    Case(
        (
            Script("s0", fault="crash_once", fault_time=1, restart_limit=1),
            Script("s1", kind="main", needs=(0,)),
            Script("s2", needs=(0,)),
        ),
        drain_delay=4,
        body="leave",
        body_time=1,
    ),
    # DOWN/GIVE_UP
    Case(
        (
            Script("s0", critical=False, fault="crash_once", fault_time=2),
            Script("s1", start_time=0.5),
            Script("s2", needs=(0,), fault="crash", restart_limit=3),
        )
    ),
    # STARTING/LAST_TURN, STOPPING/DONE
    Case(
        (Script("s0", start_time=2), Script("s1", kind="main_job", start_time=1, fault="swallow")),
        triggers=((15, "signal"),),
        seed=5568,
    ),
    # STALE_RUNNING/LAST_TURN
    Case(
        (Script("s0", restart_limit=3, check="bad"), Script("s1", needs=(0,), callback="hangs")),
        body="raise",
        body_time=8,
    ),
    # DOWN/LAST_TURN
    Case(
        (
            Script("s0", kind="job", restart_limit=3, callback="quick", check="hangs"),
            Script("s1", needs=(0,)),
            Script("s2", check="good"),
        ),
        triggers=((25, "signal"),),
    ),
    # FAILING/ENDED, RECYCLING/GIVE_UP
    Case(
        (
            Script("s0", fault="in_cleanup", restart_limit=3, check="bad"),
            Script("s1", needs=(0,), callback="hangs"),
        ),
        body="raise",
        body_time=8,
    ),
    # RETURNED/LAST_TURN, RUNNING/DONE_FOR_GOOD, RUNNING/ENDED, STOPPING/OUT_OF_TIME
    Case(
        (
            Script("s0", kind="main_job"),
            Script("s1", kind="subtree", callback="hangs", inner=(Script("s0", kind="main"),)),
            Script("s2", kind="subtree", inner=(Script("s0", callback="hangs"),)),
        )
    ),
    # DOOMED/LAST_TURN
    Case((Script("s0", kind="subtree", inner=(Script("s0", restart_limit=1, check="bad"),)),)),
    # FAILING/OUT_OF_TIME, STOPPING/GIVE_UP
    Case((Script("s0", fault="in_cleanup", callback="hangs"),)),
    # PENDING/GIVE_UP, STARTING/GIVE_UP
    Case((Script("s0", start_time=0.5, critical=False, fault="return"), Script("s1", needs=(0,)))),
    # DOOMED/TURN
    Case((Script("s0", critical=False, fault="return"), Script("s1", needs=(0,), critical=False))),
    # FINISHED/LAST_TURN, FINISHING/OUT_OF_TIME
    Case((Script("s0", kind="subtree", inner=(Script("s0", kind="main", callback="hangs"),)),)),
    # FINISHING/GIVE_UP
    Case((Script("s0", kind="subtree", inner=(Script("s0", kind="main", callback="raises"),)),)),
    # FAILED/LAST_TURN
    Case(
        (Script("s0", kind="subtree", inner=(Script("s0", fault="interrupt", callback="quick"),)),)
    ),
    # PENDING/CALL_OFF
    Case((Script("s0"),), triggers=((5, "signal"),)),
    # STOPPING/DONE_FOR_GOOD
    Case(
        (
            Script("s0", kind="main_job", start_time=2, token=False, callback="quick"),
            Script("s1", after=(), fault="crash"),
        )
    ),
    # FAILED/REVIVE
    Program((Part("s0", critical=False, fault="start"),), calls=(Call("restart", "s0", time=1),)),
    # STOPPING/RECALL
    Program((Part("s0", restart_limit=1, during_shutdown=True, fault="stop"),)),
]
