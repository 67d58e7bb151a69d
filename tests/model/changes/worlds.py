"""The lifecycles of a program, as the stage keeps track of them."""

from dataclasses import replace

import trio_lifecycle as tl

from .records import NEVER, run_of


class World:
    """One lifecycle. A subtree makes a new one for each of its runs.

    A plan is never opened: it only holds the services of a leader, for each `Term` to run.
    """

    def __init__(self, stage, host, path, *, is_plan=False):
        self.stage, self.host, self.path, self.is_plan = stage, host, path, is_plan
        self.triggered = self.stopped = NEVER
        self.services, self.before_group = {}, {}
        self.group = self.lease = None

    def open(self, app):
        self.app, self.token = app, app.token
        self.stage.worlds.append(self)
        self.stage.open_worlds.append(self)

    @property
    def trigger(self):
        return self.token.cause and self.token.cause.trigger

    def path_of(self, name):
        return f"{self.path}/{name}" if self.path else name

    def value(self, service):
        try:
            return run_of(self.app.value(service))
        except (tl.Unavailable, LookupError):
            return None

    def members(self):
        members = self.group.members if self.group else {}
        return {name: self.value(service) for name, service in members.items()}


class Term(World):
    """The lifecycle that a leader has made for one holding of its lock."""

    def __init__(self, plan, host, app):
        super().__init__(plan.stage, host, plan.path)
        self.services, self.before_group = plan.services, plan.before_group
        self.lease = app.value(plan.lock)
        self.units = {}
        self.open(app)

    def unit_for(self, planned):
        if planned not in self.units:
            self.units[planned] = replace(planned, world=self, runs=[])
            self.stage.units.append(self.units[planned])
        return self.units[planned]
