"""Stopping without failing a request."""

import asyncio
import contextlib
import logging
from collections.abc import Awaitable, Callable, Iterator
from typing import Any

from kvseal.gate.refusal import unavailable

# Kubernetes signals a pod and takes it out of its Service at once, so requests still arrive.
LATECOMER_SECONDS = 2.0
POLL_SECONDS = 0.05

log = logging.getLogger(__name__)


class Drain:
    def __init__(self) -> None:
        self.begun = False
        self.finished = asyncio.Event()
        self._admitting = True
        self._work: set[asyncio.Task[Any] | None] = set()
        self._idle = asyncio.Event()
        self._idle.set()

    def require_admitting(self) -> None:
        if not self._admitting:
            raise unavailable("draining", "this replica is stopping")

    @contextlib.contextmanager
    def awaiting(self) -> Iterator[None]:
        """Have a drain wait for this block, and at its deadline cancel the task that runs it."""
        task = asyncio.current_task()
        self._work.add(task)
        self._idle.clear()
        try:
            yield
        finally:
            self._work.remove(task)
            if not self._work:
                self._idle.set()

    async def run(
        self, seconds: float, close_idle: Callable[[], None], *then: Callable[[], Awaitable[None]]
    ) -> None:
        """Wait for requests, and for each of `then`. Abort what is left after `seconds`."""
        self.begun = True
        log.info("draining %d requests", len(self._work))
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(seconds):
                await asyncio.sleep(LATECOMER_SECONDS)
                self._admitting = False
                close_idle()
                await self._idle.wait()
                for wait in then:
                    await wait()
        self._admitting = False
        log.info("drained; %d requests are aborted", len(self._work))
        for task in filter(None, self._work):
            task.cancel()
        await self._idle.wait()
        self.finished.set()
