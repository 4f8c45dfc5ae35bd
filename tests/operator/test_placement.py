"""Where pods run, how many, and beside what."""

import contextlib

import pytest
import yaml

from devcluster.setup.cache import CHECKOUT
from kvseal_operator.cluster.api import path
from kvseal_operator.manifests.placement import PREFERRED, REQUIRED
from tests.operator.simulated.node import NAME
from tests.operator.space import ENGINE, RESTRICTED, SID, Space, merged, until

GPUS = {"resources": {"limits": {"nvidia.com/gpu": 8}}}


@pytest.mark.wide
def test_an_autoscaler_sets_the_replicas_and_makes_no_revision(space):
    revision = space.deploy()["revision"]["id"]
    scaler = yaml.safe_load((CHECKOUT / "examples" / "autoscaling" / "hpa.yaml").read_text())
    space.cluster.apply(scaler)
    until(lambda: space.status["readyReplicas"] == scaler["spec"]["minReplicas"] == 2)
    space.apply()
    assert space.ready()["readyReplicas"] == 2
    assert space.revision == revision


def test_the_scale_subresource_leads_an_autoscaler_to_the_pods(live):
    scale = live.api.call("GET", f"{path(SID, live.name, 'chat')}/scale")
    assert (scale["spec"]["replicas"], scale["status"]["replicas"]) == (2, 2)
    assert len(live.list("Pod", labelSelector=scale["status"]["selector"])) == 2


def test_no_service_can_take_a_jobs_pod_for_a_server(simulated):
    simulated.apply(podTemplate={"metadata": {"labels": {"team": "search"}}})
    (job,) = simulated.until(lambda: simulated.list("Job"))
    assert "kvseal.io/name" not in job["spec"]["template"]["metadata"]["labels"]
    assert job["spec"]["template"]["spec"]["readinessGates"]


@pytest.mark.parametrize("limits", [{"nvidia.com/gpu": 1}, {"cpu": 8}])
def test_a_job_pulls_the_engines_image_where_pods_run_or_will(simulated, limits):
    simulated.apply(engine={"resources": {"limits": limits}}, zone="a")
    (job,) = simulated.until(lambda: simulated.list("Job"))
    affinity = job["spec"]["template"]["spec"]["affinity"]
    (beside,) = affinity["podAffinity"][PREFERRED]
    assert beside["podAffinityTerm"]["labelSelector"] == {"matchLabels": {"kvseal.io/name": "chat"}}
    nodes = affinity["nodeAffinity"]
    assert ("nvidia.com/gpu.present" in str(nodes.get(PREFERRED))) == ("cpu" not in limits)
    assert REQUIRED in nodes


def job_pod(space, purpose):
    def jobs():
        return [job for job in space.list("Job") if f"-{purpose}-" in job["metadata"]["name"]]

    return space.until(jobs)[0]["spec"]["template"]["spec"]


def gpus_of(pod):
    containers = [*pod.get("initContainers", ()), *pod["containers"]]
    return sum(one["resources"].get("limits", {}).get("nvidia.com/gpu", 0) for one in containers)


def test_the_first_job_needs_a_node_with_the_gpus_and_no_later_one_waits_for_any(simulated):
    simulated.apply(engine=GPUS, rollout={"dryRun": True})
    assert gpus_of(job_pod(simulated, "measure")) == 8
    dry_run = job_pod(simulated, "dry-run")
    same_node = {"key": "metadata.name", "operator": "In", "values": [NAME]}
    assert gpus_of(dry_run) == 0
    preferred = dry_run["affinity"]["nodeAffinity"][PREFERRED]
    assert {"weight": 100, "preference": {"matchFields": [same_node]}} in preferred
    simulated.ready()
    simulated.until(lambda: not simulated.list("Job"))
    simulated.edit(model={"uri": "s3://bucket/blue"})
    assert gpus_of(job_pod(simulated, "measure")) == 0


def test_a_resource_with_no_replicas_is_measured_without_gpus(simulated):
    simulated.apply(engine=GPUS, replicas=0)
    assert gpus_of(job_pod(simulated, "measure")) == 0


@pytest.mark.parametrize("purpose", ["measure", "dry-run"])
def test_scaling_to_zero_replaces_a_first_job_that_waits_for_gpus(simulated, purpose):
    pins = simulated.pins() if purpose == "dry-run" else {}
    simulated.apply(**merged(pins, {"engine": GPUS, "rollout": {"dryRun": True}}))
    simulated.node.step = lambda _: None
    assert gpus_of(job_pod(simulated, purpose)) == 8
    simulated.edit(replicas=0)
    simulated.run(2)
    assert [gpus_of(job["spec"]["template"]["spec"]) for job in simulated.list("Job")] == [0]


@pytest.mark.wide
def test_on_a_real_scheduler_the_first_job_pulls_nothing_onto_a_node_with_no_gpu(space):
    space.apply(engine=GPUS)
    assert "-measure-" in space.reaches("Reconciling", "Unschedulable")
    space.edit(engine={"resources": None})
    space.ready()


@pytest.mark.wide
def test_a_namespace_can_be_deleted_and_the_log_says_what_was_left(space):
    space.deploy(rollout={"drainTimeout": "1s"})  # Kubernetes waits out half the pods' grace
    prefix = space.store_prefix
    space.api.call("DELETE", path("Namespace", None, space.name))
    until(lambda: not space.api.get("Namespace", None, space.name))
    assert space.audit("PurgeUnverified")[-1]["details"]["storePrefix"] == f"kv:{prefix}:"


@pytest.mark.wide
def test_jobs_finish_beside_a_mesh_sidecar_that_never_exits(cluster):
    sidecar = {"name": "mesh", "image": ENGINE, "command": ["sleep", "infinity"]}
    sidecar["securityContext"] = RESTRICTED
    with contextlib.closing(Space(cluster, labels={"mesh": "on"})) as space:
        cluster.apply(*injector(sidecar))
        trial = {"metadata": {"name": "trial"}, "spec": {"containers": [sidecar | {"name": "own"}]}}
        pods, dry = path("Pod", space.name), {"dryRun": "All"}
        until(lambda: space.get("ServiceAccount", "default"))
        until(lambda: len(space.api.call("POST", pods, trial, dry)["spec"]["containers"]) == 2)
        space.apply(rollout={"drainTimeout": "1s"})
        space.ready()
        space.ask()
        space.purge(all=True)
        assert space.ended_purge(all=True)["outcome"] == "Verified"
        until(lambda: not space.list("Job"))


def injector(sidecar):
    def cel(value):
        if isinstance(value, dict):
            return "{" + ", ".join(f"'{key}': dyn({cel(v)})" for key, v in value.items()) + "}"
        return str(value).lower() if isinstance(value, bool) else repr(value)

    patch = f"[JSONPatch{{op: 'add', path: '/spec/containers/-', value: {cel(sidecar)}}}]"
    pods = {"apiGroups": [""], "apiVersions": ["v1"], "resources": ["pods"]}
    policy = {
        "matchConstraints": {
            "namespaceSelector": {"matchLabels": {"mesh": "on"}},
            "resourceRules": [pods | {"operations": ["CREATE"]}],
        },
        "reinvocationPolicy": "Never",
        "mutations": [{"patchType": "JSONPatch", "jsonPatch": {"expression": patch}}],
    }
    named = {"apiVersion": "admissionregistration.k8s.io/v1beta1", "metadata": {"name": "mesh"}}
    return [
        named | {"kind": "MutatingAdmissionPolicy", "spec": policy},
        named | {"kind": "MutatingAdmissionPolicyBinding", "spec": {"policyName": "mesh"}},
    ]
