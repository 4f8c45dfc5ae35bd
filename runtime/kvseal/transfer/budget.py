"""`maxWriteRate`: how many blocks may be saved just now."""

import math
import time
from collections.abc import Callable


class Budget:
    """A token bucket that holds one second's worth. `rate` is in bytes a second, or None."""

    def __init__(
        self,
        rate: Callable[[], int | None],
        block_bytes: int,
        clock: Callable[[], float] = time.monotonic,
    ) -> None:
        self._rate = rate
        self._block_bytes = block_bytes
        self._clock = clock
        self._balance = math.inf
        self._counted_at = clock()

    def take(self, blocks: int) -> int:
        if (rate := self._rate()) is None:
            return blocks
        now = self._clock()
        self._balance = min(self._balance + (now - self._counted_at) * rate, rate)
        self._counted_at = now
        # The last block may overdraw it, or one that is larger than the rate would never be saved.
        granted = min(blocks, max(math.ceil(self._balance / self._block_bytes), 0))
        self._balance -= granted * self._block_bytes
        return granted
