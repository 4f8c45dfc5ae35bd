"""Shows that a kernel does, on this device, just what its form in torch does.

Zeroing and copying are tried on the pool itself, whose shape the kernels are compiled for, and the
blocks are then put back. Each proof waits for the device, so it is only for a start.
"""

import contextlib
from collections.abc import Callable, Iterator, Sequence

import numpy as np
import torch
from torch import Tensor

from kvseal.core.errors import KvsealError
from kvseal.state.device import Device, Numbers
from kvseal.state.kernels.torch_blocks import Copier, Zeroer
from kvseal.state.kernels.torch_checks import BlockTable, Checks, SlotTable
from kvseal.state.owners import Owners
from kvseal.state.plan import BlockChanges

MakeChecks = Callable[[Sequence[Owners], Device], Checks]
BLOCKS, REQUESTS, OWNERS = 64, 4, 3
# Longer than a kernel takes at once.
COLUMNS = 2300


class Disproved(KvsealError):
    """A kernel's result differs from torch's."""


def prove_zeroer(zeroer: Zeroer) -> None:
    with _Trial(zeroer.views, zeroer.device).filled() as trial:
        zeroer.zero(trial.chosen)
        trial.expect_chosen(0, "zeroing")
        trial.expect_flags(zeroer, "the audit")
        for place in (0, -1):
            trial.wanted[-1].zero_()[place] = 0x80
            trial.write(trial.wanted)
            trial.expect_flags(zeroer, "the audit of one bit")


def prove_copier(copier: Copier) -> None:
    device = copier.device
    with _Trial(copier.views, device).filled() as trial:
        rows = device.buffer(len(trial.chosen), copier.block_bytes).zero_()
        try:
            copier.gather(trial.chosen, rows)
            device.synchronize()
            _require(torch.equal(rows, trial.wanted[trial.places]), "copying out")
            copier.scatter(trial.chosen, rows.bitwise_not_())
            trial.expect_chosen(rows, "copying in")
        finally:
            rows.zero_()


def prove_checks(make: MakeChecks, device: Device, seed: int = 0, columns: int = COLUMNS) -> None:
    """On random tables, in which some rows are sound and others are wrong in every way."""
    for name, run in {"block tables": _on_blocks, "slot tables": _on_slots}.items():
        results = []
        for form in (Checks, make):
            chance, by_pool = np.random.default_rng(seed), [Owners(BLOCKS), Owners(BLOCKS)]
            checks = form(by_pool, device)
            for owners in by_pool:
                grants = chance.permutation(BLOCKS - 1) % (OWNERS + 1)
                owners.follow(BlockChanges(grants=dict(enumerate(grants.tolist(), start=1))), 1)
            results.append(run(checks, _Tables(by_pool, device, chance, columns)))
        device.synchronize()
        _require(all(map(np.array_equal, *results)), f"the check of {name}")


def _require(holds: bool, what: str) -> None:
    if not holds:
        raise Disproved(f"{what} gave another result than in torch")


class _Trial:
    """The pool's first block and its last two, of which the first and the last are worked on."""

    def __init__(self, views: Sequence[Tensor], device: Device) -> None:
        self._torch, self._device, last = Copier(views, device), device, len(views[0]) - 1
        self._blocks = sorted({0, max(last - 1, 0), last})
        self.chosen = sorted({0, last}, reverse=True)
        self.places = list(map(self._blocks.index, self.chosen))

    @contextlib.contextmanager
    def filled(self) -> Iterator["_Trial"]:
        before = self._read()
        try:
            # A generator of its own, which leaves the engine's seed as it was.
            chance = torch.Generator(before.device)
            self.wanted = torch.empty_like(before).random_(1, 255, generator=chance)
            self.write(self.wanted)
            yield self
        finally:
            self.write(before)
            before.zero_()

    def write(self, rows: Tensor) -> None:
        self._torch.scatter(self._blocks, rows)
        self._device.synchronize()

    def expect_chosen(self, rows: Tensor | int, what: str) -> None:
        self.wanted[self.places] = rows
        _require(torch.equal(self._read(), self.wanted), what)

    def expect_flags(self, zeroer: Zeroer, what: str) -> None:
        flags = self._device.download(zeroer.holds_data(self._blocks))
        _require(flags.tolist() == self.wanted.any(1).tolist(), what)

    def _read(self) -> Tensor:
        rows = self._device.buffer(len(self._blocks), self._torch.block_bytes)
        self._torch.gather(self._blocks, rows)
        self._device.synchronize()
        return rows


