"""The checks of a rank's tables, in Triton: one upload and two launches, whatever the pools.

The first launch brings the owners up to date. In the second, a program takes one request's row of
one table. All that they are told is in one array, addresses included, so no kernel is compiled anew
after the proof:

    a header for each table | the facts | the answers | the owners' changes
"""

import functools
import logging
import math
from array import array
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
import triton
import triton.language as tl
from torch import Tensor

from kvseal.state.device import Device, Numbers
from kvseal.state.kernels import torch_checks
from kvseal.state.kernels.torch_checks import SOUND, Answers, BlockCheck, BlockTable, SlotTable
from kvseal.state.owners import Owners
from kvseal.state.uploads import Uploads

log = logging.getLogger(__name__)

TILE, WARPS = tl.constexpr(2048), 8
NONE = tl.constexpr((1 << 63) - 1)
NO_SUCH_ROW = tl.constexpr(torch_checks.NO_SUCH_ROW)
ARGUMENTS = ["work", "requests", "pools"]


class Checks(torch_checks.Checks):
    def __init__(self, by_pool: Sequence[Owners], device: Device) -> None:
        super().__init__(by_pool, device)
        self._uploads, self._has_warned = Uploads(device), False

    def prepare_blocks(self, tables: Sequence[BlockTable], facts: Numbers) -> BlockCheck:
        if not all(self._is_plain(table.entries, torch.int32) for table in tables):
            return super().prepare_blocks(tables, facts)
        headers = [(*self._header(at, one.entries), one.width) for at, one in enumerate(tables)]
        return self._prepare(confine_blocks, headers, facts, (len(tables), len(facts)))

    def confine_slots(self, tables: Sequence[SlotTable], facts: Numbers) -> Answers:
        if not all(map(self.can_take, tables)):
            return super().confine_slots(tables, facts)
        headers = []
        for entries, rows, destinations, size, pool, mapping in tables:
            is_wide = entries.dtype is torch.int64
            source, through = (pool, 0) if mapping is None else (0, mapping.data_ptr())
            more = len(entries), size, rows.data_ptr(), destinations.data_ptr(), is_wide, through
            headers.append((*self._header(source, entries), *more, *self._owners_at(pool)))
        return self._prepare(confine_slots, headers, facts, facts[:, :2].shape).launch()

    def can_take(self, table: SlotTable) -> bool:
        width = torch.int64 if table.entries.dtype is torch.int64 else torch.int32
        others = table.rows, table.destinations, table.mapping
        return self._is_plain(table.entries, width) and all(
            one is None or self._is_plain(one, torch.int64) for one in others
        )

    def _is_plain(self, tensor: Tensor, dtype: torch.dtype) -> bool:
        """Whether a kernel may be given its bare address. Any other tensor is left to torch."""
        is_packed = tensor.stride(-1) == 1 or tensor.size(-1) == 1
        is_usual = tensor.dtype is dtype and tensor.device == self.device.place
        if (is_usual and is_packed) or not tensor.numel():
            return True
        if not self._has_warned:
            self._has_warned = True
            log.warning("uses torch for a table of an unusual type or layout, which is slower")
        return False

    def _header(self, pool: int, entries: Tensor) -> tuple[int, ...]:
        return entries.data_ptr(), entries.stride(0), *self._owners_at(pool)

    def _owners_at(self, pool: int) -> tuple[int, int]:
        by_block = self.owners.by_pool[pool]
        return by_block.data_ptr(), by_block.numel()

    def _prepare(
        self, kernel: Any, headers: list[tuple[int, ...]], facts: Numbers, answers: tuple[int, ...]
    ) -> BlockCheck:
        """`answers` is their shape, with the tables first and the requests last."""
        pools, requests, told = answers[0], answers[-1], array("q", sum(headers, ()))
        facts_at = len(told)
        told.frombytes(facts.astype(np.int64, copy=False).tobytes())
        answers_at = len(told)
        told += array("q", [SOUND]) * math.prod(answers)
        changes_at, check = len(told), functools.partial(kernel[requests, pools], num_warps=WARPS)
        assign_few, tile, device, owners = assign[(1,)], TILE.value, self.device, self.owners

        def launch() -> Answers:
            changes = owners.take_changes()
            work = self._uploads.upload(told, changes)
            if count := len(changes) // 2:
                assign_all = assign_few if count <= tile else assign[(-(-count // tile),)]
                device.launch(assign_all, owners.whole, work.on_device, changes_at, count)
            device.launch(check, work.on_device, requests, pools)
            return lambda: work.download(answers_at, changes_at).reshape(answers)

        in_place = np.frombuffer(told, np.int64, facts.size, 8 * facts_at)
        return BlockCheck(in_place.reshape(facts.shape), launch)


@triton.jit(do_not_specialize=["owners", "work", "start", "count"])
def assign(owners, work, start, count):
    at = tl.program_id(0) * TILE + tl.arange(0, TILE)
    change, inside = work + start + 2 * at, at < count
    places = tl.load(change, mask=inside, other=0)
    tl.store(owners + places, tl.load(change + 1, mask=inside), mask=inside)


@triton.jit(do_not_specialize=ARGUMENTS)
def confine_blocks(work, requests, pools):
    request, pool = tl.program_id(0), tl.program_id(1)
    header, each = work + 5 * pool, 2 + 2 * pools
    facts = work + 5 * pools + each * request
    answer = work + 5 * pools + each * requests + requests * pool + request
    row, width = _row(header, tl.load(facts), tl.int32), tl.load(header + 4).to(tl.int32)
    owner = tl.load(facts + 1)
    first, stop = tl.load(facts + 2 + 2 * pool), tl.load(facts + 3 + 2 * pool)
    last, done = tl.full((TILE,), -1, tl.int64), 0
    while done < width:
        columns = done + tl.arange(0, TILE)
        inside = columns < width
        blocks = tl.load(row + columns, mask=inside, other=0)
        foreign = inside & (_owners_of(header + 2, blocks) != owner)
        tl.store(row + columns, 0, mask=foreign & (blocks != 0))
        strays = foreign & (columns < stop) & ((blocks != 0) | (columns >= first))
        last = tl.where(strays, _pack(columns, blocks), last)
        done += TILE
    tl.store(answer, tl.max(last))


@triton.jit(do_not_specialize=ARGUMENTS)
def confine_slots(work, requests, pools):
    request, pool = tl.program_id(0), tl.program_id(1)
    header = work + 12 * pool
    facts = work + 12 * pools + 5 * requests * pool + request
    answer = work + (12 + 5 * requests) * pools + 2 * requests * pool + request
    owner, size = tl.load(facts), tl.load(header + 5).to(tl.int32)

    number = tl.load(tl.load(header + 6).to(tl.pointer_type(tl.int64)) + request)
    first, stop = tl.load(facts + requests).to(tl.int32), tl.load(facts + 2 * requests).to(tl.int32)
    if (number < 0) | (number >= tl.load(header + 4)):
        found = tl.where(stop > 0, NO_SUCH_ROW, NONE).to(tl.int64)
    elif tl.load(header + 8) != 0:
        found = _confine_row(header, owner, size, _row(header, number, tl.int64), first, stop)
    else:
        found = _confine_row(header, owner, size, _row(header, number, tl.int32), first, stop)
    tl.store(answer, found, mask=found != NONE)

    first, stop = tl.load(facts + 3 * requests), tl.load(facts + 4 * requests)
    destinations = tl.load(header + 7).to(tl.pointer_type(tl.int64)) + first
    found = _confine_destinations(header, owner, size, destinations, (stop - first).to(tl.int32))
    tl.store(answer + requests, found, mask=found != NONE)
    if tl.load(header + 9) != 0:
        tl.store(_mapping(header), 0)  # where the first pool's check has pointed each foreign slot


@triton.jit
def _confine_row(header, owner, size, row, first, stop):
    """A thread may read a block's first slot after another has nulled it. It is foreign still."""
    found, done = tl.full((TILE,), NONE, tl.int64), first
    while done < stop:
        columns = done + tl.arange(0, TILE)
        inside, within = columns < stop, columns % size
        slots = _load_slots(row + columns, inside)
        heads = _load_slots(row + columns - within, inside)
        foreign = inside & _strays(header + 2, owner, size, slots, heads, within)
        if tl.load(header + 9) == 0:
            tl.store(row + columns, 0, mask=foreign & (slots != 0))
        else:
            slots, foreign = _confine_mapping(header, owner, size, slots, inside & ~foreign)
        found = tl.minimum(found, tl.where(foreign, _pack(columns, slots), NONE))
        done += TILE
    return tl.min(found)


@triton.jit
def _confine_destinations(header, owner, size, destinations, count):
    found, done = tl.full((TILE,), NONE, tl.int64), 0
    while done < count:
        at = done + tl.arange(0, TILE)
        slots = _load_slots(destinations + at, at < count)
        foreign = (at < count) & (_owners_of(header + 2, slots // size) != owner)
        if tl.load(header + 9) == 0:
            tl.store(destinations + at, 0, mask=foreign)
        else:
            slots, foreign = _confine_mapping(header, owner, size, slots, (at < count) & ~foreign)
        found = tl.minimum(found, tl.where(foreign, _pack(at, slots), NONE))
        done += TILE
    return tl.min(found)


@triton.jit
def _confine_mapping(header, owner, size, slots, own):
    """What the request's own slots map to, and which of those are foreign."""
    places, within = _mapping(header) + slots, slots % size
    mapped, heads = _load_slots(places, own), _load_slots(places - within, own)
    foreign = own & _strays(header + 10, owner, size, mapped, heads, within)
    tl.store(places, 0, mask=foreign)
    return mapped, foreign


@triton.jit
def _strays(owners, owner, size, slots, heads, within):
    """A block's first slot must begin one of the owner's, and the rest must count up from it."""
    anothers = _owners_of(owners, heads // size) != owner
    return anothers | (heads % size != 0) | (slots != heads + within)


@triton.jit
def _mapping(header):
    return tl.load(header + 9).to(tl.pointer_type(tl.int64))


@triton.jit
def _row(header, number, TYPE: tl.constexpr):
    return tl.load(header).to(tl.pointer_type(TYPE)) + number * tl.load(header + 1)


@triton.jit
def _load_slots(places, inside):
    """As int32. One that does not fit is outside the pool still."""
    slots = tl.load(places, mask=inside, other=0)
    return tl.minimum(tl.maximum(slots, -(1 << 31)), (1 << 31) - 1).to(tl.int32)


@triton.jit
def _owners_of(owners, blocks):
    """The first and the last are nobody's, and stand for each id that is out of range."""
    by_block = tl.load(owners).to(tl.pointer_type(tl.int64))
    last = tl.load(owners + 1).to(tl.int32) - 1
    return tl.load(by_block + tl.minimum(tl.maximum(blocks, 0), last))


@triton.jit
def _pack(columns, entries):
    return (columns.to(tl.int64) << 32) + (entries.to(tl.int64) + (1 << 31))
