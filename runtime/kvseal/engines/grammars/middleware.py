"""Has a request's grammars tried before the API process reads it, and before a stream's status."""

import asyncio
import contextlib
import functools
import time
from collections.abc import Awaitable, Callable
from contextvars import ContextVar
from http import HTTPStatus
from typing import Any

from kvseal.core.errors import ConfigError, InvalidSalt
from kvseal.core.pod import Pod
from kvseal.core.salt import Salt
from kvseal.engines.api import admission
from kvseal.engines.api.admission import BAD_SALT, App, Message, Receive, Send
from kvseal.engines.grammars import compilers, rehearsal, trial, verdicts
from kvseal.engines.grammars.cache import BoundaryCache
from kvseal.engines.grammars.fork_server import ForkServer, ServerGone
from kvseal.engines.grammars.outline import Document, has_grammar
from kvseal.engines.grammars.trial import Compiler, Grammar
from kvseal.engines.grammars.verdicts import Answered, Queue, Refused, Verdicts
from kvseal.engines.launch import fatal
from kvseal.state.salts import Holder
from kvseal.state.snapshot import PolicySnapshot

SWEEP_SECONDS = 0.2
MAX_ERROR_CHARACTERS = 2000
TOO_DEEP = "this request is nested too deeply"
UNADMITTED = "a grammar is served only in a request that came through kvseal's middleware"

_verdicts: ContextVar[Callable[[], Verdicts]] = ContextVar("verdicts")


async def tried(grammars: list[Grammar]) -> list[Grammar]:
    """Call it with what is about to go to the scheduler. Returns what validation set in each.

    Nearly always they were tried with their request. One that its prompt has changed is tried now.
    """
    rehearsal.stop_here(grammars)
    if not grammars:
        return []
    if (of_request := _verdicts.get(None)) is None:
        raise Refused(UNADMITTED)
    return [await of_request().try_grammar(grammar) for grammar in grammars]


class GrammarTrials:
    """ASGI middleware, for just inside `Admission`. `compiler_of` is given the started app."""

    def __init__(self, app: App, compiler_of: Callable[[Any], Compiler]) -> None:
        self._app = app
        self._compiler_of = compiler_of
        self._pod = Pod.from_env()
        self.cache: BoundaryCache[Any] = BoundaryCache(verdicts.CACHE_BYTES)

    async def __call__(self, scope: Message, receive: Receive, send: Send) -> None:
        if scope["type"] == "lifespan":
            return await self._live(scope, receive, send)
        if scope["method"] == "GET":
            return await self._app(scope, receive, send)
        path, request = scope["path"], scope.pop(admission.DOCUMENT)
        # Made when first needed, so that a request with no grammar pays nothing.
        own = functools.cache(functools.partial(self._verdicts_of, request["cache_salt"]))
        try:
            if has_grammar(request) and not own().has_passed(path, request):
                body = await admission.read(receive)
                if not await _while_there(receive, own().try_request(path, request)):
                    return None
                # A trial can outlast the scheduler's grace for a replaced key. Refused here, the
                # request is signed again by the gate.
                if not admission.is_valid(request["cache_salt"], self._pod):
                    raise Refused(BAD_SALT)
                receive = admission.replaying(body, receive)
        except (Refused, RecursionError) as error:
            message = str(error) if isinstance(error, Refused) else TOO_DEEP
            return await admission.refuse(send, HTTPStatus.BAD_REQUEST, message)
        except Answered as answered:
            return await admission.answer(send, answered.status, answered.body.encode())
        except ServerGone as error:
            # As with any other of an engine's processes, the pod starts again.
            fatal.interrupt(error)
            return await admission.refuse(send, HTTPStatus.SERVICE_UNAVAILABLE, str(error))
        token = _verdicts.set(own)
        try:
            return await self._app(scope, receive, send)
        finally:
            _verdicts.reset(token)

    def _verdicts_of(self, signed: object) -> Verdicts:
        self._follow()
        try:
            ring = self._pod.ring()
            salt = Salt.verify(signed, ring, self._pod.provenance.revision)
        except (InvalidSalt, ConfigError):
            raise Refused(BAD_SALT) from None
        return Verdicts(Holder(salt, ring.identity), self._queue, self.cache)

    def _follow(self) -> None:
        self.cache.follow(PolicySnapshot.read(self._pod, time.time()))

    async def _live(self, scope: Message, receive: Receive, send: Send) -> None:
        with contextlib.ExitStack() as stack:

            async def send_once_forked(message: Message) -> None:
                if message["type"] == "lifespan.startup.complete":
                    child = _Child(self._app, scope, self._compiler_of)
                    server = ForkServer(child.warm_up, child.work, trial.QUICK)
                    self._queue = Queue(server.run)
                    stack.callback(server.close)
                    stack.callback(asyncio.create_task(self._sweep()).cancel)
                await send(message)

            await self._app(scope, receive, send_once_forked)

    async def _sweep(self) -> None:
        while True:
            await asyncio.sleep(SWEEP_SECONDS)
            if self.cache:
                self._follow()


class _Child:
    """The fork server's side."""

    def __init__(self, app: App, lifespan: Message, compiler_of: Callable[[Any], Compiler]) -> None:
        self._app = app
        self._lifespan = lifespan
        self._compiler_of = compiler_of

    def warm_up(self) -> None:
        """Do what is slow only the first time, or each child would, and under its cap."""
        compilers.install()
        self._stage = rehearsal.Stage(self._app, self._lifespan)
        self._compiler = self._compiler_of(self._lifespan["app"])
        # A model may have no tokenizer that they can use. Each grammar is then refused, with why.
        with contextlib.suppress(Exception):
            self._compiler.warm_up()
        for path, request in _FIRST_REQUESTS.items():
            self._stage.rehearse(path, request | {"model": Pod.from_env().provenance.model})

    def work(self, job: dict[str, Any]) -> dict[str, Any]:
        if "request" in job:
            return self._stage.rehearse(job["path"], job["request"])
        try:
            return {"changes": trial.try_out(self._compiler, job["grammar"])}
        except MemoryError:
            raise
        except Exception as error:
            return {"error": str(error)[:MAX_ERROR_CHARACTERS]}


_TURNS = [{"role": "user", "content": "Hello"}]
_TOOL = {"name": "f", "parameters": {"type": "object"}}
_FIRST_REQUESTS: dict[str, Document] = {
    "/v1/chat/completions": {
        "messages": _TURNS,
        "tools": [{"type": "function", "function": _TOOL}],
        "tool_choice": "required",
    },
    "/v1/completions": {"prompt": "Hello"},
    "/v1/responses": {"input": _TURNS},
    "/v1/messages": {"messages": _TURNS, "max_tokens": 1},
}


async def _while_there(receive: Receive, work: Awaitable[None]) -> bool:
    """Do it, unless the client leaves first. Returns whether it was done."""
    working, leaving = asyncio.ensure_future(work), asyncio.ensure_future(receive())
    try:
        await asyncio.wait([working, leaving], return_when=asyncio.FIRST_COMPLETED)
        if done := working.done():
            working.result()
        return done and not leaving.done()
    finally:
        working.cancel()
        leaving.cancel()
