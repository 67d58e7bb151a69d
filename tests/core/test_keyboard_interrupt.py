"""Ctrl-C, with no signal handler of ours, at every step."""

import itertools
import signal

import pytest
import trio

import trio_lifecycle as tl
from trio_lifecycle.testing import explore, fake

from ..helpers import all_tasks


class Program:
    """Raises KeyboardInterrupt at one point of a service, a callback, a probe or the body."""

    def __init__(self, at):
        self.points = itertools.count()
        self.at = at
        self.struck = self.ends_a_stop = False

    def point(self):
        if next(self.points) == self.at:
            self.struck, self.ends_a_stop = True, self.app.token.cancelled
            raise KeyboardInterrupt

    async def steps(self):
        for _ in range(2):
            self.point()
            await trio.sleep(0.1)
        self.point()

    async def service(self, task_status, stop_token):
        await self.steps()
        task_status.started()
        async with trio.open_nursery() as nursery:
            nursery.start_soon(self.steps)
        await stop_token.wait()
        await self.steps()

    async def main(self):
        first, before = fake("first", stop_time=1), all_tasks()
        self.app = app = tl.lifecycle(
            first,
            tl.job(self.steps),
            tl.resource(lambda: tl.lifecycle(tl.Service(self.service)), name="subtree"),
            tl.Service(self.service, stop=self.steps, restart=tl.Restart(on=BaseException)),
            checks=[tl.Check(self.steps, name="check")],
        )
        interrupted = False
        try:
            async with app:
                await self.steps()
                await app.health()
        except KeyboardInterrupt:
            interrupted = True
        assert interrupted == self.struck
        if app.report is None:  # it came before the block
            assert app.state is tl.State.NEW
            return
        assert app.report.clean != self.ends_a_stop
        assert first.times("returned") or not first.times("ready")
        assert all_tasks() == before
        assert not any(service.restarts for service in app.report.services.values())


class RealCtrlC(Program, trio.abc.Instrument):
    """Sends SIGINT between two steps, which makes Trio raise it in the main task."""

    def point(self):
        pass

    def after_task_step(self, task):
        if next(self.points) == self.at:
            self.struck = True
            signal.raise_signal(signal.SIGINT)

    async def main(self):
        trio.lowlevel.add_instrument(self)
        try:
            await super().main()
        finally:
            trio.lowlevel.remove_instrument(self)


@pytest.mark.parametrize("kind", [Program, RealCtrlC])
@pytest.mark.parametrize("seed", range(3))
def test_an_orderly_stop_follows_wherever_it_strikes(kind, seed):
    for at in itertools.count():
        program = kind(at)
        explore(program.main, schedules=1, seed=seed)
        if not program.struck:
            break
    assert at > 25
