"""A rank's copy of who owns each block."""

from collections.abc import Mapping

import numpy as np

from kvseal.state.plan import NOBODY, Lease, StepPlan
from kvseal.state.rows import Numbers


class Owners:
    def __init__(self, blocks: int) -> None:
        # One more, which is nobody's, stands for every id that is out of range.
        self.by_block: Numbers = np.full(blocks + 1, NOBODY, dtype=np.int64)
        self._since: Numbers = np.zeros(blocks, dtype=np.int64)
        # A step's few are quicker one by one, through a memoryview, than through NumPy.
        self._views = self.by_block.data, self._since.data

    def follow(self, plan: StepPlan) -> Mapping[int, int]:
        """Returns the blocks that changed hands, each with its new owner."""
        changes, step = plan.grants, plan.step
        if plan.scrub:
            changes = dict.fromkeys(plan.scrub, NOBODY) | changes
        by_block, since = self._views
        for block, owner in changes.items():
            by_block[block] = owner
            since[block] = step
        return changes

    def holds(self, lease: Lease, blocks: list[int]) -> bool:
        unchanged = (self.by_block[blocks] == lease.owner) & (self._since[blocks] <= lease.step)
        return bool(unchanged.all())

    def of(self, block: int) -> int:
        return int(self.by_block.take(block, mode="clip"))
