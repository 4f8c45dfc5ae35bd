"""A cache that is kept by boundary, and ends as a boundary's blocks do."""

import threading
import time
from collections import Counter, OrderedDict
from collections.abc import Callable, Hashable
from dataclasses import dataclass
from typing import Generic, TypeVar

from kvseal.state.salts import Holder
from kvseal.state.snapshot import NOTHING_ALLOWED, PolicySnapshot

T = TypeVar("T")
# What an entry takes beside its value, so that a flood of empty ones is bounded too.
ENTRY_BYTES = 1024


def slot_of(holder: Holder, key: Hashable) -> Hashable:
    """An entry's place. It has no bucket, because a boundary's conversations are in two at once."""
    return holder.identity, holder.salt.boundary_digest, holder.salt.generation, key


@dataclass(slots=True)
class _Entry(Generic[T]):
    value: T
    size: int
    maker: Holder
    used_at: float


class BoundaryCache(Generic[T]):
    """An entry ends after `ttl` unused, or when the salt that made it is barred. Thread-safe.

    Room is taken from the tenant that has most, so none can push another below an equal share.
    """

    def __init__(self, max_bytes: int, clock: Callable[[], float] = time.monotonic) -> None:
        self._max_bytes = max_bytes
        self._clock = clock
        self._snapshot = NOTHING_ALLOWED
        self._entries: OrderedDict[Hashable, _Entry[T]] = OrderedDict()  # the longest unused first
        self._bytes: Counter[str] = Counter()
        self._lock = threading.Lock()

    def __len__(self) -> int:
        return len(self._entries)

    def get(self, holder: Holder, key: Hashable) -> T | None:
        with self._lock:
            self._expire()
            entry = self._entries.get(slot := slot_of(holder, key))
            if entry is None or not self._may_keep(holder):
                return None
            entry.used_at = self._clock()
            self._entries.move_to_end(slot)
            return entry.value

    def put(self, holder: Holder, key: Hashable, value: T, size: int) -> None:
        size += ENTRY_BYTES
        with self._lock:
            slot = slot_of(holder, key)
            if slot in self._entries or size > self._max_bytes or not self._may_keep(holder):
                return
            self._entries[slot] = _Entry(value, size, holder, self._clock())
            self._bytes[holder.tenant] += size
            while self._bytes.total() > self._max_bytes:
                self._evict()

    def follow(self, snapshot: PolicySnapshot) -> None:
        """Apply the policy and the clock. Call it often, on an idle engine too."""
        with self._lock:
            before, self._snapshot = self._snapshot, snapshot
            if not snapshot.same_as(before):
                for slot, entry in list(self._entries.items()):
                    if not self._may_keep(entry.maker):
                        self._drop(slot)
            self._expire()

    def _may_keep(self, holder: Holder) -> bool:
        snapshot = self._snapshot
        return snapshot.policy.scrub == "Deferred" and not snapshot.bar(holder)

    def _expire(self) -> None:
        due = self._clock() - self._snapshot.policy.ttl
        while self._entries and self._entries[oldest := next(iter(self._entries))].used_at <= due:
            self._drop(oldest)

    def _evict(self) -> None:
        ((tenant, _),) = self._bytes.most_common(1)
        self._drop(next(slot for slot, one in self._entries.items() if one.maker.tenant == tenant))

    def _drop(self, slot: Hashable) -> None:
        entry = self._entries.pop(slot)
        self._bytes[tenant := entry.maker.tenant] -= entry.size
        if not self._bytes[tenant]:
            del self._bytes[tenant]
