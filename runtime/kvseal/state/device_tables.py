"""Checks block tables that are on a GPU, and keeps what the kernel is told from step to step.

A step finds the host's caches cold, and each call of NumPy or torch then takes 10 µs or more. So a
step in which rows only grow makes none but the upload and the launches.
"""

from collections.abc import Sequence

import numpy as np
from torch import Tensor

from kvseal.state.kernels.torch_checks import BlockCheck, BlockTable, Checks
from kvseal.state.owners import Numbers
from kvseal.state.rows import BatchRows


class DeviceCheck:
    def __init__(self, checks: Checks, batch: BatchRows) -> None:
        self.checks, self._batch = checks, batch
        self._in_use: Numbers | None = None
        self._addresses: list[int] = []

    def confine(self, tables: Sequence[Tensor]) -> tuple[Numbers, BlockCheck, Tensor]:
        """Returns the requests' tickets, the check, and what it has launched."""
        batch, addresses = self._batch, [*map(id, tables), *map(Tensor.data_ptr, tables)]
        if batch.in_use is not self._in_use or addresses != self._addresses or not self._follow():
            self._in_use, self._addresses = batch.in_use, addresses
            self._prepare(tables, batch.in_use)
        return self._tickets, self._check, self._check.launch()

    def _prepare(self, tables: Sequence[Tensor], used: Numbers) -> None:
        # While it holds them, no other table can come to have their addresses.
        self._tables, by_pool = tables, self._batch.by_table
        pairs = zip(tables, by_pool, strict=False)
        checked = [BlockTable(table, min(rows.width, table.size(1))) for table, rows in pairs]
        facts = [(used, one.owners[used], one.starts[used], one.stops[used]) for one in by_pool]
        self._check = self.checks.prepare_blocks(checked, np.array(facts))
        self._tickets = self._batch.tickets[used]
        self._places = dict(zip(used.tolist(), range(len(used)), strict=True))
        self._spans = [
            (rows, rows.starts.data, told[2].data, told[3].data)
            for rows, told in zip(by_pool, self._check.facts, strict=True)
        ]

    def _follow(self) -> bool:
        """Bring the facts up to date, if rows have only grown by a block."""
        places = self._places
        for rows, starts, told_starts, told_stops in self._spans:
            if rows.changed:
                return False
            for row, column, _ in rows.appended:
                told_starts[places[row]], told_stops[places[row]] = starts[row], column + 1
        return True
