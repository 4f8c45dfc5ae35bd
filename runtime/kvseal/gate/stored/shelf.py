"""This replica's stored responses, and how long and how many are kept."""

import time
from collections import OrderedDict
from collections.abc import Callable, Collection
from dataclasses import dataclass

from kvseal.core.errors import ConfigError
from kvseal.core.pod import Pod
from kvseal.gate import metrics
from kvseal.gate.salting import Era
from kvseal.gate.tenants import Usage

MAX_RECORD_BYTES = 16 * 2**20
MAX_TENANT_BYTES = 64 * 2**20
MAX_BYTES = 256 * 2**20
RECORD_OVERHEAD = 1024  # what Python spends on one beside its bytes


@dataclass(frozen=True, repr=False)
class Record:
    generation: int
    opening: str
    conversation: bytes
    """Every item so far, the response's own last, as the inside of a JSON list."""
    response: bytes

    @property
    def size(self) -> int:
        return len(self.conversation) + len(self.response) + RECORD_OVERHEAD


@dataclass
class _Entry:
    record: Record
    owner: str
    era: Era
    made: float
    used: float


class Shelf:
    def __init__(self, pod: Pod, clock: Callable[[], float] = time.monotonic) -> None:
        self._pod, self._clock = pod, clock
        self._usage = Usage()
        # The oldest first.
        self._entries: OrderedDict[str, _Entry] = OrderedDict()
        # Each tenant's ids, the longest unused first.
        self._ids: dict[str, OrderedDict[str, None]] = {}
        metrics.STORED_BYTES.set_function(lambda: self._usage.total)

    def put(self, id_: str, record: Record, owner: str, era: Era) -> None:
        if record.size > MAX_RECORD_BYTES or id_ in self._entries or not era.may_keep(self._pod):
            return
        self._entries[id_] = _Entry(record, owner, era, made=self._clock(), used=self._clock())
        self._ids.setdefault(era.tenant, OrderedDict())[id_] = None
        self._usage.add(era.tenant, record.size)
        while self._usage.of[era.tenant] > MAX_TENANT_BYTES:
            self.remove(next(iter(self._ids[era.tenant])))
        while self._usage.total > MAX_BYTES:
            [(largest, _)] = self._usage.of.most_common(1)
            self.remove(next(iter(self._ids[largest])))

    def get(self, id_: str, owner: str) -> Record | None:
        entry = self._entries.get(id_)
        if not entry or entry.owner != owner:
            return None
        if self._is_due(entry):
            self.remove(id_)
            return None
        entry.used = self._clock()
        self._ids[entry.era.tenant].move_to_end(id_)
        return entry.record

    def remove(self, id_: str) -> None:
        entry = self._entries.pop(id_)
        tenant = entry.era.tenant
        del self._ids[tenant][id_]
        if not self._ids[tenant]:
            del self._ids[tenant]
        self._usage.add(tenant, -entry.record.size)

    async def sweep(self) -> None:
        """What is due stands at the head of an order, so the rest need not be looked at."""
        orders: list[Collection[str]] = [self._entries, *self._ids.values()]
        for order in orders:
            while order and self._is_due(self._entries[first := next(iter(order))]):
                self.remove(first)

    def _is_due(self, entry: _Entry) -> bool:
        try:
            policy, now = self._pod.policy(), self._clock()
        except ConfigError:
            return True
        expired = now > min(entry.used + policy.ttl, entry.made + 2 * policy.epoch)
        return expired or not entry.era.may_keep(self._pod)
