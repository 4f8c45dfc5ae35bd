"""Open connections to other replicas, over mutual TLS, each carrying one request at a time.

This is aiohttp's client protocol without its session, which would not let us hold a body back until
the other side has agreed, nor keep the connection when it does not.
"""

import asyncio
import contextlib
import socket
import ssl
import time
from collections.abc import AsyncIterator, Callable, Mapping
from dataclasses import dataclass
from typing import NamedTuple

import aiohttp
from aiohttp.client_proto import ResponseHandler
from aiohttp.http import HttpProcessingError, StreamWriter

from kvseal.gate import limits

IDLE_SECONDS = 30
LAST_CHUNK = b"0\r\n\r\n"
# A large body is encrypted this much at a time, so that it holds up no stream.
PIECE_BYTES = 256 * 2**10
# A reply may be silent for minutes, so only the kernel can tell when a replica's node has died.
KEEPALIVE = (
    (socket.SOL_SOCKET, "SO_KEEPALIVE", 1),
    (socket.IPPROTO_TCP, "TCP_KEEPIDLE", 10),
    (socket.IPPROTO_TCP, "TCP_KEEPINTVL", 5),
    (socket.IPPROTO_TCP, "TCP_USER_TIMEOUT", 30_000),
)
# How a connection can fail. A timeout, or a failed handshake, is an OSError.
FAULTS = (OSError, aiohttp.ClientError, aiohttp.EofStream, HttpProcessingError)


class Address(NamedTuple):
    host: str
    port: int


class Reply(NamedTuple):
    status: int
    headers: Mapping[str, str]
    content: aiohttp.StreamReader


@dataclass(eq=False)
class Channel:
    address: Address
    context: ssl.SSLContext
    transport: asyncio.Transport
    protocol: ResponseHandler
    idle_since: float = 0
    awaited: bool = False
    """Whether a final reply is still to come."""

    @property
    def is_clear(self) -> bool:
        """Whether it is open, with nothing of an earlier reply left or still to come."""
        return self.protocol.is_connected() and not (self.awaited or self.protocol.should_close)

    async def begin(self, head: bytes) -> Reply:
        """Send a request's head, and wait for the first reply to it."""
        self.protocol.set_response_params(auto_decompress=False)
        self.awaited = True
        self.transport.write(head)
        return await self.reply()

    async def reply(self) -> Reply:
        message, content = await self.protocol.read()
        self.awaited = message.code == 100
        return Reply(message.code, message.headers, content)

    async def send_body(self, data: bytes | bytearray) -> None:
        """Send a chunked body. If this raises, its end has not been sent, so nobody acts on it."""
        writer, rest = StreamWriter(self.protocol, asyncio.get_running_loop()), memoryview(data)
        while len(rest) > PIECE_BYTES:
            async with asyncio.timeout(limits.OFFER_SECONDS):
                await writer.write(_chunk(rest[:PIECE_BYTES]))
            await asyncio.sleep(0)
            rest = rest[PIECE_BYTES:]
        if not self.protocol.is_connected():
            raise ConnectionResetError
        self.transport.write(_chunk(rest) + LAST_CHUNK if rest else LAST_CHUNK)


class Channels:
    def __init__(self, tls: Callable[[], ssl.SSLContext], most_idle: Callable[[], int]) -> None:
        self._tls, self._most_idle = tls, most_idle
        self._idle: dict[Address, dict[Channel, None]] = {}
        self._all_idle: dict[Channel, None] = {}  # the oldest first

    @contextlib.asynccontextmanager
    async def asking(self, address: Address, head: bytes) -> AsyncIterator[tuple[Channel, Reply]]:
        """Send a head that is safe to repeat. Gives its channel, for this block, and first reply.

        A block that ends before the reply does closes the connection, which aborts the request.
        """
        channel = self._take(address)
        try:
            async with asyncio.timeout(limits.OFFER_SECONDS):
                reply = None
                if channel:
                    try:
                        reply = await channel.begin(head)
                    except FAULTS:  # an idle connection may be shed at any moment
                        channel.transport.abort()
                if not (channel and reply):
                    channel = await self._open(address)
                    reply = await channel.begin(head)
            yield channel, reply
        except BaseException:
            if channel:
                channel.transport.abort()
            raise
        self._keep(channel)

    async def sweep(self) -> None:
        stale = time.monotonic() - IDLE_SECONDS
        while self._all_idle and (oldest := next(iter(self._all_idle))).idle_since < stale:
            self._drop(oldest)

    def close(self) -> None:
        for channel in list(self._all_idle):
            self._drop(channel)

    def _take(self, address: Address) -> Channel | None:
        while address in self._idle:
            channel = next(reversed(self._idle[address]))
            # Under a keyring that has been replaced, the other end is no longer known to be ours.
            if channel.context is self._tls() and channel.is_clear:
                self._unlist(channel)
                return channel
            self._drop(channel)
        return None

    async def _open(self, address: Address) -> Channel:
        loop, context = asyncio.get_running_loop(), self._tls()
        transport, protocol = await loop.create_connection(
            lambda: ResponseHandler(loop), *address, ssl=context
        )
        with contextlib.suppress(OSError, AttributeError):  # it has closed already
            for level, name, value in KEEPALIVE:
                transport.get_extra_info("socket").setsockopt(level, getattr(socket, name), value)
        return Channel(address, context, transport, protocol)

    def _keep(self, channel: Channel) -> None:
        if not channel.is_clear:
            return channel.transport.abort()
        channel.idle_since = time.monotonic()
        self._all_idle[channel] = self._idle.setdefault(channel.address, {})[channel] = None
        if len(self._all_idle) > self._most_idle():
            self._drop(next(iter(self._all_idle)))
        return None

    def _drop(self, channel: Channel) -> None:
        self._unlist(channel)
        channel.transport.abort()

    def _unlist(self, channel: Channel) -> None:
        del self._all_idle[channel], self._idle[channel.address][channel]
        if not self._idle[channel.address]:
            del self._idle[channel.address]


def _chunk(data: memoryview) -> bytes:
    return b"".join((b"%x\r\n" % len(data), data, b"\r\n"))
