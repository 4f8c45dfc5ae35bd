"""The guard for an engine that keeps a table of block ids for each pool, with a row a request."""

import time
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from kvseal.core.errors import ConfigError
from kvseal.state import device
from kvseal.state.acks import AckSender
from kvseal.state.guard import RankGuard, Strays
from kvseal.state.plan import StepPlan
from kvseal.state.pools import NULL_BLOCK, Pool
from kvseal.state.rows import BatchRows, Rows
from kvseal.state.tables import DeviceCheck, HostCheck


class Table(NamedTuple):
    """A block table of int32, a row for each request, and how long the rank takes each to be."""

    blocks: torch.Tensor
    lengths: NDArray[np.int32]


class TableGuard(RankGuard):
    def __init__(
        self,
        acks: AckSender,
        pools: Sequence[Pool],
        tables: Sequence[Table],
        clock: Callable[[], float] = time.monotonic,
    ) -> None:
        super().__init__(acks, pools, clock)
        if len(tables) < len(pools):
            raise ConfigError("this model is refused: a worker has too few block tables to check")
        self._rows = BatchRows(len(pools), len(tables[0].blocks) if pools else 0)
        self._checks: list[DeviceCheck | HostCheck] = []
        for pool, table in enumerate(tables[: len(pools)]):
            owners, where = self._owners_in(pool), device.at(table.blocks.device)
            self._checks.append(DeviceCheck(owners, where) if where.queues else HostCheck(owners))

    def begin(self, plan: StepPlan) -> None:
        super().begin(plan)
        if self._checks:  # a model with no KV pool has no table
            self._rows.follow(plan)

    def check(self, rows: Mapping[str, int], tables: Sequence[Table]) -> None:
        """Point each foreign entry at the null block. `rows` gives each request's row."""
        for pool, facts in enumerate(self._rows.rows(rows) if self._checks else ()):
            blocks, lengths = tables[pool]
            for strays in (self._checks[pool].confine(blocks, facts), _cut_short(lengths, facts)):
                if strays:
                    self._found(pool, self._rows.tickets.copy(), strays)
        self._checked()


def _cut_short(lengths: NDArray[np.int32], rows: Rows) -> Strays | None:
    """The rows that the rank takes to end early. Its kernels may find old ids past that end."""
    if lengths.tobytes() == rows.stops.tobytes():
        return None
    short = (lengths < rows.stops).nonzero()[0].tolist()
    return [(row, int(rows.stops[row]) - 1, NULL_BLOCK) for row in short].copy if short else None
