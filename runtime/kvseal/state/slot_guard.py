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
from kvseal.state.guard import RankGuard, Stray, strays_in
from kvseal.state.kernels import choice
from kvseal.state.kernels.torch_checks import Answers, SlotTable
from kvseal.state.known_slots import KnownSlots
from kvseal.state.owners import Numbers
from kvseal.state.pools import Pool, PoolKind


class Window(NamedTuple):
    """How kernels reach a window pool: they look the first pool's slots up in a mapping."""

    mapping: Tensor
    starts: Numbers
    """The first column that each request's window needs."""


class Slots(NamedTuple):
    """Slots of one pool that a step uses. The tensors are those that the kernels follow.

    Each array has an item for each request. In a checkpoint pool, a slot is a whole block.
    """

    lengths: Numbers
    new_tokens: Numbers
    table: Tensor
    rows: Tensor
    destinations: Tensor
    """The slot of each new token."""
    pool: int = 0
    window: Window | None = None


class SlotGuard(RankGuard):
    def __init__(
        self, acks: AckSender, pools: Sequence[Pool], clock: Callable[[], float] = time.monotonic
    ) -> None:
        super().__init__(acks, pools, clock)
        owners = [self._owners_in(pool) for pool in range(len(pools))]
        self._sizes = [1 if p.kind is PoolKind.CHECKPOINT else p.block_size for p in self.specs]
        self._checks = choice.checks(owners, self.device)
        has_short_cut = len(pools) == 1 and not self.device.queues
        self._known = KnownSlots(owners[0], self._sizes[0]) if has_short_cut else None

    def check(self, tickets: Numbers, owners: Numbers, used: Sequence[Slots]) -> None:
        """Point each foreign slot at the null block. The numbers are of each request."""
        strays = None
        if len(tickets):
            if len({one.pool for one in used}) < len(self.specs):
                raise ValueError("the step does not say what it uses of each pool")
            facts = np.array([_facts(one, owners) for one in used])
            tables = list(map(self._table, used))
            if not (self._known and all(map(self._known.are_sound, tables, facts))):
                answers = self._checks.confine_slots(tables, facts)
                strays = functools.partial(_strays, tickets.copy(), answers, tables)
        self._checked(strays)

    def _table(self, used: Slots) -> SlotTable:
        size, mapping = self._sizes[used.pool], used.window.mapping if used.window else None
        if mapping is not None and len(mapping) < self.specs[0].space.size * size:
            raise ValueError("the window's mapping is shorter than the pool that it maps")
        return SlotTable(used.table, used.rows, used.destinations, size, used.pool, mapping)


def _strays(tickets: Numbers, answers: Answers, tables: list[SlotTable]) -> list[Stray]:
    """Holding `tables` until now keeps another stream from being given their memory."""
    return [
        (ticket, tables[at].pool, 0, slot // tables[at].block_size)
        for ticket, at, _, slot in strays_in(answers(), tickets)
    ]


def _facts(used: Slots, owners: Numbers) -> list[Numbers]:
    """What `Checks.confine_slots` is told of a table. A kernel trusts it to stay in the tensors."""
    ends, stops = used.new_tokens.cumsum(), np.minimum(used.lengths, used.table.size(1))
    if (len(used.rows), len(used.destinations)) != (len(owners), ends[-1]):
        raise ValueError("the step's rows or new slots are not those of its batch")
    starts = used.window.starts.clip(0, stops) if used.window else np.zeros_like(owners)
    return [owners, starts, stops, ends - used.new_tokens, ends]
