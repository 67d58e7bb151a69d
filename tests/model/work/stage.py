"""Runs a program, makes its calls, and keeps the records. It judges nothing."""

import re
from collections import Counter, defaultdict
from math import inf

import trio

import trio_lifecycle as tl

from .actors import Actor, build_all
from .cases import BODY, GROUP, paths_of
from .records import Attempt, Channel, Message, Store

LAST_CALL = 100
ITEMS_LEFT = re.compile(r"(\d+) items? (?:was|were) left")


class Stage:
    def __init__(self, case):
        self.case, self.parts = case, dict(paths_of(case.parts))
        self.store, self.items = Store(), []
        self.channels, self.transactions, self.attempts, self.messages = [], [], [], []
        self.runs, self.chances = defaultdict(list), Counter()
        self.made_outside, self.known_to_members = {"": self.store}, {}
        self.raised = self.leader = None
        self.lock_lost = trio.Event()
        self.reloads = 0
        self.asked_at, self.has_lost_the_lock = inf, False

    def new_channel(self, name):
        self.channels.append(Channel(name, self.case.capacity))
        return self.channels[-1]

    def outside(self, name):
        if name not in self.made_outside:
            self.made_outside[name] = self.new_channel(name)
        return self.made_outside[name]

    def is_evicted(self, path):
        return self.lock_lost.is_set() and path.startswith(f"{self.leader}/")

    def note_log(self, record):
        if found := ITEMS_LEFT.search(record.getMessage()):
            channels = {
                channel: (channel.left, len(channel.drainers))
                for channel in self.channels
                if any(run.path == record.service for run in channel.drainers)
            }
            self.messages.append(Message(record.service, int(found[1]), channels))

    async def main(self):
        self.services = build_all(self, [part for part in self.case.parts if part.name != BODY])
        self.app = tl.lifecycle(*self.services.values(), shutdown_timeout=self.case.timeout)
        self.outer = trio.CancelScope()
        async with trio.open_nursery() as callers:
            callers.start_soon(self.last_call)
            for call in self.case.calls:
                callers.start_soon(self.attempt, call)
            with self.outer:
                try:
                    await (self.with_a_body() if BODY in self.parts else self.app.run())
                except trio.Cancelled:
                    raise
                except BaseException as error:
                    self.raised = error
            self.ended, self.report = trio.current_time(), self.app.report
            await self.app.wait_unwound()
            callers.cancel_scope.cancel()

    async def with_a_body(self):
        part = self.parts[BODY]
        async with self.app as app:
            needs = {name: app.value(self.services[name]) for name in part.uses & {*self.services}}
            await Actor(self, part, BODY, {}).job(**needs)

    async def last_call(self):
        await trio.sleep_until(LAST_CALL)
        self.asked_at = min(self.asked_at, LAST_CALL)
        self.app.stop()

    async def attempt(self, call):
        await trio.sleep_until(call.time)
        for _ in range(call.pause):
            await trio.lowlevel.checkpoint()
        self.attempts.append(attempt := Attempt(call, trio.current_time()))
        self.reloads += call.verb in ("reload", "sync")
        try:
            # The shield lets a call that is in progress at the end give its result.
            with trio.CancelScope(shield=True):
                attempt.report = await self.make(call)
        except BaseException as error:
            attempt.error = error
        self.reloads -= call.verb in ("reload", "sync")

    async def make(self, call):
        match call.verb:
            case "stop" | "cancel":
                self.asked_at = min(self.asked_at, trio.current_time())
                return self.app.stop() if call.verb == "stop" else self.outer.cancel()
            case "lose the lock":
                return self.lock_lost.set()
            case "reload":
                return await self.app.reload()
            case "restart":
                return await self.app.restart(call.target)
        group = self.app.value(self.services[GROUP])
        if call.verb == "remove":
            return await group.remove(call.target)
        if call.verb == "add":
            return await group.add(self.a_member(call.target))
        return await group.sync(dict.fromkeys(call.target, call.version), self.a_member)

    def a_member(self, name, version=None):
        part = self.parts[f"{GROUP}/{name}"]
        return build_all(self, [part], f"{GROUP}/", self.known_to_members)[name]
