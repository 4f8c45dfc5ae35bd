"""One resumable stream: the events that its client may still need."""

import asyncio
import contextlib
import time
from collections import deque
from collections.abc import Iterator
from typing import Any

from kvseal.core.binder import Binder
from kvseal.gate.redaction import Filter
from kvseal.gate.refusal import Refusal
from kvseal.gate.salting import Generation
from kvseal.gate.tenants import ByteCounts

# What Python spends on each, beside the events' bytes.
EVENT_OVERHEAD = 48
STREAM_OVERHEAD = 4096


class Stream:
    """Events are numbered from 1. Those up to `step` have been written, and the rest wait."""

    def __init__(
        self,
        binder: Binder,
        path: str,
        generation: Generation,
        redactor: Filter,
        counts: ByteCounts,
    ):
        self.binder, self.path = binder, path
        self.generation, self.redactor = generation, redactor
        self.step = self.size = 0
        self.resumable = True
        self.ended = self.whole = False
        self.read_out = False
        """Whether its last reader stayed to the end."""
        self.left_at: float | None = None
        """When its last reader left. None while it has one."""
        self._bytes = counts
        self._written: deque[bytes] = deque()
        self._waiting: deque[bytes] = deque()
        self._last_resume = 0
        self._reader: asyncio.Task[Any] | None = None
        self._changed = asyncio.Event()
        self._count(STREAM_OVERHEAD)

    @property
    def delivered(self) -> bool:
        return self.ended and not self._waiting

    @property
    def has_waiting(self) -> bool:
        return bool(self._waiting)

    def add(self, events: list[bytes]) -> None:
        self._waiting.extend(events)
        self._count(sum(map(len, events)) + EVENT_OVERHEAD * len(events))
        self._changed.set()

    def end(self, *, whole: bool) -> None:
        self.ended, self.whole = True, whole
        self._changed.set()

    async def take(self) -> bytes | None:
        """The next event, which becomes `step`, or None at the end."""
        while not self._waiting and not self.ended:
            await self.change()
        if not self._waiting:
            self.read_out = True
            return None
        self._written.append(event := self._waiting.popleft())
        self.step += 1
        if not self.resumable:
            self.forget_oldest()
        self._changed.set()
        return event

    async def change(self) -> None:
        self._changed.clear()
        await self._changed.wait()

    def rewind(self, step: int) -> None:
        """Go on after `step`, which the client has. No later resume may start before it."""
        if step < self._last_resume:
            message = "this stream was resumed from a later event; use the newest event's id"
            raise Refusal(409, "binder_superseded", message)
        if step < self.step - len(self._written):
            raise gone("its events from that point no longer fit in memory")
        while self.step > step:
            self._waiting.appendleft(self._written.pop())
            self.step -= 1
        # An earlier reader may have been given more than the last one was.
        while self.step < step:
            self._written.append(self._waiting.popleft())
            self.step += 1
        self._last_resume, self.read_out = step, False
        self._forget_written()

    @contextlib.contextmanager
    def reading(self) -> Iterator[None]:
        """Be the one reader. This ends the last, whose connection may be dead unnoticed."""
        if self._reader:
            self._reader.cancel()
        self._reader = reader = asyncio.current_task()
        self.left_at = None
        try:
            yield
        finally:
            if self._reader is reader:
                self._reader, self.left_at = None, time.monotonic()

    def forget_oldest(self) -> bool:
        if not self._written:
            return False
        self._count(-len(self._written.popleft()) - EVENT_OVERHEAD)
        return True

    def revoke(self) -> None:
        """Keep nothing for a resume. A reader that is still there gets the rest."""
        self.resumable = False
        self._forget_written()

    def discard(self) -> None:
        self.revoke()
        self._waiting.clear()
        self._count(-self.size)
        self.end(whole=False)

    def _forget_written(self) -> None:
        while self.forget_oldest():
            pass

    def _count(self, size: int) -> None:
        self.size += size
        self._bytes.add(self.generation.tenant, size)


def gone(why: str) -> Refusal:
    return Refusal(410, "stream_gone", f"this stream is gone: {why}; send the request anew")
