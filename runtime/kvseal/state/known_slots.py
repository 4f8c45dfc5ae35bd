"""A CPU's short cut through the check of a slot table: it remembers what has passed.

A step adds a slot or so to each row. The rest of the row is only compared with what passed before,
which is a tenth of the work of looking it up. Whatever is in doubt goes to the full check.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field

import numpy as np

from kvseal.state.kernels.torch_checks import SlotTable
from kvseal.state.owners import Numbers, Owners


@dataclass(slots=True)
class _Row:
    owner: int
    passed: bytearray = field(default_factory=bytearray)
    """Its first slots, as they were when they passed. Their blocks are the owner's still."""


class KnownSlots:
    def __init__(self, owners: Owners, block_size: int) -> None:
        self._by_block, self._size = owners.by_block, block_size
        self._type: np.dtype[np.integer] = np.dtype(np.int32)
        self._rows: dict[int, _Row] = {}
        self._uses = np.zeros_like(owners.by_block)  # how often each block is in those rows
        self._changed_hands: set[int] = set()
        owners.listeners.append(self._note_changes)

    def are_sound(self, table: SlotTable, facts: Numbers) -> bool:
        """Whether `Checks.confine_slots` would surely change nothing, and find nothing."""
        entries, rows = table.entries.numpy(), table.rows.numpy()
        self._type, size = entries.dtype, entries.itemsize
        if not entries.flags.c_contiguous or rows.min() < 0 or rows.max() >= len(entries):
            return False
        owners, _, stops, first, last = facts
        written = self._by_block.take(table.destinations.numpy() // self._size, mode="clip")
        if (written != owners.repeat(last - first)).any():
            return False
        numbers = rows.tolist()
        if len(set(numbers)) < len(numbers):
            return False
        if self._changed_hands:
            self._forget_what_changed_hands(set(numbers))
        flat, origins = entries.ravel(), rows * entries.shape[1]
        memory, places = flat.data.cast("B"), (origins * size).tolist()
        known = self._compare(numbers, owners.tolist(), memory, places) // size
        stops = np.maximum(stops, known)
        if not self._pass(flat, origins, np.array([owners, known, stops])):
            return False
        ends = ((origins + stops) * size).tolist()
        for number, at, end in zip(numbers, places, ends, strict=True):
            passed = self._rows[number].passed
            passed += memory[at + len(passed) : end]
        return True

    def _note_changes(self, blocks: Mapping[int, int]) -> None:
        self._changed_hands.update(filter(self._uses.data.__getitem__, blocks))

    def _forget_what_changed_hands(self, in_batch: set[int]) -> None:
        """Such a block is nearly always in the row of a request that has ended, so look there."""
        blocks, self._changed_hands = list(self._changed_hands - {0}), set()
        is_gone = np.zeros(len(self._uses), dtype=bool)
        is_gone[blocks] = True
        for number in sorted(self._rows, key=in_batch.__contains__):
            if not self._uses[blocks].any():
                return
            if is_gone[self._blocks_in(number)].any():
                self._forget(number)

    def _compare(
        self, numbers: list[int], owners: list[int], memory: memoryview, places: list[int]
    ) -> Numbers:
        """How many of each row's bytes need no look-up. A bytearray compares with memcmp."""
        known = []
        for number, owner, at in zip(numbers, owners, places, strict=True):
            row = self._rows.get(number)
            if not (row and row.owner == owner and row.passed == memory[at : at + len(row.passed)]):
                if row:
                    self._forget(number)
                row = self._rows[number] = _Row(owner)
            known.append(len(row.passed))
        return np.array(known)

    def _pass(self, flat: np.ndarray, origins: Numbers, facts: Numbers) -> bool:
        """Look the rest of each row up, from where it is known to where it stops."""
        counts = facts[2] - facts[1]
        owners, _, stops = facts.repeat(counts, axis=1)
        columns = np.arange(len(stops)) + stops - counts.cumsum().repeat(counts)
        at, within = origins.repeat(counts) + columns, columns % self._size
        slots = flat[at]
        blocks = flat[at - within] // self._size
        is_own = self._by_block.take(blocks, mode="clip") == owners
        is_own &= slots == blocks * self._size + within
        if not is_own.all():
            return False
        np.add.at(self._uses, blocks[within == 0], 1)
        return True

    def _blocks_in(self, number: int) -> Numbers:
        heads = np.frombuffer(self._rows[number].passed, self._type)[:: self._size]
        return heads.astype(np.int64) // self._size

    def _forget(self, number: int) -> None:
        np.subtract.at(self._uses, self._blocks_in(number), 1)
        del self._rows[number]
