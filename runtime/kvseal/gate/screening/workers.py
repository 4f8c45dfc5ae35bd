"""Screening large bodies in other processes. In a thread, the GIL would hold up every stream."""

import asyncio
import contextlib
import json
import sys
from asyncio.subprocess import DEVNULL, PIPE, Process
from typing import Any
from weakref import WeakValueDictionary

from kvseal.gate.refusal import Refusal, unavailable
from kvseal.gate.screening.document import separators
from kvseal.gate.screening.routes import Route
from kvseal.gate.screening.rules import Hosts
from kvseal.gate.screening.screened import Screened, screen

WORKERS = 2
# What takes the event loop a few milliseconds at most.
INLINE_BYTES = 256 * 2**10
INLINE_SEPARATORS = 10_000
# Past this, a worker is not used again, so that its memory goes back.
RETIRING_BYTES = 4 * 2**20
# Room for every name that a body may give, with each character escaped.
MAX_LINE_BYTES = 2**20


class Workers:
    def __init__(self, engine: str, hosts: Hosts) -> None:
        self._engine, self._hosts = engine, hosts
        self._idle: list[Process] = []
        self._free = asyncio.Semaphore(WORKERS)
        self._turns: WeakValueDictionary[str, asyncio.Lock] = WeakValueDictionary()

    async def screen(self, route: Route, data: bytearray, tenant: str) -> Screened:
        if len(data) <= INLINE_BYTES and separators(data) <= INLINE_SEPARATORS:
            return screen(route, data, self._hosts)
        # One at a time for each tenant, so that none can keep every worker.
        turn = self._turns.setdefault(tenant, asyncio.Lock())
        async with turn, self._free:
            try:
                head, before_salt = await self._ask(route, data)
            except (OSError, EOFError):
                raise unavailable("body_unread", "the gate could not read this body") from None
        if "refusal" in head:
            raise Refusal(**head["refusal"])
        return Screened(before_salt, **head)

    async def close(self) -> None:
        while self._idle:
            await _end(self._idle.pop())

    async def _ask(self, route: Route, data: bytearray) -> tuple[dict[str, Any], bytes]:
        self._idle = [worker for worker in self._idle if worker.returncode is None]
        worker = self._idle.pop() if self._idle else await _start()
        question = {
            "engine": self._engine,
            "path": route.path,
            "hosts": list(self._hosts),
            "size": len(data),
        }
        reusable = False
        try:
            if not (worker.stdin and worker.stdout) or worker.stdin.is_closing():
                raise EOFError
            worker.stdin.write(json.dumps(question).encode() + b"\n")
            worker.stdin.write(data)
            head = json.loads(await worker.stdout.readuntil())
            before_salt = await worker.stdout.readexactly(head.pop("size"))
            reusable = len(data) <= RETIRING_BYTES
            return head, before_salt
        finally:
            if reusable:
                self._idle.append(worker)
            else:
                await _end(worker)


async def _start() -> Process:
    # No standard error: a traceback could quote the body.
    return await asyncio.create_subprocess_exec(
        sys.executable,
        "-P",
        "-m",
        __package__,
        stdin=PIPE,
        stdout=PIPE,
        stderr=DEVNULL,
        limit=MAX_LINE_BYTES,
    )


async def _end(worker: Process) -> None:
    with contextlib.suppress(ProcessLookupError):
        worker.kill()
    await worker.communicate()
