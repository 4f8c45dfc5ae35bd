"""The operator as the chart runs it: its rights, its replicas and upgrades."""

import contextlib
import json
import os
from dataclasses import replace
from pathlib import Path

import pytest
import trustme
import yaml

from devcluster import images
from devcluster.client import OPERATOR_NAMESPACE, Client, CommandFailed
from devcluster.cluster import registry_of
from devcluster.node.images import pull, push
from devcluster.setup.cache import CHECKOUT
from kvseal_operator.cluster.api import path
from kvseal_operator.plan.observed import name_of
from tests.operator.space import OPERATORS, Space, until

ACCOUNT = f"system:serviceaccount:{OPERATOR_NAMESPACE}:kvseal-operator"
OPENSHIFT = "--api-versions=security.openshift.io/v1"
ASSIGNED_ID = 1000680000
PEM = "-----BEGIN CERTIFICATE-----"


@pytest.fixture
def system(cluster):
    """The operator's namespace. The chart is put back as it was afterwards."""
    yield cluster.within(OPERATOR_NAMESPACE)
    cluster.install_operator(images.KVSEAL, "--reset-values")


def render(*values):
    """Helm reads no kubeconfig for this."""
    chart = CHECKOUT / "charts" / "kvseal"
    said = Client(Path(os.devnull), OPERATOR_NAMESPACE).helm("template", "kvseal", chart, *values)
    return [found for found in yaml.safe_load_all(said) if found]


def leader(space):
    leases = f"/apis/coordination.k8s.io/v1/namespaces/{OPERATOR_NAMESPACE}/leases"
    lease = space.api.call("GET", f"{leases}/kvseal-operator")
    return lease["spec"].get("holderIdentity", "").split("_")[0]


def says_that_it_leads(space, pod):
    url = f"{path('Pod', OPERATOR_NAMESPACE, name_of(pod))}:8080/proxy/metrics"
    return "kvseal_operator_leader 1.0" in space.api.text(url, {"token": pod["metadata"]["uid"]})


@pytest.mark.parametrize(
    "deed",
    [
        "create pods",
        "delete secrets",
        "create pods/exec",
        "create rolebindings rbac.authorization.k8s.io",
        "patch nodes",
        "delete secureinferencedeployments kvseal.io",
        "update customresourcedefinitions apiextensions.k8s.io",
    ],
)
def test_the_operator_has_no_right_that_it_does_not_need(shared_space, deed):
    assert shared_space.allows(ACCOUNT, "create", "jobs", "batch")
    assert not shared_space.allows(ACCOUNT, *deed.split())


@pytest.mark.engine
@pytest.mark.parametrize(
    ("values", "cause"),
    [
        ("replicas=1", "repository"),
        ("image.repository=x,replica=1", "'replica'"),
        ("image.repository=x,namespaces={Not_One}", "namespaces"),
    ],
)
def test_helm_refuses_bad_values_by_name(values, cause):
    with pytest.raises(CommandFailed, match=cause):
        render("--set", values)


@pytest.mark.engine
def test_the_chart_hands_the_site_on_and_grants_rights_only_in_named_namespaces():
    image = {"repository": "x", "tag": "2", "pullSecrets": ["registry"]}
    site = {
        "image": image,
        "proxy": {"url": "http://proxy"},
        "caBundle": PEM,
        "namespaces": ["a"],
    }
    made = render(f"--set-json={json.dumps(site)}")
    (deployment,) = (found for found in made if found["kind"] == "Deployment")
    assert set(deployment["spec"]["template"]["spec"]["containers"][0]["args"]) >= {
        *("--runtime-image=x:2", "--pull-secret=registry", "--https-proxy=http://proxy"),
        *("--ca-bundle=/etc/kvseal/ca.crt", "--namespace=a"),
    }
    assert {"ca.crt": PEM} in [found.get("data") for found in made]
    everywhere = [
        rule for found in made if found["kind"] == "ClusterRole" for rule in found["rules"]
    ]
    assert [(rule["resources"], rule["verbs"]) for rule in everywhere] == [(["nodes"], ["get"])]
    secrets = (found for found in made if "'secrets'" in str(found.get("rules")))
    assert [found["metadata"]["namespace"] for found in secrets] == ["a"]


