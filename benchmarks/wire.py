"""Both ends of a proxy in one process: clients, and an engine that answers at once."""

import asyncio
import contextlib
import json
import re
import time
from dataclasses import dataclass

PATH = "/v1/chat/completions"
TOKEN = {
    "id": "chatcmpl-" + "0" * 32,
    "object": "chat.completion.chunk",
    "created": 1_700_000_000,
    "model": "smol",
    "choices": [
        {"index": 0, "delta": {"content": " the"}, "logprobs": None, "finish_reason": None}
    ],
}
EVENT = b"data: %s\n\n" % json.dumps(TOKEN, separators=(",", ":")).encode()
CHUNK = b"%x\r\n%s\r\n" % (len(EVENT), EVENT)
STREAM_HEAD = (
    b"HTTP/1.1 200 OK\r\nContent-Type: text/event-stream\r\nTransfer-Encoding: chunked\r\n\r\n"
)
WHOLE_HEAD = b"HTTP/1.1 200 OK\r\nConnection: close\r\nContent-Length: %d\r\n\r\n"
USED = {"prompt_tokens": 8192, "cached_tokens": 0, "completion_tokens": 1, "final": True}
LAST_CHUNK = b"0\r\n\r\n"


def request(prompt_bytes, key, *headers):
    sentence = 'The cache, said the "gate", is yours alone.\n'
    prompt = (sentence * prompt_bytes)[:prompt_bytes]
    messages = [{"role": "user", "content": prompt}]
    body = json.dumps({"model": "smol", "messages": messages, "stream": True})
    lines = [f"POST {PATH} HTTP/1.1", "Host: gate", f"Authorization: Bearer {key}", *headers]
    lines += ["Content-Type: application/json", f"Content-Length: {len(body)}", "", body]
    return "\r\n".join(lines).encode()


@dataclass
class Stream:
    reader: asyncio.StreamReader
    client: asyncio.StreamWriter
    engine: asyncio.StreamWriter

    async def pass_token(self):
        """The next is not sent until this one has arrived, so no proxy gains by joining them."""
        self.engine.write(CHUNK)
        await self.reader.readuntil(b"}\n\n")

    async def finish(self):
        self.engine.write(LAST_CHUNK)
        await self.reader.readuntil(b"\r\n" + LAST_CHUNK)

    def close(self):
        self.client.close()
        self.engine.close()


class Engine:
    def __init__(self):
        self._asked = asyncio.Queue()

    async def serve(self, reader, writer):
        with contextlib.suppress(EOFError, ConnectionError, asyncio.CancelledError):
            while (head := await reader.readuntil(b"\r\n\r\n")).startswith(b"POST"):
                await reader.readexactly(int(re.search(rb"(?i)content-length: (\d+)", head)[1]))
                writer.write(STREAM_HEAD + CHUNK)
                self._asked.put_nowait(writer)
            ids = re.findall(r"id=(\w+)", head.decode())
            body = json.dumps(dict.fromkeys(ids, USED | {"first_token_at": time.time()})).encode()
            writer.write(WHOLE_HEAD % len(body) + body)
        writer.close()

    async def open_stream(self, connection, data):
        """Send a request, and return once its first token has come back."""
        reader, writer = connection
        writer.write(data)
        head = await reader.readuntil(b"\r\n\r\n")
        assert head.startswith(b"HTTP/1.1 200"), head
        await reader.readuntil(b"}\n\n")
        return Stream(reader, writer, self._asked.get_nowait())
