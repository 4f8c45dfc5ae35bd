"""A replica of several pods: a Deployment's pod leads, and owns the rest, as in LeaderWorkerSet.

Each leader owns a StatefulSet of workers, and a Service by which they find it. It is not scheduled
until those and the replica's NetworkPolicy exist, so its ranks' ports are never open to all.
"""

import copy
import math
import re

from kvseal.engines.launch import nodes
from kvseal_operator.api import names
from kvseal_operator.api.names import Object
from kvseal_operator.api.placement import DisruptionBudget
from kvseal_operator.api.resources import SecureInferenceDeployment
from kvseal_operator.manifests import common, volumes
from kvseal_operator.manifests.containers import env
from kvseal_operator.manifests.placement import PREFERRED, REQUIRED
from kvseal_operator.manifests.pod import ADMIN_PORT, HTTP_PORT, REPLICA_PORT

OWNED_KINDS = ("Service", "StatefulSet")
# A user's label or annotation with this value is given the replica's name in its place.
PLACEHOLDER = "kvseal-replica"
GATE = {"name": names.REPLICA}
# A StatefulSet's name, with a hash, becomes a label.
LONGEST_NAME = 52


def count_of(pod: Object) -> int:
    """How many pods are in the replica of a leader, or of its template."""
    count = pod["metadata"].get("annotations", {}).get(names.NODES, "")
    return int(count) if re.fullmatch("[1-9][0-9]?", count) else 1


def name_for(leader: str) -> str:
    if len(leader) <= LONGEST_NAME:
        return leader
    return f"{leader[: LONGEST_NAME - 9]}-{names.digest(leader)[:8]}"


def worker_names(leader: Object) -> list[str]:
    name = name_for(leader["metadata"]["name"])
    return [f"{name}-{rank}" for rank in range(1, count_of(leader))]


def spread(template: Object, count: int, inputs: str) -> None:
    """Make a serving pod's template that of a replica of `count`. `inputs` is its digest."""
    template["metadata"]["annotations"] |= {names.NODES: str(count), names.TEMPLATE: inputs}
    place = env({nodes.COUNT: str(count), nodes.RANK: "0"})
    volumes.engine_of(template["spec"])["env"] += [*place, _field(nodes.LEADER, "status.podIP")]


def as_leader(template: Object) -> None:
    """Hold it until it has its workers. It goes where it fits, and their affinity follows it."""
    spec = template["spec"]
    spec["schedulingGates"] = [GATE]
    if affinity := spec["affinity"].get("podAffinity"):
        spec["affinity"]["podAffinity"] = {
            kind: [term for term in affinity.get(kind, ()) if not _follows_its_replica(term)]
            for kind in (REQUIRED, PREFERRED)
        }


def is_held(leader: Object) -> bool:
    return GATE in leader["spec"].get("schedulingGates", ())


def release(leader: Object) -> Object:
    """A patch that names a leader's replica, and lets it be scheduled."""
    meta = leader["metadata"]
    others = [gate for gate in leader["spec"]["schedulingGates"] if gate != GATE]
    own = {key: meta[key] for key in ("name", "resourceVersion")}
    tags = _tags(meta, name_for(meta["name"]))
    return {"metadata": own | tags, "spec": {"schedulingGates": others or None}}


def network_policy(sid: SecureInferenceDeployment, name: str) -> Object:
    """The ranks choose their ports as they start, so every port is closed but the gate's.

    It has no owner, since Kubernetes may delete what a pod or a resource owns while ranks still
    run. The operator deletes it after the replica's last pod.
    """
    own = {"matchLabels": {names.REPLICA: name}}
    ingress: list[Object] = [{"from": [{"podSelector": own}]}]
    # Policies add up, so this would undo the resource's own.
    if not sid.spec.network_policy:
        ingress.append(
            {"ports": [{"port": port} for port in (HTTP_PORT, ADMIN_PORT, REPLICA_PORT)]}
        )
    spec = {"podSelector": own, "policyTypes": ["Ingress"], "ingress": ingress}
    policy = common.child(sid, "networking.k8s.io/v1", "NetworkPolicy", name)
    policy["metadata"]["labels"][names.REPLICA] = name
    del policy["metadata"]["ownerReferences"]
    return policy | {"spec": spec}


