"""Runs a request through the engine's own routes, in a fork, up to where it would be scheduled.

Tool parsers and validators convert and even compile what a request holds, each in its own way. A
rehearsal takes the same path with no knowledge of them, and ends with the grammars that they made.
"""

import asyncio
import contextlib
import json
import selectors
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from contextvars import ContextVar
from typing import Any

from kvseal.engines.api.admission import App, Message, replaying
from kvseal.engines.grammars.patches import REHEARSAL

_grammars: ContextVar[list[list[Any]]] = ContextVar("grammars")


class _Over(ValueError):
    pass


def is_under_way() -> bool:
    return _grammars.get(None) is not None


def stop_here(grammars: list[Any]) -> None:
    """A request with these is about to go to the scheduler. A rehearsal goes no further."""
    if (made := _grammars.get(None)) is not None:
        made.append(grammars)
        raise _Over


class Stage:
    """Only for the fork server and its children: it changes the whole process."""

    def __init__(self, app: App, lifespan: Message) -> None:
        self._app = app
        self._scope = {"app": lifespan["app"], "state": lifespan.get("state", {})}
        # The children share it, and epoll's state is the kernel's, so they would share that too.
        self._loop = asyncio.SelectorEventLoop(selectors.PollSelector())
        REHEARSAL.replace(ThreadPoolExecutor, "submit", _run_at_once)
        _count_nothing()

    def rehearse(self, path: str, request: dict[str, Any]) -> dict[str, Any]:
        """The grammars that the engine made of it, or else the error with which it answered."""
        made: list[list[Any]] = []
        sent: list[Message] = []

        async def send(message: Message) -> None:
            sent.append(message)

        async def play() -> None:
            _grammars.set(made)
            receive = replaying(json.dumps(request).encode(), asyncio.Future)
            # The answer says what went wrong. If there is none, that is a 500.
            with contextlib.suppress(Exception):
                await self._app(self._scope | _post(path), receive, send)

        self._loop.run_until_complete(play())
        status = sent[0]["status"] if sent else 500
        if made or status == 200:
            return {"grammars": [grammar for grammars in made for grammar in grammars]}
        body = b"".join(message.get("body", b"") for message in sent)
        return {"status": status, "body": body.decode(errors="replace")}


def _post(path: str) -> Message:
    return {
        **{"type": "http", "asgi": {"version": "3.0"}, "http_version": "1.1", "scheme": "http"},
        **{"method": "POST", "path": path, "raw_path": path.encode(), "root_path": ""},
        **{"query_string": b"", "client": None, "server": None},
        "headers": [(b"host", b"engine"), (b"content-type", b"application/json")],
    }


def _run_at_once(_: object, call: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Future[Any]:
    """A pool's threads do not survive a fork."""
    future: Future[Any] = Future()
    try:
        future.set_result(call(*args, **kwargs))
    except Exception as error:
        future.set_exception(error)
    return future


def _count_nothing() -> None:
    """Or each child would count its request in /metrics, and leave a file of its own there."""
    from prometheus_client import values

    class Nowhere:
        def __init__(self, *_: object) -> None:
            pass

        def read_value(self, *_: object) -> tuple[float, float]:
            return 0.0, 0.0

        write_value = close = __init__

    REHEARSAL.replace(values, "MmapedDict", Nowhere)
