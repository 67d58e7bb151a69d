"""Services that act out a `Part`, and note what happens to them and to each item."""

from contextlib import asynccontextmanager, contextmanager
from math import inf

import trio

import trio_lifecycle as tl
from trio_lifecycle.adapters import leader

from .cases import RESOURCES
from .records import Item, Run, Scripted, Transaction

ERRORS = {"error": Scripted, "exit": SystemExit, "ctrl-c": KeyboardInterrupt}
# The default policy, but for its jitter, which would keep a case from being replayed.
RESTART = tl.Restart(backoff=tl.Backoff(jitter=0))
FUSE = 1


def build_all(stage, parts, prefix="", known=None, given=None):
    """Return their services. `known` are resources that they may name, and `given` are values."""
    known, services = dict(known or {}), {}
    for part in parts:
        actor = Actor(stage, part, prefix + part.name, given or {})
        services[part.name] = actor.service(known)
        if part.kind in RESOURCES:
            known[part.name] = services[part.name]
    return services


class Actor:
    def __init__(self, stage, part, path, given):
        self.stage, self.part, self.path, self.given = stage, part, path, given

    def service(self, known):
        part = self.part
        if part.kind == "group":
            self.stage.known_to_members = dict(known)
            return tl.group(name=part.name)
        if part.kind == "leader":
            inner = build_all(self.stage, part.inner, f"{self.path}/", known, self.given)
            return leader(tl.Service(self.lock), *inner.values(), name=part.name)
        make = tl.job if part.kind == "job" else tl.Service
        return (tl.resource if part.kind in (*RESOURCES, "subtree") else make)(
            getattr(self, part.kind),
            name=part.name,
            needs={name: known[name] for name in sorted(part.uses) if name in known},
            after=None if part.in_line else [],
            main=part.is_main,
            critical=part.critical,
            graceful=part.graceful,
            reloadable=part.reloadable,
            restart=RESTART if part.restarts else None,
        )

    def find(self, name, needs):
        return needs.get(name) or self.given.get(name) or self.stage.outside(name)

    @contextmanager
    def a_run(self, token, needs):
        stage = self.stage
        hosts = stage.runs[self.path.rpartition("/")[0]][-1:]
        in_reload = stage.reloads > 0 or any(host.in_reload for host in hosts)
        run = Run(self.path, self.part, token, trio.current_time(), in_reload=in_reload)
        stage.runs[self.path].append(run)
        target = self.find(self.part.target, needs)
        if isinstance(target, Transaction) and self.part.kind != "session":
            target.holders[self.path] = run
        try:
            yield run, target
        except trio.Cancelled:
            run.outcome = "cancelled"
            raise
        except BaseException as error:
            run.outcome, run.error = "raised", error
            raise
        else:
            run.outcome = "returned"
        finally:
            run.ended, run.cause = trio.current_time(), token and token.cause
            run.is_overdue = trio.current_effective_deadline() == -inf
            run.is_evicted = stage.is_evicted(self.path)

    def is_due(self, fault):
        if self.part.fault != fault:
            return False
        self.stage.chances[self.path] += 1
        return self.stage.chances[self.path] - 1 in self.part.fault_at

    def fail(self):
        # An exit has the status 0, which is the one that could hide a loss.
        raise ERRORS[self.part.error]()

    async def step(self, fault, seconds):
        if seconds:
            await trio.sleep(seconds)
        if self.is_due(fault):
            self.fail()

    @contextmanager
    def fuse(self):
        """Fail after a while, with or without an item in hand."""
        with trio.move_on_after(FUSE if self.is_due("timer") else inf) as scope:
            yield
        if scope.cancelled_caught:
            self.fail()

    # Those that move items

    async def produce(self, token, needs, *, stays):
        with self.a_run(token, needs) as (run, target):
            await self.step("start", self.part.start_time)
            with self.fuse():
                for _ in range(self.part.count):
                    if token and token.cancelled:
                        break
                    await self.step("item", self.part.item_time)
                    self.stage.items.append(item := Item(len(self.stage.items), run))
                    await target.put(item)
                if stays:
                    await (token.wait() if token else trio.sleep_forever())
            await self.step("stop", self.part.stop_time)

    async def plain(self, **needs):
        await self.produce(None, needs, stays=not self.part.main)

    async def graceful(self, *, stop_token, **needs):
        await self.produce(stop_token, needs, stays=not self.part.main)

    async def job(self, **needs):
        await self.produce(None, needs, stays=False)

    async def worker(self, *, stop_token, **needs):
        part, source = self.part, self.find(self.part.source, needs)
        with self.a_run(stop_token, needs) as (run, target):
            await self.step("start", part.start_time)
            end = source.receive.clone() if part.clone else source.receive
            source.drainers.append(run)
            source.was_drained_before_the_trigger |= not self.stage.app.token.cancelled
            try:
                with self.fuse():
                    async for item in stop_token.drain(end):
                        run.in_hand, item.place = item, run
                        if self.stage.app.token.cancelled:
                            source.lengths.append((trio.current_time(), source.length))
                        await self.step("item", part.item_time)
                        await target.put(item)
                        run.in_hand = None
            finally:
                waiting = (each for each in self.stage.items if each.place is source)
                run.saw_waiting = tuple(each for each in waiting if each.is_accepted)
                if part.clone == "closed":
                    source.close(end)
            await self.step("stop", part.stop_time)

    # Those that they need

    @asynccontextmanager
    async def queue(self, *, stop_token):
        with self.a_run(stop_token, {}):
            channel = self.stage.new_channel(self.path)
            try:
                yield channel
            finally:
                if self.part.closes:
                    channel.close(channel.receive)

    @asynccontextmanager
    async def transaction(self, *, stop_token):
        with self.a_run(stop_token, {}) as (run, store):
            self.stage.transactions.append(transaction := Transaction(run))
            try:
                try:
                    yield transaction
                finally:
                    transaction.leave()
                await self.step("stop", self.part.stop_time)
            except BaseException as error:
                transaction.left_with = error
                raise
            transaction.is_committed = True
            for item in transaction.items:
                await store.put(item)

    @asynccontextmanager
    async def session(self, *, stop_token, **needs):
        with self.a_run(stop_token, needs) as (_, transaction):
            yield transaction

    @asynccontextmanager
    async def subtree(self, *, stop_token, **needs):
        inner = build_all(self.stage, self.part.inner, f"{self.path}/", given=self.given | needs)
        with self.a_run(stop_token, {}):
            async with tl.lifecycle(*inner.values()) as app:
                yield app

    async def lock(self, task_status):
        self.stage.lock_lost, self.stage.leader = trio.Event(), self.path
        task_status.started()
        await self.stage.lock_lost.wait()
        self.stage.has_lost_the_lock = True
        raise ConnectionError("the lock is lost")
