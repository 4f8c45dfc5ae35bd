"""What the store's tests share: a boundary, a clock, and a view of the counters."""

import contextlib
import io
from collections import Counter
from dataclasses import replace
from types import SimpleNamespace

from kvseal import Boundary
from kvseal.store import metrics
from kvseal.store.connect import connect
from kvseal.store.redis.replies import Parser
from kvseal.store.redis.wire import Deadline, Wire

ACME = Boundary(
    tenant="acme-corp",
    model="glm-5.3",
    weights="1" * 64,
    tokenizer="2" * 64,
    revision="sha256:abc",
    region="lon1",
)
GLOBEX = replace(ACME, tenant="globex-corp")
TOKENS = [101, 7592, 2088, 102]
# No test that uses the real clock meets the turn of so long an epoch.
LONG_EPOCH = 10**9


class Clock:
    def __init__(self, now=1_800_000_000.0):
        self.now = now

    def __call__(self):
        return self.now


def _totals():
    totals = Counter()
    counters = [metrics.HITS, metrics.MISSES, metrics.WRITES, metrics.DROPPED]
    for counter in (*counters, *metrics.REJECTS.values()):
        for sample in counter.collect()[0].samples:
            if sample.name.endswith("_total"):
                name = sample.name.removesuffix("_total").replace("kvseal_store_", "")
                reason = sample.labels.get("reason")
                totals[f"{name}:{reason}" if reason else name] += int(sample.value)
    return totals


@contextlib.contextmanager
def counting():
    """Afterwards it holds each counter that rose, such as {"kv_miss:absent": 1}."""
    before, risen = _totals(), {}
    yield risen
    risen.update(_totals() - before)


def parsing(data, most=1 << 20):
    """A function that gives the next reply in `data`, which arrives `most` bytes at a time."""
    stream = io.BytesIO(data)
    sock = SimpleNamespace(
        settimeout=lambda seconds: None,
        recv_into=lambda buffer: stream.readinto(buffer[:most]),
        close=stream.close,
    )
    return Parser(Wire(sock, Deadline(60))).read


class Raw:
    """A back end's bytes, as somebody with access to the store would see and change them."""

    def __init__(self, backend):
        self.backend = connect(backend) if isinstance(backend, str) else backend

    def keys(self, start="kv:"):
        return sorted({key for page in self.backend.scan(start) for key in page})

    def get(self, key):
        def whole(size, read):
            return b"".join(iter(lambda: bytes(read(size)), b""))

        return self.backend.get([(key, whole)])[0].result

    def ttl(self, key):
        return self.backend.get([(key, lambda size, read: None)])[0].ttl

    def set(self, key, value, ttl=10**6):
        assert self.backend.put([(key, bytes(value))], ttl) == [True]

    def written_by(self, put):
        """The one key that `put` adds."""
        before = set(self.keys())
        assert put()
        [key] = set(self.keys()) - before
        return key