@pytest.mark.engine
@pytest.mark.parametrize(
    ("flags", "assigned"),
    [
        ([], False),
        ([OPENSHIFT], True),
        # As after an upgrade with --reuse-values.
        ([OPENSHIFT, "--set=assignedUserIds=null"], True),
        ([OPENSHIFT, "--set=assignedUserIds=false"], False),
        (["--set=assignedUserIds=true"], True),
    ],
)
def test_no_pod_of_the_chart_names_a_user_where_the_cluster_assigns_one(flags, assigned):
    made = render("--set=image.repository=x,valkey.enabled=true", *flags)
    pods = [one["spec"] for one in made if one["kind"] in ("Deployment", "Pod")]
    contexts = [pod.get("template", {"spec": pod})["spec"]["securityContext"] for pod in pods]
    ids = {} if assigned else {"runAsUser": 65532, "runAsGroup": 65532}
    confined = {"runAsNonRoot": True, "seccompProfile": {"type": "RuntimeDefault"}}
    assert contexts == [confined | ids] * 3
    assert ("--assigned-user-ids" in str(pods)) == assigned


# A leader that is killed holds its lease until it runs out.
@pytest.mark.parametrize("grace", [30, pytest.param(0, marks=pytest.mark.wide)])
def test_another_replica_takes_over_when_the_leader_stops(live, grace):
    first, key = until(lambda: leader(live)), live.status["keyId"]
    pods = live.api.list("Pod", OPERATOR_NAMESPACE, labelSelector=OPERATORS)
    leading = {name_of(pod): says_that_it_leads(live, pod) for pod in pods}
    assert (leading.pop(first), list(leading.values())) == (True, [False])

    live.api.call("DELETE", path("Pod", OPERATOR_NAMESPACE, first), {"gracePeriodSeconds": grace})
    until(lambda: leader(live) not in (first, ""))
    live.annotate("kvseal.io/rotate-keys", first)
    until(lambda: live.status["keyId"] != key)
    until(lambda: not live.api.get("Pod", OPERATOR_NAMESPACE, first))
    live.cluster.within(OPERATOR_NAMESPACE).kubectl("rollout", "status", "deploy/kvseal-operator")
    assert all(json.loads(line)["time"] for line in live.operator_log().splitlines())


@pytest.mark.wide
def test_the_chart_can_keep_the_operator_to_named_namespaces(system, module_space, space):
    system.install_operator(images.KVSEAL, f"--set=namespaces={{{module_space.name}}}")
    until(lambda: len(system.get("pods", "--selector", OPERATORS)["items"]) == 2)
    space.apply(replicas=0)
    module_space.deploy(replicas=0)
    assert space.status["observedGeneration"] == -1
    assert module_space.allows(ACCOUNT, "get", "secrets")
    assert not space.allows(ACCOUNT, "get", "secrets")


@pytest.mark.wide
def test_an_upgrade_restarts_no_pod_and_restart_brings_the_new_runtime_and_site(space, system):
    registry, newer = registry_of(space.cluster), "localhost/kvseal:newer"
    push(registry, replace(pull(registry, images.KVSEAL), name=newer))
    push(registry, images.program_image("valkey/valkey:9", "valkey-server"))
    space.deploy()
    before, bundle = space.lifetimes(), trustme.CA().cert_pem.bytes().decode()
    site = {
        "image": {"pullSecrets": ["registry"]},
        "proxy": {"url": "http://proxy.default.svc:3128"},
        "caBundle": bundle,
        "valkey": {"enabled": True},
    }
    with space.traffic():
        system.install_operator(newer, f"--set-json={json.dumps(site)}")
        until(lambda: space.status["outdatedPods"])
        assert space.lifetimes() == before

        space.plugin("restart", "chat", "--wait")
        until(lambda: not space.status["outdatedPods"])
    space.edit(cache={"store": {"url": f"redis://kvseal-valkey.{OPERATOR_NAMESPACE}.svc:6379"}})
    (job,) = until(lambda: space.list("Job"))
    for child in (job, space.get("Deployment")):
        pod = child["spec"]["template"]["spec"]
        assert pod["imagePullSecrets"] == [{"name": "registry"}]
        assert newer in [container["image"] for container in pod["containers"]]
        for container in pod["containers"]:
            env = {entry["name"]: entry.get("value") for entry in container["env"]}
            assert env["HTTPS_PROXY"] == site["proxy"]["url"]
            assert env["SSL_CERT_FILE"] == "/kvseal/policy/ca.crt"
    assert space.get("ConfigMap", "chat-policy")["data"]["ca.crt"] == bundle
    until(lambda: not space.status["retired"] and len(space.pods()) == 1)
    space.ask()
    space.purge(all=True)
    assert space.ended_purge(all=True)["entriesDeleted"] == 1


