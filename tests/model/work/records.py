"""What the services pass items through, and the notes that they keep."""

from dataclasses import dataclass
from math import inf

import trio


class Scripted(Exception):
    pass


@dataclass(eq=False)
class Item:
    number: int
    maker: "Run"
    is_accepted: bool = False
    #: A `Channel`, a `Transaction`, the `Run` that has it in hand, or the `Store`.
    place: object = None

    def __repr__(self):
        return f"<item {self.number} of {self.maker.path}, in {self.place}>"


@dataclass(eq=False)
class Run:
    path: str
    part: object
    token: object
    began: float
    in_hand: Item | None = None
    saw_waiting: tuple = ()  # the items in its channel when it left its loop
    outcome: str = "running"  # or "returned", "raised", "cancelled"
    error: BaseException | None = None
    ended: float = inf
    cause: object = None  # of its token, when it ended
    is_overdue: bool = False  # its time had run out, even if it ended before it noticed
    is_evicted: bool = False  # it ended under a leader that had lost its lock
    in_reload: bool = False  # it began during a reload or a sync

    def __repr__(self):
        return f"<run of {self.path} from {self.began:g} to {self.ended:g}, {self.outcome}>"


class Store:
    def __init__(self):
        self.saved = []

    def __repr__(self):
        return "the store"

    async def put(self, item):
        item.is_accepted, item.place = True, self
        self.saved.append(item)


class Transaction:
    def __init__(self, run):
        self.run, self.items = run, []
        self.is_open, self.is_committed = True, False
        self.left_with = None
        #: Each holder's last run, and how that stood when the transaction was left.
        self.holders, self.outcomes = {}, {}

    def __repr__(self):
        return f"the transaction of {self.run}, left with {self.left_with!r}"

    async def put(self, item):
        if not self.is_open:
            raise Scripted("the transaction is over")
        item.is_accepted, item.place = True, self
        self.items.append(item)

    def leave(self):
        self.is_open = False
        self.outcomes = {run: run.outcome for run in self.holders.values()}


class Channel:
    def __init__(self, name, capacity):
        self.name = name
        self.send, self.receive = trio.open_memory_channel(inf if capacity is None else capacity)
        self.drainers = []  # runs
        self.thrown_away = 0
        #: The time and the length after each item that was taken in a shutdown.
        self.lengths = []
        self.was_drained_before_the_trigger = False

    def __repr__(self):
        return f"channel {self.name}"

    @property
    def left(self):
        return self.send.statistics().current_buffer_used + self.thrown_away

    @property
    def length(self):
        statistics = self.send.statistics()
        return statistics.current_buffer_used + statistics.tasks_waiting_send

    async def put(self, item):
        before, item.place = item.place, self  # it may be taken before `send` returns
        try:
            await self.send.send(item)
        except BaseException:
            item.place = before
            raise
        item.is_accepted = True

    def close(self, end):
        left = self.left
        end.close()
        self.thrown_away += left - self.left


@dataclass(eq=False)
class Attempt:
    call: object
    began: float
    error: BaseException | None = None
    report: object = None


@dataclass
class Message:
    """A logged message about items left, with what was in its service's channels just then."""

    path: str
    number: int
    #: For each channel, the items left, and how many runs had drained it so far.
    channels: dict
