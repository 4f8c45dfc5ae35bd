"""The guard for an engine whose tables name a slot for each token. A block is a run of slots.

Each slot that a step is about to read or write is checked, on the table's own device and with no
waiting. The work follows the tokens that attention reads anyway, and is a thousandth of their size.
"""

import functools
import time
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
from torch import Tensor

from kvseal.state.acks import AckSender
from kvseal.state.guard import RankGuard, Stray
from kvseal.state.kernels import choice
from kvseal.state.kernels.torch_checks import SlotTable
from kvseal.state.known_slots import KnownSlots
from kvseal.state.owners import Numbers
from kvseal.state.pools import Pool, PoolKind, PoolSpec


class Slots(NamedTuple):
    """What a step uses of one pool. The tensors are those that the kernels follow.

    Each array has an item for each request. In a checkpoint pool, a slot is a whole block.
    """

    lengths: Numbers
    new_tokens: Numbers
    table: Tensor
    rows: Tensor
    destinations: Tensor
    """The slot of each new token."""


class SlotGuard(RankGuard):
    def __init__(
        self, acks: AckSender, pools: Sequence[Pool], clock: Callable[[], float] = time.monotonic
    ) -> None:
        super().__init__(acks, pools, clock)
        owners = [self._owners_in(pool) for pool in range(len(pools))]
        self._sizes = [1 if p.kind is PoolKind.CHECKPOINT else p.block_size for p in self.specs]
        self._checks = choice.checks(owners, self.device)
        self._known = [] if self.device.queues else list(map(KnownSlots, owners, self._sizes))

    def check(self, tickets: Numbers, owners: Numbers, pools: Sequence[Slots]) -> None:
        """Point each foreign slot at the null block. The numbers are of each request."""
        if len(tickets):
            facts = np.array([_facts(*one, owners) for one in zip(self.specs, pools, strict=True)])
            tables = [
                SlotTable(used.table, used.rows, used.destinations, size)
                for used, size in zip(pools, self._sizes, strict=True)
            ]
            if not self._known or not all(map(KnownSlots.are_sound, self._known, tables, facts)):
                answers = self._checks.confine_slots(tables, facts)
                self._found(functools.partial(self._strays, tickets.copy(), answers, tables))
        self._checked()

    def _strays(self, tickets: Numbers, answers: Tensor, tables: list[SlotTable]) -> list[Stray]:
        """Holding `tables` until now keeps another stream from being given their memory."""
        return [
            (ticket, pool, 0, slot // tables[pool].block_size)
            for ticket, pool, _, slot in self._read(tickets, answers)
        ]


def _facts(spec: PoolSpec, used: Slots, owners: Numbers) -> list[Numbers]:
    """What `Checks.confine_slots` is told of a pool. A kernel trusts it to stay in the tensors."""
    starts, ends = np.zeros_like(owners), used.new_tokens.cumsum()
    if (len(used.rows), len(used.destinations)) != (len(owners), ends[-1]):
        raise ValueError(f"the step's rows or new slots in {spec.name} are not those of its batch")
    if spec.kind is PoolKind.WINDOW:
        computed = (used.lengths - used.new_tokens).tolist()
        starts += np.array(list(map(spec.first_needed, computed))) * spec.block_size
    stops = np.minimum(used.lengths, used.table.size(1))
    return [owners, starts, stops, ends - used.new_tokens, ends]
