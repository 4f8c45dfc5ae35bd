"""Which server holds which key: found by asking, and found again after any fault."""

import binascii
import bisect
from dataclasses import dataclass

from kvseal.core.errors import StoreError
from kvseal.store.redis.dial import Dialer
from kvseal.store.redis.node import Call, Node
from kvseal.store.redis.replies import ProtocolError, Reply, ServerError, as_int, as_list, as_text
from kvseal.store.redis.url import Endpoint, RedisUrl
from kvseal.store.redis.wire import Deadline

SLOTS = 16384
MAX_NAMED_FAULTS = 5


def key_slot(key: bytes) -> int:
    """A key's slot in a Cluster. No key of ours has a hash tag, since a prefix is escaped."""
    return binascii.crc_hqx(key, 0) % SLOTS


@dataclass(frozen=True)
class Layout:
    """Sorted ranges of hash slots. A server that stands alone holds them all."""

    firsts: list[int]
    lasts: list[int]
    owners: list[Node]
    clustered: bool

    def owner(self, key: bytes) -> Node:
        if not self.clustered:
            return self.owners[0]
        # If a slot has no owner, its neighbour's will say so.
        return self.owners[bisect.bisect(self.firsts, key_slot(key)) - 1]

    @property
    def whole(self) -> bool:
        return sum(self.lasts) - sum(self.firsts) + len(self.firsts) == SLOTS


class Topology:
    """The store's servers and their layout. Threads that race only repeat a discovery."""

    def __init__(self, url: RedisUrl) -> None:
        self._url = url
        self._nodes: dict[Endpoint, Node] = {}
        self._layout: Layout | None = None
        self._seeds = [
            Node(Dialer(seed, url.tls), url.sentinel_login, db=0)
            if url.service
            else self.node(seed)
            for seed in url.seeds
        ]
        self._informants = self._seeds

    def node(self, endpoint: Endpoint) -> Node:
        if known := self._nodes.get(endpoint):
            return known
        url = self._url
        # Servers announce IP addresses, which certificates seldom name. One that holds the
        # certificate of a host in the URL is as surely the store as that host is.
        aliases = [] if endpoint in url.seeds else [seed.host for seed in url.seeds]
        node = Node(Dialer(endpoint, url.tls, aliases), url.login, url.db)
        return self._nodes.setdefault(endpoint, node)

    def layout(self, deadline: Deadline) -> Layout:
        layout = self._layout
        if layout is None:
            layout = self._layout = self._discover(deadline)
        return layout

    def forget(self) -> None:
        self._layout = None

    def close(self) -> None:
        for node in (*self._seeds, *self._nodes.copy().values()):
            node.close()

    def _discover(self, deadline: Deadline) -> Layout:
        faults = []
        informants = self._informants
        for informant in informants:
            try:
                last = informant is informants[-1]
                layout = self._ask(informant, deadline if last else deadline.half())
            except StoreError as fault:
                faults.append(str(fault))
                continue
            # A Cluster outlives its seeds, and a server that has left it is let go.
            owners = layout.owners if layout.clustered else []
            self._informants = list(dict.fromkeys([informant, *self._seeds, *owners]))
            self._nodes = {
                endpoint: node
                for endpoint, node in self._nodes.copy().items()
                if node in self._informants or node in layout.owners
            }
            return layout
        # The next attempt starts elsewhere, since the first in line get the most time.
        self._informants = informants[1:] + informants[:1]
        raise StoreError("; ".join(dict.fromkeys(faults[:MAX_NAMED_FAULTS])))

    def _ask(self, node: Node, deadline: Deadline) -> Layout:
        if self._url.service:
            node = self._ask_sentinel(node, self._url.service, deadline)
        hello = _hello(node.call, node.endpoint, deadline)
        if hello.get("mode") == "cluster":
            return self._ask_cluster(node, deadline)
        if hello.get("mode") == "sentinel":
            raise StoreError(f"{node.endpoint} is a Sentinel; use redis+sentinel://HOSTS/NAME")
        # Writers would move between them after a fault, and a purge would verify only one.
        if len(set(self._url.seeds)) > 1 and not self._url.service:
            raise StoreError(f"{node.endpoint} is not in a Cluster, so the URL must name it alone")
        _refuse_replica(node, hello)
        return Layout([0], [SLOTS - 1], [node], clustered=False)

    def _ask_sentinel(self, sentinel: Node, service: str, deadline: Deadline) -> Node:
        command = (b"SENTINEL", b"GET-MASTER-ADDR-BY-NAME", service.encode())
        reply = sentinel.call(*command, deadline=deadline)
        if reply is None:
            raise StoreError(f"the Sentinel at {sentinel.endpoint} knows no service {service!r}")
        host, port, *_ = as_list(reply, 2)
        return self.node(endpoint(as_text(host), as_text(port), sentinel))

    def _ask_cluster(self, node: Node, deadline: Deadline) -> Layout:
        ranges = []
        for row in as_list(node.call(b"CLUSTER", b"SLOTS", deadline=deadline)):
            first, last, primary, *_ = as_list(row, 3)
            host, port, *_ = as_list(primary, 2)
            where = endpoint(as_text(host or b""), str(as_int(port)), node)
            ranges.append((as_int(first), as_int(last), where))
        if not ranges:
            raise StoreError(f"the Cluster at {node.endpoint} has no slots yet")
        firsts, lasts, endpoints = zip(*sorted(ranges), strict=True)
        return Layout(list(firsts), list(lasts), list(map(self.node, endpoints)), clustered=True)


def endpoint(host: str, port: str, informant: Node) -> Endpoint:
    """An address that a server gave. With no host, it means the server's own."""
    if not (port.isdigit() and len(port) <= 5 and int(port) < 65536 and host.isprintable()):
        raise ProtocolError
    return Endpoint(host or informant.endpoint.host, int(port))


def require_primary(node: Node, call: Call, deadline: Deadline) -> None:
    """Ask the server at the other end of `call`, which may have been demoted since it was found."""
    _refuse_replica(node, _hello(call, node.endpoint, deadline))


def _refuse_replica(node: Node, hello: dict[str, str]) -> None:
    """A replica takes no writes, and a purge of one would prove nothing."""
    if hello.get("role", "master") != "master":
        node.close()
        raise StoreError(f"{node.endpoint} is a replica, not the primary")


def _hello(call: Call, where: Endpoint, deadline: Deadline) -> dict[str, str]:
    """HELLO tells a server's mode and role, and unlike INFO or ROLE, no ACL can forbid it."""
    reply: Reply = call(b"HELLO", b"2", deadline=deadline)
    if isinstance(reply, ServerError):
        # Some proxies lack the command. They stand for a single server.
        if reply.code == "ERR":
            return {}
        raise StoreError(f"{where}: {reply}")
    fields = as_list(reply)
    pairs = zip(fields[::2], fields[1::2], strict=False)
    return {as_text(name): as_text(value) for name, value in pairs if isinstance(value, bytes)}
