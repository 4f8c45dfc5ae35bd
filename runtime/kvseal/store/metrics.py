"""The store's Prometheus metrics, in the default registry."""

import logging
import math
from typing import TypeVar

from prometheus_client import REGISTRY, Counter, Histogram

from kvseal.store.forking import LOCK

log = logging.getLogger("kvseal.store")

TIER = "store"
# Tenants past this many share the label "other".
MAX_TENANTS = 200

Metric = TypeVar("Metric", Counter, Histogram)


def _registered(metric: Metric) -> Metric:
    try:
        REGISTRY.register(metric)
    except ValueError:
        # A clash of names in the host's registry must not stop the host.
        log.warning("%s is not exported: the process already has a metric of that name", metric)
    return metric


def _counter(name: str, summary: str, *labels: str) -> Counter:
    return _registered(Counter(name, summary, ("tier", "tenant", *labels), registry=None))


def _histogram(name: str, summary: str, buckets: list[int], *labels: str) -> Histogram:
    return _registered(Histogram(name, summary, labels, buckets=buckets, registry=None))


HITS = _counter("kv_hit", "Entries that were found and opened.")
MISSES = _counter(
    "kv_miss",
    "Reads that found nothing usable, for a harmless reason: 'absent', 'store_fault', "
    "'unknown_key', 'just_expired', 'old_policy', 'too_large', 'disabled' or 'bad_config'.",
    "reason",
)
WRITES = _counter("kv_write", "Entries that were stored.")
REJECTS = {
    "region": _counter("kv_reject_region", "Authentic entries of another region."),
    "modelhash": _counter("kv_reject_modelhash", "Authentic entries of other model files."),
    "mismatch": _counter("kv_reject_mismatch", "Entries that were damaged, forged or misplaced."),
    "expired": _counter("kv_reject_expired", "Authentic entries long past their expiry."),
}
DROPPED = _counter(
    "kvseal_store_dropped_writes",
    "Entries that were not stored, for a reason such as 'write_rate', 'store_fault', 'too_large', "
    "'old_policy', 'disabled' or 'bad_config'.",
    "reason",
)
PAYLOAD = _histogram(
    "kvseal_store_payload_bytes",
    "The sizes of the payloads that were stored or opened.",
    [4**power for power in range(5, 15)],
    "operation",
)
REMAINING = _histogram(
    "kvseal_store_remaining_ttl_seconds",
    "How long an entry had left when it was hit.",
    [1, 5, 15, 30, 60, 120, 300, 600, 1800, 3600],
)
ABOVE_POLICY = _registered(
    Counter(
        "kvseal_store_ttl_above_policy",
        "Hits on an entry that had no TTL, or a longer one than the policy allows.",
        registry=None,
    )
)
PUT_PAYLOAD, GET_PAYLOAD = PAYLOAD.labels("put"), PAYLOAD.labels("get")


class TenantMetrics:
    """One tenant's series. LOCK keeps a fork from catching prometheus_client's own locks held."""

    def __init__(self, label: str) -> None:
        self.label = label
        self._hits = HITS.labels(TIER, label)
        self._writes = WRITES.labels(TIER, label)
        # They start at zero, or an alert on their increase would miss the first reject.
        self._rejects = {cause: metric.labels(TIER, label) for cause, metric in REJECTS.items()}

    def hit(self, size: int, remaining: float | None, ttl: float) -> None:
        with LOCK:
            self._hits.inc()
            GET_PAYLOAD.observe(size)
            if remaining is not None and remaining > ttl:
                ABOVE_POLICY.inc()
            if remaining is not None and remaining < math.inf:
                REMAINING.observe(remaining)

    def miss(self, reason: str) -> None:
        with LOCK:
            MISSES.labels(TIER, self.label, reason).inc()

    def reject(self, cause: str) -> None:
        with LOCK:
            self._rejects[cause].inc()

    def write(self, size: int) -> None:
        with LOCK:
            self._writes.inc()
            PUT_PAYLOAD.observe(size)

    def drop(self, reason: str) -> None:
        with LOCK:
            DROPPED.labels(TIER, self.label, reason).inc()


_tenants: dict[str, TenantMetrics] = {}


def tenant(label: str) -> TenantMetrics:
    if known := _tenants.get(label):
        return known
    with LOCK:
        if label not in _tenants and len(_tenants) >= MAX_TENANTS:
            label = "other"
        if label not in _tenants:
            _tenants[label] = TenantMetrics(label)
        return _tenants[label]
