"""Holds each request's line until the engine has said what it used, and then records it."""

import asyncio
import contextlib
import time
from collections import Counter
from collections.abc import Iterator

from kvseal.gate.access import Access
from kvseal.gate.engine import Engine, Reading
from kvseal.gate.tenants import counted
from kvseal.gate.usage.totals import Totals

# The engine is asked about many requests at once, this long after the first of them has ended.
PAUSE_SECONDS = 0.2
IDS_A_QUESTION = 256
# How long an aborted request may run on, or the engine not answer. Then what is known is recorded.
PATIENCE_SECONDS = 30
LAST_CHANCE_SECONDS = 2


class UsageLog:
    def __init__(self, engine: Engine, totals: Totals) -> None:
        self._engine, self._totals = engine, totals
        self._open: Counter[str] = Counter()
        # Each line that waits for its counts, and until when.
        self._waiting: dict[str, tuple[Access, float]] = {}
        self._has_waiting = asyncio.Event()

    @contextlib.contextmanager
    def recording(self, access: Access) -> Iterator[None]:
        """Record a request once all such blocks have ended: a resumable stream has a second."""
        try:
            with counted(self._open, access.own_id):
                yield
        finally:
            if access.own_id not in self._open:
                self._submit(access)

    async def run(self) -> None:
        while True:
            await self._has_waiting.wait()
            await asyncio.sleep(PAUSE_SECONDS)
            await self._collect()

    async def settle(self) -> None:
        """Wait until `run` has recorded every request that has ended."""
        while self._waiting:
            await asyncio.sleep(PAUSE_SECONDS / 4)

    async def close(self) -> None:
        """Record what still waits, with whatever the engine can say of it at once."""
        try:
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(self._collect(), LAST_CHANCE_SECONDS)
        finally:
            for access, _ in self._waiting.values():
                self._record(access)

    def _submit(self, access: Access) -> None:
        if access.elsewhere:
            return
        if access.reached_engine:
            self._waiting[access.own_id] = access, time.monotonic() + PATIENCE_SECONDS
            self._has_waiting.set()
        else:
            self._record(access)

    async def _collect(self) -> None:
        waiting = list(self._waiting)
        for start in range(0, len(waiting), IDS_A_QUESTION):
            ids = waiting[start : start + IDS_A_QUESTION]
            readings = await self._engine.usage(ids)
            for id_ in ids:
                self._take(id_, readings)
                await asyncio.sleep(0)  # many lines at once would hold up every stream
        if not self._waiting:
            self._has_waiting.clear()

    def _take(self, id_: str, readings: dict[str, Reading] | None) -> None:
        """With no reading, as after the engine's death, the counts stay unknown."""
        access, due = self._waiting[id_]
        is_last = readings is not None
        if readings and (reading := readings.get(id_)):
            is_last = reading.final
            access.prompt_tokens = reading.prompt_tokens
            access.cached_tokens = reading.cached_tokens
            access.completion_tokens = reading.completion_tokens
            if reading.first_token_at:
                access.first_token_seconds = max(reading.first_token_at - access.began_at, 0)
        if is_last or time.monotonic() > due:
            del self._waiting[id_]
            self._record(access)

    def _record(self, access: Access) -> None:
        self._totals.add(access)
        access.write()
