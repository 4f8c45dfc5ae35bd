"""This replica's resumable streams, and how long and how much of each is kept."""

import asyncio
import contextlib
import time
from collections import Counter

import aiohttp
from aiohttp import web

from kvseal.core.binder import Binder
from kvseal.core.errors import ConfigError
from kvseal.core.pod import Pod
from kvseal.gate import limits, metrics
from kvseal.gate.access import Access
from kvseal.gate.drain import POLL_SECONDS, Drain
from kvseal.gate.identity import Identity
from kvseal.gate.redaction import EVENT_END, Filter
from kvseal.gate.refusal import Refusal
from kvseal.gate.relay import EVENTS, BrokenOff, answering
from kvseal.gate.resume.stream import Stream, gone
from kvseal.gate.revocation import Revocation
from kvseal.gate.salting import Generation
from kvseal.gate.tenants import ByteCounts

# Longer than the grace period, since a dead connection can go unnoticed for minutes.
BINDER_SECONDS = 900


class Streams:
    def __init__(self, pod: Pod, drain: Drain, revocation: Revocation, grace: float) -> None:
        self._pod, self._drain, self._revocation, self._grace = pod, drain, revocation, grace
        self._bytes = ByteCounts()
        self._streams: dict[str, Stream] = {}
        self._fillers: dict[Stream, asyncio.Task[None]] = {}
        # Those that were written to their end, oldest first. They are the first to make room.
        self._delivered: dict[str, dict[Stream, None]] = {}
        metrics.RESUME_BYTES.set_function(lambda: self._bytes.total)

    def add(self, binder: Binder, path: str, generation: Generation, redactor: Filter) -> Stream:
        self._streams[binder.stream] = Stream(binder, path, generation, redactor, self._bytes)
        return self._streams[binder.stream]

    def fill(
        self,
        stream: Stream,
        reply: aiohttp.ClientResponse,
        identity: Identity,
        held: contextlib.ExitStack,
    ) -> None:
        """Read a reply into a stream, in a task of its own. `held` is closed when that ends."""
        filler = self._fillers[stream] = asyncio.create_task(self._run(stream, reply, identity))
        # Not in the task, which may be cancelled before its first step.
        filler.add_done_callback(lambda _: held.close())
        filler.add_done_callback(lambda _: self._fillers.pop(stream))

    def find(self, binder: Binder, path: str) -> Stream:
        if stream := self._streams.get(binder.stream):
            self._review(stream)
        if not stream or not stream.resumable:
            raise gone("it was left for too long, or purged, or its replica has restarted")
        if path != stream.path:
            raise gone(f"it is not on this route, but on {stream.path}")
        stream.rewind(binder.step)
        self._unlist(stream)
        return stream

    async def send(
        self, stream: Stream, request: web.BaseRequest, access: Access
    ) -> web.StreamResponse:
        try:
            with stream.reading():
                async with answering(request, EVENTS, access) as response:
                    while (event := await stream.take()) is not None:
                        await response.write(self._framed(stream, event))
                    if not stream.whole:
                        raise BrokenOff
        finally:
            self._review(stream)
        return response

    async def sweep(self) -> None:
        generations = {stream.generation for stream in self._streams.values()}
        kept = {generation for generation in generations if generation.may_keep(self._pod)}
        for stream in list(self._streams.values()):
            self._apply(stream, may_keep=stream.generation in kept)

    async def settle(self) -> None:
        """Wait until each client that was cut off has come back, or has run out of grace."""
        while not all(stream.read_out for stream in self._streams.values()):
            await asyncio.sleep(POLL_SECONDS)

    @property
    def stale(self) -> Counter[str]:
        """Purged streams that are still being read, and whose requests no longer count them."""
        revoked = (one for one in self._streams.values() if not one.resumable)
        return Counter(one.generation.tenant for one in revoked if one not in self._fillers)

    def _framed(self, stream: Stream, event: bytes) -> bytes:
        # Once it has seen an id, OpenAI's client takes a comment and a blank line for an event.
        if event.startswith(b":") and b"\n" not in event:
            return event + b"\n"
        return b"%s%s\n\n" % (self._id_line(stream), event)

    def _id_line(self, stream: Stream) -> bytes:
        if stream.resumable:
            with contextlib.suppress(ConfigError):
                expires = int(time.time() + self._grace + BINDER_SECONDS)
                binder = stream.binder.sign_at(self._pod.ring(), stream.step, expires)
                return f"id: {binder}\n".encode()
            # An event with no id would be sent again after a resume from the one before it.
            stream.revoke()
        return b""

    async def _run(self, stream: Stream, reply: aiohttp.ClientResponse, identity: Identity) -> None:
        """Fill a stream until the key that began it is revoked, whether or not it has a reader."""
        try:
            async with self._revocation.watching(identity):
                await self._fill(stream, reply)
        except Refusal:
            stream.revoke()
            self._review(stream)

    async def _fill(self, stream: Stream, reply: aiohttp.ClientResponse) -> None:
        with self._drain.awaiting():
            whole = False
            try:
                async for chunk in reply.content.iter_any():
                    stream.add(stream.redactor.feed(chunk).split(EVENT_END)[:-1])
                    await self._make_room(stream)
                whole = True
            except aiohttp.ClientError:
                pass
            finally:
                stream.end(whole=whole)
            # Events that wait are never dropped, so they count as a request in flight.
            while stream.has_waiting:
                await stream.change()

    async def _make_room(self, stream: Stream) -> None:
        """Drop events that were written until all fits. With none to drop, the engine waits."""
        tenant = stream.generation.tenant
        while True:
            over = self._bytes.of[tenant] > limits.TENANT_STREAMS_BYTES
            full = self._bytes.total > limits.ALL_STREAMS_BYTES
            if not (over or full or stream.size > limits.STREAM_BYTES):
                return
            if over and tenant in self._delivered:
                self._remove(next(iter(self._delivered[tenant])))
            elif full and self._delivered:
                largest = max(self._delivered, key=self._bytes.of.__getitem__)
                self._remove(next(iter(self._delivered[largest])))
            elif not stream.forget_oldest():
                if not stream.has_waiting:
                    return
                await stream.change()

    def _review(self, stream: Stream) -> None:
        if stream.binder.stream in self._streams:
            self._apply(stream, may_keep=stream.generation.may_keep(self._pod))

    def _apply(self, stream: Stream, *, may_keep: bool) -> None:
        if not may_keep:
            stream.revoke()
        if stream.left_at is None:
            return
        # A client that was given no event has no binder to come back with.
        if (
            not stream.resumable
            or not stream.step
            or time.monotonic() > stream.left_at + self._grace
        ):
            self._remove(stream)
        elif stream.delivered:
            self._delivered.setdefault(stream.generation.tenant, {})[stream] = None

    def _remove(self, stream: Stream) -> None:
        del self._streams[stream.binder.stream]
        self._unlist(stream)
        stream.discard()
        if filler := self._fillers.get(stream):
            filler.cancel()

    def _unlist(self, stream: Stream) -> None:
        delivered = self._delivered.get(stream.generation.tenant, {})
        delivered.pop(stream, None)
        if not delivered:
            self._delivered.pop(stream.generation.tenant, None)
