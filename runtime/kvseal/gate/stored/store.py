"""This replica's stored responses, and how long and how many are kept."""

import time
from collections import OrderedDict
from collections.abc import Callable, Collection
from dataclasses import dataclass

from kvseal.core.errors import ConfigError
from kvseal.core.pod import Pod
from kvseal.gate import limits, metrics
from kvseal.gate.salting import Generation
from kvseal.gate.tenants import ByteCounts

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
    generation: Generation
    made: float
    used: float


class ResponseStore:
    def __init__(self, pod: Pod, clock: Callable[[], float] = time.monotonic) -> None:
        self._pod, self._clock = pod, clock
        self._bytes = ByteCounts()
        # The oldest first.
        self._entries: OrderedDict[str, _Entry] = OrderedDict()
        # Each tenant's ids, the longest unused first.
        self._ids: dict[str, OrderedDict[str, None]] = {}
        metrics.STORED_BYTES.set_function(lambda: self._bytes.total)

    def put(self, id_: str, record: Record, owner: str, generation: Generation) -> None:
        if (
            record.size > limits.CONVERSATION_BYTES
            or id_ in self._entries
            or not generation.may_keep(self._pod)
        ):
            return
        self._entries[id_] = _Entry(
            record, owner, generation, made=self._clock(), used=self._clock()
        )
        self._ids.setdefault(generation.tenant, OrderedDict())[id_] = None
        self._bytes.add(generation.tenant, record.size)
        while self._bytes.of[generation.tenant] > limits.TENANT_STORED_BYTES:
            self.remove(next(iter(self._ids[generation.tenant])))
        while self._bytes.total > limits.ALL_STORED_BYTES:
            [(largest, _)] = self._bytes.of.most_common(1)
            self.remove(next(iter(self._ids[largest])))

    def get(self, id_: str, owner: str) -> Record | None:
        entry = self._entries.get(id_)
        if not entry or entry.owner != owner:
            return None
        if self._is_due(entry):
            self.remove(id_)
            return None
        entry.used = self._clock()
        self._ids[entry.generation.tenant].move_to_end(id_)
        return entry.record

    def remove(self, id_: str) -> None:
        entry = self._entries.pop(id_)
        tenant = entry.generation.tenant
        del self._ids[tenant][id_]
        if not self._ids[tenant]:
            del self._ids[tenant]
        self._bytes.add(tenant, -entry.record.size)

    async def sweep(self) -> None:
        """Remove what is due. That is first in one of the orders, so the rest is not looked at."""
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
        return expired or not entry.generation.may_keep(self._pod)
