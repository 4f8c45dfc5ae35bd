"""One whole decision about a SecureInferenceDeployment."""

from datetime import datetime

from kvseal.core.keyring import Keyring
from kvseal_operator.api.resources import SecureInferenceDeployment
from kvseal_operator.manifests import mounted, pod, serving
from kvseal_operator.manifests.common import Installation
from kvseal_operator.plan import purges
from kvseal_operator.plan.conditions import conditions
from kvseal_operator.plan.config_maps import prune_copies
from kvseal_operator.plan.confirmation import confirm
from kvseal_operator.plan.deletion import plan_deletion
from kvseal_operator.plan.faults import report_faults
from kvseal_operator.plan.key_files import check_key_files
from kvseal_operator.plan.keys import plan_keys, stored_ring
from kvseal_operator.plan.observed import Name, Observed, name_of, owners
from kvseal_operator.plan.plan import Obstacle, Plan
from kvseal_operator.plan.policy import plan_policy
from kvseal_operator.plan.references import RECHECK
from kvseal_operator.plan.replicas import plan_replicas, spent_policies
from kvseal_operator.plan.revision import plan_revision
from kvseal_operator.plan.rollout import plan_rollout
from kvseal_operator.plan.stopped import note_stopped_pods
from kvseal_operator.plan.store import note_store_files, report_store

PRUNED_KINDS = ("Deployment", "NetworkPolicy", "PodDisruptionBudget")


def _mounted_names(sid: SecureInferenceDeployment) -> list[Name]:
    name = sid.metadata.name
    return [("Secret", mounted.keys_name(name)), ("ConfigMap", mounted.policy_name(name))]


def child_names(sid: SecureInferenceDeployment) -> list[Name]:
    name = sid.metadata.name
    return [
        *_mounted_names(sid),
        ("Deployment", serving.deployment_name(name)),
        ("Deployment", serving.deployment_name(name, canary=True)),
        ("Service", name),
        ("Service", pod.siblings_name(name)),
        ("NetworkPolicy", name),
        ("PodDisruptionBudget", name),
    ]


def decide(
    observed: Observed,
    installation: Installation,
    now: datetime,
    spare: Keyring,
    refusal: Obstacle | None = None,
) -> Plan:
    """`spare` is fresh randomness."""
    plan = Plan(observed, installation, now, observed.sid.status, refusal)
    note_stopped_pods(plan)
    if deleted_at := observed.sid.metadata.deletion_timestamp:
        plan_deletion(plan, deleted_at)
    elif taken := [name for name in _mounted_names(plan.sid) if _is_anothers(observed, name)]:
        # Pods would mount a stranger's keys or policy.
        _refuse_name(plan, taken[0])
        _keep_the_switch(plan)
    else:
        plan.obstacles += [refusal] if refusal else []
        _serve(plan, spare)
    _keep_to_our_own(plan)
    policies = [found for (kind, _), found in observed.named.items() if kind == "NetworkPolicy"]
    plan.deletions += spent_policies(policies, observed.pods)
    return conclude(plan)


def conclude(plan: Plan) -> Plan:
    before, generation = plan.sid.status.conditions, plan.sid.metadata.generation
    worst = max(plan.obstacles, key=lambda obstacle: obstacle.stalled, default=None)
    state = worst or _serving(plan)
    if state.stalled and not any(
        (c.type, c.status, c.reason) == ("Stalled", "True", state.reason) for c in before
    ):
        plan.warn(state.reason, state.message)
    now_hold = conditions(before, generation, plan.now, state, ready=not worst)
    plan.report(observed_generation=generation, conditions=now_hold, warnings=plan.notices)
    return plan


def _serving(plan: Plan) -> Obstacle:
    """A warning takes the place of the reason, so that `kubectl get` shows it."""
    unit = "replicas" if plan.sid.spec.engine.nodes > 1 else "pods"
    count = f"{plan.status.ready_replicas} of {plan.status.replicas} {unit} serve"
    if first := next(iter(plan.notices), None):
        return Obstacle(first.reason, f"{count}; {first.message}")
    return Obstacle("Serving", count)


def _serve(plan: Plan, spare: Keyring) -> None:
    # First, because status gives the first cause, and none matters more.
    report_faults(plan)
    ring = plan_keys(plan, spare)
    purges.advance_purges(plan, ring)
    plan_revision(plan, ring)
    plan_policy(plan, ring)
    check_key_files(plan)
    plan_rollout(plan)
    plan_replicas(plan)
    report_store(plan)
    note_store_files(plan)
    if ring:
        confirm(plan, ring)
    else:
        plan.wait("MakingKeys", "the keyring is being made")
    purges.create_purges(plan)
    purges.keep_history(plan)
    prune_copies(plan)
    wanted = {(child["kind"], name_of(child)) for child in plan.children}
    for kind in PRUNED_KINDS if plan.status.revision else ():
        plan.deletions += [
            c for c in plan.observed.children(kind) if (kind, name_of(c)) not in wanted
        ]


def _keep_the_switch(plan: Plan) -> None:
    """A restore can take a running resource's keyring from it. The pods still follow the policy."""
    if plan.status.revision and plan.observed.ours(*_mounted_names(plan.sid)[1]):
        plan_policy(plan, ring := stored_ring(plan.observed))
        if ring:
            confirm(plan, ring)


def _keep_to_our_own(plan: Plan) -> None:
    children, plan.children = plan.children, []
    for child in children:
        found = plan.observed.named.get(name := (child["kind"], name_of(child)))
        # Its owner is the resource, the leader of a replica, or nobody.
        if found and not owners(child) <= owners(found):
            _refuse_name(plan, name)
        else:
            plan.children.append(child)
    jobs = {name_of(child) for child in plan.children if child["kind"] == "Job"}
    plan.deletions += [job for job in plan.observed.jobs if name_of(job) not in jobs]


def _is_anothers(observed: Observed, name: Name) -> bool:
    return name in observed.named and not observed.ours(*name)


def _refuse_name(plan: Plan, name: Name) -> None:
    advice = "delete it, or give this resource another name"
    plan.stall("NameTaken", f"{name[0]} {name[1]} exists and belongs to something else; {advice}")
    plan.wake_at(plan.now + RECHECK)
