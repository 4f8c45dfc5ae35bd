"""A trace of requests, as one tenant's, through the gate's salting and the ledger's lifetimes.

The clock is the trace's. Only the engine is a model: a prefix index over a pool that evicts the
least recently used block, and that answers at once.
"""

import gzip
import json
from collections import Counter, OrderedDict
from dataclasses import dataclass

from benchmarks.measure import BOUNDARY
from kvseal import Keyring
from kvseal.gate.salting import salt_of
from kvseal.gate.screening.engines import ROUTES
from kvseal.gate.screening.screened import screen
from kvseal.state.ledger import Ledger
from kvseal.state.pools import IdSpace
from kvseal.state.salts import Holder
from kvseal.state.snapshot import PolicySnapshot

BLOCK_TOKENS = 512


@dataclass(frozen=True)
class Request:
    seconds: float
    ids: list[int]
    """One for each block, which stands for the block and all before it."""
    tokens: int
    answer: int = 0

    @property
    def duration(self):
        """The seconds for which it is in flight, on an engine that gives 33 tokens a second."""
        return 1 + 0.03 * self.answer

    @property
    def whole(self):
        """An engine keeps no partial block."""
        return self.ids[: self.tokens // BLOCK_TOKENS]


def read(path):
    """A trace in Mooncake's format, gzipped or not."""
    with (gzip.open if path.suffix == ".gz" else open)(path, "rt") as lines:
        return [
            Request(
                one["timestamp"] / 1000, one["hash_ids"], one["input_length"], one["output_length"]
            )
            for one in map(json.loads, lines)
        ]


def messages_of(blocks):
    """The first block is taken for the system prompt, and the second for the user's opening."""
    roles = ["system", *["user", "assistant"] * len(blocks)]
    return [{"role": role, "content": str(one)} for role, one in zip(roles, blocks, strict=False)]


def as_chat(request):
    return _opening("/v1/chat/completions", {"messages": messages_of(request.ids)})


def as_completion(request):
    return _opening("/v1/completions", {"prompt": [request.ids[0]] * BLOCK_TOKENS})


def _opening(path, body):
    return screen(ROUTES["vllm"].find("POST", path), json.dumps(body).encode()).opening


class Pool:
    def __init__(self, size):
        self.size, self.index, self._keys = size + 1, {}, {}
        self._queue = OrderedDict()  # the next to go is first
        self._unused = list(range(size, 0, -1))

    def serve(self, scope, ids):
        """Returns the blocks that it hit, and those that it took for the rest."""
        hit, taken = [], []
        for id_ in ids:
            if (block := self.index.get((scope, id_))) is None:
                break
            del self._queue[block]
            hit.append(block)
        for id_ in ids[len(hit) :]:
            # One that has outlived the block before it can never be hit.
            self.unindex([self.index[scope, id_]] if (scope, id_) in self.index else ())
            if not self._unused:
                self.unindex([next(iter(self._queue))])
            taken.append(block := self._unused.pop())
            self.index[scope, id_], self._keys[block] = block, (scope, id_)
        self._queue.update(dict.fromkeys(reversed(hit + taken)))
        return hit, taken

    def unindex(self, blocks):
        for block in blocks:
            if block in self._keys:
                del self.index[self._keys.pop(block)], self._queue[block]
                self._unused.append(block)


def stock(trace, blocks=None):
    """Hits in each minute, with no salt and no lifetime."""
    pool, hits = _pool(trace, blocks), Counter()
    for request in trace:
        hits[request.seconds // 60] += len(pool.serve(None, request.whole)[0])
    return hits


class Replica:
    """A pool under the ledger's lifetimes."""

    def __init__(self, pool, ring, policy):
        self._pool, self._ring, self._policy, self.now = pool, ring, policy, 0.0
        self.ledger = Ledger(
            [IdSpace("kv", pool.size)], lambda _, ids: pool.unindex(ids), self.clock
        )

    def clock(self):
        return self.now

    def serve(self, request, salt):
        """Returns how many blocks it hit."""
        ledger, pool, kv, self.now = (
            self.ledger,
            self._pool,
            self.ledger.spaces["kv"],
            request.seconds,
        )
        ledger.follow(PolicySnapshot(self._policy, self._ring, int(self.now // self._policy.epoch)))
        ledger.expire()
        ticket = ledger.admit("request", Holder(salt, self._ring.identity))
        hit, taken = pool.serve(ticket.owner.number, request.whole)
        kv.share(hit)
        kv.allocate(taken)
        assert not kv.claim([(ticket, hit + taken)])
        pool.unindex(kv.release(dict.fromkeys(reversed(hit + taken), True)))
        ledger.dismiss(ticket)
        ledger.close_step()
        ledger.confirm_step()
        return len(hit)


def salts(trace, openings, ring, policy):
    pairs = zip(trace, openings, strict=True)
    return [salt_of(BOUNDARY, opening, ring, policy, one.seconds) for one, opening in pairs]


def sealed(trace, openings, policy, blocks=None, ring=None):
    """Hits in each minute. Each keyring gives the conversations other phases."""
    ring, hits = ring or Keyring.generate(), Counter()
    replica = Replica(_pool(trace, blocks), ring, policy)
    for request, salt in zip(trace, salts(trace, openings, ring, policy), strict=True):
        hits[request.seconds // 60] += replica.serve(request, salt)
    return hits


def on_average(trace, policy):
    """The hits that the same lifetimes allow in each minute, averaged over every phase.

    A block is hit if its last use was within `ttl`, and no epoch ended in between. The first block
    counts as always hit, since other conversations keep it warm.
    """
    used, hits = {}, Counter()
    for request in trace:
        for place, id_ in enumerate(request.whole):
            if (gap := request.seconds - used.get(id_, -policy.ttl)) < policy.ttl:
                hits[request.seconds // 60] += max(1 - gap / policy.epoch, 0) if place else 1
            used[id_] = request.seconds
    return hits


def kept(hits, of):
    """The share of another cache's hits: over the whole trace, and in the worst minute."""
    return hits.total() / of.total(), min(hits[minute] / n for minute, n in of.items() if n)


def _pool(trace, blocks):
    return Pool(blocks or sum(len(request.ids) for request in trace))
