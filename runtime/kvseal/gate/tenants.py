"""What each tenant has in flight, and how much it may have."""

import contextlib
from collections import Counter
from collections.abc import Callable, Iterator
from typing import TypeVar

from kvseal.core.keyring import Keyring
from kvseal.core.policy import Policy
from kvseal.gate import limits
from kvseal.gate.refusal import too_many, unavailable
from kvseal.gate.salting import Generation

MAX_SEEN = 100_000
T = TypeVar("T")
# Counts so many more bytes of a body against its tenant, or raises a Refusal.
Reserve = Callable[[int], None]


class ByteCounts:
    """Bytes in memory, for each tenant and in all."""

    def __init__(self) -> None:
        self.total = 0
        self.of: Counter[str] = Counter()

    def add(self, tenant: str, size: int) -> None:
        self.total += size
        _add(self.of, tenant, size)


class Tenants:
    def __init__(self) -> None:
        self._requests: Counter[str] = Counter()
        self._arriving: Counter[str] = Counter()
        self._generations: Counter[Generation] = Counter()
        self._bodies = ByteCounts()
        self._seen: set[int] = set()

    @property
    def seen(self) -> int:
        """How many tenants have called. A gateway that gives everybody one name shows as 1."""
        return len(self._seen)

    def note(self, tenant: str) -> None:
        if len(self._seen) < MAX_SEEN:
            self._seen.add(hash(tenant))

    def has_seen(self, tenant: str) -> bool:
        return hash(tenant) in self._seen

    def admit(self, tenant: str, most: int) -> contextlib.AbstractContextManager[None]:
        """Count a request for this block, unless the tenant already has `most`."""
        return _capped(self._requests, tenant, most)

    def arriving(self, tenant: str, most: int) -> contextlib.AbstractContextManager[None]:
        """Likewise, and apart, for a request that has no replica yet."""
        return _capped(self._arriving, tenant, most)

    @contextlib.contextmanager
    def holding_body(self, tenant: str) -> Iterator[Reserve]:
        """Gives a function that counts more of a body until the block ends, or refuses it."""
        held = 0

        def reserve(size: int) -> None:
            nonlocal held
            own = self._bodies.of[tenant] + size
            if own > limits.TENANT_BODIES_BYTES:
                raise too_many(f"{limits.TENANT_BODIES_BYTES >> 20} MiB of request bodies")
            if (
                own > limits.ASSURED_BODIES_BYTES
                and self._bodies.total + size > limits.ALL_BODIES_BYTES
            ):
                raise unavailable("gate_full", "this replica holds too many large requests")
            held += size
            self._bodies.add(tenant, size)

        try:
            yield reserve
        finally:
            self._bodies.add(tenant, -held)

    def during(self, generation: Generation) -> contextlib.AbstractContextManager[None]:
        return counted(self._generations, generation)

    def stale(self, ring: Keyring, policy: Policy) -> Counter[str]:
        """Each tenant's requests that began before a purge."""
        counts: Counter[str] = Counter()
        for generation, count in self._generations.items():
            if generation.is_over(ring, policy):
                counts[generation.tenant] += count
        return counts


@contextlib.contextmanager
def counted(counts: Counter[T], key: T) -> Iterator[None]:
    """Count the key for this block. One that is back at 0 is removed."""
    _add(counts, key, 1)
    try:
        yield
    finally:
        _add(counts, key, -1)


def _capped(
    counts: Counter[str], tenant: str, most: int
) -> contextlib.AbstractContextManager[None]:
    if counts[tenant] >= most:
        raise too_many(f"{most} requests" if most > 1 else "1 request")
    return counted(counts, tenant)


def _add(counts: Counter[T], key: T, amount: int) -> None:
    counts[key] += amount
    if not counts[key]:
        del counts[key]
