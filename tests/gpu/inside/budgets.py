"""What a decode step may ask of the device, with each kind of guard."""

import math
from unittest import mock

import numpy as np
import pytest
import torch

from kvseal.state.kernels import triton_checks
from kvseal.state.plan import BlockChanges, StepPlan
from kvseal.state.pools import Pool
from kvseal.state.slot_guard import SlotGuard, Slots, Window
from kvseal.state.table_guard import TableGuard
from kvseal.state.tables import Table
from tests.gpu.simulated import SimulatedGpu
from tests.state import rig

OWNER, BLOCKS, SIZE = 1, 32, 4


class Rank:
    """Its requests have the last rows of each table, as in vLLM, and grow by a block each step."""

    def __init__(self, guard, *, layers=1, pools=1, rows=4, batch=2):
        self.acks, self.clock, self.batch, self.steps = rig.file_acks(), rig.Clock(), batch, 0
        tensors = [torch.ones(BLOCKS, 8) for _ in range(layers)]
        every = [Pool(rig.spec(BLOCKS, SIZE), tensors)] * pools
        self.table, self.lengths = torch.zeros(rows, 64, dtype=torch.int32), np.zeros(rows, "int32")
        self.tables = [Table(self.table, self.lengths)] * pools
        more = [self.tables] if guard is TableGuard else []
        self.guard = guard(self.acks.sender(0), every, *more, self.clock)
        self.rows = {str(n): rows - 1 - n for n in range(batch)}
        self.step()

    def step(self, owner=OWNER):
        """Each new block is zeroed first."""
        column, self.steps, rows = self.steps, self.steps + 1, list(self.rows.values())
        blocks = np.arange(self.batch) + 1 + column * self.batch
        changes = BlockChanges(blocks.tolist(), grants=dict.fromkeys(blocks.tolist(), owner))
        plan = StepPlan(self.steps, {"kv": changes})
        plan.joined = {} if column else {name: (10 + int(name), OWNER) for name in self.rows}
        plan.spans = dict.fromkeys(self.rows, (0, self.steps) * len(self.tables))
        self.guard.begin(plan)
        if isinstance(self.guard, TableGuard):
            self.table.numpy()[rows, column], self.lengths[rows] = blocks, self.steps
            return self.guard.check(self.rows, self.tables)
        slots, ones = np.add.outer(blocks * SIZE, np.arange(SIZE)), np.ones_like(blocks)
        self.table.numpy()[rows, column * SIZE : self.steps * SIZE] = slots
        tensors = self.table, torch.tensor(rows), torch.tensor(blocks * SIZE)
        used = Slots(ones * (column * SIZE + 1), ones, *tensors)
        every = [used._replace(pool=pool) for pool in range(len(self.tables))]
        if len(every) > 1:  # the last is a window pool, whose slots are mapped from the first's
            every[-1] = every[-1]._replace(window=Window(torch.arange(BLOCKS * SIZE), ones))
        return self.guard.check(blocks, ones * OWNER, every)


def spent(gpu, guard, audit=False, **shape):
    """The counts of one step, on a stream that gets nowhere until the host has done."""
    rank = Rank(guard, **shape)
    assert rank.acks.collect(1) == []
    rank.clock.now += audit
    pause = gpu.pause(gpu.model)
    with gpu.watched() as counts:
        rank.step()
    pause.open()
    assert rank.acks.collect(2) == []
    return dict(counts)


class Spy:
    def __init__(self, kernel):
        self._kernel = kernel

    def __getitem__(self, grid):
        self.programs = math.prod(grid)
        return self._kernel[grid]


@pytest.fixture
def gpu():
    with (made := SimulatedGpu(triton=True)).installed():
        yield made


@pytest.mark.parametrize("guard", [TableGuard, SlotGuard])
class TestADecodeStep:
    def test_it_takes_two_launches_to_check_and_one_to_zero_and_no_wait(self, gpu, guard):
        for shape in ({}, {"layers": 12, "pools": 3}):
            counts = spent(gpu, guard, **shape)
            assert counts == {"launches": 3, "copies": 2, "bytes": counts["bytes"]}

    def test_the_audit_takes_one_more(self, gpu, guard):
        counts = spent(gpu, guard, audit=True, layers=12)
        assert (counts["launches"], counts.get("waits")) == (4, None)

    def test_steps_that_queue_up_each_find_their_own_new_blocks(self, gpu, guard):
        rank, pause = Rank(guard, batch=1), gpu.pause(gpu.model)
        rank.step()
        rank.step(owner=OWNER + 1)
        pause.open()
        assert [len(rank.acks.collect(step)) for step in (1, 2, 3)] == [0, 0, 1]

    def test_work_and_memory_follow_the_batch_and_not_the_table(self, gpu, guard):
        def work(**shape):
            name = "confine_blocks" if guard is TableGuard else "confine_slots"
            with mock.patch.object(triton_checks, name, spy := Spy(getattr(triton_checks, name))):
                return spent(gpu, guard, **shape)["bytes"], spy.programs

        few, many = work(batch=2), work(batch=8, rows=1024)
        assert work(batch=2, rows=1024) == few
        assert (few[1], many[1]) == (2, 8)
        assert many[0] <= 4 * few[0] <= 4 * 300


def test_a_table_that_is_given_other_memory_is_checked_there(gpu):
    rank = Rank(TableGuard, batch=1)
    before = rank.table.detach()  # whose memory then stays as it is
    rank.table.set_(before.clone())
    rank.step()
    assert rank.acks.collect(2) == []
