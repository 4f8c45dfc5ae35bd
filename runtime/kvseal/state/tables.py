"""Checks a block table on the host, which a rank's kernels are about to follow, by its owners.

Each entry that is not its row's own is pointed at the null block before a kernel can read it. Most
are litter that an earlier request left. A stray is one that the row's request would have used.
"""

import itertools
import operator
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from kvseal.state.guard import Stray, Strays
from kvseal.state.kernels.torch_checks import would_be_used
from kvseal.state.owners import Owners
from kvseal.state.pools import NULL_BLOCK
from kvseal.state.rank_requests import RankRequests
from kvseal.state.rows import BatchRows, Entry, Rows

# A row with no more blocks is quicker to go through than NumPy is to start, with cold caches.
SHORT = 64
# A stray's row, column and block.
At = tuple[int, int, int]


class Table(NamedTuple):
    """A block table of int32, a row for each request, and how long the rank takes each to be."""

    blocks: torch.Tensor
    lengths: NDArray[np.int32]


class HostTables:
    def __init__(self, by_pool: Sequence[Owners], requests: RankRequests, rows: int) -> None:
        self._checks = list(map(HostCheck, by_pool))
        self._batch = BatchRows(requests, len(by_pool), rows)

    def confine(self, placed: Mapping[str, int], tables: Sequence[Table]) -> Strays | None:
        """`placed` gives each request's row."""
        strays: list[Stray] = []
        for pool, rows in enumerate(self._batch.rows(placed)):
            blocks, lengths = tables[pool]
            found = self._checks[pool].confine(blocks, rows) + _cut_short(lengths, rows)
            for row, at, block in found:
                strays.append((int(self._batch.tickets[row]), pool, at, block))
        return strays.copy if strays else None


def _cut_short(lengths: NDArray[np.int32], rows: Rows) -> list[At]:
    """The rows that the rank takes to end early. Its kernels may find old ids past that end."""
    if lengths.tobytes() == rows.stops.tobytes():
        return []
    short = (lengths < rows.stops).nonzero()[0].tolist()
    return [(row, int(rows.stops[row]) - 1, NULL_BLOCK) for row in short]


class HostCheck:
    """One comparison of the whole table with what last passed, and a look-up of rows that differ.

    In most steps the only change is a block on the end of a few rows, which needs no look-up of
    the rest. That costs a tenth of looking every entry up.
    """

    def __init__(self, owners: Owners) -> None:
        self._by_block = owners.by_block
        self._uses = np.zeros_like(owners.by_block)  # how often each real block is in `_passed`
        self._views = self._by_block.data, self._uses.data
        self._changed_hands: list[int] = []
        self._compared: tuple[list[bytearray], list[memoryview]] = [], []  # the rows in use
        self._layout: tuple[int, int] | None = None
        owners.listeners.append(self._note_changes)

    def _note_changes(self, blocks: Mapping[int, int]) -> None:
        self._changed_hands += filter(self._views[1].__getitem__, blocks)

    def confine(self, table: torch.Tensor, rows: Rows) -> list[At]:
        doubt: set[int] = set()
        if (layout := (table.data_ptr(), rows.width)) != self._layout:
            self._layout = layout
            self._start_over(table.numpy()[:, : rows.width])
            doubt.update(range(rows.height))
        appended = rows.appended
        if rows.changed:
            appended = appended + self._begin_again(rows, doubt)
        self._pass_appended(appended, doubt)
        if len(self._compared[0]) != rows.height:
            self._compared = self._passed[: rows.height], self._present[: rows.height]
        # Lists compare item by item, and a bytearray compares with memcmp. NumPy is slower.
        if doubt or operator.ne(*self._compared):
            doubt.update(itertools.compress(itertools.count(), map(operator.ne, *self._compared)))
        strays = self._look_up(sorted(doubt), rows) if doubt else []
        if self._changed_hands and (holders := self._holding_what_changed_hands(appended, doubt)):
            strays += self._look_up(holders, rows)
        return strays

    def _start_over(self, entries: Any) -> None:
        self._entries = entries
        self._present = [row.data for row in entries]
        self._passed = [bytearray(row.nbytes) for row in entries]
        self._passed_entries = [memoryview(row).cast("i") for row in self._passed]
        self._compared = self._passed, self._present
        self._uses.fill(0)

    def _begin_again(self, rows: Rows, doubt: set[int]) -> list[Entry]:
        """Of the rows that changed, a short one counts as emptied, and then filled by appending."""
        uses, entries = self._views[1], []
        for row in rows.changed:
            passed, owner, stop = self._passed[row], int(rows.owners[row]), int(rows.stops[row])
            if row >= rows.height or stop > SHORT or len(passed.rstrip(b"\0")) > 4 * SHORT:
                doubt.add(row)
                continue
            for block in self._passed_entries[row][:SHORT]:
                uses[block] -= 1
            passed[:] = bytes(len(passed))
            entries += [(row, column, owner) for column in range(stop)]
        return entries

    def _pass_appended(self, appended: list[Entry], doubt: set[int]) -> None:
        """A row whose new block is not plainly its own is put in doubt."""
        (by_block, uses), present, passed = self._views, self._present, self._passed_entries
        blocks, columns = len(by_block), len(present[0])
        for row, column, owner in appended:
            block = present[row][column] if column < columns else NULL_BLOCK
            if 0 < block < blocks and by_block[block] == owner and not passed[row][column]:
                passed[row][column] = block
                uses[block] += 1
            else:
                doubt.add(row)

    def _look_up(self, which: list[int], rows: Rows) -> list[At]:
        blocks = self._entries[which]
        owners, starts, stops = (one[which, None] for one in (rows.owners, rows.starts, rows.stops))
        foreign = self._by_block.take(blocks, mode="clip") != owners
        at = (foreign & would_be_used(blocks, np.arange(blocks.shape[1]), starts, stops)).nonzero()
        strays = [(which[n], int(column), int(blocks[n, column])) for n, column in np.transpose(at)]
        blocks[foreign] = NULL_BLOCK
        self._entries[which] = blocks
        np.subtract.at(self._uses, self._passed_in(which), 1)
        np.add.at(self._uses, blocks.ravel(), 1)
        for row in which:
            self._passed_entries[row][:] = self._present[row]
        return strays

    def _holding_what_changed_hands(self, appended: list[Entry], looked_up: set[int]) -> list[int]:
        """Entries that passed in this very step are sound, and seldom are there others to seek."""
        uses = self._views[1]
        blocks = [block for block in self._changed_hands if block and uses[block]]
        self._changed_hands.clear()
        if blocks:
            sound = Counter(
                self._present[row][at] for row, at, _ in appended if row not in looked_up
            )
            if looked_up:
                sound.update(self._passed_in(looked_up).tolist())
            blocks = [block for block in blocks if uses[block] > sound[block]]
        if not blocks:
            return []
        found = np.isin(self._passed_in(range(len(self._passed))), blocks).nonzero()[0]
        return sorted(set((found // self._entries.shape[1]).tolist()) - looked_up)

    def _passed_in(self, which: Iterable[int]) -> Any:
        return np.frombuffer(b"".join(self._passed[row] for row in which), dtype=np.int32)
