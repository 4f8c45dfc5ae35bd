"""One logged-in connection. Its values are sealed as they are sent."""

import socket
from collections.abc import Iterator, Sequence
from typing import Any, TypeAlias

from kvseal.core.envelope import PIECE_BYTES, Sealed
from kvseal.core.errors import StoreError
from kvseal.store.backend import Reader
from kvseal.store.redis.replies import Parser, ProtocolError, Reply, ServerError
from kvseal.store.redis.url import Login
from kvseal.store.redis.wire import Deadline, Wire

Command: TypeAlias = Sequence[bytes | Sealed]


class Connection:
    """Commands out and replies in. After any exception it must be closed: its place is lost."""

    def __init__(self, sock: socket.socket, login: Login, db: int, deadline: Deadline) -> None:
        self._wire = Wire(sock, deadline)
        self._parser = Parser(self._wire)
        self.unread = 0
        try:
            if credentials := login.read():
                self._greet(b"AUTH", *credentials)
            if db:
                self._greet(b"SELECT", b"%d" % db)
        except BaseException:
            self.close()
            raise

    def send(self, commands: Sequence[Command], deadline: Deadline) -> None:
        self._wire.deadline = deadline
        pending = bytearray()
        for piece in _encode(commands):
            # Less than this is cheaper to copy than to send by itself.
            if len(pending) + len(piece) < PIECE_BYTES:
                pending += piece
            else:
                self._wire.send(pending, more=True)
                self._wire.send(piece, more=True)
                pending = bytearray()
        self._wire.send(pending)
        self.unread += len(commands)

    def receive(self, reader: Reader[Any] | None = None) -> Reply:
        self.unread -= 1
        return self._parser.read(reader)

    def close(self) -> None:
        self._wire.close()

    def _greet(self, *command: bytes) -> None:
        self.send([command], self._wire.deadline)
        reply = self.receive()
        if isinstance(reply, ServerError):
            raise StoreError(f"{reply} to {command[0].decode()}")
        if reply != b"OK":
            raise ProtocolError


def _encode(commands: Sequence[Command]) -> Iterator[bytes | memoryview]:
    """Each command as an array of strings."""
    for command in commands:
        yield b"*%d\r\n" % len(command)
        for word in command:
            if isinstance(word, bytes):
                yield b"$%d\r\n%b\r\n" % (len(word), word)
            else:
                yield b"$%d\r\n" % len(word)
                yield from word
                yield b"\r\n"
