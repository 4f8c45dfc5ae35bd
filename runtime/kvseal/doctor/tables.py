"""The check of each engine's kind of table, for a large batch of long sequences."""

import numpy as np
import torch

from kvseal.doctor.rank import NEXT_OWNER, OWNER, SPACE, new_acks
from kvseal.doctor.result import Figure, require, seconds
from kvseal.state.device import Device
from kvseal.state.plan import BlockChanges, Finding, StepPlan
from kvseal.state.pools import IdSpace, Pool, PoolKind, PoolSpec
from kvseal.state.slot_guard import SlotGuard, Slots
from kvseal.state.table_guard import TableGuard
from kvseal.state.tables import Table

SEQUENCES, TOKENS, BLOCK = 256, 8192, 16
TURNS = 50
# 1% of a step of 10 ms.
AIM_SECONDS = 100e-6


class _Batch:
    """Row r is request r's, and is full. The block after theirs is another boundary's."""

    guard: TableGuard | SlotGuard
    table: torch.Tensor

    def __init__(self, device: Device) -> None:
        self.blocks = np.arange(1, 1 + SEQUENCES * TOKENS // BLOCK).reshape(SEQUENCES, -1)
        self.foreign, self.acks, self._device = self.blocks.size + 1, new_acks(), device
        # So many of the sequences take a block in each step.
        self._spare = range(self.foreign + 1, self.foreign + 1 + SEQUENCES // BLOCK)
        spec = PoolSpec(SPACE, PoolKind.PREFIX, IdSpace(SPACE, self._spare.stop), BLOCK)
        self.pools, self._steps = [Pool(spec, [device.buffer(self._spare.stop, 16)])], 0
        self.rows = {str(row): row for row in range(SEQUENCES)}

    def check(self) -> None:
        raise NotImplementedError

    def examine(self, slots_a_block: int) -> Figure:
        grants = dict.fromkeys(self.blocks.ravel().tolist(), OWNER) | {self.foreign: NEXT_OWNER}
        first = StepPlan(1, {SPACE: BlockChanges(grants=grants)})
        first.joined = {name: (row, OWNER) for name, row in self.rows.items()}
        first.spans = dict.fromkeys(self.rows, (0, self.blocks.shape[1]))
        self._begin(first)
        require(not self._collect(), "a sound table was refused")
        asked, answered = seconds(self._begin, self._collect, turns=TURNS)
        self.table[-1, -slots_a_block] = self.foreign * slots_a_block
        self._begin()
        found = [(one.ticket, one.block, one.owner) for one in self._collect()]
        require(found == [(SEQUENCES - 1, self.foreign, NEXT_OWNER)], "a foreign block was missed")
        require(not self.table[-1, -slots_a_block], "a foreign block was left in the table")
        text = f"{asked * 1e6:,.0f} µs of the model's thread"
        if not self._device.queues:
            return Figure(text)
        text += f" (aim {AIM_SECONDS * 1e6:.0f}), and confirmed {answered * 1e6:,.0f} µs later"
        return Figure(text, asked <= AIM_SECONDS)

    def _begin(self, plan: StepPlan | None = None) -> None:
        self._steps += 1
        changes = BlockChanges(grants=dict.fromkeys(self._spare, OWNER))
        self.guard.begin(plan or StepPlan(self._steps, {SPACE: changes}))
        self.check()

    def _collect(self) -> list[Finding]:
        return self.acks.collect(self._steps)


class _OfBlocks(_Batch):
    def __init__(self, device: Device) -> None:
        super().__init__(device)
        self.table = device.upload(self.blocks).int()
        self._tables = [Table(self.table, np.full(SEQUENCES, self.table.size(1), dtype=np.int32))]
        self.guard = self._guard = TableGuard(self.acks.sender(0), self.pools, self._tables)

    def check(self) -> None:
        self._guard.check(self.rows, self._tables)


class _OfSlots(_Batch):
    def __init__(self, device: Device) -> None:
        super().__init__(device)
        slots = np.add.outer(self.blocks * BLOCK, np.arange(BLOCK)).reshape(SEQUENCES, -1)
        self.table, self._tickets = device.upload(slots).int(), np.arange(SEQUENCES)
        ones = np.ones_like(self._tickets)
        rows, last = device.upload(self._tickets), device.upload(slots[:, -1])
        self._owners = ones * OWNER
        self._used = [Slots(ones * TOKENS, ones, self.table, rows, last)]
        self.guard = self._guard = SlotGuard(self.acks.sender(0), self.pools)

    def check(self) -> None:
        self._guard.check(self._tickets, self._owners, self._used)


def of_blocks(device: Device) -> Figure:
    return _OfBlocks(device).examine(slots_a_block=1)


def of_slots(device: Device) -> Figure:
    return _OfSlots(device).examine(slots_a_block=BLOCK)
