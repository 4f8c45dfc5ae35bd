"""The checks of a rank's tables, in torch. Each points a foreign entry at the null block.

A check's answer stays on the device, so nothing here waits. It is one number for each request:
`SOUND`, or a stray entry, which `unpack` reads.
"""

from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from kvseal.state.device import Device, Numbers
from kvseal.state.owners import DeviceOwners, Owners
from kvseal.state.pools import NULL_BLOCK

SOUND = -1
INT32 = torch.iinfo(torch.int32)
# The answer for a row that is outside its table: as if it began with the null block.
NO_SUCH_ROW = -INT32.min
# A check of slots takes some 16 bytes a slot, which an engine has not set aside.
MOST_SLOTS = 1 << 22
# So few take a GPU less time than it takes to ask for them apart.
FEW_SLOTS = 1 << 20


class BlockTable(NamedTuple):
    """A pool's table of block ids, as far as its rows are to be checked."""

    entries: Tensor
    width: int


class SlotTable(NamedTuple):
    """A pool's table of slots, each request's row in it, and the slots of the new tokens."""

    entries: Tensor
    rows: Tensor
    destinations: Tensor
    block_size: int


class BlockCheck(NamedTuple):
    """A check of some tables, which can be launched step after step."""

    facts: Numbers
    """They may be changed in between."""
    launch: Callable[[], Tensor]

    def answers(self, launched: Tensor) -> Tensor:
        pools, _, requests = self.facts.shape
        return launched.view(-1)[launched.numel() - pools * requests :].view(pools, requests)


