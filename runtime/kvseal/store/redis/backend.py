"""The back end's operations as Redis commands, each sent to the server that holds its key."""

import contextlib
import functools
import math
import re
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from typing import TypeAlias

from kvseal.core.errors import StoreError
from kvseal.store.backend import Found, Reader, Sealed, T
from kvseal.store.redis import replication
from kvseal.store.redis.connection import Command
from kvseal.store.redis.node import Call, Node, Readers
from kvseal.store.redis.replies import (
    ProtocolError,
    Reply,
    ServerError,
    any_error,
    as_int,
    as_list,
    as_text,
)
from kvseal.store.redis.topology import Topology, endpoint, require_primary
from kvseal.store.redis.url import RedisUrl
from kvseal.store.redis.wire import Deadline

MAX_REDIRECTS = 4
# A page of this many keys fits in what a connection reads ahead.
SCAN_COUNT = b"750"
UNLINK_COUNT = 1000
# A replica says how far it has got once a second.
REPLICA_SECONDS = 10
# Replies after which the layout that chose the server can no longer be trusted.
STALE_LAYOUT = ("MOVED", "READONLY", "CLUSTERDOWN", "MASTERDOWN")


# A command's name, the key that chooses its server, and its arguments.
Request: TypeAlias = tuple[bytes, bytes, *tuple[bytes | Sealed, ...]]


