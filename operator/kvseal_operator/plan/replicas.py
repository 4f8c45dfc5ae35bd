"""Replicas of several pods: give each leader its workers, and replace the two together.

A container that fails needs nothing from here. The replica's other engines stop with it, and the
kubelets start them all again.
"""

import json

from kvseal_operator.api import names
from kvseal_operator.api.names import Object
from kvseal_operator.manifests import replica
from kvseal_operator.plan.observed import (
    Observed,
    has_ended,
    is_leader,
    is_leaving,
    is_serving,
    label,
    live_workers,
    name_of,
    owners,
)
from kvseal_operator.plan.plan import Plan


def plan_replicas(plan: Plan) -> None:
    alive = sorted(_alive(plan.observed.pods))
    plan.children += [replica.network_policy(plan.sid, name) for name in alive]
    for leader in plan.observed.leaders:
        if not is_serving(leader):
            # Kubernetes keeps a pod that has failed, and so would keep its workers and their GPUs.
            plan.deletions += filter(None, [_part(plan, leader, "StatefulSet")])
        elif is_leaving(leader):
            continue
        elif lost := [w for w in plan.observed.workers_of(leader) if is_leaving(w) or has_ended(w)]:
            _replace(plan, leader, lost[0])
        else:
            _complete(plan, leader)


def spent_policies(policies: list[Object], pods: list[Object]) -> list[Object]:
    """The NetworkPolicies of replicas that have no pod left."""
    alive = _alive(pods)
    return [one for one in policies if label(one, names.REPLICA) not in (None, *alive)]


def count_workers(observed: Observed, nodes: int) -> int:
    """How many workers could be ready: of the replicas that exist, and of those still to be made.

    A new leader is held until the operator has seen it, so this is never too few.
    """
    staying = [pod for pod in observed.serving_pods if not is_leaving(pod)]
    workers = {name for leader in staying for name in replica.worker_names(leader)}
    workers |= {name_of(pod) for pod in observed.workers if not is_leaving(pod)}
    return len(workers) + max(observed.sid.spec.replicas - len(staying), 0) * (nodes - 1)


def _alive(pods: list[Object]) -> set[str]:
    """The names of the replicas that have a pod which has not ended."""
    led = {replica.name_for(name_of(pod)) for pod in pods if is_leader(pod) and not has_ended(pod)}
    return led | {name for name, _ in live_workers(pods)}


def _replace(plan: Plan, leader: Object, worker: Object) -> None:
    """A new worker might find no room beside this leader, so they are scheduled afresh."""
    plan.deletions.append(leader)
    message = f"pod {name_of(worker)} is going, so its leader {name_of(leader)} goes too"
    plan.record("ReplicaReplaced", message, leader=name_of(leader), worker=name_of(worker))


def _complete(plan: Plan, leader: Object) -> None:
    sid = plan.sid
    plan.children.append(replica.service(sid, leader))
    policy = ("NetworkPolicy", replica.name_for(name_of(leader))) in plan.observed.named
    service, workers = (_part(plan, leader, kind) for kind in replica.OWNED_KINDS)
    # A worker starts at once, so it too waits for the policy.
    if policy and service and not workers and (template := _template_of(plan, leader)):
        plan.children.append(replica.workers(sid, leader, template))
    if policy and service and workers and replica.is_held(leader):
        plan.pod_patches.append(replica.release(leader))


def _part(plan: Plan, leader: Object, kind: str) -> Object | None:
    found = plan.observed.named.get((kind, replica.name_for(name_of(leader))))
    return found if found and leader["metadata"]["uid"] in owners(found) else None


def _template_of(plan: Plan, leader: Object) -> Object | None:
    """From status, and not from the pod, to which webhooks have added what they will add again."""
    status, wanted = plan.status, leader["metadata"]["annotations"].get(names.TEMPLATE)
    known = (one.pod_template for one in (status.newest, status.stable, *status.previous) if one)
    return next((json.loads(one.text) for one in known if one.inputs == wanted), None)
