"""The guard for an engine that keeps a table of block ids for each pool, with a row a request."""

import time
from collections.abc import Callable, Mapping, Sequence

from kvseal.core.errors import ConfigError
from kvseal.state import device
from kvseal.state.acks import AckSender
from kvseal.state.device_tables import DeviceCheck
from kvseal.state.guard import RankGuard
from kvseal.state.kernels import choice
from kvseal.state.plan import StepPlan
from kvseal.state.pools import Pool
from kvseal.state.rank_requests import RankRequests
from kvseal.state.tables import HostTables, Table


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
        self._requests = requests = RankRequests(len(pools))
        owners = [self._owners_in(pool) for pool in range(len(pools))]
        self._check: DeviceCheck | HostTables | None = None  # a model with no KV pool has no table
        # vLLM's older runner keeps its tables on the host, even beside a GPU.
        if pools and device.at(tables[0].blocks.device).queues:
            self._check = DeviceCheck(choice.checks(owners, self.device), requests)
        elif pools:
            self._check = HostTables(owners, requests, len(tables[0].blocks))

    def begin(self, plan: StepPlan) -> None:
        RankGuard.begin(self, plan)
        if self._check:
            self._requests.follow(plan)

    def check(self, rows: Mapping[str, int], tables: Sequence[Table]) -> None:
        """Point each foreign entry at the null block. `rows` gives each request's row."""
        self._checked(self._check.confine(rows, tables) if self._check and rows else None)
