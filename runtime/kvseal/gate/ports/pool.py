"""Caps on open connections, in all and for each tenant, and which ones go to make room.

A connection is spare while it serves no request of a known caller. Spare ones are grouped by their
tenant, or by their address until they have shown a key. The largest group loses its oldest, so a
flood makes room at its own cost. A connection that is serving a request is never shed.
"""

import asyncio
import contextlib
import resource
import time
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Literal

from aiohttp import web

from kvseal.gate import limits, metrics
from kvseal.gate.drain import POLL_SECONDS
from kvseal.gate.ports.connection import Connection
from kvseal.gate.refusal import too_many, unavailable

# For the admin port, files, workers, and connections that are on their way out.
OTHER_DESCRIPTORS = 192


@dataclass(frozen=True)
class Group:
    kind: Literal["address", "tenant", "replicas", "admin"]
    name: str = field(default="", repr=False)


def client_capacity(max_tenant_requests: int) -> int:
    """How many connections to keep, once the limit on descriptors is raised. Each may take two."""
    _, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    with contextlib.suppress(ValueError, OSError):
        resource.setrlimit(resource.RLIMIT_NOFILE, (hard, hard))
    descriptors, _ = resource.getrlimit(resource.RLIMIT_NOFILE)
    wanted = max(limits.CONNECTIONS, 4 * max_tenant_requests)
    return min(wanted, max(descriptors - OTHER_DESCRIPTORS, descriptors // 4) // 2)


class Pool:
    def __init__(self, capacity: int) -> None:
        self.capacity = capacity
        self._groups: dict[Connection, Group] = {}
        self._spare: dict[Group, dict[Connection, None]] = {}  # the oldest first
        self._busy: Counter[Group] = Counter()
        self._busy_in_all = 0
        self._large_heads: dict[Connection, None] = {}

    def add(self, connection: Connection, address: str) -> bool:
        """Returns whether there is room for it."""
        if len(self._groups) >= self.capacity:
            if not self._spare:
                metrics.CONNECTIONS_SHED.labels("full").inc()
                return False
            _shed(max(self._spare.values(), key=len), "full")
        self._make_spare(connection, Group("address", address))
        return True

    def remove(self, connection: Connection) -> None:
        self._large_heads.pop(connection, None)
        if (group := self._groups.pop(connection, None)) in self._spare:
            self._spare[group].pop(connection, None)
            if not self._spare[group]:
                del self._spare[group]

    def head_changed(self, connection: Connection, size: int) -> None:
        if size <= limits.LARGE_HEAD_BYTES or connection.busy:
            self._large_heads.pop(connection, None)
        elif connection in self._groups:
            self._large_heads[connection] = None
            if len(self._large_heads) > limits.LARGE_HEADS:
                _shed(self._large_heads, "large_heads")

    @contextlib.contextmanager
    def serving(self, request: web.BaseRequest, group: Group) -> Iterator[None]:
        """Keep a known caller's connection for this block, or refuse a caller that has too many."""
        connection = request.protocol
        if not isinstance(connection, Connection) or connection not in self._groups:
            raise unavailable("gate_full", "this replica has too many connections")
        self._require_room(group)
        self.remove(connection)
        spare = self._spare.get(group, {})
        if self._busy[group] + len(spare) >= self.capacity // 2:
            _shed(spare, "tenant")
        self._groups[connection] = group
        connection.busy = True
        try:
            with self.counting(group):
                yield
        finally:
            connection.busy = False
            if connection in self._groups:
                self._make_spare(connection, group)

    @contextlib.contextmanager
    def counting(self, group: Group) -> Iterator[None]:
        """Count a request against the caps. One that outlives its connection needs this apart."""
        self._busy[group] += 1
        self._busy_in_all += 1
        try:
            yield
        finally:
            self._busy[group] -= 1
            self._busy_in_all -= 1
            if not self._busy[group]:
                del self._busy[group]

    async def sweep(self) -> None:
        now = time.monotonic()
        for connection in list(self._groups):
            connection.end_if_stalled(now)

    def close_idle(self) -> None:
        """Close each idle connection: a Service moves only new ones to another replica."""
        for connection in list(self._groups):
            connection.close_if_idle()

    async def flush(self) -> None:
        """Wait until the kernel has every reply, since what we still hold ends with us."""
        while any(connection.unsent for connection in self._groups):
            await asyncio.sleep(POLL_SECONDS)

    def __len__(self) -> int:
        return len(self._groups)

    def _require_room(self, group: Group) -> None:
        if self._busy[group] >= self.capacity // 2:
            raise too_many(f"{self.capacity // 2} connections")
        # The last quarter is for newcomers, which must be let in before they can show a key.
        assured = self._busy[group] < limits.ASSURED_REQUESTS
        if self._busy_in_all >= (self.capacity if assured else self.capacity * 3 // 4):
            raise unavailable("gate_full", "this replica has too many requests")

    def _make_spare(self, connection: Connection, group: Group) -> None:
        self._groups[connection] = group
        self._spare.setdefault(group, {})[connection] = None


def _shed(oldest_first: dict[Connection, None], reason: str) -> None:
    metrics.CONNECTIONS_SHED.labels(reason).inc()
    next(iter(oldest_first)).abort()
