"""Screening large bodies in other processes. In a thread, the GIL would hold up every stream."""

import asyncio
import contextlib
import json
import logging
import sys
from asyncio.subprocess import DEVNULL, PIPE, Process
from collections.abc import Mapping
from dataclasses import replace
from typing import Any
from weakref import WeakValueDictionary

from kvseal.gate.refusal import Refusal, unavailable
from kvseal.gate.screening.document import separators
from kvseal.gate.screening.engines import ROUTES
from kvseal.gate.screening.fields import known_fields
from kvseal.gate.screening.routes import Route
from kvseal.gate.screening.rules import Options
from kvseal.gate.screening.screened import Screened, screen

WORKERS = 2
# What takes the event loop a few milliseconds at most.
INLINE_BYTES = 256 * 2**10
INLINE_SEPARATORS = 10_000
# Past this, a worker is not used again, so that its memory goes back.
RETIRING_BYTES = 4 * 2**20
# Room for every name that a body may give, with each character escaped.
MAX_LINE_BYTES = 2**20

log = logging.getLogger(__name__)


class Workers:
    """Screens each body: a small one at once, and a large one in a worker."""

    def __init__(
        self,
        engine: str,
        media_hosts: frozenset[str],
        pass_fields: frozenset[str] = frozenset(),
        aliases: Mapping[str, str] | None = None,
    ) -> None:
        self._engine, self._routes = engine, ROUTES[engine].served
        # A newer engine may take such a field on a route that has no rule for it yet.
        if unsafe := pass_fields & ROUTES[engine].refused_fields:
            listed = ", ".join(sorted(unsafe))
            log.warning("gate.passFields cannot let in what would undo a promise: %s", listed)
        self._owners = Options(media_hosts, pass_fields - unsafe, dict(aliases or {}))
        self._options = dict.fromkeys(self._routes, self._owners)
        self._idle: list[Process] = []
        self._free = asyncio.Semaphore(WORKERS)
        self._turns: WeakValueDictionary[str, asyncio.Lock] = WeakValueDictionary()

    def learn(self, openapi: bytes | None) -> None:
        """Take the fields that the engine knows from its /openapi.json, if it serves that."""
        known = known_fields(openapi, self._routes) if openapi else None
        self._options = {
            path: replace(self._owners, engine_fields=known[path] if known else None)
            for path in self._routes
        }
        if known is None:
            log.warning(
                "the engine serves no /openapi.json, so every field that the gate does not know "
                "is refused; remove --disable-fastapi-docs or DISABLE_OPENAPI_DOC if it is set"
            )
        elif unjudged := self._unjudged(known):
            log.warning(
                "the engine has fields that the gate does not know, and refuses unless they are "
                "in gate.passFields: %s",
                ", ".join(sorted(unjudged)),
            )

    async def screen(self, route: Route, data: bytearray, tenant: str) -> Screened:
        if len(data) <= INLINE_BYTES and separators(data) <= INLINE_SEPARATORS:
            return screen(route, data, self._options[route.path])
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

    def _unjudged(self, known: Mapping[str, frozenset[str]]) -> set[str]:
        """The engine's top-level fields that have no rule, and that the owner has not listed."""
        return {
            name
            for path, route in self._routes.items()
            for name in known[path].difference(route.rules or (), self._owners.pass_fields)
            if "." not in name
        }

    async def _ask(self, route: Route, data: bytearray) -> tuple[dict[str, Any], bytes]:
        self._idle = [worker for worker in self._idle if worker.returncode is None]
        worker = self._idle.pop() if self._idle else await _start()
        question = {
            "engine": self._engine,
            "path": route.path,
            "options": vars(self._options[route.path]),
            "size": len(data),
        }
        reusable = False
        try:
            if not (worker.stdin and worker.stdout) or worker.stdin.is_closing():
                raise EOFError
            worker.stdin.write(json.dumps(question, default=list).encode() + b"\n")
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
