"""One server: how to connect to it, its idle connections, and when to leave it alone."""

import contextlib
import functools
import os
import ssl
import time
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from typing import Any, Protocol, TypeAlias

from kvseal.core.errors import StoreError
from kvseal.store.backend import Reader, T
from kvseal.store.redis.connection import Command, Connection
from kvseal.store.redis.dial import Dialer
from kvseal.store.redis.replies import Reply, ServerError, any_error
from kvseal.store.redis.url import Login
from kvseal.store.redis.wire import Deadline

MAX_IDLE_CONNECTIONS = 32
# Seconds for which a server that timed out is not asked again. It doubles while that goes on.
FIRST_REST = 0.5
LONGEST_REST = 8.0

# One for each reply to wait for: its reader, or None to have it whole.
Readers: TypeAlias = Sequence[Reader[Any] | None]


class Call(Protocol):
    """Sends one command to a server, and gives its reply."""

    def __call__(self, *command: bytes, deadline: Deadline) -> Reply: ...


class Node:
    def __init__(self, dialer: Dialer, login: Login, db: int) -> None:
        self.endpoint = dialer.endpoint
        self._dialer, self._login, self._db = dialer, login, db
        self._idle: deque[Connection] = deque()
        self._pid = os.getpid()
        self._late_error: ServerError | None = None
        self._rest = 0.0
        self._resting_until = 0.0

    def call(self, *command: bytes, deadline: Deadline) -> Reply:
        return self.run([command], [None], deadline)[0]

    def post(self, commands: Sequence[Command], deadline: Deadline) -> None:
        """Send the commands and do not wait. It raises for an error in the replies to the last."""
        self.run(commands, [], deadline)
        error, self._late_error = self._late_error, None
        if error:
            raise StoreError(f"{self.endpoint}: {error}")

    def run(self, commands: Sequence[Command], readers: Readers, deadline: Deadline) -> list[Reply]:
        """Send the commands in one round trip. An error reply is returned; a fault is raised."""
        return self._attempt(deadline, lambda: self._run(commands, readers, deadline))

    @contextlib.contextmanager
    def pinned(self, deadline: Deadline) -> Iterator[Call]:
        """A `call` over one new connection, which is never replaced, so one server answers all.

        The idle connections are let go, since they may lead to the address's former server.
        """
        self.close()
        connection = self._attempt(deadline, lambda: self._connect(deadline))

        def call(*command: bytes, deadline: Deadline) -> Reply:
            exchange = functools.partial(self._exchange, connection, [command], [None], deadline)
            return self._attempt(deadline, exchange)[0]

        try:
            yield call
        finally:
            connection.close()

    def close(self) -> None:
        with contextlib.suppress(IndexError):
            while True:
                self._idle.pop().close()

    def _connect(self, deadline: Deadline) -> Connection:
        return Connection(self._dialer.dial(deadline), self._login, self._db, deadline)

    def _attempt(self, deadline: Deadline, work: Callable[[], T]) -> T:
        """Do the work unless the server is resting, and make any fault a StoreError."""
        if time.monotonic() < self._resting_until:
            raise StoreError(f"{self.endpoint}: timed out a moment ago")
        try:
            deadline.left()
        except TimeoutError:
            # Another server used up the time, which is no reason to rest this one.
            raise StoreError(f"{self.endpoint}: no time was left to ask it") from None
        try:
            result = work()
        except TimeoutError:
            # Threads that time out together are one failure, not many.
            if time.monotonic() >= self._resting_until:
                self._rest = min(2 * self._rest or FIRST_REST, LONGEST_REST)
                self._resting_until = time.monotonic() + self._rest
            self.close()
            raise StoreError(f"{self.endpoint}: timed out") from None
        except OSError as error:
            cause = error.strerror or "the connection was closed"
            raise StoreError(f"{self.endpoint}: {cause}") from None
        except (StoreError, UnicodeError) as error:
            raise StoreError(f"{self.endpoint}: {error}") from None
        self._rest = 0.0
        return result

    def _run(
        self, commands: Sequence[Command], readers: Readers, deadline: Deadline
    ) -> list[Reply]:
        if connection := self._reuse():
            try:
                return self._exchange_and_keep(connection, commands, readers, deadline)
            except (ConnectionError, ssl.SSLError):
                # The server restarted or dropped idle clients, so the others are stale too.
                self.close()
        return self._exchange_and_keep(self._connect(deadline), commands, readers, deadline)

    def _reuse(self) -> Connection | None:
        if self._pid != os.getpid():
            # These are the parent's: sharing one would mix up the two processes' replies.
            self.close()
            self._pid = os.getpid()
        try:
            return self._idle.pop()
        except IndexError:
            return None

    def _exchange(
        self,
        connection: Connection,
        commands: Sequence[Command],
        readers: Readers,
        deadline: Deadline,
    ) -> list[Reply]:
        try:
            late = connection.unread
            connection.send(commands, deadline)
            for _ in range(late):
                if isinstance(reply := connection.receive(), ServerError):
                    self._late_error = self._late_error or reply
            return list(map(connection.receive, readers))
        except BaseException:
            connection.close()
            raise

    def _exchange_and_keep(
        self,
        connection: Connection,
        commands: Sequence[Command],
        readers: Readers,
        deadline: Deadline,
    ) -> list[Reply]:
        replies = self._exchange(connection, commands, readers, deadline)
        # A new connection would log in afresh, or follow the host's name to the new primary.
        outdated = any_error(replies, ("NOAUTH", "READONLY"))
        if outdated or len(self._idle) >= MAX_IDLE_CONNECTIONS:
            connection.close()
        else:
            self._idle.append(connection)
        return replies
