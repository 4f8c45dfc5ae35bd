"""Engines that only cache, and a client that plays a trace at them through any router.

Requests go one after another, and each stays open until the trace's clock passes its end. So a
router sees the trace's load, however fast or busy the machine is.
"""

import asyncio
import heapq
import time

import aiohttp
from aiohttp import web

from benchmarks import wire
from benchmarks.replay import Pool, messages_of

MODEL = "smol"
# A whole block's text. A router that matches text then sees the trace's proportions.
WIDTH = 32


class Engine:
    """A prefix index by salt, over an LRU pool."""

    def __init__(self, blocks, answering):
        self.requests = self.hits = 0
        self._pool, self._answering = Pool(blocks), answering

    async def handle(self, request):
        if request.path == "/metrics":
            return web.Response()
        if request.method == "GET":
            used = wire.USED | {"first_token_at": time.time()}
            models = {"data": [{"id": MODEL, "object": "model"}]}
            counts = dict.fromkeys(request.query.getall("id", ()), used)
            return web.json_response(models if request.path == "/v1/models" else counts)
        body = await request.json()
        whole = [one["content"] for one in body["messages"] if len(one["content"]) == WIDTH]
        self.hits += len(self._pool.serve(body["cache_salt"], whole)[0])
        self.requests += 1
        self._answering.put_nowait(done := asyncio.Event())
        response = web.StreamResponse(headers={"Content-Type": "text/event-stream"})
        await response.prepare(request)
        await response.write(wire.EVENT)
        await done.wait()
        await response.write_eof(b"data: [DONE]\n\n")
        return response


class Fleet:
    def __init__(self, blocks, stack):
        self.engines = []
        self._blocks, self._stack, self._answering = blocks, stack, asyncio.Queue()

    async def add(self, site, *address):
        """Start an engine on one of aiohttp's kinds of site."""
        self.engines.append(engine := Engine(self._blocks, self._answering))
        runner = web.ServerRunner(web.Server(engine.handle, access_log=None), shutdown_timeout=1)
        await runner.setup()
        self._stack.push_async_callback(runner.cleanup)
        await site(runner, *address).start()

    async def play(self, requests, keys, ports, *, salted):
        """Each request has an API key and a port. If `salted`, its key is its salt too."""
        endings, unlimited = [], aiohttp.TCPConnector(limit=0)
        async with aiohttp.ClientSession(connector=unlimited, raise_for_status=True) as client:
            for number, (request, key, port) in enumerate(zip(requests, keys, ports, strict=True)):
                while endings and endings[0][0] <= request.seconds:
                    await _finish(*heapq.heappop(endings)[2:])
                body = _body(request) | ({"cache_salt": key} if salted else {})
                url, headers = (
                    f"http://127.0.0.1:{port}{wire.PATH}",
                    {"Authorization": f"Bearer {key}"},
                )
                reply = await client.post(url, json=body, headers=headers)
                ending = request.seconds + request.duration, number
                heapq.heappush(endings, (*ending, self._answering.get_nowait(), reply))
            for ending in endings:
                await _finish(*ending[2:])


def _body(request):
    texts = [f"{id_} ".ljust(WIDTH, ".") for id_ in request.whole]
    texts += map(str, request.ids[len(texts) :])
    return {"model": MODEL, "messages": messages_of(texts), "stream": True}


async def _finish(done, reply):
    done.set()
    await reply.read()
