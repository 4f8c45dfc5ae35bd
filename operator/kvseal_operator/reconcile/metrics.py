"""The operator's metrics: its own work, and each resource as it was last decided."""

from collections.abc import Iterator
from datetime import datetime
from typing import get_args

from prometheus_client import REGISTRY, Counter, Gauge, Histogram
from prometheus_client.core import GaugeMetricFamily
from prometheus_client.registry import Collector

from kvseal_operator.api.schema import span
from kvseal_operator.api.status import Outcome
from kvseal_operator.cluster.watch import Key
from kvseal_operator.plan.plan import Plan

LEADER = Gauge("kvseal_operator_leader", "1 in the replica that acts.")
RESOURCES = Gauge(
    "kvseal_operator_resources", "SecureInferenceDeployments that are being followed."
)
RECONCILES = Counter("kvseal_operator_reconciles", "Reconciles, by how they ended.", ["result"])
SECONDS = Histogram("kvseal_operator_reconcile_seconds", "How long a reconcile takes.")
PURGES = Counter("kvseal_operator_purges", "Purges that have ended.", ["outcome"])
# A gauge, since an alert would miss a new counter's first increase. It outlives its resource.
UNVERIFIED = Gauge(
    "kvseal_operator_purge_unverified_timestamp_seconds",
    "When a purge of a resource last ended unverified.",
    ["namespace", "resource"],
)

# They start at zero, or an alert on their increase would miss the first.
_ENDINGS = {f"Purge{outcome}": PURGES.labels(outcome) for outcome in get_args(Outcome)}

GAUGES = {
    "state": "1 for the condition that holds, with its reason.",
    "cache_enabled": "0 while the kill switch is off for every tenant.",
    "tenants_off": "Tenants for which an annotation has turned caching off.",
    "unconfirmed_pods": "Pods that have not confirmed the policy.",
    "purges_failing": "Purges that are waiting to try again.",
    "rotation_due_timestamp_seconds": "When the key should rotate. Absent if a Secret decides.",
}
Reading = tuple[str, dict[str, str], float]


def count_event(key: Key, reason: str, now: datetime) -> None:
    if reason == "PurgeUnverified":
        UNVERIFIED.labels(*key).set(now.timestamp())
    if ending := _ENDINGS.get(reason):
        ending.inc()


class Resources(Collector):
    def __init__(self) -> None:
        self._readings: dict[Key, list[Reading]] = {}

    def follow(self, key: Key, plan: Plan) -> None:
        self._readings[key] = list(_readings(plan))

    def forget(self, key: Key) -> None:
        self._readings.pop(key, None)

    def collect(self) -> Iterator[GaugeMetricFamily]:
        families = {
            n: GaugeMetricFamily(f"kvseal_resource_{n}", text) for n, text in GAUGES.items()
        }
        for (namespace, resource), readings in self._readings.copy().items():
            for name, labels, value in readings:
                where = {"namespace": namespace, "resource": resource}
                families[name].add_sample(families[name].name, where | labels, value)
        yield from families.values()


def _readings(plan: Plan) -> Iterator[Reading]:
    status, cache = plan.status, plan.status.cache
    for condition in status.conditions:
        if condition.status == "True":
            yield "state", {"condition": condition.type, "reason": condition.reason}, 1
    yield "cache_enabled", {}, cache.enabled
    yield "unconfirmed_pods", {}, len(cache.unconfirmed_pods)
    yield "purges_failing", {}, sum(moved.status.failing for moved in plan.purge_updates)
    if not (spec := getattr(plan.sid, "spec", None)):
        return
    # `cache: false` in the spec is a standing choice, and not a switch that somebody forgot.
    standing = {name for name, own in spec.tenants.items() if not own.cache}
    yield "tenants_off", {}, len(set(cache.disabled_tenants) - standing)
    if status.key_rotated_at and not spec.keys.secret_name:
        due = status.key_rotated_at + span(spec.keys.rotate_every)
        yield "rotation_due_timestamp_seconds", {}, due.timestamp()


EACH_RESOURCE = Resources()
REGISTRY.register(EACH_RESOURCE)
