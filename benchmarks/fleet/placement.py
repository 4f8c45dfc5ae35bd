"""The trace on many replicas with no store, placed by the gate's own code."""

import heapq
import random
import statistics
from collections import Counter, defaultdict

from benchmarks import replay
from benchmarks.hits import POOLS
from benchmarks.measure import BOUNDARY, Row
from kvseal import Keyring
from kvseal.core.policy import Policy
from kvseal.gate.routing.placement import choose, conversation_key

BLOCKS = POOLS["8B on an H100"]
KEYRINGS = 3


def rows(_, trace):
    requests = replay.read(trace)
    openings, blocks = list(map(replay.as_chat, requests)), sum(len(one.ids) for one in requests)
    for count in (8, 16):
        ours, pooled, service, busiest = [], [], [], []
        for seed in range(KEYRINGS):
            ring = Keyring.generate()
            salts = replay.salts(requests, openings, ring, Policy())
            places = placed(requests, openings, ring, count)
            at_random = random.Random(seed).choices(range(count), k=len(requests))
            ours.append(sum(hits(requests, salts, ring, places)) / blocks)
            service.append(sum(hits(requests, salts, ring, at_random)) / blocks)
            in_one = hits(requests, salts, ring, [0] * len(requests), count * BLOCKS)
            pooled.append(sum(in_one) / blocks)
            busiest.append(max(Counter(places).values()) * count / len(requests))
        name = f"fleet of {count}"
        yield beside(f"{name}: hit ratio", ours, "one pooled cache", pooled, 0.92)
        yield beside(f"{name}: hit ratio", ours, "a Service", service, 2.5)
        most = f"{statistics.median(busiest) * len(requests) / count:,.0f} requests"
        mean = f"the mean {len(requests) / count:,.0f}"
        yield Row(f"{name}: the busiest replica", most, mean, busiest, at_most=1.15)


def placed(requests, openings, ring, count):
    """Each request's replica."""
    loads, digest = {f"replica-{number}": 0 for number in range(count)}, BOUNDARY.digest(ring)
    running, endings, places = defaultdict(list), [], []
    for request, opening in zip(requests, openings, strict=True):
        while endings and endings[0][0] <= request.seconds:
            _, key, place = heapq.heappop(endings)
            loads[place] -= 1
            running[key].remove(place)
        key = conversation_key(ring, digest, opening)
        places.append(place := choose(key, loads, running[key]))
        loads[place] += 1
        running[key].append(place)
        heapq.heappush(endings, (request.seconds + request.duration, key, place))
    return places


def hits(requests, salts, ring, places, blocks=BLOCKS):
    """The blocks that each request hits in its engine."""
    replicas = {place: replay.Replica(replay.Pool(blocks), ring, Policy()) for place in set(places)}
    served = zip(requests, salts, places, strict=True)
    return [replicas[place].serve(request, salt) for request, salt, place in served]


def beside(name, ours, peer, theirs, at_least=None):
    """Two hit ratios, each from several runs."""
    ratios = [mine / other for mine, other in zip(ours, theirs, strict=True)]
    ours, theirs = (f"{statistics.median(one):.1%}" for one in (ours, theirs))
    return Row(name, ours, f"{peer} {theirs}", ratios, at_least)
