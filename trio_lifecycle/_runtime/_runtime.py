"""What the running parts of one lifecycle share."""

import contextvars
from collections import deque
from collections.abc import Awaitable, Callable, Iterator, Sequence
from typing import Any, Protocol
from weakref import WeakSet

import trio
from trio.lowlevel import Task

from .._base._stacks import ancestry
from .._observe._record import Record
from ._alarms import Alarms
from ._backlog import Backlog, Backlogs
from ._memory import Memory


class Owner(Protocol):
    """A service or a check, on whose behalf tasks run."""

    @property
    def name(self) -> str: ...
    @property
    def runtime(self) -> "Runtime": ...
    @property
    def tasks(self) -> Sequence[Task]: ...


#: The runtime of the innermost lifecycle. Services' tasks and threads inherit it.
CURRENT: "contextvars.ContextVar[Runtime | None]" = contextvars.ContextVar(
    "trio_lifecycle", default=None
)


def current_owners() -> Iterator[Owner]:
    """Yield those whom the current task is part of, innermost first: one for each lifecycle."""
    runtime = CURRENT.get()
    if runtime is None:
        return
    # A task that a service put in someone else's nursery has its variables, but is not part of it.
    tasks = ancestry(trio.lowlevel.current_task())
    owner = next((runtime.owners[task] for task in tasks if task in runtime.owners), None)
    while owner is not None:
        yield owner
        owner = owner.runtime.host


class Mover(Protocol):
    def advance(self) -> None:
        """Look at the present state, and do whatever is due. This may be called at any time."""


class Runtime:
    """A clock, alarms, somewhere to spawn, the record, and the agenda.

    All bookkeeping is synchronous, and is done by whichever task has news. That task changes the
    state, puts those who are affected on the agenda, and calls `settle`. So there is no lock.
    """

    now: Callable[[], float]
    nursery: trio.Nursery

    def __init__(self, controller: object, record: Record, on_settled: Callable[[], None]) -> None:
        #: Only for `current_controller` to hand out.
        self.controller = controller
        self.record = record
        self.alarms = Alarms()
        # A queue takes the place of recursion over the graph, whose chains can be long.
        self.agenda: deque[Mover] = deque()
        self._on_settled = on_settled
        #: On whose behalf each of our own tasks runs.
        self.owners: dict[Task, Owner] = {}
        #: The checks whose probes are running.
        self.probing: dict[Owner, None] = {}
        #: Called with a check's name if its probe raises SystemExit or KeyboardInterrupt.
        self.on_exit_request: Callable[[str, BaseException], None] = lambda name, error: None
        #: A reloadable service has been part of this lifecycle, or of one inside it.
        self.has_reloadable = False
        self.reload_listeners: list[Callable[[bool, BaseException | None], None]] = []
        #: For adapters, to pass things from one run to another.
        self.shared: dict[Any, Any] = {}
        #: What its services remember. A subtree has that of its host.
        self.memory = Memory()
        #: The channels that its services drain, and those of its subtrees.
        self.backlogs: WeakSet[Backlog] = WeakSet()
        #: Those of the outermost lifecycle keep all the channels of the tree.
        self.all_backlogs = Backlogs(record.cut_short)
        #: The service inside which this lifecycle runs.
        self.host: Owner | None = None
        #: Set once no task is left, abandoned work and that of subtrees included.
        self.unwound = trio.Event()
        self.on_unwound: Callable[[], None] = lambda: None
        self._loose_ends = 1  # our own tasks, and one more for each subtree

    def enter(self) -> None:
        """Take up the caller's clock and context variables."""
        self.now = self.record.now = trio.lowlevel.current_clock().current_time
        self._context = contextvars.copy_context()
        self._context.run(CURRENT.set, self)

    def spawn(self, fn: Callable[..., Awaitable[None]], *args: object, name: str) -> None:
        # Whichever task is running spawns the next, and must not pass on its own variables.
        self._context.run(self.nursery.start_soon, fn, *args, name=name)

    def settle(self, *affected: Mover) -> None:
        """Do all that has become due."""
        agenda = self.agenda
        agenda += affected
        while agenda:
            agenda.popleft().advance()
        self._on_settled()

    def lineage(self) -> Iterator["Runtime"]:
        """Yield this runtime, and those of the lifecycles around it."""
        each: Runtime | None = self
        while each is not None:
            yield each
            each = None if each.host is None else each.host.runtime

    def note_reloadable(self) -> None:
        for each in self.lineage():
            each.has_reloadable = True

    def add_loose_end(self) -> None:
        self._loose_ends += 1

    def tie_loose_end(self) -> None:
        self._loose_ends -= 1
        if not self._loose_ends:
            self.unwound.set()
            self.on_unwound()
