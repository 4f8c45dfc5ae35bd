"""A sentry for an engine whose table names a slot for each token. A block is a run of slots.

Each slot that a step is about to read or write is checked, on the table's own device and with no
waiting. The work follows the tokens that attention reads anyway, and is a thousandth of their size.
"""

from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from kvseal.state.acks import Board
from kvseal.state.guard import RankGuard
from kvseal.state.rows import Numbers
from kvseal.state.scrubber import Scrubber
from kvseal.state.tables import DeviceOwners, Stray, upload

# A check takes some 16 bytes a slot, which an engine has not set aside.
MOST_SLOTS = 1 << 22
# So few take a GPU less time than it takes to ask for them apart.
FEW_SLOTS = 1 << 20


class Step(NamedTuple):
    """Each array has an item for each request. The tensors are those that the kernels follow."""

    tickets: Numbers
    owners: Numbers
    lengths: Numbers
    new_tokens: Numbers
    table: Tensor
    rows: Tensor
    destinations: Tensor
    """The slot of each new token."""


class SlotGuard(RankGuard):
    def __init__(self, rank: int, board: Board, scrubber: Scrubber, block_size: int) -> None:
        super().__init__(rank, board, scrubber, tables=[])
        self._block_size = block_size
        self._device_owners = DeviceOwners(self._owners, scrubber.device)
        self._within = torch.arange(block_size, dtype=torch.int32, device=scrubber.device)

    def check_slots(self, step: Step) -> None:
        """A slot that is not its request's own is pointed at the null block."""
        order = (-step.lengths).argsort(kind="stable")
        facts = [order, step.owners[order], step.lengths[order], step.owners, step.new_tokens]
        on_device = upload(facts, self._scrubber.device)
        for part in _parts(facts[2]):
            requests, owners, lengths = on_device[:3, part]
            rows, width = step.rows[requests], int(facts[2][part.start])
            self._check_rows(step.table, rows, width, owners, lengths, step.tickets[order[part]])
        self._check_destinations(step, *on_device[3:])
        self.check({}, [])

    def _check_rows(
        self,
        table: Tensor,
        rows: Tensor,
        width: int,
        owners: Tensor,
        lengths: Tensor,
        tickets: Numbers,
    ) -> None:
        """Only each block's first slot is looked up. The rest must count up from it."""
        size, table = self._block_size, table[:, :width]
        slots = table.index_select(0, rows)
        blocks = slots[:, ::size] // size
        anothers = self._device_owners.of(blocks) != owners[:, None]
        columns = torch.arange(width, dtype=torch.int32, device=table.device)
        foreign = slots != (blocks[:, :, None] * size + self._within).flatten(1)[:, :width]
        foreign |= anothers[:, :, None].expand(-1, -1, size).flatten(1)[:, :width]
        foreign &= columns < lengths.int()[:, None]
        if foreign.is_cpu and not foreign.view(torch.uint8).max():
            return
        # Another stream may be adding to these rows, so a sound entry is never written back.
        table.index_add_(0, rows, slots * foreign, alpha=-1)
        self._note(tickets, slots, foreign, lambda at: at // width)

    def _check_destinations(self, step: Step, owners: Tensor, counts: Tensor) -> None:
        slots = step.destinations.clone()
        wanted = owners.repeat_interleave(counts, output_size=len(slots))
        foreign = self._device_owners.of(slots // self._block_size) != wanted
        step.destinations.masked_fill_(foreign, 0)
        stops = step.new_tokens.cumsum()
        self._note(step.tickets, slots, foreign, lambda at: stops.searchsorted(at, side="right"))

    def _changed_hands(self, blocks: Mapping[int, int]) -> None:
        self._device_owners.changed_hands(blocks)

    def _note(
        self, tickets: Numbers, slots: Tensor, foreign: Tensor, request_at: Callable[[Any], Any]
    ) -> None:
        def strays() -> Iterable[Stray]:
            """Each request's first, for those after it may only fail to follow it."""
            at = foreign.flatten().nonzero()[:, 0]
            requests, first = np.unique(request_at(at.cpu().numpy()), return_index=True)
            blocks = (slots.flatten()[at].cpu().numpy()[first] // self._block_size).tolist()
            return [(one, 0, block) for one, block in zip(requests.tolist(), blocks, strict=True)]

        self._answer.strays.append((len(self._answer.strays), tickets, strays))


def _parts(lengths: Numbers) -> Iterator[slice]:
    """Rows, the longest first, are taken together while that pads them by little."""
    start = 0
    while start < len(lengths):
        longest = int(lengths[start])
        alike = max(int((2 * lengths[start:] >= longest).sum()), FEW_SLOTS // longest)
        stop = start + max(min(alike, MOST_SLOTS // longest), 1)
        yield slice(start, stop)
        start = stop
