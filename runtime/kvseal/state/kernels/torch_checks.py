"""The checks of a rank's tables, in torch. Each points a foreign entry at the null block.

A check's answer stays on the device, so nothing here waits. It is one number for each request:
`SOUND`, or a stray entry, which `unpack` reads.
"""

import functools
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

# On a GPU, the call waits for them. It is made only once.
Answers = Callable[[], Numbers]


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
    pool: int = 0
    mapping: Tensor | None = None
    """If there is one, the slots are the first pool's, and it gives this pool's for each of them.

    Only the mapping is then checked and changed, and only for slots that pass the first's check.
    """


class BlockCheck(NamedTuple):
    """A check of some tables, which can be launched step after step."""

    facts: Numbers
    """They may be changed in between."""
    launch: Callable[[], Answers]


class Checks:
    def __init__(self, by_pool: Sequence[Owners], device: Device) -> None:
        self.device, self.owners = device, DeviceOwners(by_pool, device)

    def prepare_blocks(self, tables: Sequence[BlockTable], facts: Numbers) -> BlockCheck:
        """It answers, for each table and request, with the last stray that it would have used.

        For each request, `facts` has its row, its owner, and a start and a stop in each table.
        """

        def launch() -> Answers:
            changes, on_device, answers = self._upload(facts, (len(tables), len(facts)))
            self.device.launch(self._confine_blocks, changes, tables, on_device, answers)
            return functools.partial(self.device.download, answers)

        return BlockCheck(facts, launch)

    def confine_slots(self, tables: Sequence[SlotTable], facts: Numbers) -> Answers:
        """Answers, for each table, with the first stray in each row, and then in its new tokens.

        For each table, `facts` has the requests' owners, the starts and stops of what they use in
        their rows, and where their destinations start and stop.
        """
        changes, on_device, answers = self._upload(facts, facts[:, :2].shape)
        self.device.launch(self._confine_slots, changes, tables, facts, on_device, answers)
        return functools.partial(self.device.download, answers)

    def _upload(self, facts: Numbers, answers: tuple[int, ...]) -> Iterator[Tensor]:
        return map(self.device.upload, (self.owners.take_changes(), facts, np.full(answers, SOUND)))

    def _follow(self, changes: Tensor) -> None:
        self.owners.whole.index_copy_(0, *changes.view(len(changes) // 2, 2).unbind(1))

    @torch.inference_mode()
    def _confine_blocks(
        self, changes: Tensor, tables: Sequence[BlockTable], facts: Tensor, answers: Tensor
    ) -> None:
        self._follow(changes)
        rows, owners = facts[:, 0], facts[:, 1:2]
        for pool, (entries, width) in enumerate(tables):
            starts, stops = facts[:, 2 + 2 * pool, None], facts[:, 3 + 2 * pool, None]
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
        by_pool = self.owners.by_pool
        for table, (_, starts, stops, *_), told, found in zip(
            tables, facts, on_device, answers, strict=True
        ):
            by_block = by_pool[table.pool]
            if table.mapping is not None:
                mapped = _Mapped(table.mapping, table.block_size, by_pool[0], by_block)
                mapped.confine(table, int((stops - starts).sum()), told, found)
                continue
            for part in parts(stops):
                which, width = self.device.upload(part), int(stops[part[0]])
                found[0, which] = _confine_rows(table, width, by_block, which, told[:3, which])
            if len(table.destinations):
                _confine_destinations(table, by_block, told, found[1])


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
    foreign &= (columns >= starts) & (columns < stops * (rows == named)[:, None])
    # Another stream may be adding to these rows, so a sound entry is never written back.
    entries.scatter_reduce_(0, rows[:, None].expand_as(slots), (~foreign).to(slots.dtype), "prod")
    found, first = foreign.max(1)
    strays = torch.where(found, _pack(first, slots.gather(1, first[:, None])[:, 0]), SOUND)
    return strays.masked_fill_(rows != named, NO_SUCH_ROW)


def _confine_destinations(
    table: SlotTable, by_block: Tensor, facts: Tensor, answers: Tensor
) -> None:
    slots, (owners, _, _, starts, stops) = table.destinations, facts
    requests, at = _each(stops - starts, len(slots))
    foreign = _owners_of(slots // table.block_size, by_block) != owners[requests]
    _first_of_each(requests, foreign, _pack(at, slots), answers)
    slots.masked_fill_(foreign, 0)


class _Mapped(NamedTuple):
    """A mapping, with the owners of the blocks that it maps from, and of those that it maps to."""

    mapping: Tensor
    size: int
    by_source: Tensor
    by_block: Tensor

    def confine(self, table: SlotTable, count: int, facts: Tensor, answers: Tensor) -> None:
        """`count` is how many slots the rows have from their starts to their stops."""
        owners, starts, stops, first, last = facts
        requests, at = _each(stops - starts, count)
        columns, named = at + starts[requests], table.rows[requests]
        rows, within = named.clamp(0, len(table.entries) - 1), columns % self.size
        slots, heads = (table.entries[rows, one].long() for one in (columns, columns - within))
        own = (rows == named) & ~self._strays(
            slots, heads, within, self.by_source, owners[requests]
        )
        self._look_up(slots * own, owners, requests, columns, answers[0])
        is_outside = (table.rows < 0) | (table.rows >= len(table.entries))
        answers[0].masked_fill_(is_outside & (stops > 0), NO_SUCH_ROW)
        requests, at = _each(last - first, len(slots := table.destinations))
        own = _owners_of(slots // self.size, self.by_source) == owners[requests]
        self._look_up(slots * own, owners, requests, at, answers[1])

    def _look_up(
        self, slots: Tensor, owners: Tensor, requests: Tensor, places: Tensor, answers: Tensor
    ) -> None:
        within = slots % self.size
        mapped, heads = self.mapping[slots], self.mapping[slots - within]
        foreign = (slots != 0) & self._strays(
            mapped, heads, within, self.by_block, owners[requests]
        )
        _first_of_each(requests, foreign, _pack(places, mapped), answers)
        # That clears slot 0 too, at which the first pool's check points each foreign slot.
        self.mapping.index_fill_(0, slots * foreign, 0)

    def _strays(
        self, slots: Tensor, heads: Tensor, within: Tensor, by_block: Tensor, owners: Tensor
    ) -> Tensor:
        anothers = _owners_of(heads // self.size, by_block) != owners
        return anothers | (heads % self.size != 0) | (slots != heads + within)


def _each(counts: Tensor, total: int) -> tuple[Tensor, Tensor]:
    """For all the items of the requests in turn: whose each is, and which of theirs."""
    ends, at = counts.cumsum(0), torch.arange(total, device=counts.device)
    requests = torch.searchsorted(ends, at, right=True)
    return requests, at - (ends - counts)[requests]


def _first_of_each(requests: Tensor, foreign: Tensor, packed: Tensor, answers: Tensor) -> None:
    none = torch.iinfo(torch.int64).max
    strays = torch.where(foreign, packed, none)
    first = torch.full_like(answers, none).scatter_reduce_(0, requests, strays, "amin")
    answers.copy_(first.masked_fill_(first == none, SOUND))


def _owners_of(blocks: Tensor, by_block: Tensor) -> Tensor:
    return by_block[blocks.clamp(0, len(by_block) - 1)]


def _pack(columns: Tensor, entries: Tensor) -> Tensor:
    return (columns << 32) + (entries.long().clamp(INT32.min, INT32.max) - INT32.min)
