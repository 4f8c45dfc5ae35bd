"""Whether the tenants that settings name exist. A setting for a misspelt name does nothing."""

from kvseal.core.boundary import tenant_label
from kvseal.core.keyring import Keyring
from kvseal_operator.api import names
from kvseal_operator.api.model import EVERYONE
from kvseal_operator.api.resources import SecureInferenceDeployment
from kvseal_operator.api.spelling import suggestion
from kvseal_operator.api.status import Status
from kvseal_operator.plan.plan import Plan
from kvseal_operator.plan.switch import annotated_tenants

UNKNOWN = "UnknownTenant"
MAX_SHOWN = 10


def named_tenants(sid: SecureInferenceDeployment) -> dict[str, str]:
    """Each name that a person has typed, and where. Blocked tenants come first."""
    spec = sid.spec
    in_spec = sorted(spec.tenants, key=lambda name: (not spec.tenants[name].blocked, name))
    named = dict.fromkeys(in_spec, "spec.tenants")
    for name in annotated_tenants(sid.metadata.annotations) or ():
        named.setdefault(name, names.TENANTS_DISABLED)
    for index, adapter in enumerate(spec.model.adapters):
        for name in sorted(set(adapter.tenants or ()) - {EVERYONE}):
            named.setdefault(name, f"spec.model.adapters[{index}].tenants")
    return named


def known_tenants(status: Status) -> set[str]:
    return {*status.tenants, *status.known_tenants}


def why_unknown(sid: SecureInferenceDeployment, status: Status, tenant: str) -> str:
    keys = sid.spec.identity.api_keys
    cause = f"the Secret {keys.secret_name} has no such entry" if keys else "no pod has seen it yet"
    return f"no such tenant is known ({cause}){suggestion(tenant, known_tenants(status))}"


def check_names(plan: Plan, ring: Keyring | None) -> None:
    """A name stays known once proved: a pod forgets, and a blocked tenant's key is removed."""
    named, status, before = named_tenants(plan.sid), plan.status, plan.sid.status
    known = set(status.tenants)
    if before.cache.identity == status.cache.identity:
        known |= known_tenants(before)
    purged = [purge.tenant for purge in status.owed_purges]
    purged += [purge.spec.tenant for purge in plan.observed.purges if not purge.status.outcome]
    asked = {*named, *filter(None, purged), *status.cache.tenant_generations}
    seen = {label for pod in plan.observed.reports.values() for label in pod.policy_tenants_seen}
    if ring and seen:
        known |= {name for name in asked - known if tenant_label(ring, name) in seen}
    plan.report(known_tenants=sorted(asked & known))

    unknown = [name for name in named if name not in known]
    for name in unknown[:MAX_SHOWN]:
        why = why_unknown(plan.sid, plan.status, name)
        plan.notice(UNKNOWN, f"{named[name]} names {name!r}, but {why}")
    if more := unknown[MAX_SHOWN:]:
        plan.notice(UNKNOWN, f"{len(more)} more names are unknown")