def service(sid: SecureInferenceDeployment, leader: Object) -> Object:
    """Its name resolves to the leader, which has no address when its workers are made."""
    name = name_for(leader["metadata"]["name"])
    spec = {
        "clusterIP": "None",
        "selector": {names.REPLICA: name, names.NAME: sid.metadata.name},
        "publishNotReadyAddresses": True,
        "ipFamilyPolicy": "PreferDualStack",
    }
    return _owned(sid, leader, "v1", "Service", spec)


def workers(sid: SecureInferenceDeployment, leader: Object, template: Object) -> Object:
    """`template` is the one that the leader was made from."""
    name = name_for(leader["metadata"]["name"])
    spec = {
        "replicas": count_of(template) - 1,
        "ordinals": {"start": 1},
        "serviceName": "",
        "podManagementPolicy": "Parallel",
        "selector": {"matchLabels": {names.WORKER_OF: name}},
        "template": _worker(copy.deepcopy(template), name),
    }
    return _owned(sid, leader, "apps/v1", "StatefulSet", spec)


def disruption_budget(
    sid: SecureInferenceDeployment, budget: DisruptionBudget, workers: int
) -> Object:
    """Its spec, for all the pods: any one that goes takes a whole replica with it.

    A replica that is not whole has no more ready pods than it has workers. So with `workers` for
    all that exist, even in a surge, each ready pod beyond that number means a whole replica.
    """
    replicas = sid.spec.replicas
    if budget.max_unavailable is not None:
        spare = _of(budget.max_unavailable, replicas)
    else:
        spare = replicas - _of(budget.min_available or 0, replicas)
    selector = {
        "matchLabels": {names.PART_OF: sid.metadata.name},
        "matchExpressions": [{"key": names.REVISION, "operator": "Exists"}],
    }
    return {
        "selector": selector,
        "minAvailable": 0 if spare >= replicas else replicas - spare + workers,
    }


def _of(amount: int | str, replicas: int) -> int:
    """A share is rounded up, as Kubernetes does."""
    return amount if isinstance(amount, int) else math.ceil(replicas * int(amount[:-1]) / 100)


def _worker(pod: Object, name: str) -> Object:
    """The leader's pod, with no gate, and nothing that only a gate may read."""
    meta, spec = pod["metadata"], pod["spec"]
    del meta["labels"][names.NAME]
    for leaders_own in (names.ADMIN_TOKEN, names.NODES):
        meta["annotations"].pop(leaders_own, None)
    for section, tags in _tags(meta, name).items():
        meta[section] |= tags
    meta["labels"][names.WORKER_OF] = name

    engine = volumes.engine_of(spec)
    engine["env"] = [one for one in engine["env"] if one["name"] not in (nodes.RANK, nodes.LEADER)]
    engine["env"] += env({nodes.LEADER: name})
    engine["env"].append(_field(nodes.RANK, "metadata.labels['apps.kubernetes.io/pod-index']"))
    engine["readinessProbe"] = {"tcpSocket": {"port": nodes.READY_PORT}, "periodSeconds": 2}
    # One that is evicted works on, until its leader has drained.
    engine["lifecycle"] = {"preStop": {"httpGet": {"path": "/drained", "port": nodes.READY_PORT}}}
    spec["containers"] = [engine]
    mounts = [m for one in (*spec["initContainers"], engine) for m in one["volumeMounts"]]
    spec["volumes"] = volumes.mounted_by(mounts, spec["volumes"])
    return pod


def _tags(meta: Object, name: str) -> Object:
    """The labels and annotations that name a pod's replica."""
    tags = {
        section: {key: name for key, value in meta[section].items() if value == PLACEHOLDER}
        for section in ("labels", "annotations")
    }
    tags["labels"] = {k: v for k, v in tags["labels"].items() if not k.startswith(names.GROUP)}
    tags["labels"][names.REPLICA] = name
    return tags


def _follows_its_replica(term: Object) -> bool:
    return names.REPLICA in term.get("podAffinityTerm", term).get("matchLabelKeys", ())


def _field(name: str, path: str) -> Object:
    return {"name": name, "valueFrom": {"fieldRef": {"fieldPath": path}}}


def _owned(
    sid: SecureInferenceDeployment, leader: Object, api_version: str, kind: str, spec: Object
) -> Object:
    name, uid = leader["metadata"]["name"], leader["metadata"]["uid"]
    child = common.child(sid, api_version, kind, name_for(name))
    owner = {"apiVersion": "v1", "kind": "Pod", "name": name, "uid": uid, "controller": True}
    child["metadata"]["ownerReferences"] = [owner]
    return child | {"spec": spec}
