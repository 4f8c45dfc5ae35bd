"""A pod's frame: who it runs as, where it may run, and the user's overlay."""

from itertools import product

from kvseal_operator.api import names
from kvseal_operator.api.names import Object
from kvseal_operator.api.resources import SecureInferenceDeployment
from kvseal_operator.manifests import common, mounted
from kvseal_operator.manifests.common import Installation
from kvseal_operator.manifests.containers import volume

USER = 65532
REQUIRED = "requiredDuringSchedulingIgnoredDuringExecution"
PREFERRED = "preferredDuringSchedulingIgnoredDuringExecution"
# What the vendors' operators and the clouds put on a node that has a GPU.
GPU_LABELS = (
    *("nvidia.com/gpu.present", "feature.node.kubernetes.io/amd-gpu"),
    *("cloud.google.com/gke-accelerator", "kubernetes.azure.com/accelerator"),
    *("k8s.amazonaws.com/accelerator", "karpenter.k8s.aws/instance-gpu-count"),
)
SERVING_ONLY = ("topologySpreadConstraints", "volumes", "resourceClaims")


def template(
    sid: SecureInferenceDeployment,
    installation: Installation,
    ours: Object,
    *,
    serving_labels: dict[str, str] | None = None,
    node_region: str | None = None,
) -> Object:
    """The user's overlay under our own pod spec. Without serving labels, it is a Job's."""
    overlay, tags = sid.spec.pod_template.spec.dump(), sid.spec.pod_template.metadata
    affinity = overlay.pop("affinity", {})
    if not serving_labels:
        # These spread serving pods out, and could leave no node for a Job.
        affinity = {key: affinity[key] for key in affinity.keys() & {"nodeAffinity"}}
        overlay = {key: value for key, value in overlay.items() if key not in SERVING_ONLY}
        if tolerations := _device_tolerations(sid):
            overlay["tolerations"] = [*overlay.get("tolerations", ()), *tolerations]
    policy = {"name": mounted.policy_name(sid.metadata.name), "optional": not serving_labels}
    pulls = [pull["name"] for pull in overlay.get("imagePullSecrets", ())]
    spec = overlay | ours
    spec |= {
        "affinity": _pinned(affinity, sid, node_region),
        "imagePullSecrets": [
            {"name": n} for n in dict.fromkeys([*pulls, *installation.pull_secrets])
        ],
        "volumes": [
            *overlay.get("volumes", ()),
            *ours.get("volumes", ()),
            volume("home"),
            volume("policy", configMap=policy),
        ],
        "automountServiceAccountToken": False,
        # A Service named vllm would otherwise set VLLM_PORT.
        "enableServiceLinks": False,
    }
    spec["securityContext"] = _security(overlay.get("securityContext", {}), spec, installation)
    labels = (tags.labels or {}) | common.labels(sid) | (serving_labels or {})
    annotations = (tags.annotations or {}) | {names.RUNTIME: installation.runtime_image}
    return {"metadata": {"labels": labels, "annotations": annotations}, "spec": spec}


def prefer_serving_nodes(sid: SecureInferenceDeployment, affinity: Object) -> None:
    """Add to a Job's affinity: a node that has a serving pod, or else one that may get one.

    Such a node needs the engine's image anyway, and no other can mount a ReadWriteOnce claim.
    """
    pods = {"matchLabels": {names.NAME: sid.metadata.name}}
    term = {"labelSelector": pods, "topologyKey": "kubernetes.io/hostname"}
    affinity["podAffinity"] = {PREFERRED: [{"weight": 100, "podAffinityTerm": term}]}
    if devices(sid) or sid.spec.pod_template.spec.resource_claims:
        nodes = affinity.get("nodeAffinity", {})
        with_gpus = [
            {"weight": 1, "preference": {"matchExpressions": [{"key": key, "operator": "Exists"}]}}
            for key in GPU_LABELS
        ]
        # The user's own preferences say where pods will go better than ours do.
        affinity["nodeAffinity"] = {PREFERRED: with_gpus} | nodes


def place_before_any_pod(sid: SecureInferenceDeployment, pod: Object, used: list[str]) -> None:
    """Place a Job that has no serving pod to follow. `used` are the nodes of the Jobs before it.

    The first asks for the engine's devices, which every scheduler and autoscaler heeds, whatever
    the nodes' labels. The next may not: beside a mesh's sidecar, the first still holds them.
    """
    if used:
        fields = [{"key": "metadata.name", "operator": "In", "values": [name]} for name in used]
        same = [{"weight": 100, "preference": {"matchFields": [one]}} for one in fields]
        nodes = pod["affinity"].setdefault("nodeAffinity", {})
        nodes[PREFERRED] = [*nodes.get(PREFERRED, ()), *same]
    elif wanted := first_jobs_devices(sid):
        resources = [*pod.get("initContainers", ()), *pod["containers"]][0]["resources"]
        resources["limits"] = resources.get("limits", {}) | wanted


def first_jobs_devices(sid: SecureInferenceDeployment) -> Object:
    """Part of that Job's name, so that scaling to zero replaces one that waits for them."""
    return devices(sid) if sid.spec.replicas != 0 else {}


def devices(sid: SecureInferenceDeployment) -> Object:
    """The engine's limits of extended resources, such as GPUs."""
    resources = sid.spec.engine.resources
    limits = (resources and resources.limits) or {}
    return {name: count for name, count in limits.items() if "/" in name}


def _device_tolerations(sid: SecureInferenceDeployment) -> list[Object]:
    """Some clusters taint their GPU nodes, and give these only to the pods that ask for a GPU."""
    return [{"key": name, "operator": "Exists", "effect": "NoSchedule"} for name in devices(sid)]


def _security(theirs: Object, spec: Object, installation: Installation) -> Object:
    """Who the pod runs as. The makers' images would run as root, so some id must be named."""
    security: Object = {"runAsNonRoot": True, "seccompProfile": {"type": "RuntimeDefault"}}
    ids = ["runAsUser", "runAsGroup"]
    if "fsGroup" in theirs or any(map(_is_writable_claim, spec["volumes"])):
        # A new volume belongs to root. Only the top is checked, or each start would walk it all.
        ids.append("fsGroup")
        security["fsGroupChangePolicy"] = "OnRootMismatch"
    if not installation.assigned_user_ids:
        security |= dict.fromkeys(ids, USER)
    return security | theirs


def _is_writable_claim(source: Object) -> bool:
    claim = source.get("persistentVolumeClaim", source.get("ephemeral"))
    return claim is not None and not claim.get("readOnly")


def _pinned(affinity: Object, sid: SecureInferenceDeployment, node_region: str | None) -> Object:
    """Add our demands to each of the user's alternatives."""
    demands = []
    for label, value in ((names.REGION, sid.spec.region), (names.ZONE, sid.spec.zone)):
        if value:
            # A cluster whose nodes have no such label must still run the pods.
            demands.append([_is(label, value), {"key": label, "operator": "DoesNotExist"}])
    if node_region and not sid.spec.region:
        demands.append([_is(names.REGION, node_region)])
    if not demands:
        return affinity
    nodes = affinity.get("nodeAffinity", {})
    theirs = nodes.get(REQUIRED, {}).get("nodeSelectorTerms") or [{}]
    terms = [
        term | {"matchExpressions": [*term.get("matchExpressions", ()), *choice]}
        for term in theirs
        for choice in product(*demands)
    ]
    return affinity | {"nodeAffinity": nodes | {REQUIRED: {"nodeSelectorTerms": terms}}}


def _is(label: str, value: str) -> Object:
    return {"key": label, "operator": "In", "values": [value]}
