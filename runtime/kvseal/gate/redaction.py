"""Taking salts out of replies."""

import re
from typing import Protocol

MARK = b"[redacted]"
HEX_DIGITS = b"0123456789abcdef"
HEX_RUN = re.compile(rb"[0-9a-f]{16,}")
EVENT_END = b"\n\n"
ERROR_HINT = b'"error"'
ERROR_EVENT = re.compile(rb'(?m)^data: \{(?:"type": ?)?"error".*')


def redact_error(body: bytes) -> bytes:
    """Remove every long run of hex digits from an error, which may quote a part of a salt.

    Removing just the pieces of the salt would let a client guess it, a digit at a time, by having
    its guesses quoted.
    """
    return HEX_RUN.sub(MARK, body)


class Filter(Protocol):
    """What a reply passes through on its way to the client."""

    def feed(self, chunk: bytes) -> bytes: ...

    def flush(self) -> bytes: ...


class Unchanged:
    """For another replica's reply, which has no salt left in it."""

    def feed(self, chunk: bytes) -> bytes:
        return chunk

    def flush(self) -> bytes:
        return b""


class Redactor:
    """Removes a whole salt from a body, wherever the chunks divide it."""

    def __init__(self, salt: str) -> None:
        self._salt = salt.encode()
        self._held = b""

    def feed(self, chunk: bytes) -> bytes:
        data = (self._held + chunk).replace(self._salt, MARK)
        cut = max(len(data.rstrip(HEX_DIGITS)), len(data) - len(self._salt))
        self._held = data[cut:]
        return data[:cut]

    def flush(self) -> bytes:
        return self._held


class EventRedactor(Redactor):
    """The same for server-sent events, which it gives out whole."""

    def __init__(self, salt: str) -> None:
        super().__init__(salt)
        self._unfinished = bytearray()

    def feed(self, chunk: bytes) -> bytes:
        data = self._whole(chunk) if self._unfinished or not chunk.endswith(EVENT_END) else chunk
        if ERROR_HINT in data:
            data = ERROR_EVENT.sub(lambda event: redact_error(event[0]), data)
        return data.replace(self._salt, MARK)

    def flush(self) -> bytes:
        return redact_error(bytes(self._unfinished))

    def _whole(self, chunk: bytes) -> bytes:
        """The events that this chunk completes. Only it is searched, as an event can be large."""
        searched = max(len(self._unfinished) - 1, 0)
        self._unfinished += chunk
        if (end := self._unfinished.rfind(EVENT_END, searched)) < 0:
            return b""
        whole = bytes(self._unfinished[: end + len(EVENT_END)])
        del self._unfinished[: len(whole)]
        return whole
