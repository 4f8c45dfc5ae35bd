"""Noticing the finished response in a reply, before its client has it and can ask for it."""

import contextlib
import json
import re
from collections.abc import Callable
from typing import Any

from kvseal.gate import limits
from kvseal.gate.redaction import Filter

# Stores a finished response, given as parsed JSON.
Keep = Callable[[Any], None]
LAST_EVENT = re.compile(rb"(?m)^event: response\.(?:completed|incomplete)\ndata: (.*)")


class ResponseRecorder:
    """Passes a reply on, and gives its response to `keep`, unless it is too large to parse."""

    def __init__(self, inner: Filter, keep: Keep, *, events: bool) -> None:
        self._inner, self._events = inner, events
        self._keep: Keep | None = keep
        self._body = bytearray()

    def feed(self, chunk: bytes) -> bytes:
        data = self._inner.feed(chunk)
        if not self._events and len(self._body) <= limits.RECORDED_REPLY_BYTES:
            self._body += data
        elif self._events and (last := LAST_EVENT.search(data)):
            self._finish(last[1])
        return data

    def flush(self) -> bytes:
        data = self._inner.flush()
        if not self._events:
            self._finish(bytes(self._body) + data)
        return data

    def _finish(self, text: bytes) -> None:
        # `keep` holds the conversation, and a resumable stream holds us until its grace is over.
        keep, self._keep = self._keep, None
        # A reply that cannot be stored is still the client's.
        with contextlib.suppress(ValueError, KeyError, TypeError, RecursionError):
            if keep and len(text) <= limits.RECORDED_REPLY_BYTES:
                document = json.loads(text)
                keep(document["response"] if self._events else document)
