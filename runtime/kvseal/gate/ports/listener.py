"""Accepting connections on a port.

The event loop's own server shows a connection only after its TLS handshake, so a flood that never
finishes one could use up every descriptor. Here each is counted from the moment it is accepted.
"""

import asyncio
import contextlib
import ipaddress
import os
import socket
import ssl
from collections.abc import AsyncIterator, Awaitable, Callable

from aiohttp import web

from kvseal.core.errors import ConfigError
from kvseal.gate import limits
from kvseal.gate.ports.connection import Connection
from kvseal.gate.ports.pool import Pool

BACKLOG = 2048
# A connection that is shed gives its descriptor back only a turn of the loop later.
ACCEPTS_A_TURN = 16
PAUSE_SECONDS = 0.1

Handler = Callable[[web.BaseRequest], Awaitable[web.StreamResponse]]
Contexts = Callable[[], ssl.SSLContext]


@contextlib.asynccontextmanager
async def listening(
    host: str, port: int, handler: Handler, pool: Pool, tls: Contexts | None = None
) -> AsyncIterator[None]:
    """Serve a port for this block. `tls` is asked at each connection, so it can be renewed."""
    server = web.Server(handler, handler_cancellation=True)
    try:
        with contextlib.ExitStack() as stack:
            for sock in _bound(host, port, stack):
                listener = _Listener(sock, server, pool, tls)
                listener.start()
                stack.callback(listener.stop)
            yield
    finally:
        server.pre_shutdown()
        await server.shutdown(timeout=1)


def _bound(host: str, port: int, stack: contextlib.ExitStack) -> list[socket.socket]:
    """A socket for each of the host's addresses. `::` is every address, of IPv4 too."""
    try:
        if host == "::":
            dual = socket.has_dualstack_ipv6()
            family = socket.AF_INET6 if dual else socket.AF_INET
            every = socket.create_server(
                ("", port), family=family, backlog=BACKLOG, dualstack_ipv6=dual
            )
            return [stack.enter_context(every)]
        found = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM, flags=socket.AI_PASSIVE)
        families = {address: family for family, *_, address in found}
        return [
            stack.enter_context(socket.create_server(address, family=family, backlog=BACKLOG))
            for address, family in families.items()
        ]
    except OSError as error:
        cause = os.strerror(error.errno) if error.errno and error.errno > 0 else error.strerror
        raise ConfigError(f"cannot listen on {host}:{port}: {cause}") from None


def source_of(address: str) -> str:
    """What a client's connections are counted under: one IPv6 client can have a whole /64."""
    if ":" not in address:
        return address
    parsed = ipaddress.IPv6Address(address)
    return str(parsed.ipv4_mapped or ipaddress.IPv6Network((int(parsed), 64), strict=False))


class _Listener:
    def __init__(
        self, sock: socket.socket, server: web.Server, pool: Pool, tls: Contexts | None
    ) -> None:
        sock.setblocking(False)
        self._socket, self._server, self._pool, self._tls = sock, server, pool, tls
        self._loop = asyncio.get_running_loop()
        self._opening: set[asyncio.Task[None]] = set()
        self._pause: asyncio.TimerHandle | None = None

    def start(self) -> None:
        self._loop.add_reader(self._socket, self._accept)

    def stop(self) -> None:
        self._loop.remove_reader(self._socket)
        if self._pause:
            self._pause.cancel()

    def _accept(self) -> None:
        for _ in range(ACCEPTS_A_TURN):
            try:
                sock, (address, *_) = self._socket.accept()
            except (BlockingIOError, ConnectionAbortedError):
                return
            except OSError:  # out of descriptors or memory, which trying at once would not mend
                self.stop()
                self._pause = self._loop.call_later(PAUSE_SECONDS, self.start)
                return
            connection = Connection(self._server, self._pool, sock)
            if self._pool.add(connection, source_of(address)):
                self._opening.add(task := self._loop.create_task(self._open(connection, sock)))
                task.add_done_callback(self._opening.discard)
            else:
                sock.close()

    async def _open(self, connection: Connection, sock: socket.socket) -> None:
        try:
            await self._loop.connect_accepted_socket(
                lambda: connection,
                sock,
                ssl=self._tls() if self._tls else None,
                ssl_handshake_timeout=limits.HEAD_SECONDS if self._tls else None,
            )
        except (OSError, ConfigError):  # a failed handshake, or no keys to make one with
            self._pool.remove(connection)
            sock.close()