class RedisBackend:
    def __init__(self, url: RedisUrl) -> None:
        self._timeout = url.timeout
        self._topology = Topology(url)

    def get(self, wanted: Sequence[tuple[str, Reader[T]]]) -> list[Found[T] | StoreError | None]:
        requests = [(name, key.encode()) for key, _ in wanted for name in (b"GET", b"PTTL")]
        readers = [each for _, reader in wanted for each in (reader, None)]
        replies = self._execute(requests, readers)
        return list(map(_found, (reader for _, reader in wanted), replies[::2], replies[1::2]))

    def exists(self, keys: Sequence[str]) -> list[bool]:
        replies = self._execute([(b"EXISTS", key.encode()) for key in keys])
        # A shard that is down hides only its own keys. If they come first, that is a fault.
        if replies and isinstance(replies[0], StoreError):
            raise replies[0]
        return [reply == 1 for reply in replies]

    def put(self, items: Sequence[tuple[str, Sealed]], ttl: float) -> list[bool]:
        lifetime = _milliseconds(ttl)
        replies = self._execute([(b"SET", k.encode(), v, b"PX", lifetime) for k, v in items])
        if replies and b"OK" not in replies:
            raise replies[0] if isinstance(replies[0], StoreError) else ProtocolError()
        return [reply == b"OK" for reply in replies]

    def touch(self, ttls: Mapping[str, float], hits: Mapping[str, int], hits_ttl: float) -> None:
        """A hit does not wait for this, so while a Cluster moves a slot, some of it is lost."""
        deadline = self._deadline()
        layout = self._topology.layout(deadline)
        batches: dict[Node, list[Command]] = defaultdict(list)
        for name, ttl in ttls.items():
            key = name.encode()
            batches[layout.owner(key)].append((b"PEXPIRE", key, _milliseconds(ttl)))
        for name, count in hits.items():
            key = name.encode()
            # A transaction, so that no counter ever exists without a lifetime.
            batches[layout.owner(key)] += [
                (b"MULTI",),
                (b"INCRBY", key, b"%d" % count),
                (b"PEXPIRE", key, _milliseconds(hits_ttl)),
                (b"EXEC",),
            ]
        faults = []
        for node, commands in batches.items():
            try:
                node.post(commands, deadline)
            except StoreError as fault:
                faults.append(fault)
        if faults:
            self._topology.forget()
            raise faults[0]

    def scan(self, start: str) -> Iterator[list[str]]:
        """Scan each primary over one connection, and raise if that ends before the whole scan has.

        A cursor means something only to the process that gave it. After a restart or a failover,
        another would take it without complaint, and skip keys.
        """
        pattern = re.sub(r"[\\*?\[\]]", r"\\\g<0>", start).encode() + b"*"
        primaries = self._primaries()
        with contextlib.ExitStack() as stack:
            calls = {
                node: stack.enter_context(node.pinned(self._deadline()))
                for node in primaries.values()
            }
            self._require_primaries(calls)
            # A page from each in turn, so that no server drops its connection as idle.
            cursors = dict.fromkeys(calls.values(), b"0")
            while cursors:
                for call in list(cursors):
                    command = (b"SCAN", cursors.pop(call), b"MATCH", pattern, b"COUNT", SCAN_COUNT)
                    position, keys, *_ = as_list(call(*command, deadline=self._deadline()), 2)
                    if (cursor := as_text(position).encode()) != b"0":
                        cursors[call] = cursor
                    yield [as_text(key) for key in as_list(keys)]
            self._require_primaries(calls)
        # A key could have moved from a server not yet scanned to one already done.
        if self._primaries().keys() != primaries.keys():
            raise StoreError("the store's servers changed during the scan; try again")

    def delete(self, keys: Sequence[str]) -> int:
        # UNLINK frees memory off the server's main thread. A Cluster takes one slot's keys at most.
        names = [key.encode() for key in keys]
        most = 1 if self._topology.layout(self._deadline()).clustered else UNLINK_COUNT
        requests: list[Request] = [
            (b"UNLINK", names[first], *names[first + 1 : first + most])
            for first in range(0, len(names), most)
        ]
        return sum(map(as_int, self._execute(requests)))

    def wait_for_replicas(self) -> None:
        deadline = Deadline(REPLICA_SECONDS + self._timeout)
        for node in self._primaries().values():
            with node.pinned(self._deadline()) as call:
                replication.wait(node.endpoint, functools.partial(self._role, call), deadline)

    def lifetimes(self, keys: Sequence[str]) -> list[float | None]:
        """The seconds that each key has left, or None if it is gone."""
        return [_left(as_int(ttl)) for ttl in self._execute([(b"PTTL", k.encode()) for k in keys])]

    def close(self) -> None:
        self._topology.close()

    def _deadline(self) -> Deadline:
        return Deadline(self._timeout)

    def _primaries(self) -> dict[tuple[str, tuple[int, ...]], Node]:
        """Every primary as of now, under its address and the slots at which its ranges start."""
        self._topology.forget()
        layout = self._topology.layout(self._deadline())
        if not layout.whole:
            raise StoreError("some of the Cluster's slots have no server")
        starts = defaultdict(list)
        for first, node in zip(layout.firsts, layout.owners, strict=True):
            starts[node].append(first)
        for node in starts if layout.clustered else ():
            members = as_text(node.call(b"CLUSTER", b"NODES", deadline=self._deadline()))
            if "->-" in members or "-<-" in members:
                raise StoreError("the Cluster is moving slots; try again when it has finished")
        return {(str(node.endpoint), tuple(firsts)): node for node, firsts in starts.items()}

    def _role(self, call: Call) -> Reply:
        return call(b"ROLE", deadline=self._deadline())

    def _require_primaries(self, calls: Mapping[Node, Call]) -> None:
        for node, call in calls.items():
            require_primary(node, call, self._deadline())

    def _execute(self, requests: Sequence[Request], readers: Readers = ()) -> list[Reply]:
        """Each request's answer or fault, in one round trip to each server that is concerned."""
        deadline = self._deadline()
        layout = self._topology.layout(deadline)
        readers = readers or [None] * len(requests)
        if requests and not layout.clustered:
            return self._send(layout.owners[0], requests, readers, False, deadline)
        answers: list[Reply] = [None] * len(requests)
        routes: dict[tuple[Node, bool], list[int]] = defaultdict(list)
        for index, request in enumerate(requests):
            routes[layout.owner(request[1]), False].append(index)
        for _ in range(1 + MAX_REDIRECTS):
            pending, routes = routes, defaultdict(list)
            for (node, asking), indices in pending.items():
                batch, its_readers = [requests[i] for i in indices], [readers[i] for i in indices]
                replies = self._send(node, batch, its_readers, asking, deadline)
                for index, reply in zip(indices, replies, strict=True):
                    answers[index] = reply
                    if isinstance(reply, ServerError) and reply.code in ("MOVED", "ASK"):
                        routes[self._redirection(reply, node)].append(index)
        return answers

    def _send(
        self,
        node: Node,
        commands: Sequence[Command],
        readers: Readers,
        asking: bool,
        deadline: Deadline,
    ) -> list[Reply]:
        if asking:
            commands = [each for command in commands for each in ((b"ASKING",), command)]
            readers = [each for reader in readers for each in (None, reader)]
        replies: list[Reply]
        try:
            replies = node.run(commands, readers, deadline)
            if any_error(replies, STALE_LAYOUT):
                self._topology.forget()
        except StoreError as fault:
            self._topology.forget()
            replies = [fault] * len(commands)
        return replies[1::2] if asking else replies

    def _redirection(self, reply: ServerError, sender: Node) -> tuple[Node, bool]:
        """Where a Cluster sent a request on to, and whether that is for this once only."""
        host, _, port = reply.words[-1].rpartition(":")
        return self._topology.node(endpoint(host, port, sender)), reply.code == "ASK"


def _found(reader: Reader[T], value: Reply, ttl: Reply) -> Found[T] | StoreError | None:
    if isinstance(value, Found):
        return Found(value.result, _left(ttl) if isinstance(ttl, int) else None)
    if isinstance(value, ServerError) and value.code == "WRONGTYPE":
        # Somebody put a list or a hash where an entry belongs. That is tampering, not a fault.
        return Found(reader(0, lambda count: b""))
    return value if value is None or isinstance(value, StoreError) else ProtocolError()


def _left(pttl: int) -> float | None:
    return pttl / 1000 if pttl >= 0 else math.inf if pttl == -1 else None


def _milliseconds(seconds: float) -> bytes:
    return b"%d" % max(1, seconds * 1000)
