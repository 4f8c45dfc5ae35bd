"""Counts each request's tokens in the API process, and tells the gate when it asks.

A reply cannot be relied on for this: one that is cut off has no usage, and each API has its own.
"""

import asyncio
import json
from collections import OrderedDict
from contextvars import ContextVar
from dataclasses import dataclass, field
from http import HTTPStatus
from typing import Protocol
from urllib.parse import parse_qs

from kvseal.engines.api.admission import App, Message, Receive, Send, answer

PATH = "/kvseal/usage"
# The gate asks once its client has the whole reply, which can be minutes after the engine is done.
# The engine's records hold the prompt, so from this long after its end only the counts are kept.
RECORD_SECONDS = 30
MAX_UNREAD = 50_000

Reading = dict[str, object]


@dataclass(frozen=True)
class Tokens:
    """What the engine has done for one sequence."""

    prompt: int
    cached: int
    completion: int
    first_token_at: float | None
    """By the wall clock, which the gate shares."""


class Sequence(Protocol):
    """A view of the engine's own record of one answer. It is read only when the gate asks."""

    def is_running(self) -> bool: ...

    def tokens(self) -> Tokens | None:
        """None if the engine has done nothing for it."""


@dataclass
class Meter:
    """The sequences of one HTTP request."""

    sequences: list[Sequence] = field(default_factory=list)
    returned: bool = False

    @property
    def is_final(self) -> bool:
        # A handler can outlast its sequences, and an aborted sequence its handler.
        begun = self.returned or bool(self.sequences)
        return begun and not any(one.is_running() for one in self.sequences)

    def reading(self) -> Reading:
        counts = [tokens for one in self.sequences if (tokens := one.tokens())]
        firsts = [one.first_token_at for one in counts if one.first_token_at]
        return {
            "prompt_tokens": sum(one.prompt for one in counts),
            "cached_tokens": sum(one.cached for one in counts),
            "completion_tokens": sum(one.completion for one in counts),
            "first_token_at": min(firsts, default=None),
            "final": self.is_final,
        }


_current: ContextVar[Meter | None] = ContextVar("meter", default=None)


def current_meter() -> Meter | None:
    """That of the request at hand. The self-test's requests have none."""
    return _current.get()


class Metering:
    """ASGI middleware. `GET /kvseal/usage?id=A&id=B` reads the requests with those X-Request-Ids.

    It goes outside the admission, so that an engine which is out of service still answers.
    """

    def __init__(self, app: App) -> None:
        self._app = app
        self._meters: dict[str, Meter] = {}
        self._unread: OrderedDict[str, Reading] = OrderedDict()

    async def __call__(self, scope: Message, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await self._app(scope, receive, send)
        if (scope["method"], scope["path"]) == ("GET", PATH):
            asked = parse_qs(scope["query_string"].decode()).get("id", [])
            return await answer(send, HTTPStatus.OK, json.dumps(self._read(asked)).encode())
        if not (id_ := dict(scope["headers"]).get(b"x-request-id", b"").decode("latin-1")):
            return await self._app(scope, receive, send)
        meter = self._meters[id_] = Meter()
        token = _current.set(meter)
        try:
            return await self._app(scope, receive, send)
        finally:
            _current.reset(token)
            meter.returned = True
            asyncio.get_running_loop().call_later(RECORD_SECONDS, self._keep_counts, id_, meter)

    def _read(self, asked: list[str]) -> dict[str, Reading]:
        """An id that is not known is left out, and one whose counts are final is forgotten."""
        readings = {}
        for id_ in asked:
            if meter := self._meters.get(id_):
                readings[id_] = meter.reading()
                if meter.is_final:
                    self._meters.pop(id_).sequences.clear()
            elif id_ in self._unread:
                readings[id_] = self._unread.pop(id_)
        return readings

    def _keep_counts(self, id_: str, meter: Meter) -> None:
        if self._meters.get(id_) is meter:
            self._unread[id_] = self._meters.pop(id_).reading() | {"final": True}
            if len(self._unread) > MAX_UNREAD:
                self._unread.popitem(last=False)
        meter.sequences.clear()
