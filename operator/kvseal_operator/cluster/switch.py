"""Turning caching off in the mounted policy itself, for when the operator may be down."""

from collections.abc import Callable
from dataclasses import replace
from datetime import UTC, datetime

from kvseal.core.errors import KvsealError
from kvseal.core.policy import Policy, TenantPolicy
from kvseal_operator.api import names
from kvseal_operator.api.names import Object
from kvseal_operator.api.status import CacheStatus
from kvseal_operator.cluster.api import Api, ApiError
from kvseal_operator.cluster.gates import ask_gates, nudge
from kvseal_operator.cluster.observe import running_pods_of
from kvseal_operator.manifests.mounted import POLICY_FILE, policy_name
from kvseal_operator.plan.confirmation import has_policy
from kvseal_operator.plan.observed import name_of, orphans

ATTEMPTS = 20


def retrying(write: Callable[[], object]) -> None:
    """Do a read and a versioned write again for as long as somebody else writes in between."""
    for left in reversed(range(ATTEMPTS)):
        try:
            write()
        except ApiError as error:
            if error.status != 409 or not left:
                raise
        else:
            return


def turn_off(api: Api, namespace: str, name: str, tenant: str | None) -> None:
    def write() -> None:
        found, policy = mounted(api, namespace, name)
        if tenant is None:
            policy = replace(policy, enabled=False)
        else:
            own = replace(policy.tenants.get(tenant, TenantPolicy()), cache=False)
            policy = replace(policy, tenants={**policy.tenants, tenant: own})
        version = {"resourceVersion": found["metadata"]["resourceVersion"]}
        change = {"metadata": version, "data": {POLICY_FILE: policy.dumps().decode()}}
        api.patch("ConfigMap", namespace, name_of(found), change)

    retrying(write)
    nudge(
        api, namespace, list(map(name_of, running_pods_of(api, namespace, name))), datetime.now(UTC)
    )


def still_caching(api: Api, namespace: str, name: str, known: CacheStatus) -> list[str]:
    """The pods that have not confirmed the mounted policy. Each is nudged again."""
    digest, pods = mounted(api, namespace, name)[1].digest, running_pods_of(api, namespace, name)
    # A network policy may let the operator reach the pods, and not the API server's proxy.
    if known.confirmed and known.policy == digest:
        return []
    reports = ask_gates(api, pods)
    stale = [pod for pod, report in reports.items() if report.policy != digest]
    nudge(api, namespace, stale, datetime.now(UTC))
    behind = [pod for pod in pods if not has_policy(pod, reports.get(name_of(pod)), digest)]
    behind += orphans(api.list("Pod", namespace, labelSelector=f"{names.PART_OF}={name}"))
    return list(map(name_of, behind))


def mounted(api: Api, namespace: str, name: str) -> tuple[Object, Policy]:
    found = api.get("ConfigMap", namespace, policy_name(name))
    if not found or found["metadata"].get("labels", {}).get(names.PART_OF) != name:
        raise KvsealError(f"{name} has no policy yet; the operator will make it with caching off")
    return found, Policy.loads(found.get("data", {}).get(POLICY_FILE, "").encode())
