"""Simulated servers for the probe: replicas with prefix caches, on a clock that is not real."""

import collections
import math
import random
from dataclasses import dataclass

from kvseal.probe.experiment import play_round
from kvseal.probe.plan import USUAL, Plan
from kvseal.probe.samples import Sample
from kvseal.probe.verdict import judge

BLOCK = 16
# In front of every prompt, and cached for everyone, as a gateway's system prompt may be.
TEMPLATE = 48


def quiet(rng):
    while True:
        yield 1


def noise(rng):
    while True:
        yield rng.lognormvariate(0, 0.2)


def stalls(rng):
    for factor in noise(rng):
        yield factor * (1 + 3 * rng.paretovariate(1.2) * (rng.random() < 0.1))


def warming(rng):
    """Each request is faster than the last, which convicts any server if the order is fixed."""
    factor = 100
    while True:
        factor *= 0.97
        yield factor * rng.lognormvariate(0, 0.01)


def wandering(rng):
    level = 0
    while True:
        level = 0.98 * level + rng.gauss(0, 0.15)
        yield math.exp(level)


def bursts(rng):
    busy = False
    for factor in noise(rng):
        busy ^= rng.random() < 0.05
        yield factor * (4 if busy else 1)


def beat(rng):
    """A slow request once in five, which is the length of a round."""
    while True:
        for factor in (1, 1, 3, 1, 1):
            yield factor * rng.lognormvariate(0, 0.02)


@dataclass(frozen=True)
class Fleet:
    replicas: int = 1
    leaking: int = 0  # how many of the replicas share their cache between tenants
    caching: bool = True
    load: object = noise
    counts: str = "none"  # or "true", or "per tenant", which hides a leak
    in_turn: bool = False  # or else a request goes to a replica at random
    routed: bool = False  # or to the one that its tenant, prefix and detour pick, as under kvseal
    slower_b: float = 1
    one_way: bool = False  # only B can read the other's
    leaked_share: float = 1  # of a prefix


class Servers:
    """A new prompt takes 100 ms on the first replica, and a hit 25 ms. Each next one is slower."""

    def __init__(self, fleet, rng):
        self.fleet, self.rng, self.load = fleet, rng, fleet.load(rng)
        self.senders = collections.defaultdict(set)
        self.homes, self.requests = {}, 0

    def ask(self, tenant, prompt):
        fleet, words = self.fleet, prompt.prefix.count(" ") + 1
        self.requests += 1
        replica = self.requests if fleet.in_turn else self.rng.randrange(fleet.replicas)
        if fleet.routed:
            replica = self.homes.setdefault((tenant, prompt.prefix, prompt.detour), replica)
        replica %= fleet.replicas
        senders = self.senders[replica, prompt.prefix]
        own = tenant in senders
        leaked = senders and replica < fleet.leaking and (tenant == "b" or not fleet.one_way)
        share = 1 if own else fleet.leaked_share if leaked else 0
        if fleet.caching:
            senders.add(tenant)
        seconds = (0.1 - 0.075 * share) * (1 + 0.1 * replica) * next(self.load)
        told = {"none": None, "true": share, "per tenant": own}[fleet.counts]
        return Sample(
            seconds=seconds * (fleet.slower_b if tenant == "b" else 1),
            prompt_tokens=TEMPLATE + words + 4,
            cached_tokens=None if told is None else TEMPLATE + int(told * words) // BLOCK * BLOCK,
        )


def sized(**flags):
    """Short prompts, since a simulated request's time does not depend on their length."""
    return Plan(**{**dict(USUAL), "words": 64, **flags})


def simulate(fleet, plan, seed):
    """The probe's own rounds, against simulated servers."""
    ask, rng = Servers(fleet, random.Random(f"servers {seed}")).ask, random.Random(seed)
    return [play_round(ask, number, plan, rng) for number in range(plan.rounds)]


def verdicts(fleet, plan, runs):
    found = (judge(simulate(fleet, plan, seed), plan) for seed in range(runs))
    return collections.Counter(each.verdict.value for each in found)
