"""The guard for an engine whose tables name a slot for each token. A block is a run of slots.

Each slot that a step is about to read or write is checked, on the table's own device and with no
waiting. The work follows the tokens that attention reads anyway, and is a thousandth of their size.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from kvseal.state.acks import AckSender
from kvseal.state.guard import RankGuard, Stray
from kvseal.state.owners import DeviceOwners, Numbers
from kvseal.state.pools import Pool, PoolKind

# A check takes some 16 bytes a slot, which an engine has not set aside.
MOST_SLOTS = 1 << 22
# So few take a GPU less time than it takes to ask for them apart.
FEW_SLOTS = 1 << 20


class Slots(NamedTuple):
    """What a step uses of one pool. The tensors are those that the kernels follow.

    Each array has an item for each request. In a checkpoint pool, a row is one slot long.
    """

    lengths: Numbers
    new_tokens: Numbers
    table: Tensor
    rows: Tensor
    destinations: Tensor
    """The slot of each new token."""


class SlotGuard(RankGuard):
    def __init__(self, acks: AckSender, pools: Sequence[Pool]) -> None:
        super().__init__(acks, pools)
        self._copies = {name: DeviceOwners(one, self.device) for name, one in self._owners.items()}
        self._within = [
            torch.arange(size, dtype=torch.int32, device=self.device.place)
            for size in (1 if p.kind is PoolKind.CHECKPOINT else p.block_size for p in self.specs)
        ]

    def check(self, tickets: Numbers, owners: Numbers, pools: Sequence[Slots]) -> None:
        """Point each foreign slot at the null block. The numbers are of each request."""
        for pool, (spec, used) in enumerate(zip(self.specs, pools, strict=True)):
            order = (-used.lengths).argsort(kind="stable")
            lengths = used.lengths[order]
            facts = self.device.upload([order, owners[order], lengths, owners, used.new_tokens])
            starts = None
            if spec.kind is PoolKind.WINDOW:
                computed = (lengths - used.new_tokens[order]).tolist()
                starts = self.device.upload(list(map(spec.first_needed, computed)))
            for part in _parts(lengths):
                table = used.table[:, : int(lengths[part.start])]
                requests, *wanted = facts[:3, part]
                first = None if starts is None else starts[part]
                self._check_rows(
                    pool, tickets[order[part]], table, used.rows[requests], wanted, first
                )
            self._check_destinations(pool, tickets, used, *facts[3:])
        self._checked()

    def _check_rows(
        self,
        pool: int,
        tickets: Numbers,
        table: Tensor,
        rows: Tensor,
        wanted: Sequence[Tensor],
        first_blocks: Tensor | None,
    ) -> None:
        """Look each block's first slot up. The rest must count up from it."""
        (owners, lengths), within, width = wanted, self._within[pool], table.size(1)
        size, slots = len(within), table.index_select(0, rows)
        blocks = slots[:, ::size] // size
        anothers = self._copy(pool).of(blocks) != owners[:, None]
        columns = torch.arange(width, dtype=torch.int32, device=table.device)
        foreign = slots != (blocks[:, :, None] * size + within).flatten(1)[:, :width]
        foreign |= anothers[:, :, None].expand(-1, -1, size).flatten(1)[:, :width]
        foreign &= columns < lengths.int()[:, None]
        if not self.device.queues and not foreign.view(torch.uint8).max():
            return
        # Another stream may be adding to these rows, so a sound entry is never written back.
        table.index_add_(0, rows, slots * foreign, alpha=-1)
        if first_blocks is not None:
            foreign &= columns >= first_blocks[:, None] * size
        self._note(pool, tickets, slots, foreign, lambda at: at // width)

    def _check_destinations(
        self, pool: int, tickets: Numbers, used: Slots, owners: Tensor, counts: Tensor
    ) -> None:
        slots = used.destinations.clone()
        wanted = owners.repeat_interleave(counts, output_size=len(slots))
        foreign = self._copy(pool).of(slots // len(self._within[pool])) != wanted
        used.destinations.masked_fill_(foreign, 0)
        stops = used.new_tokens.cumsum()
        self._note(pool, tickets, slots, foreign, lambda at: stops.searchsorted(at, side="right"))

    def _copy(self, pool: int) -> DeviceOwners:
        return self._copies[self.specs[pool].space.name]

    def _note(
        self,
        pool: int,
        tickets: Numbers,
        slots: Tensor,
        foreign: Tensor,
        request_at: Callable[[Any], Any],
    ) -> None:
        def strays() -> Iterable[Stray]:
            """Each request's first, for those after it may only fail to follow it."""
            at = foreign.flatten().nonzero()[:, 0]
            requests, first = np.unique(request_at(at.cpu().numpy()), return_index=True)
            blocks = slots.flatten()[at].cpu().numpy()[first] // len(self._within[pool])
            return [(int(one), 0, int(block)) for one, block in zip(requests, blocks, strict=True)]

        self._found(pool, tickets, strays)


def _parts(lengths: Numbers) -> Iterator[slice]:
    """Runs of rows, the longest first, that are taken together because that pads them by little."""
    start = 0
    while start < len(lengths):
        longest = int(lengths[start])
        alike = max(int((2 * lengths[start:] >= longest).sum()), FEW_SLOTS // longest)
        stop = start + max(min(alike, MOST_SLOTS // longest), 1)
        yield slice(start, stop)
        start = stop
