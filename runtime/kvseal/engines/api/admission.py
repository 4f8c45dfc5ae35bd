"""Refuses, in the API process, each request that has no valid salt, and all if the watch says so.

It checks the body, because a stream's status is sent before the engine looks at its prompt.
"""

import json
from collections.abc import Awaitable, Callable
from contextvars import ContextVar
from http import HTTPStatus
from typing import Any

from kvseal.core.errors import ConfigError, InvalidSalt
from kvseal.core.pod import Pod
from kvseal.core.salt import Salt
from kvseal.engines.api import sizes
from kvseal.engines.api.watch import Watch

Message = dict[str, Any]
Receive = Callable[[], Awaitable[Message]]
Send = Callable[[Message], Awaitable[None]]
App = Callable[[Message, Receive, Send], Awaitable[None]]

BAD_SALT = "cache_salt is missing, or was not signed for this revision; send requests to the gate"
SALT_REFUSED = (b"x-kvseal-salt", b"refused")
# In the scope of a request that was admitted: its body, parsed.
DOCUMENT = "kvseal.document"

_admitted: ContextVar[object] = ContextVar("admitted")


class Admission:
    """ASGI middleware. Any route but a GET needs a salt, so a new route starts closed."""

    def __init__(self, app: App, watch_of: Callable[[Message], Watch | None]) -> None:
        self._app = app
        self._watch_of = watch_of

    async def __call__(self, scope: Message, receive: Receive, send: Send) -> None:
        if scope["type"] == "lifespan":
            return await self._app(scope, receive, send)
        if scope["type"] != "http":
            return await send({"type": "websocket.close"})
        watch = self._watch_of(scope)
        if watch is None:
            return await _unavailable(send, "the engine has not passed kvseal's self-test")
        route = scope["method"], scope["path"]
        if route == ("GET", "/kvseal/status") and (status := watch.status()):
            return await answer(send, HTTPStatus.OK, json.dumps(status).encode())
        # An engine that is out of service must still be able to say why.
        if route != ("GET", "/metrics") and (reason := watch.refusal()):
            return await _unavailable(send, reason)
        if scope["method"] == "GET":
            return await self._app(scope, receive, send)

        body = await read(receive)
        document = scope[DOCUMENT] = _parse(body)
        salt = document.get("cache_salt")

        async def send_marking(message: Message) -> None:
            # The keyring may also change between this check and the engine's.
            if message.get("status", 0) >= HTTPStatus.BAD_REQUEST and not is_valid(salt, watch.pod):
                message = message | {"headers": [*message.get("headers", ()), SALT_REFUSED]}
            await send(message)

        if not is_valid(salt, watch.pod):
            return await refuse(send, HTTPStatus.BAD_REQUEST, BAD_SALT, SALT_REFUSED)
        if reason := sizes.refusal(document):
            return await refuse(send, HTTPStatus.BAD_REQUEST, reason)
        token = _admitted.set(salt)
        try:
            return await self._app(scope, replaying(body, receive), send_marking)
        finally:
            _admitted.reset(token)


def was_admitted(salt: object) -> bool:
    """Whether the request at hand came in with this salt, though its key may since have gone."""
    return salt == _admitted.get(object())


def is_valid(salt: object, pod: Pod) -> bool:
    try:
        Salt.verify(salt, pod.ring(), pod.provenance.revision)
    except (InvalidSalt, ConfigError):
        return False
    return True


def _parse(body: bytes) -> dict[str, Any]:
    try:
        document = json.loads(body)
    except (ValueError, RecursionError):
        return {}
    return document if isinstance(document, dict) else {}


async def read(receive: Receive) -> bytes:
    parts = []
    while True:
        message = await receive()
        parts.append(message.get("body", b""))
        if not message.get("more_body"):
            return b"".join(parts)


def replaying(body: bytes, receive: Receive) -> Receive:
    unread = [{"type": "http.request", "body": body}]

    async def replay() -> Message:
        return unread.pop() if unread else await receive()

    return replay


async def _unavailable(send: Send, message: str) -> None:
    await refuse(send, HTTPStatus.SERVICE_UNAVAILABLE, message)


async def refuse(send: Send, status: HTTPStatus, message: str, *more: tuple[bytes, bytes]) -> None:
    error = {"message": message, "type": status.phrase, "param": None, "code": status.value}
    await answer(send, status, json.dumps({"error": error}).encode(), *more)


async def answer(send: Send, status: int, body: bytes, *more: tuple[bytes, bytes]) -> None:
    headers = [(b"content-type", b"application/json"), *more]
    await send({"type": "http.response.start", "status": int(status), "headers": headers})
    await send({"type": "http.response.body", "body": body})
