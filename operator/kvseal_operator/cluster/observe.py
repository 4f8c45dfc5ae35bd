"""Gathering the facts for one reconcile."""

import re
from collections.abc import Iterable, Iterator

from kvseal_operator.api import names
from kvseal_operator.api.names import Object
from kvseal_operator.api.resources import CachePurge, SecureInferenceDeployment
from kvseal_operator.cluster.api import Api
from kvseal_operator.cluster.gates import ask_gates
from kvseal_operator.manifests import replica
from kvseal_operator.manifests.config_maps import copies
from kvseal_operator.plan.decide import child_names
from kvseal_operator.plan.observed import (
    Name,
    Observed,
    is_leader,
    is_running,
    label,
    name_of,
    owners,
)
from kvseal_operator.plan.references import references

# A volume may give any text as a name, and the API server answers some with an error.
POSSIBLE_NAME = re.compile("[a-z0-9][a-z0-9.-]{0,252}")


def purges_of(api: Api, namespace: str, name: str) -> list[CachePurge]:
    found = api.list("CachePurge", namespace, fieldSelector=f"spec.target={name}")
    return [CachePurge.model_validate(purge) for purge in found]


def running_pods_of(api: Api, namespace: str, name: str) -> list[Object]:
    found = api.list("Pod", namespace, labelSelector=f"{names.NAME}={name}")
    return list(filter(is_running, found))


def parts_of(api: Api, namespace: str, name: str, kind: str) -> list[Object]:
    return api.list(kind, namespace, labelSelector=f"{names.PART_OF}={name}")


def observe(api: Api, sid: SecureInferenceDeployment) -> Observed:
    namespace, status = sid.metadata.namespace, sid.status
    wanted = [*child_names(sid), *((found.kind, found.name) for found in references(sid.spec))]
    stores = [r.store for r in (status.revision, status.stable and status.stable.revision) if r]
    stores += [retired.store for retired in status.retired]
    wanted += [("Secret", store.secret_name) for store in stores if store and store.secret_name]

    def labelled(kind: str) -> list[Object]:
        return parts_of(api, namespace, sid.metadata.name, kind)

    # Owners before what they make, so that a pod is never missed between the two.
    listed = [*labelled("ConfigMap"), *labelled("NetworkPolicy")]
    named = {(found["kind"], name_of(found)): found for found in listed}
    named |= _existing(api, namespace, [key for key in wanted if key not in named])
    # A copy's name is known only now, and something else may have it.
    copied = [("ConfigMap", copy.name) for copy in copies(sid, named)]
    named |= _existing(api, namespace, [key for key in copied if key not in named])
    purges = purges_of(api, namespace, sid.metadata.name)
    # To answer this, an API server may read every ReplicaSet in the namespace.
    purging = any(not purge.status.outcome for purge in purges)
    leaving = status.retired or purging or sid.metadata.deletion_timestamp
    replica_sets = labelled("ReplicaSet") if leaving else None
    jobs = [job for job in labelled("Job") if sid.metadata.uid in owners(job)]
    pods = labelled("Pod")
    for kind in replica.OWNED_KINDS if any(map(is_leader, pods)) else ():
        named |= {(kind, name_of(found)): found for found in labelled(kind)}
    return Observed(
        sid=sid,
        named=named,
        replica_sets=replica_sets,
        jobs=jobs,
        pods=pods,
        purges=purges,
        reports=ask_gates(api, list(filter(is_running, pods))),
        regions=dict(_regions(api, pods)),
    )


def _existing(api: Api, namespace: str, wanted: Iterable[Name]) -> dict[Name, Object]:
    return {
        (kind, name): found
        for kind, name in dict.fromkeys(wanted)
        if POSSIBLE_NAME.fullmatch(name) and (found := api.get(kind, namespace, name))
    }


def _regions(api: Api, pods: list[Object]) -> Iterator[tuple[str, str]]:
    for name in {pod["spec"].get("nodeName") for pod in pods if not label(pod, names.REVISION)} - {
        None
    }:
        if (node := api.get("Node", None, name)) and (region := label(node, names.REGION)):
            yield name, region