class Checks:
    def __init__(self, by_pool: Sequence[Owners], device: Device) -> None:
        self.device, self.owners = device, DeviceOwners(by_pool, device)

    def confine_blocks(self, tables: Sequence[BlockTable], facts: Numbers) -> Tensor:
        """Answers, for each pool and request, with the last entry that it would have used.

        For each pool, `facts` has the requests' rows, owners, starts and stops.
        """
        check = self.prepare_blocks(tables, facts)
        return check.answers(check.launch())

    def prepare_blocks(self, tables: Sequence[BlockTable], facts: Numbers) -> BlockCheck:
        def launch() -> Tensor:
            changes, on_device, answers = self._upload(facts, facts[:, 0].shape)
            self.device.launch(self._confine_blocks, changes, tables, on_device, answers)
            return answers

        return BlockCheck(facts, launch)

    def confine_slots(self, tables: Sequence[SlotTable], facts: Numbers) -> Tensor:
        """Answers, for each pool, with the first stray in each row, and then in each's new tokens.

        For each pool, `facts` has the requests' owners, the starts and stops of what they use in
        their rows, and where their destinations start and stop.
        """
        changes, on_device, answers = self._upload(facts, facts[:, :2].shape)
        self.device.launch(self._confine_slots, changes, tables, facts, on_device, answers)
        return answers

    def _upload(self, facts: Numbers, answers: tuple[int, ...]) -> Iterator[Tensor]:
        return map(self.device.upload, (self.owners.take_changes(), facts, np.full(answers, SOUND)))

    def _follow(self, changes: Tensor) -> None:
        self.owners.whole.index_copy_(0, *changes.view(2, len(changes) // 2))

    @torch.inference_mode()
    def _confine_blocks(
        self, changes: Tensor, tables: Sequence[BlockTable], facts: Tensor, answers: Tensor
    ) -> None:
        self._follow(changes)
        for pool, (entries, width) in enumerate(tables):
            rows, (owners, starts, stops) = facts[pool, 0], facts[pool, 1:, :, None]
            blocks, columns = entries[rows, :width], torch.arange(width, device=entries.device)
            foreign = _owners_of(blocks, self.owners.by_pool[pool]) != owners
            entries[rows, :width] = blocks.masked_fill(foreign, NULL_BLOCK)
            strays = foreign & would_be_used(blocks, columns, starts, stops)
            answers[pool] = torch.where(strays, _pack(columns, blocks), SOUND).amax(1)

    @torch.inference_mode()
    def _confine_slots(
        self,
        changes: Tensor,
        tables: Sequence[SlotTable],
        facts: Numbers,
        on_device: Tensor,
        answers: Tensor,
    ) -> None:
        self._follow(changes)
        for pool, table in enumerate(tables):
            by_block, stops = self.owners.by_pool[pool], facts[pool, 2]
            for part in parts(stops):
                which, width = self.device.upload(part), int(stops[part[0]])
                found = _confine_rows(table, width, by_block, which, on_device[pool, :3, which])
                answers[pool, 0, which] = found
            if len(table.destinations):
                _confine_destinations(table, by_block, on_device[pool], answers[pool, 1])


def unpack(answer: int) -> tuple[int, int]:
    """A stray's column, and what was in it."""
    return answer >> 32, (answer & 0xFFFFFFFF) + INT32.min


def would_be_used(blocks: Any, columns: Any, starts: Any, stops: Any) -> Any:
    """Which entries a request would use. Null ones count too: two requests could meet there."""
    return (columns < stops) & ((blocks != NULL_BLOCK) | (columns >= starts))


def parts(lengths: Numbers) -> Iterator[Numbers]:
    """Runs of rows, the longest first, that are taken together because that pads them by little."""
    order = (-lengths).argsort(kind="stable")[: np.count_nonzero(lengths)]
    while len(order):
        longest = int(lengths[order[0]])
        alike = max(int((2 * lengths[order] >= longest).sum()), FEW_SLOTS // longest)
        part, order = np.split(order, [max(min(alike, MOST_SLOTS // longest), 1)])
        yield part


def _confine_rows(
    table: SlotTable, width: int, by_block: Tensor, which: Tensor, facts: Tensor
) -> Tensor:
    """A block's first slot must begin one of the owner's, and the rest must count up from it."""
    (owners, starts, stops), size = facts[:, :, None], table.block_size
    entries, named = table.entries[:, :width], table.rows[which]
    rows = named.clamp(0, len(entries) - 1)
    slots = entries.index_select(0, rows)
    heads, columns = slots[:, ::size], torch.arange(width, dtype=torch.int32, device=slots.device)
    anothers = (_owners_of(heads // size, by_block) != owners) | (heads % size != 0)
    foreign = slots != heads.repeat_interleave(size, 1)[:, :width] + columns % size
    foreign |= anothers.repeat_interleave(size, 1)[:, :width]
    foreign &= columns < stops * (rows == named)[:, None]
    # Another stream may be adding to these rows, so a sound entry is never written back.
    entries.scatter_reduce_(0, rows[:, None].expand_as(slots), (~foreign).to(slots.dtype), "prod")
    found, first = (foreign & (columns >= starts)).max(1)
    strays = torch.where(found, _pack(first, slots.gather(1, first[:, None])[:, 0]), SOUND)
    return strays.masked_fill_(rows != named, NO_SUCH_ROW)


def _confine_destinations(
    table: SlotTable, by_block: Tensor, facts: Tensor, answers: Tensor
) -> None:
    slots, (owners, _, _, starts, stops) = table.destinations, facts
    at = torch.arange(len(slots), device=slots.device)
    requests = torch.searchsorted(stops, at, right=True)
    foreign = _owners_of(slots // table.block_size, by_block) != owners[requests]
    none = torch.iinfo(torch.int64).max
    strays = torch.where(foreign, _pack(at - starts[requests], slots), none)
    first = torch.full_like(answers, none).scatter_reduce_(0, requests, strays, "amin")
    answers.copy_(first.masked_fill_(first == none, SOUND))
    slots.masked_fill_(foreign, 0)


def _owners_of(blocks: Tensor, by_block: Tensor) -> Tensor:
    return by_block[blocks.clamp(0, len(by_block) - 1)]


def _pack(columns: Tensor, entries: Tensor) -> Tensor:
    return (columns << 32) + (entries.long().clamp(INT32.min, INT32.max) - INT32.min)
