"""All that was seen during a run. Times are on the monotonic clock."""

import json
import re
from collections import Counter, defaultdict
from dataclasses import dataclass, field
from typing import NamedTuple

from tests.soak.setups import Setup

REPLICAS, TTL, EPOCH = 2, 15, 40
# For a save that a stalled store takes late, and for a busy machine.
SLACK = 10
PREEMPTIONS = "vllm:num_preemptions|sglang:num_retracted_requests"


class Span(NamedTuple):
    subject: str | None
    began: float
    ended: float


class Purge(NamedTuple):
    """One that was recorded as done. `keys` matches the store keys that it was meant to delete."""

    tenant: str | None
    began: float
    ended: float
    keys: str
    generation: float


class Entry(NamedTuple):
    """A key of the store: when it was first and last seen, and the longest TTL that it had."""

    first: float
    last: float
    ttl: float


@dataclass
class Evidence:
    setup: Setup
    tenants: list
    rogues: list = field(default_factory=list)
    """The tenants that cause faults."""
    requests: list = field(default_factory=list)
    faults: list = field(default_factory=list)
    purges: list = field(default_factory=list)
    revision_purges: list = field(default_factory=list)
    killed: list = field(default_factory=list)
    """For each pod, a Span until the Service stopped sending to it."""
    corrupted: dict = field(default_factory=dict)
    """When each key was last damaged."""
    entries: dict = field(default_factory=dict)
    leftovers: list = field(default_factory=list)
    """What was still cached after a pause in the traffic."""
    logs: dict = field(default_factory=lambda: defaultdict(str))
    """By pod and container."""
    revisions: dict = field(default_factory=dict)
    restarted: dict = field(default_factory=dict)
    """When it was first seen, by pod, container and count."""
    counters: dict = field(default_factory=dict)
    """By pod and series."""
    rejects: list = field(default_factory=list)
    """For each rise of a reject counter, a Span between two scrapes."""
    memory: dict = field(default_factory=lambda: defaultdict(list))
    """By container and pod: (time, MiB)."""
    searched: Counter = field(default_factory=Counter)
    disclosed: dict = field(default_factory=dict)

    def search(self, source, text, now):
        """Texts are too many to keep, so each is searched as it comes."""
        self.searched[source] += len(text)
        for tenant in self.tenants + self.rogues:
            for kind, secret in vars(tenant).items():
                if (at := text.find(secret)) >= 0:
                    self.disclosed.setdefault(
                        (source, kind), (now, text[max(at - 200, 0) : at + 50])
                    )

    def access_lines(self):
        """Each with the pod that wrote it."""
        return [
            json.loads(line) | {"pod": pod}
            for (pod, container), text in list(self.logs.items())
            if container == "gate"
            for line in re.findall(r'\{"requestId".*\}', text)
        ]

    def pods(self):
        """The pod that served each request, by the request's id."""
        return {line["requestId"]: line["pod"] for line in self.access_lines()}

    def total(self, series):
        """Over all pods, of the series that the pattern matches."""
        return int(sum(n for (_, name), n in list(self.counters.items()) if re.match(series, name)))
