"""What each running pod says of itself: what it has loaded, and what it has counted."""

from prometheus_client.parser import text_string_to_metric_families

from kvseal_operator.api import names
from kvseal_operator.api.names import Object
from kvseal_operator.cluster.api import Api, ApiError
from kvseal_operator.cluster.gates import ask_gates, by_proxy
from kvseal_operator.cluster.observe import parts_of
from kvseal_operator.evidence.document import Counts, Evidence, Pod
from kvseal_operator.manifests.replica import name_for
from kvseal_operator.plan.confirmation import has_policy
from kvseal_operator.plan.observed import (
    PodReport,
    created,
    is_running,
    label,
    live_workers,
    name_of,
)

CAUSES = ("region", "modelhash", "mismatch", "expired")


def add_pods(evidence: Evidence, api: Api) -> None:
    every = parts_of(api, evidence.namespace, evidence.name, "Pod")
    pods = list(filter(is_running, every))
    reports, policy = ask_gates(api, pods), evidence.lifetimes and evidence.lifetimes.policy
    evidence.pods = []
    for pod in pods:
        seen = _described(pod)
        if report := reports.get(seen.name):
            follows = has_policy(pod, report, policy) if policy else None
            seen = seen.but(key_id=report.current_key, follows_policy=follows, fault=report.fault)
        else:
            evidence.lacks("pods", f"pod {seen.name} did not answer, or may not be asked")
        evidence.pods.append(seen)
    leaders = {name_for(seen.name): seen for seen in evidence.pods}
    for replica, pod in live_workers(every):
        evidence.pods.append(_worker(evidence, pod, leaders.get(replica), reports))

    evidence.rejects = list(filter(None, (_counts(evidence, api, pod) for pod in pods))) or None
    if not pods:
        evidence.lacks("rejects", "no pod is running")


def _described(pod: Object) -> Pod:
    return Pod(
        name=name_of(pod),
        revision=label(pod, names.REVISION),
        runtime=pod["metadata"].get("annotations", {}).get(names.RUNTIME),
        started_at=created(pod),
    )


def _worker(
    evidence: Evidence, pod: Object, leader: Pod | None, reports: dict[str, PodReport]
) -> Pod:
    """Its ranks follow the policy that its leader's engine does, so the two confirm together."""
    seen = _described(pod).but(worker_of=leader and leader.name)
    if leader and (report := reports.get(leader.name)):
        for own in report.workers:
            if own.name == seen.name:
                return seen.but(key_id=own.current_key, follows_policy=leader.follows_policy)
    evidence.lacks("pods", f"no leader answered for pod {seen.name}")
    return seen


def _counts(evidence: Evidence, api: Api, pod: Object) -> Counts | None:
    name = name_of(pod)
    try:
        text = by_proxy(api, pod, "metrics")
        samples = [s for family in text_string_to_metric_families(text) for s in family.samples]
    except (ApiError, ValueError) as error:
        evidence.lacks("rejects", f"pod {name} gave no metrics: {error}")
        return None
    if not any(sample.name == "kvseal_violations_total" for sample in samples):
        evidence.lacks("rejects", f"the engine of pod {name} gave no metrics")
        return None
    wanted = evidence.tenant_label
    tenants = {s.labels.get("tenant") for s in samples if s.name.startswith("kv_reject_")}
    if wanted and wanted not in tenants and "other" in tenants:
        evidence.lacks("rejects", f"pod {name} has too many tenants to count this one apart")
        return None

    def total(metric: str, **labels: str) -> int:
        return sum(
            int(sample.value)
            for sample in samples
            if sample.name == f"{metric}_total" and labels.items() <= sample.labels.items()
        )

    whose = {"tenant": wanted} if wanted else {}
    return Counts(
        pod=name,
        rejects={cause: total(f"kv_reject_{cause}", **whose) for cause in CAUSES},
        violations=total("kvseal_violations"),
        self_tests_passed=total("kvseal_self_tests", result="passed"),
        self_tests_failed=total("kvseal_self_tests", result="failed"),
    )
