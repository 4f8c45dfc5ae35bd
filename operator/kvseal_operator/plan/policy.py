"""The policy that pods follow live, and what a change of it sets off."""

import json
from dataclasses import replace

from kvseal.core.boundary import tenant_label
from kvseal.core.keyring import Keyring
from kvseal.core.policy import Policy, TenantPolicy
from kvseal_operator.api import names
from kvseal_operator.api.names import Object
from kvseal_operator.api.schema import seconds
from kvseal_operator.api.spec import Tenant
from kvseal_operator.manifests.mounted import identity_file, identity_flags, policy_map
from kvseal_operator.manifests.pod import reads_whole_policy
from kvseal_operator.plan.adapters import follow_adapters
from kvseal_operator.plan.generations import (
    generation_of,
    mounted_files,
    mounted_policy,
    raise_generation,
)
from kvseal_operator.plan.observed import name_of
from kvseal_operator.plan.plan import Plan
from kvseal_operator.plan.switch import tenants_off, why_all_off
from kvseal_operator.plan.tenants import check_names, named_tenants

# Past this many tenants leaving at once, one purge of everything is quicker.
MANY_TENANTS = 10


def plan_policy(plan: Plan, ring: Keyring | None) -> Policy:
    """Plan the policy. It follows the spec even in a stall, since the switch must always work."""
    _follow_switch(plan, ring)
    _follow_tenants(plan)
    files = _follow_identity(plan) | follow_adapters(plan)
    check_names(plan, ring)
    policy = _with_limits(plan, _policy(plan))
    plan.children.append(policy_map(plan.sid, policy, files, plan.installation))
    cache = plan.status.cache
    if policy.digest != cache.policy:
        plan.report(cache=cache.but(policy=policy.digest, changed_at=plan.now, confirmed=False))
        settings = json.loads(policy.dumps())
        tenants = {_label(ring, name): own for name, own in settings.pop("tenants", {}).items()}
        plan.record(
            "PolicyChanged", f"the policy is now {policy.digest}", **settings, tenants=tenants
        )
    return policy


def _label(ring: Keyring | None, tenant: str) -> str:
    return tenant_label(ring, tenant) if ring else "unlabelled"


def _policy(plan: Plan) -> Policy:
    spec, cache = plan.sid.spec, plan.status.cache
    tenants = {}
    # With no list of keys, only the gates can vouch for a name, and only for one in the policy.
    doubted = () if spec.identity.api_keys else named_tenants(plan.sid)
    for name in {*spec.tenants, *cache.disabled_tenants, *cache.tenant_generations, *doubted}:
        own = spec.tenants.get(name, Tenant())
        tenants[name] = TenantPolicy(
            blocked=own.blocked,
            cache=name not in cache.disabled_tenants,
            scope=own.scope or "Tenant",
            generation=cache.tenant_generations.get(name, 0),
        )
    return Policy(
        ttl=seconds(spec.cache.ttl),
        epoch=seconds(spec.cache.epoch),
        generation=plan.status.generation,
        enabled=cache.enabled,
        scope=spec.cache.scope,
        scrub=spec.cache.scrub,
        batching=spec.cache.batching,
        max_write_rate=spec.cache.store.bytes_a_second if spec.cache.store else None,
        tenants=tenants,
    )


def _with_limits(plan: Plan, policy: Policy) -> Policy:
    """Add tenants' limits and weights, unless a pod cannot read them and would stop serving."""
    spec = plan.sid.spec
    tenants = {
        name: replace(policy.tenants[name], weight=own.weight, max_requests=own.max_requests)
        for name, own in spec.tenants.items()
    }
    limited = replace(
        policy,
        max_tenant_requests=spec.gate.max_tenant_requests,
        tenants={**policy.tenants, **tenants},
    )
    if limited == policy or all(map(reads_whole_policy, _pods_and_templates(plan))):
        return limited
    restart = f"kubectl kvseal restart {plan.sid.metadata.name}"
    plan.notice(
        "LimitsWaiting", f"tenants' limits and weights wait for newer pods; run `{restart}`"
    )
    return policy


