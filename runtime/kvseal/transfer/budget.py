"""`maxWriteRate`: how many blocks may be saved just now."""

import math
import time
from collections.abc import Callable

from kvseal.state.ledger import Ledger


class Budget:
    """A token bucket that holds a second's worth. The pod's rate is split into equal `shares`."""

    def __init__(
        self, ledger: Ledger, shares: int, clock: Callable[[], float] = time.monotonic
    ) -> None:
        self._ledger = ledger
        self._shares = shares
        self._clock = clock
        self._balance = math.inf
        self._counted_at = clock()

    def take(self, blocks: int, block_bytes: int) -> int:
        if (rate := self._ledger.snapshot.policy.max_write_rate) is None:
            return blocks
        now, cost = self._clock(), block_bytes * self._shares
        self._balance = min(self._balance + (now - self._counted_at) * rate, rate)
        self._counted_at = now
        # The last block may overdraw it, or one that is larger than the rate would never be saved.
        granted = min(blocks, max(math.ceil(self._balance / cost), 0))
        self._balance -= granted * cost
        return granted
