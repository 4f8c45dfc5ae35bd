"""Checks block tables that are on a GPU, and keeps what the kernel is told from step to step.

A step finds the host's caches cold, and each call of NumPy or torch then takes 10 µs or more. So a
step in which rows only grow changes a few words in place, and makes no call but the device's own.
"""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from kvseal.state.guard import Stray, Strays, strays_in
from kvseal.state.kernels.torch_checks import BlockTable, Checks
from kvseal.state.pools import NULL_BLOCK
from kvseal.state.rank_requests import UNKNOWN, RankRequests, width_for
from kvseal.state.tables import Table

# A request's facts begin with its row and its owner. A start and a stop for each table follow.
FIRST_SPAN = 2


class _Checked(NamedTuple):
    """One table, as the facts have it. While it is held here, no other can come by its address."""

    table: Table
    address: int
    width: int
    lengths: memoryview
    planned: bytearray
    """What the rank's `lengths` will be if they only grow by the plans."""
    stops: memoryview
    """The same, by row."""


class DeviceCheck:
    def __init__(self, checks: Checks, requests: RankRequests) -> None:
        self.checks, self._requests = checks, requests
        self._placed: dict[str, int] | None = None
        self._checked: list[_Checked] = []

    def confine(self, placed: Mapping[str, int], tables: Sequence[Table]) -> Strays:
        """`placed` gives each request's row."""
        requests, cut_short = self._requests, []
        if requests.came_or_went or placed != self._placed or not self._follow(tables):
            cut_short = self._prepare(placed, tables)
        requests.grown.clear()
        tickets, answers = self._tickets, self._launch()
        return lambda: strays_in(answers(), tickets) + cut_short

    def _follow(self, tables: Sequence[Table]) -> bool:
        """Bring the facts up to date, if no more has changed than that rows grew as planned."""
        facts, places, grown, at = self._facts, self._places, self._requests.grown, 0
        for table, address, width, lengths, planned, stops in self._checked:
            if tables[at // 2] is not table or table.blocks.data_ptr() != address:
                return False
            for request_id, span in grown.items():
                if (place := places.get(request_id)) is not None:
                    facts[place + FIRST_SPAN + at] = span[at]
                    facts[place + FIRST_SPAN + at + 1] = stops[facts[place]] = stop = span[at + 1]
                    if stop >= width:
                        return False
            if planned != lengths:
                return False
            at += 2
        return True

    def _prepare(self, placed: Mapping[str, int], tables: Sequence[Table]) -> list[Stray]:
        """Returns the rows that the rank takes to end early: it may find old ids past that end."""
        known, rows = self._requests, list(placed.values())
        numbers = [known.numbers.get(request_id, UNKNOWN) for request_id in placed]
        spans = np.array([known.spans.get(request_id, known.no_spans) for request_id in placed])
        self._tickets, owners = zip(*numbers, strict=True)
        self._checked, checked, cut_short = [], [], []
        for pool, (stops, table) in enumerate(zip(spans.T[1::2], tables, strict=False)):
            blocks, lengths = table
            width, planned = width_for(int(stops.max())), bytearray(lengths)
            views = lengths.data, planned, memoryview(planned).cast("i")
            self._checked.append(_Checked(table, blocks.data_ptr(), width, *views))
            checked.append(BlockTable(blocks, min(width, blocks.size(1))))
            for at in np.flatnonzero(lengths[rows] < stops):
                cut_short.append((self._tickets[at], pool, int(stops[at]) - 1, NULL_BLOCK))
        facts = np.column_stack([rows, owners, spans])
        facts, self._launch = self.checks.prepare_blocks(checked, facts)
        self._facts = facts.reshape(-1).data
        self._places = dict(zip(placed, range(0, facts.size, facts.shape[1]), strict=True))
        self._placed = None if cut_short else dict(placed)
        known.came_or_went.clear()
        return cut_short
