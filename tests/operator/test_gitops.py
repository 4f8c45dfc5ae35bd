"""Living with tools that apply the same manifests again and again."""

import json
import time

import pytest
import yaml
from redis import Redis

from devcluster.setup.cache import CHECKOUT
from tests.operator.space import KEYS, SID, manifest, until

EXAMPLES = CHECKOUT / "examples"
CHILDREN = [
    ("Deployment", "chat"),
    ("Service", "chat"),
    ("ConfigMap", "chat-policy"),
    ("Secret", "chat-keyring"),
]


def reconciled(space):
    """Return once the operator has looked at the resource again, which a purge proves."""
    space.purge(name=f"look-{time.monotonic_ns()}", revision="0" * 16)
    until(lambda: all("outcome" in purge["status"] for purge in space.list("CachePurge")))


def test_applying_the_same_manifest_again_changes_nothing(live):
    def versions():
        return [live.get(*child)["metadata"]["resourceVersion"] for child in CHILDREN]

    before = versions()
    assert "unchanged" in live.cluster.apply(manifest(replicas=2))
    reconciled(live)
    assert versions() == before


def test_no_label_or_annotation_of_the_resource_reaches_a_child(live):
    tracking = {"labels": {"argocd": "tracked"}, "annotations": {"argocd": "tracked"}}
    live.patch(SID, "chat", {"metadata": tracking})
    reconciled(live)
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
def test_an_object_that_is_not_ours_is_never_taken_over(space, kind, name, fields):
    theirs = space.create(kind, name, **fields)["metadata"]
    space.apply(replicas=0)
    assert f"{kind} {name} exists" in space.reaches("Stalled", "NameTaken")
    assert space.get(kind, name)["metadata"] == theirs
    space.delete(kind, name)
    space.ready()


def test_a_secret_in_another_namespace_is_not_found(live, space):
    live.put_secret("elsewhere", {"acme": KEYS["acme"]})
    space.apply(identity={"apiKeys": {"secretName": "elsewhere"}})
    assert "Secret elsewhere, which does not exist" in space.reaches("Stalled", "NotFound")


def test_argo_cds_health_check_reads_real_statuses(live, space, redis_url):
    """Redis runs the script: it embeds Lua 5.1, the version that Argo CD's interpreter speaks."""
    settings = yaml.safe_load((EXAMPLES / "argocd" / "argocd-cm.yaml").read_text())["data"]

    def health(resource):
        script = settings[f"resource.customizations.health.kvseal.io_{resource['kind']}"]
        wrapped = f"local obj = cjson.decode(ARGV[1])\nreturn (function() {script} end)().status"
        with Redis.from_url(redis_url, decode_responses=True) as redis:
            return redis.eval(wrapped, 0, json.dumps(resource))

    assert health(live.get(SID)) == "Healthy"
    new = space.api.create(
        manifest(model={"uri": "pvc://nowhere"})
        | {"metadata": {"name": "chat", "namespace": space.name}}
    )
    assert health(new) == "Progressing"
    space.reaches("Stalled")
    assert health(space.get(SID)) == "Degraded"
    space.edit(model={"uri": "pvc://models/red"}, rollout={"canary": True})
    space.ready()
    space.edit(model={"name": "other"})
    space.reaches("Reconciling", "CanaryHeld")
    assert health(space.get(SID)) == "Suspended"
    space.purge(tenant="nobody")
    space.ended_purge(tenant="nobody")
    assert health(space.get("CachePurge", "asked")) == "Degraded"


def test_the_kustomize_example_is_accepted_and_makes_the_secrets_that_it_names(space):
    built = space.cluster.kubectl("kustomize", EXAMPLES / "kustomize" / "production")
    *secrets, sid = sorted(yaml.safe_load_all(built), key=lambda found: found["kind"])
    stored = space.cluster.kubectl(
        "apply", "--dry-run=server", "-f-", "-ojson", stdin=json.dumps(sid)
    )
    spec = json.loads(stored)["spec"]
    named = {spec["keys"]["secretName"], spec["identity"]["apiKeys"]["secretName"]}
    assert {secret["spec"]["target"]["name"] for secret in secrets} == named
