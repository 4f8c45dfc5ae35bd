"""`maxWriteRate`: how many blocks a tenant may save just now.

The rate fills a token bucket for each tenant, in proportion to its weight, and nobody else can draw
on that. What a full bucket cannot hold goes to a spare one, which is everyone's. So a tenant can
tell how much the others write, and no more.

A new conversation may use only the top of a bucket. The rest is kept for those that have come back,
which are the likeliest to do so again.
"""

import math
import time
from collections.abc import Callable
from dataclasses import dataclass

from kvseal.state.ledger import Ledger
from kvseal.transfer.conversations import Conversations

# The tenants' buckets together hold this long a stretch of the rate, and so does the spare one.
BURST_SECONDS = 120
# The part of a bucket that a conversation must leave, by how often it has come back.
RESERVES = (0.9, 0.6, 0.3, 0.0)
# A refill visits every tenant, so it is not done for each save.
REFILL_SECONDS = 1.0


@dataclass(slots=True)
class _Bucket:
    balance: float
    size: float = 0.0
    used_at: float = 0.0

    def above(self, reserve: float) -> float:
        """What may be drawn. A debt is negative."""
        return max(self.balance - reserve * self.size, min(self.balance, 0))

    def fill(self, amount: float, size: float) -> float:
        """Returns what overflows."""
        total = self.balance + amount
        self.balance, self.size = min(total, size), size
        return total - self.balance


class Budget:
    """One writer's part of the pod's rate, which is split into equal `shares`."""

    def __init__(
        self, ledger: Ledger, shares: int, clock: Callable[[], float] = time.monotonic
    ) -> None:
        self.conversations = Conversations(ledger.snapshot, clock)
        """It says how often a conversation has come back. Add its `follow` to the supervisor's."""
        self._ledger = ledger
        self._shares = shares
        self._clock = clock
        self._tenants: dict[str, _Bucket] = {}
        self._spare = _Bucket(math.inf)
        self._filled_at = clock()
        self._rate: int | None = None

    def take(self, tenant: str, returns: int, blocks: int, block_bytes: int) -> int:
        """How many of these blocks may be saved, for a conversation with so many `returns`."""
        if (rate := self._ledger.snapshot.policy.max_write_rate) is None:
            return blocks
        now, cost = self._clock(), block_bytes * self._shares
        if now - self._filled_at >= REFILL_SECONDS or rate != self._rate:
            self._refill(now, rate)
        own = self._tenants.setdefault(tenant, _Bucket(0))
        own.used_at = now
        reserve = RESERVES[min(returns, len(RESERVES) - 1)]
        spare = self._spare.above(reserve)
        # The last block may overdraw it, or one that is larger than a bucket would never be saved.
        granted = min(blocks, max(math.ceil((spare + own.above(reserve)) / cost), 0))
        from_spare = min(granted * cost, spare)
        self._spare.balance -= from_spare
        own.balance -= granted * cost - from_spare
        return granted

    def _refill(self, now: float, rate: int) -> None:
        policy, ring = (snapshot := self._ledger.snapshot).policy, snapshot.ring
        weights = {one: policy.for_label(ring, one).weight if ring else 1 for one in self._tenants}
        earned, size, total = (
            (now - self._filled_at) * rate,
            BURST_SECONDS * rate,
            sum(weights.values()),
        )
        overflow = 0.0 if weights else earned
        for tenant, weight in weights.items():
            own = self._tenants[tenant]
            overflow += own.fill(earned * weight / total, size * weight / total)
            if now - own.used_at > policy.ttl and own.balance >= 0:
                overflow += self._tenants.pop(tenant).balance
        self._spare.fill(overflow, size)
        self._filled_at, self._rate = now, rate