@pytest.mark.wide
def test_the_chart_the_pods_and_the_jobs_run_under_an_id_that_the_cluster_assigns(cluster, system):
    policies = assigning(ASSIGNED_ID, {"key": "assigns-ids", "operator": "Exists"})
    cluster.apply(*policies)
    try:
        cluster.kubectl("label", "namespace", OPERATOR_NAMESPACE, "assigns-ids=on")
        with contextlib.closing(Space(cluster, labels={"assigns-ids": "on"})) as space:
            space.apply(rollout={"drainTimeout": "1s"})
            until(lambda: any("names an id" in one["message"] for one in space.list("Event")))
            system.install_operator(images.KVSEAL, "--set=assignedUserIds=true")
            space.plugin("restart", "chat")
            space.ready()
            space.ask()
            space.purge(all=True)
            assert space.ended_purge(all=True)["outcome"] == "Verified"
            operators = space.api.list("Pod", OPERATOR_NAMESPACE, labelSelector=OPERATORS)
            live = [
                p for p in (*space.pods(), *operators) if "deletionTimestamp" not in p["metadata"]
            ]
            assert {pod["spec"]["securityContext"]["runAsUser"] for pod in live} == {ASSIGNED_ID}
    finally:
        cluster.kubectl("label", "namespace", OPERATOR_NAMESPACE, "assigns-ids-")


def assigning(user, namespaces):
    """Policies that do as OpenShift does: give a pod its user, and refuse a pod that names one."""
    pods = {"apiGroups": [""], "apiVersions": ["v1"], "resources": ["pods"]}
    match = {
        "namespaceSelector": {"matchExpressions": [namespaces]},
        "resourceRules": [pods | {"operations": ["CREATE"]}],
    }
    context = "object.spec.securityContext"
    patch = f"[JSONPatch{{op: 'add', path: '/spec/securityContext/runAsUser', value: {user}}}]"
    specs = {
        ("v1beta1", "Mutating"): {
            "matchConditions": [{"name": "unnamed", "expression": f"!has({context}.runAsUser)"}],
            "reinvocationPolicy": "Never",
            "mutations": [{"patchType": "JSONPatch", "jsonPatch": {"expression": patch}}],
        },
        ("v1", "Validating"): {
            "validations": [
                {
                    "expression": f"{context}.runAsUser == {user} && !has({context}.fsGroup)",
                    "message": "the pod names an id",
                }
            ]
        },
    }
    made = []
    for (version, kind), spec in specs.items():
        named = {
            "apiVersion": f"admissionregistration.k8s.io/{version}",
            "metadata": {"name": "ids"},
        }
        binding = {"policyName": "ids"} | (
            {"validationActions": ["Deny"]} if version == "v1" else {}
        )
        made += [
            named | {"kind": f"{kind}AdmissionPolicy", "spec": spec | {"matchConstraints": match}},
            named | {"kind": f"{kind}AdmissionPolicyBinding", "spec": binding},
        ]
    return made


def test_helm_test_passes_and_leaves_no_resource_or_right_behind(cluster):
    system = cluster.within(OPERATOR_NAMESPACE)
    assert "ok: it has recorded the purge" in system.helm("test", "kvseal", "--logs")
    assert "smoke" not in system.kubectl("get", "sid,cachepurges,roles,rolebindings,sa")
    system.kubectl("delete", "pod", "kvseal-smoke")