class _Tables:
    """Makes the tables of a batch."""

    def __init__(
        self, by_pool: list[Owners], device: Device, chance: np.random.Generator, columns: int
    ) -> None:
        self._by_pool, self.device, self._chance, self.columns = by_pool, device, chance, columns
        self.rows = chance.permutation(REQUESTS + 1)[:REQUESTS]
        self.owners = chance.integers(1, OWNERS + 1, REQUESTS)

    def spans(self) -> np.ndarray:
        """A start and a stop for each request. The last one fills its row."""
        stops = np.append(self._chance.integers(0, self.columns, REQUESTS - 1), self.columns)
        return np.stack([self._chance.integers(0, stops // 2 + 1), stops])

    def entries(self, pool: int, size: int) -> np.ndarray:
        """Each request but the first has some that are wrong."""
        chance, by_block = self._chance, self._by_pool[pool].by_block
        table = chance.integers(1, BLOCKS * size, (REQUESTS + 1, self.columns + 3))
        for nth, (row, owner) in enumerate(zip(self.rows, self.owners, strict=True)):
            blocks = chance.choice(np.flatnonzero(by_block == owner), table.shape[1])
            table[row] = np.add.outer(blocks * size, np.arange(size)).ravel()[: table.shape[1]]
            wrong = [0, -1, -(1 << 31), (1 << 31) - 1, *chance.integers(0, BLOCKS * size + 9, 12)]
            places = chance.integers(0, table.shape[1], 2 * nth**3)
            table[row, places] = chance.choice(wrong, len(places))
        return table

    def mapping(self, size: int) -> np.ndarray:
        """From the first pool's slots to the second's of the same owner. Some are wrong."""
        chance, (first, second) = self._chance, (one.by_block[:-1] for one in self._by_pool)
        blocks = np.array([chance.choice(np.flatnonzero(second == owner)) for owner in first])
        slots: np.ndarray = np.add.outer(blocks * size, np.arange(size)).ravel()
        wrong = [0, -1, 1 << 32, *chance.integers(0, BLOCKS * size + 9, 9)]
        slots[[0, *chance.integers(0, len(slots), 8)]] = chance.choice(wrong, 9)
        return slots


def _on_blocks(checks: Checks, made: _Tables) -> list[Numbers]:
    entries = [made.device.upload(made.entries(pool, 1)).int() for pool in (0, 1)]
    facts = np.column_stack([made.rows, made.owners, *made.spans(), *made.spans()])
    check = checks.prepare_blocks([BlockTable(one, made.columns) for one in entries], facts)
    first = check.launch()()
    check.facts[:, 3::2] //= 2  # as between two steps
    return [first, check.launch()(), *map(made.device.download, entries)]


def _on_slots(checks: Checks, made: _Tables) -> list[Numbers]:
    tables, facts, upload = [], [], made.device.upload
    for pool, (size, dtype) in enumerate([(6, torch.int32), (1, torch.int64)]):
        counts, written = made.spans()[1], made.entries(pool, size)[made.rows]
        slots = np.concatenate([row[:count] for row, count in zip(written, counts, strict=True)])
        slots[-1] += 1 << 32
        entries = upload(made.entries(pool, size)).to(dtype)
        rows = made.rows.copy()
        rows[len(rows) // 2] = (-1, REQUESTS + 1)[pool]
        tables.append(SlotTable(entries, upload(rows), upload(slots), size, pool))
        facts.append([made.owners, *made.spans(), counts.cumsum() - counts, counts.cumsum()])
    tables.append(tables[0]._replace(pool=1, mapping=(mapping := upload(made.mapping(6)))))
    answers = checks.confine_slots(tables, np.array([*facts, facts[0]]))()
    # Rows share slots, so one may find the null that another has just put in the mapping.
    columns, changed = answers[2] >> 32, (tensor for table in tables for tensor in table[:3])
    return [answers[:2], columns, *map(made.device.download, (mapping, *changed))]
