"""The trace on 8 replicas that share a store, under the product's write budget.

The store is a model, with the real one's lifetimes: an entry lasts `ttl` from its write or its last
load, and an epoch at most.
"""

import math
import statistics
from types import SimpleNamespace

from benchmarks import replay
from benchmarks.fleet.placement import beside, hits, placed
from benchmarks.measure import KIB, Row
from kvseal import Keyring
from kvseal.core.policy import Policy
from kvseal.state.salts import Holder
from kvseal.state.snapshot import PolicySnapshot
from kvseal.transfer.budget import Budget

REPLICAS, KEYRINGS = 8, 7
BLOCK_BYTES = replay.BLOCK_TOKENS * 128 * KIB
# The budget is one of so many of the blocks that the fleet computes with no store.
PARTS, TARGET_PART, TARGET = (18, 8, 4, 2), 8, 0.19


class FirstCome(Budget):
    """The peer: one token bucket that holds a second's worth."""

    _balance = math.inf

    def take(self, tenant, returns, blocks, block_bytes):
        rate, now = self._ledger.snapshot.policy.max_write_rate, self._clock()
        self._balance = min(self._balance + (now - self._filled_at) * rate, rate)
        granted = min(blocks, max(math.ceil(self._balance / block_bytes), 0))
        self._balance, self._filled_at = self._balance - granted * block_bytes, now
        return granted


class Fleet:
    """One keyring's salts and places, and the engines' own hits, which no store changes."""

    def __init__(self, requests, openings):
        self._ring = Keyring.generate()
        salts = replay.salts(requests, openings, self._ring, Policy())
        places = placed(requests, openings, self._ring, REPLICAS)
        cached = hits(requests, salts, self._ring, places)
        self._served = list(zip(requests, salts, places, cached, strict=True))
        self._blocks = sum(len(one.ids) for one in requests)
        self._computed = (self._blocks - sum(cached)) / requests[-1].seconds / REPLICAS
        self.no_store = sum(cached) / self._blocks

    def hit_ratio(self, part=None, kind=Budget):
        policy = Policy(max_write_rate=part and round(self._computed * BLOCK_BYTES / part))
        ledger, now = SimpleNamespace(snapshot=PolicySnapshot(policy, self._ring, 0)), 0.0
        budgets = {place: kind(ledger, 1, lambda: now) for _, _, place, _ in self._served}
        written, expiry, found = {}, {}, 0
        for request, salt, place, cached in self._served:
            now, budget = request.seconds, budgets[place]
            ledger.snapshot = PolicySnapshot(policy, self._ring, int(now // policy.epoch))
            keys = [(salt.bucket, id_) for id_ in request.whole]
            stored = [*(expiry.get(key, 0) > now for key in keys), False].index(False)
            found += max(cached, stored)
            budget.conversations.follow(ledger.snapshot)
            returns = budget.conversations.note(Holder(salt, self._ring.identity), request.whole)
            saved = budget.take(salt.tenant_label, returns, len(keys) - stored, BLOCK_BYTES)
            written |= dict.fromkeys(keys[stored : stored + saved], now)
            for key in keys[min(cached, stored) : stored + saved]:
                expiry[key] = min(now + policy.ttl, written[key] + policy.epoch)
        return found / self._blocks


def rows(_, trace):
    requests = replay.read(trace)
    openings = list(map(replay.as_chat, requests))
    fleets = [Fleet(requests, openings) for _ in range(KEYRINGS)]
    for part in PARTS:
        ours, theirs = (
            [one.hit_ratio(part, kind) for one in fleets] for kind in (Budget, FirstCome)
        )
        yield beside(name := f"hit ratio with a budget of 1/{part}", ours, "first come", theirs)
        if part == TARGET_PART:
            ratios = [one / TARGET for one in ours]
            yield Row(name, f"{statistics.median(ours):.1%}", f"target {TARGET:.0%}", ratios, 1)
    unlimited, none = [one.hit_ratio() for one in fleets], [one.no_store for one in fleets]
    yield beside("hit ratio with no budget", unlimited, "no store", none)
