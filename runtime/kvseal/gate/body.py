"""Receiving a request's body, within limits of size and time."""

import asyncio

from aiohttp import HttpVersion11, web

from kvseal.gate import limits
from kvseal.gate.refusal import Refusal
from kvseal.gate.screening.document import malformed, too_large
from kvseal.gate.tenants import Reserve


async def read(request: web.BaseRequest, reserve: Reserve) -> bytearray:
    """The whole body. `reserve` is told of each piece's size, and may refuse it."""
    _require_plain_json(request)
    _require_size(request.content_length or 0)
    if request.version >= HttpVersion11 and "100-continue" in _lowered(request, "Expect"):
        await request.writer.write(b"HTTP/1.1 100 Continue\r\n\r\n")
    data = bytearray()
    clock = asyncio.get_running_loop().time
    started = clock()
    while not request.content.at_eof():
        at_least_rate = started + len(data) / limits.LEAST_BODY_BYTES_A_SECOND
        chunk = await _next_chunk(request, min(clock(), at_least_rate) + limits.BODY_PAUSE_SECONDS)
        _require_size(len(data) + len(chunk))
        reserve(len(chunk))
        data += chunk
    return data


async def _next_chunk(request: web.BaseRequest, due: float) -> bytes:
    try:
        if chunk := request.content.read_nowait():  # a timer costs more than a read
            return chunk
        async with asyncio.timeout_at(due):
            return await request.content.readany()
    except web.RequestPayloadError:
        raise malformed("its chunks are damaged") from None
    except TimeoutError:
        problem = (
            f"the body paused for {limits.BODY_PAUSE_SECONDS} seconds, "
            f"or came slower than {limits.LEAST_BODY_BYTES_A_SECOND >> 10} KiB a second"
        )
        raise Refusal(408, "body_stalled", problem) from None


def _require_plain_json(request: web.BaseRequest) -> None:
    if (
        len(request.headers.getall("Content-Type", [])) != 1
        or request.content_type != "application/json"
        or (request.charset or "utf-8").lower() not in ("utf-8", "utf8")
    ):
        raise _unsupported("send the body in UTF-8, with 'Content-Type: application/json'")
    if _lowered(request, "Content-Encoding") - {"identity"}:
        raise _unsupported("send the body uncompressed, with no Content-Encoding")


def _lowered(request: web.BaseRequest, header: str) -> set[str]:
    return {value.lower() for value in request.headers.getall(header, [])}


def _require_size(size: int) -> None:
    if size > limits.BODY_BYTES:
        raise too_large(f"is larger than {limits.BODY_BYTES >> 20} MiB")


def _unsupported(remedy: str) -> Refusal:
    return Refusal(415, "unsupported_media_type", remedy)
