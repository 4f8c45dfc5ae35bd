"""Reading RESP2 replies, with a bound on the memory that one can take."""

import io
import re
from typing import Any, TypeAlias

from kvseal.core.envelope import PIECE_BYTES
from kvseal.core.errors import StoreError
from kvseal.store.backend import Found, Reader, T
from kvseal.store.redis.wire import Wire

# A small value comes in one system call with its length, and a large one goes round this buffer.
READ_AHEAD_BYTES = PIECE_BYTES // 2
MAX_LINE_BYTES = 1 << 14
NUMBER = re.compile(rb"-?[0-9]{1,19}")
MAX_DEPTH = 6
# What a reply may hold, unless it goes to a reader. A page of SCAN is far smaller.
MAX_REPLY_BYTES = 1 << 24
# What an array's element costs of that limit, beyond its own bytes.
ELEMENT_BYTES = 64
LONG_ARRAY = 32


class ServerError(StoreError):
    """An error reply. Its text may quote the command, so only its code is ever shown."""

    def __init__(self, text: str) -> None:
        self.words = text.encode("ascii", "replace").decode().split() or [""]
        self.code = self.words[0] if self.words[0].isalpha() and self.words[0].isupper() else "ERR"
        super().__init__(f"the server answered {self.code[:20]}")


class ProtocolError(StoreError):
    def __init__(self) -> None:
        super().__init__("the server's reply is not what Redis would send")


Reply: TypeAlias = "int | bytes | Found[Any] | list[Reply] | StoreError | None"


class Parser:
    def __init__(self, wire: Wire) -> None:
        self._wire = wire
        self._stream = io.BufferedReader(wire, READ_AHEAD_BYTES)
        self._piece = memoryview(bytearray(PIECE_BYTES))
        self._room = MAX_REPLY_BYTES

    def read(self, reader: Reader[Any] | None = None) -> Reply:
        """The next reply. If it is a string and there is a reader, it is never buffered whole."""
        self._room = MAX_REPLY_BYTES
        return self._value(reader, depth=0)

    def _value(self, reader: Reader[Any] | None, depth: int) -> Reply:
        line = self._stream.readline(MAX_LINE_BYTES)
        self._spend(len(line))
        if not line.endswith(b"\r\n") or depth > MAX_DEPTH:
            raise ProtocolError
        kind, text = line[:1], line[1:-2]
        if kind == b"+":
            return text
        if kind == b"-":
            return ServerError(text.decode("ascii", "replace"))
        if not NUMBER.fullmatch(text):
            raise ProtocolError
        number = int(text)
        if kind == b":":
            return number
        if kind not in (b"$", b"*") or number < -1:
            raise ProtocolError
        if number == -1:
            return None
        return self._string(number, reader) if kind == b"$" else self._array(number, depth)

    def _string(self, size: int, reader: Reader[Any] | None) -> bytes | Found[Any]:
        string: bytes | Found[Any]
        if reader:
            string = Found(self._in_pieces(size, reader))
        else:
            self._spend(size)
            string = self._stream.read(size)
        if self._stream.read(2) != b"\r\n":
            raise ProtocolError
        return string

    def _array(self, count: int, depth: int) -> list[Reply]:
        self._spend(count * ELEMENT_BYTES)
        arrived = self._arrived_strings(count) if count >= LONG_ARRAY else []
        return [*arrived, *(self._value(None, depth + 1) for _ in range(count - len(arrived)))]

    def _arrived_strings(self, most: int) -> list[bytes]:
        """The strings that are buffered already, in one go: a purge reads millions of keys."""
        arrived = self._stream.peek()
        strings = arrived.split(b"\r\n", 2 * most)[1:-1:2]
        packed = b"".join([b"$%d\r\n%b\r\n" % (len(string), string) for string in strings])
        if not arrived.startswith(packed):
            return []
        self._spend(len(self._stream.read(len(packed))))
        return strings

    def _spend(self, size: int) -> None:
        self._room -= size
        if self._room < 0:
            raise ProtocolError

    def _in_pieces(self, size: int, reader: Reader[T]) -> T:
        left, piece, stream, deadline = size, self._piece, self._stream, self._wire.deadline

        def read(count: int) -> memoryview:
            nonlocal left
            # What fits is given whole. Of more, the cipher can begin on what has come.
            fill = stream.readinto if count <= PIECE_BYTES else stream.readinto1
            filled = fill(piece[: min(count, left)])
            left -= filled
            deadline.earn(filled)
            return piece[:filled]

        result = reader(size, read)
        # What the reader did not want earns no time, since a string can claim any length.
        while left:
            left -= stream.readinto1(piece[:left])
        return result


def any_error(replies: list[Reply], codes: tuple[str, ...]) -> bool:
    return any(reply.code in codes for reply in replies if isinstance(reply, ServerError))


def as_list(reply: Reply, least: int = 0) -> list[Reply]:
    if isinstance(reply, list) and len(reply) >= least:
        return reply
    raise _unexpected(reply)


def as_int(reply: Reply) -> int:
    if isinstance(reply, int):
        return reply
    raise _unexpected(reply)


def as_text(reply: Reply) -> str:
    if isinstance(reply, bytes):
        return reply.decode("ascii", "replace")
    raise _unexpected(reply)


def _unexpected(reply: Reply) -> StoreError:
    return reply if isinstance(reply, StoreError) else ProtocolError()
