"""The other replicas: found by DNS, and believed only while they answer as ready and as ours."""

import asyncio
import contextlib
import logging
import math
import socket
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from kvseal.core.errors import ConfigError
from kvseal.gate import metrics
from kvseal.gate.replicas import name_of
from kvseal.gate.routing.channels import FAULTS, Address, Channels, Reply
from kvseal.gate.routing.offer import FLEET, HEARTBEAT, LOAD

# Each round asks so many of those that it has heard from least lately, so that a fleet's
# heartbeats grow with its size and not with the square.
HEARTBEATS_A_ROUND = 16
NEWCOMERS_A_ROUND = 64
NO_SUCH_NAME = (socket.EAI_NONAME, socket.EAI_NODATA)

log = logging.getLogger(__name__)


@dataclass(eq=False)
class Sibling:
    address: Address
    ready: bool = False
    heard_at: float = 0
    ours: int = 0
    """The requests that this gate has there, or is offering."""
    others: int = 0
    """Those of everyone else, as of `heard_at`."""

    @property
    def load(self) -> int:
        return self.ours + self.others

    def hear(self, reply: Reply, *, uncounted: int = 0) -> None:
        """Take note of a reply. Only a ready replica of our own fleet tells its load."""
        told = reply.headers.get(LOAD, "")
        self.ready, self.heard_at = told.isdecimal(), time.monotonic()
        if self.ready:
            self.others = max(int(told) + uncounted - self.ours, 0)

    def lose(self) -> None:
        self.ready, self.heard_at = False, time.monotonic()

    @contextlib.contextmanager
    def counting(self) -> Iterator[None]:
        self.ours += 1
        try:
            yield
        finally:
            self.ours -= 1


class Siblings:
    def __init__(
        self, names: Sequence[Address], own: Address | None, fleet: str, channels: Channels
    ) -> None:
        self._found: dict[Address, set[Address]] = {name: set() for name in names}
        self._own, self._channels = own, channels
        self._heartbeat = f"GET {HEARTBEAT} HTTP/1.1\r\nHost: gate\r\n{FLEET}: {fleet}\r\n\r\n"
        self._all: dict[str, Sibling] = {}
        self._asking: dict[Sibling, asyncio.Task[None]] = {}
        self._logged = (0, 0)
        metrics.SIBLINGS.set_function(lambda: len(self.ready()) if names else math.nan)

    def ready(self) -> dict[str, Sibling]:
        return {name: one for name, one in self._all.items() if one.ready}

    def any_ready(self) -> bool:
        return any(one.ready for one in self._all.values())

    async def discover(self) -> None:
        await asyncio.gather(*map(self._resolve, self._found))
        addresses = {one for found in self._found.values() for one in found if one != self._own}
        named = {name_of(*address): address for address in addresses}
        self._all = {name: self._all.get(name) or Sibling(at) for name, at in named.items()}

    async def ask(self) -> None:
        """Begin a round of heartbeats. None is waited for, so a silent replica delays no other."""
        due = sorted(self._all.values() - self._asking.keys(), key=lambda one: one.heard_at)
        for rank, sibling in enumerate(due):
            if rank < (HEARTBEATS_A_ROUND if sibling.heard_at else NEWCOMERS_A_ROUND):
                self._asking[sibling] = asyncio.create_task(self._ask(sibling))
        if (counts := (len(self.ready()), len(self._all))) != self._logged:
            log.info("%d of %d other replicas are ready and of this revision", *counts)
        self._logged = counts

    def close(self) -> None:
        for task in self._asking.values():
            task.cancel()

    async def _resolve(self, name: Address) -> None:
        """While DNS gives no answer, its last one stands."""
        # A replica's certificate names only its first address, which is of our own family.
        family = socket.AF_INET6 if self._own and ":" in self._own.host else socket.AF_INET
        try:
            found = await asyncio.get_running_loop().getaddrinfo(
                *name, family=family, type=socket.SOCK_STREAM
            )
            self._found[name] = {Address(str(address[0]), name.port) for *_, address in found}
        except OSError as error:
            if error.errno in NO_SUCH_NAME:
                self._found[name] = set()

    async def _ask(self, sibling: Sibling) -> None:
        try:
            async with self._channels.asking(sibling.address, self._heartbeat.encode()) as asked:
                sibling.hear(asked[1])
        except (*FAULTS, ConfigError):
            sibling.lose()
        finally:
            del self._asking[sibling]
