"""Passing a reply on as it comes."""

import asyncio
import contextlib
from collections.abc import AsyncIterator, Mapping
from typing import Protocol

import aiohttp
from aiohttp import web

from kvseal.gate import engine, limits
from kvseal.gate.access import Access
from kvseal.gate.redaction import Filter, redact_error
from kvseal.gate.refusal import Refusal

EVENTS = "text/event-stream"
PIECE_BYTES = 64 * 2**10


class BrokenOff(Exception):
    """The engine's reply ended before it was whole."""


class Source(Protocol):
    """A reply whose head has come: the engine's, or another replica's."""

    @property
    def status(self) -> int: ...

    @property
    def headers(self) -> Mapping[str, str]: ...

    @property
    def content(self) -> aiohttp.StreamReader: ...


class _HeadWithBody(web.StreamResponse):
    """Saves a packet, by sending its head with the first of its body, as `web.Response` does."""

    _send_headers_immediately = False


async def relay(
    request: web.BaseRequest, reply: Source, redactor: Filter, access: Access
) -> web.StreamResponse:
    content_type = reply.headers.get("Content-Type", "application/json")
    if reply.status != 200:
        error = redact_error(await _error_in(reply))
        access.status, access.outcome = reply.status, "relayed"
        return web.Response(status=reply.status, body=error, headers=_headers(content_type, access))

    content = reply.content
    has_begun = content.total_bytes and not content.exception()
    kind = _HeadWithBody if has_begun else web.StreamResponse
    async with answering(request, content_type, access, kind) as response:
        try:
            while (chunk := await content.readany()) and not content.at_eof():
                await response.write(redactor.feed(chunk))
            await response.write_eof(redactor.feed(chunk) + redactor.flush())
        except aiohttp.ClientError:
            if content.exception():
                raise BrokenOff from None
            raise
    return response


async def whole(reply: aiohttp.ClientResponse) -> bytes:
    try:
        return await reply.read()
    except aiohttp.ClientError:
        raise engine.failed() from None


async def _error_in(reply: Source) -> bytes:
    """The body of an error, unless it is too large to search: one can quote a whole request."""
    try:
        await reply.content.readexactly(limits.ERROR_BYTES + 1)
    except asyncio.IncompleteReadError as short:
        return short.partial
    except aiohttp.ClientError:
        raise engine.failed() from None
    problem = f"in an error of over {limits.ERROR_BYTES >> 10} KiB"
    raise Refusal(reply.status, "error_too_large", f"the engine refused this request, {problem}")


def empty(status: int, access: Access) -> web.Response:
    """A reply of the gate's own that has no body."""
    access.status, access.outcome = status, "answered"
    return web.Response(status=status, headers=access.reply_headers)


async def in_pieces(
    request: web.BaseRequest, content_type: str, access: Access, *parts: bytes
) -> web.StreamResponse:
    """A 200 from memory. Written at once, it would be copied for each client that does not read."""
    async with answering(request, content_type, access) as response:
        for part in parts:
            for start in range(0, len(part), PIECE_BYTES):
                await response.write(part[start : start + PIECE_BYTES])
    return response


@contextlib.asynccontextmanager
async def answering(
    request: web.BaseRequest,
    content_type: str,
    access: Access,
    kind: type[web.StreamResponse] = web.StreamResponse,
) -> AsyncIterator[web.StreamResponse]:
    """A 200 whose body is written inside the block, and ends as whole only if the block does."""
    response = kind(headers=_headers(content_type, access))
    with contextlib.suppress(ConnectionError):
        await response.prepare(request)
        access.status = response.status
    try:
        yield response
        await response.write_eof()
        access.outcome = "relayed"
    except (BrokenOff, ConnectionError) as error:
        if isinstance(error, BrokenOff):
            access.outcome = "engine_failed"
        # With no last chunk, the client cannot take half a reply for a whole one.
        if request.transport:
            request.transport.close()


def _headers(content_type: str, access: Access) -> dict[str, str]:
    return {
        "Content-Type": content_type,
        **access.reply_headers,
        # So that a proxy in front neither keeps a tenant's reply nor holds a stream back.
        "Cache-Control": "no-store",
        "X-Accel-Buffering": "no",
    }
