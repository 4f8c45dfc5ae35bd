"""One HTTP connection, whose every request head is held to a size and a time."""

import asyncio
import contextlib
import json
import socket
import time
from http import HTTPStatus
from typing import Any, Protocol, cast

from aiohttp import StreamReader, web
from aiohttp.http import RawRequestMessage
from aiohttp.streams import EMPTY_PAYLOAD

from kvseal.gate import limits
from kvseal.gate.refusal import Refusal

# The parser is fed this much at a time. So no more of a pipelined head can go uncounted.
PIECE_BYTES = 16 * 2**10
OPTIONS: dict[str, Any] = {
    "access_log": None,
    "auto_decompress": False,
    "max_field_size": limits.HEADER_BYTES,
    "max_headers": limits.HEADERS,
    "keepalive_timeout": limits.IDLE_SECONDS,
}


class Observer(Protocol):
    def head_changed(self, connection: "Connection", size: int) -> None: ...

    def remove(self, connection: "Connection") -> None: ...


class Connection(web.RequestHandler):
    """aiohttp's connection, with a cap on the sum of a request's headers.

    aiohttp caps only each one, so anyone could make it hold 2 MiB a connection. Here bytes count
    as a head until they finish one or add to a body. That covers trailers, and requests that are
    queued behind another, too.
    """

    def __init__(self, server: web.Server, observer: Observer, sock: socket.socket) -> None:
        super().__init__(server, loop=asyncio.get_running_loop(), **OPTIONS)
        self.busy = False
        """Whether a request of a known caller is being served."""
        self._observer, self._socket = observer, sock
        # aiohttp forgets its transport at once on closing, while a reply may still be unsent.
        self._wire: asyncio.Transport | None = None
        self._body: StreamReader = EMPTY_PAYLOAD
        self._head_bytes = 0
        self._head_began: float | None = time.monotonic()
        self._last_sent = (0, 0.0)  # how much was unsent, and since when

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._wire = cast(asyncio.Transport, transport)
        super().connection_made(transport)

    def connection_lost(self, exc: BaseException | None) -> None:
        self._observer.remove(self)
        super().connection_lost(exc)

    def data_received(self, data: bytes) -> None:
        at = 0
        # Once even with no data, which is how aiohttp has its parser go on after a pause.
        while self.transport:
            piece = data[at : at + min(PIECE_BYTES, limits.HEAD_BYTES - self._head_bytes)]
            self._parse(piece)
            if (at := at + len(piece)) == len(data):
                return

    @property
    def unsent(self) -> int:
        try:
            return self._wire.get_write_buffer_size() if self._wire else 0
        except (AttributeError, TypeError):  # a TLS transport that has closed
            return 0

    def end_if_stalled(self, now: float) -> None:
        if (unsent := self.unsent) != self._last_sent[0]:
            self._last_sent = unsent, now
        elif unsent:
            if now - self._last_sent[1] > limits.UNREAD_SECONDS:
                self.abort()
        elif self._head_began and not self.busy and now - self._head_began > limits.HEAD_SECONDS:
            problem = f"the request's headers took more than {limits.HEAD_SECONDS} seconds"
            self._turn_away(Refusal(408, "head_stalled", problem))

    def close_if_idle(self) -> None:
        # Closing TLS gives a slow reader only 30 seconds for the rest of its reply.
        if not (self._head_began or self._request_in_progress or self.unsent):
            self.force_close()

    def abort(self) -> None:
        self._observer.remove(self)
        if self._wire:
            self._wire.abort()
        else:  # its handshake then fails, and closes it
            with contextlib.suppress(OSError):
                self._socket.shutdown(socket.SHUT_RDWR)
        self.force_close()

    def _parse(self, piece: bytes) -> None:
        before = self._progress()
        super().data_received(piece)
        self._fail_damaged_body()
        size = self._head_bytes + len(piece)
        if self._progress() != before:
            size, self._head_began = size if len(self._messages) > 1 else 0, None
        elif piece:
            self._head_began = self._head_began or time.monotonic()
        if size >= limits.HEAD_BYTES:
            problem = f"the request's headers are larger than {limits.HEAD_BYTES >> 10} KiB"
            self._turn_away(Refusal(431, "head_too_large", problem))
        elif size != self._head_bytes:
            self._head_bytes = size
            self._observer.head_changed(self, size)

    def _fail_damaged_body(self) -> None:
        """Tell a body's reader of a damaged chunk. aiohttp's C parser would leave it waiting."""
        damaged = self._messages and not isinstance(self._messages[-1][0], RawRequestMessage)
        if damaged and not self._body.is_eof():
            self._body.set_exception(web.RequestPayloadError("a chunk is damaged"))

    def _progress(self) -> tuple[int, int, bool]:
        if self._messages:
            self._body = self._messages[-1][1]
        return self._request_count, self._body.total_bytes, self._body.is_eof()

    def _turn_away(self, refusal: Refusal) -> None:
        # Amid a reply, the refusal would pass for a part of it.
        if not self.transport or self._request_in_progress:
            return self.abort()
        body, status = json.dumps(refusal.for_openai()), HTTPStatus(refusal.status)
        head = f"Connection: close\r\nContent-Type: application/json\r\nContent-Length: {len(body)}"
        reply = f"HTTP/1.1 {status.value} {status.phrase}\r\n{head}\r\n\r\n{body}"
        self.transport.write(reply.encode())
        return self.force_close()
