"""One rank's guard, before each of SGLang's steps."""

import contextlib
from collections.abc import Iterator
from typing import Any

import numpy as np

from kvseal.engines.contract import Numbers, SlotGuard, StepPlan
from kvseal.engines.launch import fatal
from kvseal.engines.sglang.tracker import PoolTracker


class Steps:
    """Runs the guard on the model's stream.

    That is after the step before, which may still write a page that has since been freed, and
    ahead of every kernel and load that follows.
    """

    def __init__(self, scheduler: Any, tracker: PoolTracker, guard: SlotGuard) -> None:
        self._scheduler, self._tracker, self.guard = scheduler, tracker, guard
        self._supervisor = tracker.supervisor
        self._requests: list[Any] = []
        self._numbers: Numbers = np.empty((2, 0), dtype=np.int64)
        guard.zero_all()

    def check(self, batch: Any) -> None:
        used = self._tracker.prepare(batch)
        if batch.forward_mode.is_extend() or batch.reqs != self._requests:
            tickets = [request.kvseal.ticket for request in batch.reqs]
            rows = [[one.number for one in tickets], [one.owner.number for one in tickets]]
            self._requests, self._numbers = batch.reqs[:], np.array(rows, dtype=np.int64)
        plan = self._supervisor.plan_step(one.kvseal.ticket for one in batch.reqs)
        with self._begun(plan):
            self.guard.check(self._numbers[0], self._numbers[1], used)

    def confirm(self) -> None:
        with fatal.recording():
            self._supervisor.confirm_step()

    def scrub(self) -> None:
        with fatal.recording():
            self._supervisor.scrub(self._carry_out)

    def on_idle(self) -> None:
        if self._tracker.unsettled:
            self._tracker.settle()
            self._requests, self._numbers = [], self._numbers[:, :0]
        if self._supervisor.violated and self._scheduler.is_fully_idle():
            self._tracker.free_orphans()
        self.scrub()

    def _carry_out(self, plan: StepPlan) -> None:
        with self._begun(plan):
            self.guard.skip()

    @contextlib.contextmanager
    def _begun(self, plan: StepPlan) -> Iterator[None]:
        scheduler = self._scheduler
        scheduler.forward_stream.wait_stream(scheduler.schedule_stream)
        with scheduler.device_module.stream(scheduler.forward_stream):
            self.guard.begin(plan)
            yield
