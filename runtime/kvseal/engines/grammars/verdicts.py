"""Has requests and grammars tried, each tenant's in its turn, and remembers how they fared."""

import asyncio
import json
import weakref
from collections.abc import Awaitable, Callable, Hashable
from typing import Any

from kvseal.engines.grammars import metrics
from kvseal.engines.grammars.cache import BoundaryCache, slot_of
from kvseal.engines.grammars.fork_server import Killed
from kvseal.engines.grammars.outline import Document, digest, outline, shape
from kvseal.engines.grammars.trial import Grammar
from kvseal.state.salts import Holder

CACHE_BYTES = 32 << 20
TRIALS_AT_ONCE = 6
# Only for a child that is starved of CPU, or waits for something. The caps stop any other first.
WALL_SECONDS = 300
TOO_COSTLY = (
    "this request's grammar (its schema, tools, regex or structural tag) takes too much time, "
    "memory or stack to compile; lower its counts and lengths, or its nesting"
)
TOO_BUSY = "this request's grammar could not be tried in time; send it again"


class Refused(ValueError):
    """Its text may quote the grammar, so it is for the client alone."""


class Answered(Exception):
    """The engine answered a rehearsal with an error, as it would the request."""

    def __init__(self, status: int, body: str) -> None:
        self.status, self.body = status, body


class Queue:
    """A tenant has one place at a time. One more is spare, for whoever finds it free."""

    def __init__(self, run: Callable[[object], Awaitable[Any]]) -> None:
        self._run = run
        self._places = asyncio.Semaphore(TRIALS_AT_ONCE)
        self._spare = asyncio.Lock()
        self._tenants: weakref.WeakValueDictionary[str, asyncio.Lock]
        self._tenants = weakref.WeakValueDictionary()
        self._locks: weakref.WeakValueDictionary[Hashable, asyncio.Lock]
        self._locks = weakref.WeakValueDictionary()

    def alone(self, slot: Hashable) -> asyncio.Lock:
        """So that a boundary's requests which arrive together share one trial."""
        return self._locks.setdefault(slot, asyncio.Lock())

    async def run(self, tenant: str, job: object) -> Any:
        own = self._tenants.setdefault(tenant, asyncio.Lock())
        turn = self._spare if own.locked() and not self._spare.locked() else own
        try:
            async with turn, self._places, asyncio.timeout(WALL_SECONDS):
                return await self._run(job)
        except TimeoutError:
            raise Refused(TOO_BUSY) from None


class Verdicts:
    """One request's. It has its own memory too, since nothing may be kept for some boundaries."""

    def __init__(self, holder: Holder, queue: Queue, cache: BoundaryCache[Any]) -> None:
        self._holder = holder
        self._queue = queue
        self._cache = cache
        self._own: dict[bytes, dict[str, Any]] = {}

    def has_passed(self, path: str, request: Document) -> bool:
        return self._recall(digest([path, shape(outline(request))])) is not None

    async def try_request(self, path: str, request: Document) -> None:
        """Raises Refused or Answered, unless it is safe for the API process to read."""
        outlined = outline(request)
        key = digest([path, shape(outlined)])
        async with self._queue.alone(slot_of(self._holder, key)):
            if self._recall(key) is not None:
                return
            played = await self._run({"path": path, "request": outlined})
            if "status" in played:
                raise Answered(**played)
            for grammar in played["grammars"]:
                await self.try_grammar(grammar)
            self._remember(key, {})

    async def try_grammar(self, grammar: Grammar) -> Grammar:
        """Raises Refused, or returns the fields that the engine's validation set."""
        key = digest(grammar)
        async with self._queue.alone(slot_of(self._holder, key)):
            if (verdict := self._recall(key)) is None:
                verdict = await self._run({"grammar": grammar})
                metrics.TRIALS.labels("invalid" if "error" in verdict else "passed").inc()
                self._remember(key, verdict)
        if "error" in verdict:
            raise Refused(verdict["error"])
        return dict(verdict["changes"])

    async def _run(self, job: object) -> dict[str, Any]:
        try:
            return dict(await self._queue.run(self._holder.tenant, job))
        except Killed:
            # Not remembered: the cause may be another field, or a node that was short of memory.
            metrics.TRIALS.labels("stopped").inc()
            raise Refused(TOO_COSTLY) from None

    def _recall(self, key: bytes) -> dict[str, Any] | None:
        return self._own[key] if key in self._own else self._cache.get(self._holder, key)

    def _remember(self, key: bytes, verdict: dict[str, Any]) -> None:
        self._own[key] = verdict
        self._cache.put(self._holder, key, verdict, len(json.dumps(verdict)))
