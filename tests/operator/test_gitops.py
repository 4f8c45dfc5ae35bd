"""Living with tools that apply the same manifests again and again."""

import json

import pytest
import yaml
from redis import Redis

from devcluster.setup.cache import CHECKOUT
from tests.operator.space import SID, manifest, until

EXAMPLES = CHECKOUT / "examples"
CHILDREN = [
    ("Deployment", "chat"),
    ("Service", "chat"),
    ("Service", "chat-replicas"),
    ("ConfigMap", "chat-policy"),
    ("Secret", "chat-keyring"),
]


def test_applying_the_same_manifest_again_changes_nothing(live):
    def versions():
        return [live.get(*child)["metadata"]["resourceVersion"] for child in CHILDREN]

    before = versions()
    assert "unchanged" in live.cluster.apply(manifest(replicas=2, **live.pins()))
    live.reconciled()
    assert versions() == before


def test_no_label_or_annotation_of_the_resource_reaches_a_child(live):
    tracking = {"labels": {"argocd": "tracked"}, "annotations": {"argocd": "tracked"}}
    live.patch(SID, "chat", {"metadata": tracking})
    live.reconciled()
    assert "argocd" not in json.dumps([live.get(*child) for child in CHILDREN])


def test_drift_in_a_child_is_repaired_and_others_labels_are_kept(live):
    service, policy = live.get("Service")["spec"], live.get("ConfigMap", "chat-policy")["data"]
    live.patch(
        "Service", "chat", {"metadata": {"labels": {"cost": "x"}}, "spec": {"selector": None}}
    )
    live.patch("Deployment", "chat", {"spec": {"minReadySeconds": 9}})
    live.delete("ConfigMap", "chat-policy")
    until(lambda: live.get("Service")["spec"] == service)
    until(lambda: "minReadySeconds" not in live.get("Deployment")["spec"])
    until(lambda: (live.get("ConfigMap", "chat-policy") or {}).get("data") == policy)
    assert live.get("Service")["metadata"]["labels"]["cost"] == "x"


@pytest.mark.parametrize(
    ("kind", "name", "fields"),
    [
        ("Secret", "chat-keyring", {"data": {}}),
        ("Service", "chat", {"spec": {"ports": [{"port": 80}]}}),
    ],
)
def test_an_object_that_is_not_ours_is_never_taken_over(simulated, kind, name, fields):
    space = simulated
    theirs = space.create(kind, name, **fields)["metadata"]
    space.apply(replicas=0)
    assert f"{kind} {name} exists" in space.reaches("Stalled", "NameTaken")
    assert space.get(kind, name)["metadata"] == theirs
    space.delete(kind, name)
    space.ready()


def test_a_secret_in_another_namespace_is_not_found(live):
    live.cluster.within("default").kubectl(
        "create", "secret", "generic", "elsewhere", f"--from-literal=key={'0' * 64}"
    )
    live.edit(keys={"secretName": "elsewhere"})
    assert "Secret elsewhere, which does not exist" in live.reaches("Stalled", "NotFound")
    live.edit(keys=None)


@pytest.mark.engine
def test_argo_cds_health_check_reads_the_operators_statuses(simulated, redis_url):
    """Redis runs the script: it embeds Lua 5.1, the version that Argo CD's interpreter speaks."""
    settings = yaml.safe_load((EXAMPLES / "argocd" / "argocd-cm.yaml").read_text())["data"]

    def health(resource):
        script = settings[f"resource.customizations.health.kvseal.io_{resource['kind']}"]
        wrapped = f"local obj = cjson.decode(ARGV[1])\nreturn (function() {script} end)().status"
        with Redis.from_url(redis_url, decode_responses=True) as redis:
            return redis.eval(wrapped, 0, json.dumps(resource))

    space = simulated
    space.apply(model={"uri": "pvc://nowhere"})
    assert health(space.get(SID)) == "Progressing"
    space.reaches("Stalled")
    assert health(space.get(SID)) == "Degraded"
    space.edit(model={"uri": "pvc://models/red"}, rollout={"canary": True})
    space.ready()
    assert health(space.get(SID)) == "Healthy"
    space.edit(model={"name": "other"})
    space.reaches("Reconciling", "CanaryHeld")
    assert health(space.get(SID)) == "Suspended"
    space.purge(tenant="nobody")
    space.ended_purge(tenant="nobody")
    assert health(space.get("CachePurge", "asked")) == "Degraded"


def test_the_kustomize_example_is_accepted_and_makes_the_secrets_that_it_names(cluster):
    built = cluster.kubectl("kustomize", EXAMPLES / "kustomize" / "production")
    *secrets, sid = sorted(yaml.safe_load_all(built), key=lambda found: found["kind"])
    stored = cluster.kubectl("apply", "--dry-run=server", "-f-", "-ojson", stdin=json.dumps(sid))
    spec = json.loads(stored)["spec"]
    named = {spec["keys"]["secretName"], spec["identity"]["apiKeys"]["secretName"]}
    assert {secret["spec"]["target"]["name"] for secret in secrets} == named
