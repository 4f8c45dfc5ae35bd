"""A socket under one deadline for a whole call, however many reads and writes it takes."""

import io
import socket
import ssl
import time

from kvseal.store.buffers import Buffer

# Bytes a second. A transfer earns time at this rate: a large one finishes, a trickle does not.
SLOWEST_RATE = 10_000_000


class Deadline:
    def __init__(self, timeout: float) -> None:
        self._timeout = timeout
        self._end = time.monotonic() + timeout

    def earn(self, size: int) -> None:
        self._end += size / SLOWEST_RATE

    def half(self) -> "Deadline":
        """Half of what is left, for one of several servers: a silent one must not hide others."""
        return Deadline(max(0, self._end - time.monotonic()) / 2)

    def left(self) -> float:
        """How long the next wait may last. No silence outlasts the timeout, whatever was earned."""
        left = self._end - time.monotonic()
        if left <= 0:
            raise TimeoutError
        return min(left, self._timeout)


class Wire(io.RawIOBase):
    def __init__(self, sock: socket.socket, deadline: Deadline) -> None:
        self._socket = sock
        self.deadline = deadline
        self._more = 0 if isinstance(sock, ssl.SSLSocket) else getattr(socket, "MSG_MORE", 0)

    def close(self) -> None:
        self._socket.close()
        super().close()

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Buffer) -> int:
        self._socket.settimeout(self.deadline.left())
        if not (received := self._socket.recv_into(buffer)):
            raise ConnectionResetError
        return received

    def send(self, data: Buffer, more: bool = False) -> None:
        """Send it all. With `more` to come, the server is not woken for a short packet."""
        rest = memoryview(data)
        while rest:
            self._socket.settimeout(self.deadline.left())
            sent = self._socket.send(rest, more and self._more)
            self.deadline.earn(sent)
            rest = rest[sent:]
