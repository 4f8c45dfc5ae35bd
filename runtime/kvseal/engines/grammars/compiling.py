"""Compiles a scheduler's grammars, and keeps them by boundary.

A cache that all tenants share would show one of them which schemas another uses.
"""

import weakref
from collections.abc import Callable, Hashable
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any

from kvseal.engines.grammars import metrics
from kvseal.engines.grammars.cache import BoundaryCache
from kvseal.state.salts import Holder

CACHE_BYTES = 512 << 20


@dataclass(frozen=True)
class Compiled:
    source: Any
    """What a request's own matcher is made from."""
    size: int | None
    """None if there is nothing to gain by keeping it."""


class _Queue(ThreadPoolExecutor):
    """One tenant's compilations. It lasts, with its thread, for as long as any is waiting."""

    def __init__(self) -> None:
        super().__init__(max_workers=1, thread_name_prefix="kvseal-grammar")
        # So a request's many sequences compile once, even if nothing may be kept for it.
        self.last: dict[tuple[Holder, Hashable], Any] = {}


class Compilations:
    """Each tenant has a queue of its own, so none waits for another's slow grammar."""

    def __init__(self, cache: BoundaryCache[Any]) -> None:
        self.cache = cache
        self._queues: weakref.WeakValueDictionary[str, _Queue] = weakref.WeakValueDictionary()

    def matcher(
        self,
        holder: Holder,
        key: Hashable,
        build: Callable[[], Compiled],
        use: Callable[[Any], Any],
    ) -> Future[Any]:
        """What `use` makes of the compiled grammar. On a hit it is there at once."""
        if (source := self.cache.get(holder, key)) is None:
            queue = self._queues.setdefault(holder.tenant, _Queue())
            return queue.submit(lambda: use(self._compile(queue, holder, key, build)))
        ready: Future[Any] = Future()
        try:
            ready.set_result(use(source))
        except Exception as error:
            ready.set_exception(error)
        return ready

    def _compile(
        self, queue: _Queue, holder: Holder, key: Hashable, build: Callable[[], Compiled]
    ) -> Any:
        for source in (self.cache.get(holder, key), queue.last.get((holder, key))):
            if source is not None:
                return source
        metrics.COMPILATIONS.inc()
        compiled = build()
        queue.last = {(holder, key): compiled.source}
        if compiled.size is not None:
            self.cache.put(holder, key, compiled.source, compiled.size)
        return compiled.source