def _pods_and_templates(plan: Plan) -> list[Object]:
    """Those that run, and those that may start."""
    templates = [plan.status.pod_template, plan.status.stable and plan.status.stable.pod_template]
    return [*(json.loads(one.text) for one in templates if one), *plan.observed.serving_pods]


def _follow_switch(plan: Plan, ring: Keyring | None) -> None:
    """Turn caching off, or on under a new generation, so that what was wrong stays out."""
    why, off, was = why_all_off(plan.sid), tenants_off(plan.sid), plan.status.cache
    # The plugin turns the mounted policy off itself, so that may know more than status does.
    # If its generation is behind, a new one is on its way to the pods already.
    mounted = mounted_policy(plan.observed) or Policy()
    all_was_off = not was.enabled or (
        not mounted.enabled and mounted.generation >= generation_of(plan.status)
    )
    was_off = set(was.disabled_tenants) | {
        name
        for name, own in mounted.tenants.items()
        if not own.cache and mounted.for_tenant(name).generation >= generation_of(plan.status, name)
    }
    if why and was.enabled:
        plan.warn("CacheOff", f"caching is off: {why}", why=why)
    elif not why and all_was_off:
        plan.record("CacheOn", "caching is on again", generation=raise_generation(plan))
    for name in sorted(off.keys() - set(was.disabled_tenants)):
        label = _label(ring, name)
        plan.warn("CacheOff", f"caching is off for tenant {label}", tenant=label, why=off[name])
    for name in sorted(was_off - off.keys()):
        label, generation = _label(ring, name), raise_generation(plan, name)
        plan.record(
            "CacheOn",
            f"caching is on again for tenant {label}",
            tenant=label,
            generation=generation,
        )
    plan.report(cache=plan.status.cache.but(enabled=not why, disabled_tenants=sorted(off)))


def _follow_tenants(plan: Plan) -> None:
    spec, status = plan.sid.spec, plan.status
    keyed: list[str] = []
    secret = plan.observed.named.get(("Secret", spec.identity.secret_name or ""))
    if spec.identity.api_keys:
        keyed = sorted(secret.get("data", {})) if secret else status.tenants
    blocked = sorted(name for name, own in spec.tenants.items() if own.blocked)
    gone = (set(status.tenants) - set(keyed)) | (set(blocked) - set(status.cache.blocked_tenants))
    served = plan.sid.status.revision
    if served and len(gone) > MANY_TENANTS:
        plan.owe_purge(f"{len(gone)} tenants were removed or blocked")
    elif served:
        for name in sorted(gone):
            plan.owe_purge("the tenant was removed or blocked", name)
    version = secret["metadata"].get("resourceVersion") if secret else status.identity_version
    if keyed != status.tenants or version != status.identity_version:
        # Or a new or revoked key would wait for the kubelets' next round, about a minute away.
        plan.nudges += map(name_of, plan.observed.running_pods)
    plan.report(
        tenants=keyed, identity_version=version, cache=status.cache.but(blocked_tenants=blocked)
    )


def _follow_identity(plan: Plan) -> dict[str, str]:
    """The identity files. New settings start cold, since a name may now be another tenant's."""
    identity = plan.sid.spec.identity
    digest = names.digest(identity.chosen())
    if plan.status.cache.identity not in (None, digest):
        plan.record(
            "IdentityChanged", "the identity settings changed", generation=raise_generation(plan)
        )
    plan.report(cache=plan.status.cache.but(identity=digest))

    # Pods that mount another Secret keep their own file, for as long as any may start or run.
    in_use = json.dumps([pod["spec"] for pod in _pods_and_templates(plan)])
    kept = {
        n: text
        for n, text in mounted_files(plan.observed).items()
        if n.startswith("identity-") and n in in_use
    }
    return kept | {identity_file(identity): identity_flags(identity)}
