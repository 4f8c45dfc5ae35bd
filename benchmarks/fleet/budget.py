"""The trace on 8 replicas that share a store, under the product's write budget.

The store is a model, with the real one's lifetimes: an entry lasts `ttl` from its write or its last
load, and an epoch at most.
"""

import math
import statistics

from benchmarks import replay
from benchmarks.fleet.placement import BLOCKS, beside, hits, placed
from benchmarks.measure import KIB, Row
from kvseal import Keyring
from kvseal.core.policy import Policy
from kvseal.state.salts import Holder
from kvseal.transfer.budget import Budget

REPLICAS, KEYRINGS = 8, 3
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
    """One keyring's salts and places."""

    def __init__(self, requests, openings):
        self._requests, self._ring = requests, Keyring.generate()
        self._salts = replay.salts(requests, openings, self._ring, Policy())
        self._places = placed(requests, openings, self._ring, REPLICAS)
        self._blocks = sum(len(one.ids) for one in requests)
        self.no_store = hits(requests, self._salts, self._ring, self._places) / self._blocks

    def hit_ratio(self, part=None, kind=Budget):
        computed = self._blocks * (1 - self.no_store) / self._requests[-1].seconds / REPLICAS
        policy = Policy(max_write_rate=part and round(computed * BLOCK_BYTES / part))
        replicas = {
            at: replay.Replica(replay.Pool(BLOCKS), self._ring, policy) for at in {*self._places}
        }
        budgets = {at: kind(one.ledger, 1, one.clock) for at, one in replicas.items()}
        written, expiry, found = {}, {}, 0
        for request, salt, place in zip(self._requests, self._salts, self._places, strict=True):
            now, keys, budget = (
                request.seconds,
                [(salt.bucket, n) for n in request.whole],
                budgets[place],
            )
            cached = replicas[place].serve(request, salt)
            stored = [*(expiry.get(key, 0) > now for key in keys), False].index(False)
            found += max(cached, stored)
            budget.conversations.follow(replicas[place].ledger.snapshot)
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
