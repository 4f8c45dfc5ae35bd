"""What each tenant has in flight, and how much it may have."""

import contextlib
from collections import Counter
from collections.abc import Callable, Iterator
from typing import TypeVar

from kvseal.core.keyring import Keyring
from kvseal.core.policy import Policy
from kvseal.gate.refusal import too_many, unavailable
from kvseal.gate.salting import Era

MAX_SEEN = 100_000
MAX_TENANT_BODY_BYTES = 256 * 2**20
MAX_BODY_BYTES = 512 * 2**20
# A tenant may hold this much even when others have filled the gate.
ASSURED_BODY_BYTES = 8 * 2**20
T = TypeVar("T")
Hold = Callable[[int], None]


class Usage:
    """Bytes in memory, for each tenant and in all."""

    def __init__(self) -> None:
        self.total = 0
        self.of: Counter[str] = Counter()

    def add(self, tenant: str, size: int) -> None:
        self.total += size
        _add(self.of, tenant, size)


class Tenants:
    def __init__(self, max_requests: int) -> None:
        self._max_requests = max_requests
        self._requests: Counter[str] = Counter()
        self._eras: Counter[Era] = Counter()
        self._bodies = Usage()
        self._seen: set[int] = set()

    @property
    def seen(self) -> int:
        """A gateway that sends one name for everybody shows here as one tenant."""
        return len(self._seen)

    def note(self, tenant: str) -> None:
        if len(self._seen) < MAX_SEEN:
            self._seen.add(hash(tenant))

    def has_seen(self, tenant: str) -> bool:
        return hash(tenant) in self._seen

    def admit(self, tenant: str) -> contextlib.AbstractContextManager[None]:
        if self._requests[tenant] >= self._max_requests:
            raise too_many(f"{self._max_requests} requests")
        return _counted(self._requests, tenant)

    @contextlib.contextmanager
    def holding_body(self, tenant: str) -> Iterator[Hold]:
        """Gives a function that counts more of a body until the block ends, or refuses it."""
        held = 0

        def hold(size: int) -> None:
            nonlocal held
            own = self._bodies.of[tenant] + size
            if own > MAX_TENANT_BODY_BYTES:
                raise too_many(f"{MAX_TENANT_BODY_BYTES >> 20} MiB of request bodies")
            if own > ASSURED_BODY_BYTES and self._bodies.total + size > MAX_BODY_BYTES:
                raise unavailable("gate_full", "this replica holds too many large requests")
            held += size
            self._bodies.add(tenant, size)

        try:
            yield hold
        finally:
            self._bodies.add(tenant, -held)

    def during(self, era: Era) -> contextlib.AbstractContextManager[None]:
        return _counted(self._eras, era)

    def stale(self, ring: Keyring, policy: Policy) -> Counter[str]:
        """Each tenant's requests that began before a purge."""
        counts: Counter[str] = Counter()
        for era, count in self._eras.items():
            if era.is_over(ring, policy):
                counts[era.tenant] += count
        return counts


@contextlib.contextmanager
def _counted(counts: Counter[T], key: T) -> Iterator[None]:
    _add(counts, key, 1)
    try:
        yield
    finally:
        _add(counts, key, -1)


def _add(counts: Counter[T], key: T, amount: int) -> None:
    counts[key] += amount
    if not counts[key]:
        del counts[key]
