"""Generations. They only rise, and state of an earlier one is never used again."""

from kvseal.core.errors import ConfigError
from kvseal.core.policy import Policy
from kvseal_operator.api.status import Status
from kvseal_operator.manifests.mounted import POLICY_FILE, policy_name
from kvseal_operator.plan.observed import Observed
from kvseal_operator.plan.plan import Plan


def mounted_files(observed: Observed) -> dict[str, str]:
    found = observed.ours("ConfigMap", policy_name(observed.sid.metadata.name)) or {}
    return dict(found.get("data", {}))


def mounted_policy(observed: Observed) -> Policy | None:
    try:
        return Policy.loads(mounted_files(observed).get(POLICY_FILE, "").encode())
    except ConfigError:
        return None


def generation_of(status: Status, tenant: str | None = None) -> int:
    """One counter serves everyone, so a tenant's generation is the greater of two numbers."""
    own = status.cache.tenant_generations.get(tenant, 0) if tenant else 0
    return max(status.generation, own)


def next_generation(plan: Plan) -> int:
    return max([plan.status.generation, *plan.status.cache.tenant_generations.values()]) + 1


def raise_generation(plan: Plan, tenant: str | None = None, to: int | None = None) -> int:
    cache, raised = plan.status.cache, to or next_generation(plan)
    if tenant is None:
        ahead = {name: own for name, own in cache.tenant_generations.items() if own > raised}
        plan.report(generation=raised, cache=cache.but(tenant_generations=ahead))
    else:
        plan.report(cache=cache.but(tenant_generations=cache.tenant_generations | {tenant: raised}))
    return raised
