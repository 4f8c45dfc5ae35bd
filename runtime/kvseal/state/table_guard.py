"""The guard for an engine that keeps a table of block ids for each pool, with a row a request."""

import functools
import time
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from kvseal.core.errors import ConfigError
from kvseal.state import device
from kvseal.state.acks import AckSender
from kvseal.state.device_tables import DeviceCheck
from kvseal.state.guard import RankGuard, Stray
from kvseal.state.kernels import choice
from kvseal.state.kernels.torch_checks import BlockCheck
from kvseal.state.owners import Numbers
from kvseal.state.plan import StepPlan
from kvseal.state.pools import NULL_BLOCK, Pool
from kvseal.state.rows import BatchRows, Rows
from kvseal.state.tables import At, HostCheck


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
        owners = [self._owners_in(pool) for pool in range(len(pools))]
        # vLLM's older runner keeps its tables on the host, even beside a GPU.
        is_queued = bool(pools) and device.at(tables[0].blocks.device).queues
        self._on_device = (
            DeviceCheck(choice.checks(owners, self.device), self._rows) if is_queued else None
        )
        self._on_host = [] if is_queued else list(map(HostCheck, owners))

    def begin(self, plan: StepPlan) -> None:
        super().begin(plan)
        if self.specs:  # a model with no KV pool has no table
            self._rows.follow(plan)

    def check(self, rows: Mapping[str, int], tables: Sequence[Table]) -> None:
        """Point each foreign entry at the null block. `rows` gives each request's row."""
        by_pool = self._rows.rows(rows) if self.specs else []
        if self._on_device and rows:
            launched = self._on_device.confine([table.blocks for table in tables])
            self._found(functools.partial(self._strays, *launched))
        for pool, one in enumerate(by_pool):
            blocks, lengths = tables[pool]
            strays = self._on_host[pool].confine(blocks, one) if self._on_host else []
            if strays := strays + _cut_short(lengths, one):
                tickets = self._rows.tickets.tolist()
                self._found([(tickets[row], pool, at, block) for row, at, block in strays].copy)
        self._checked()

    def _strays(self, tickets: Numbers, check: BlockCheck, launched: torch.Tensor) -> list[Stray]:
        return self._read(tickets, check.answers(launched))


def _cut_short(lengths: NDArray[np.int32], rows: Rows) -> list[At]:
    """The rows that the rank takes to end early. Its kernels may find old ids past that end."""
    if lengths.tobytes() == rows.stops.tobytes():
        return []
    short = (lengths < rows.stops).nonzero()[0].tolist()
    return [(row, int(rows.stops[row]) - 1, NULL_BLOCK) for row in short]
