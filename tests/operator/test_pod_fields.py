"""Which of a pod's fields a resource takes, and what they become in its pods and Jobs."""

import pytest
from kubernetes import client

from kvseal_operator.api.crds import crds, schema_of
from kvseal_operator.api.refused_fields import refusal_of
from kvseal_operator.api.resources import SecureInferenceDeployment
from kvseal_operator.manifests.common import Installation
from kvseal_operator.manifests.jobs import image_job
from kvseal_operator.plan.preview import children
from tests.operator.space import DIGEST, ENGINE, manifest

GROUPS = {"runAsUser": 1000, "fsGroup": 2000, "supplementalGroups": [44, 109]}
ENV = [
    {"name": "POD_NAME", "valueFrom": {"fieldRef": {"fieldPath": "metadata.name"}}},
    {"name": "OMP_NUM_THREADS", "valueFrom": {"resourceFieldRef": {"resource": "limits.cpu"}}},
]
CLAIMS = [{"name": "gpus", "resourceClaimTemplateName": "eight-gpus"}]
KERNELS = {"name": "kernels", "image": {"reference": f"example.com/kernels@{DIGEST}"}}
GPU_POD = {
    "engine": {
        "env": ENV,
        "resources": {"claims": [{"name": "gpus"}]},
        "securityContext": {"capabilities": {"add": ["IPC_LOCK"]}},
        "volumeMounts": [{"name": "kernels", "mountPath": "/kernels"}],
    },
    "podTemplate": {
        "spec": {"resourceClaims": CLAIMS, "securityContext": GROUPS, "volumes": [KERNELS]}
    },
}
CONFINED = {"runAsNonRoot": True, "seccompProfile": {"type": "RuntimeDefault"}}


def pods(assigned=False, **spec):
    """The specs of a serving pod and of a Job's."""
    sid = SecureInferenceDeployment.model_validate(manifest(**spec))
    installation = Installation("kvseal", assigned_user_ids=assigned)
    (deployment,) = (one for one in children(sid, installation) if one["kind"] == "Deployment")
    job = image_job(sid, ENGINE, installation)
    return [one["spec"]["template"]["spec"] for one in (deployment, job)]


def test_what_a_gpu_pod_asks_for_reaches_the_engine_and_no_other_container():
    pod, _ = pods(**GPU_POD)
    engine, gate = pod["containers"]
    assert (pod["resourceClaims"], KERNELS in pod["volumes"]) == (CLAIMS, True)
    assert engine["resources"]["claims"] == [{"name": "gpus"}]
    assert all(entry in engine["env"] for entry in ENV)
    assert engine["securityContext"]["capabilities"] == {"drop": ["ALL"], "add": ["IPC_LOCK"]}
    for other in (gate, *pod["initContainers"]):
        assert other["securityContext"]["capabilities"] == {"drop": ["ALL"]}
        assert "claims" not in other["resources"]


@pytest.mark.parametrize(
    ("claim", "read_only", "volumes"),
    [("models", True, 1), ("models", False, 2), ("other", True, 2)],
)
def test_the_models_claim_is_one_volume_though_the_engine_reads_it_twice(claim, read_only, volumes):
    mine = {"name": "mine", "persistentVolumeClaim": {"claimName": claim}}
    mount = {"name": "mine", "mountPath": "/mnt", "readOnly": read_only}
    pod, _ = pods(engine={"volumeMounts": [mount]}, podTemplate={"spec": {"volumes": [mine]}})
    claims = {
        v["name"]: v["persistentVolumeClaim"]
        for v in pod["volumes"]
        if "persistentVolumeClaim" in v
    }
    mounted = pod["containers"][0]["volumeMounts"][-1]
    assert (len(claims), mounted["mountPath"], mounted["readOnly"]) == (volumes, "/mnt", read_only)
    assert claims[mounted["name"]]["claimName"] == claim


def test_a_job_reads_files_as_the_pods_do_and_takes_no_device():
    pod, job = pods(**GPU_POD)
    ours = {"runAsGroup": 65532, "fsGroupChangePolicy": "OnRootMismatch"}
    assert job["securityContext"] == pod["securityContext"] == CONFINED | ours | GROUPS
    assert "resourceClaims" not in job


@pytest.mark.parametrize(
    "spec",
    [
        {"model": {"uri": "hf://a/b", "cacheClaimName": "cache"}},
        {"podTemplate": {"spec": {"volumes": [{"name": "scratch", "ephemeral": {}}]}}},
    ],
)
def test_a_pod_that_writes_to_a_claim_names_its_ids_unless_the_cluster_assigns_them(spec):
    usual = CONFINED | {"fsGroupChangePolicy": "OnRootMismatch"}
    ids = dict.fromkeys(["runAsUser", "runAsGroup", "fsGroup"], 65532)
    assert pods(**spec)[0]["securityContext"] == usual | ids
    assert [pod["securityContext"] for pod in pods(assigned=True, **spec)] == [usual, CONFINED]


@pytest.mark.parametrize(
    ("path", "model"),
    [
        ("podTemplate.spec", client.V1PodSpec),
        ("podTemplate.spec.securityContext", client.V1PodSecurityContext),
        ("podTemplate.spec.volumes", client.V1Volume),
        ("engine.securityContext", client.V1SecurityContext),
        ("engine.securityContext.capabilities", client.V1Capabilities),
        ("engine.resources", client.V1ResourceRequirements),
        ("engine.volumeMounts", client.V1VolumeMount),
        ("engine.env.valueFrom", client.V1EnvVarSource),
        ("engine.env.valueFrom.secretKeyRef", client.V1SecretKeySelector),
    ],
)
def test_each_field_that_kubernetes_has_is_taken_or_refused_with_a_reason(path, model):
    section = schema_of(crds()[0])["properties"]["spec"]
    for step in path.split("."):
        section = section["properties"][step]
        section = section.get("items", section)
    assert section["properties"].keys() == {*model.attribute_map.values()}
    # A wrong type would hide the reason behind another complaint.
    types = {"bool": "boolean", "int": "integer", "str": "string", "List": "array"}
    for attribute, name in model.attribute_map.items():
        if refusal_of(field := section["properties"][name]):
            assert field["type"] == types.get(model.openapi_types[attribute][:4], "object"), name
