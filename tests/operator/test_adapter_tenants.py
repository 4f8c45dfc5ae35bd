"""Who may use each adapter: `model.adapters[].tenants`."""

import json

import pytest
import urllib3

from devcluster.client import CommandFailed
from kvseal.provenance.fingerprint import fingerprint
from kvseal_operator.cluster.api import ApiError
from kvseal_operator.manifests import pod as pod_manifest
from tests.operator.space import KEYS, SID, manifest, merged, until

CRD = "/apis/apiextensions.k8s.io/v1/customresourcedefinitions/secureinferencedeployments.kvseal.io"


def legal(*tenants, uri="pvc://models/green", **more):
    return {"adapters": [{"name": "legal", "uri": uri, "tenants": list(tenants), **more}]}


WITHOUT_TENANTS = {"adapters": [{"name": "legal", "uri": "pvc://models/green"}]}


def loaded_file(site, pod):
    """The file that the pod's gate was told to follow, as the pod has it mounted."""
    command = pod["spec"]["containers"][1]["command"]
    if "--adapter-tenants" not in command:
        return None
    name = command[command.index("--adapter-tenants") + 1].removeprefix("/kvseal/policy/")
    return site.node.replicas[pod["metadata"]["name"]].files[name]


def allowed(site):
    """By revision, who its pods let use the adapter."""
    return {
        pod["metadata"]["labels"]["kvseal.io/revision"]: json.loads(loaded_file(site, pod))["legal"]
        for pod in site.pods()
        if pod["metadata"]["name"] in site.node.replicas
    }


@pytest.fixture
def stored(simulated, monkeypatch):
    """A resource from before the field, whose pods were made without the gate's flag."""
    made = pod_manifest.pod_template

    def without_flag(*args):
        template = made(*args)
        command = template["spec"]["containers"][1]["command"]
        del command[command.index("--adapter-tenants") :]
        return template

    with monkeypatch.context() as earlier:
        earlier.setattr("kvseal_operator.plan.draft.pod_template", without_flag)
        simulated.deploy(model=legal("*"))
    found = simulated.get(SID)
    simulated.server.replace(found | {"status": found["status"] | {"adapters": {}}})
    simulated.edit(model=WITHOUT_TENANTS)
    return simulated


def test_a_change_reaches_running_pods_at_once_with_no_restart_and_no_job(simulated):
    before, revision = simulated.deploy(model=legal("acme")), simulated.revision
    pods, jobs, began = simulated.lifetimes(), list(simulated.node.jobs_run), simulated.now
    assert allowed(simulated) == {revision: ["acme"]}

    simulated.edit(model=legal("zephyr"))
    simulated.reaches("Reconciling", "PolicyUnconfirmed")
    after = simulated.ready()
    assert allowed(simulated) == {revision: ["zephyr"]}
    assert (
        simulated.now - began
    ).seconds < 10  # by the simulated clock; unnudged, it takes a minute
    assert (simulated.lifetimes(), simulated.node.jobs_run) == (pods, jobs)
    assert after["generation"] == before["generation"]
    assert len(simulated.audit("AdapterTenantsChanged")) == 1


def test_a_change_during_a_measurement_does_not_start_another(simulated):
    simulated.node.registry.clear()  # so the Job never ends
    simulated.apply(model=legal("acme"))
    (job,) = simulated.until(lambda: simulated.list("Job"))
    simulated.edit(model=legal("zephyr"))
    simulated.run(3)
    assert simulated.list("Job") == [job]


def test_a_pod_that_keeps_the_old_list_is_named(simulated):
    simulated.deploy(model=legal("acme"))
    (replica,) = simulated.node.serving()
    replica.mount = lambda *_: None
    simulated.edit(model=legal())
    assert replica.name in simulated.reaches("Reconciling", "PolicyUnconfirmed")
    simulated.run(5)
    assert simulated.status["cache"]["unconfirmedPods"] == [replica.name]


@pytest.mark.parametrize("edit", [legal("zephyr", uri="pvc://models/blue"), {"adapters": []}])
def test_old_pods_keep_their_own_tenants_for_an_adapter_that_is_replaced_or_dropped(
    simulated, edit
):
    old = simulated.deploy(model=legal("acme"), rollout={"canary": True})["revision"]["id"]
    simulated.edit(model=edit)
    simulated.reaches("Reconciling", "CanaryHeld")
    simulated.run(70)
    (stable,) = (
        p for p in simulated.pods() if p["metadata"]["labels"]["kvseal.io/revision"] == old
    )
    assert json.loads(loaded_file(simulated, stable)) == {"legal": ["acme"]}
    if edit["adapters"]:
        assert allowed(simulated) == {old: ["acme"], simulated.revision: ["zephyr"]}

    simulated.plugin("promote", "chat", "--wait")
    simulated.until(
        lambda: old not in json.dumps(simulated.get("ConfigMap", "chat-policy")["data"])
    )


def test_a_pin_of_other_weights_gives_the_running_ones_to_nobody_new(simulated):
    simulated.deploy(model=legal("acme"))
    simulated.edit(model=legal("zephyr", sha256="0" * 64))
    simulated.reaches("Stalled", "PinMismatch")
    simulated.run(70)
    assert allowed(simulated) == {simulated.revision: ["acme"]}


def test_old_pods_follow_the_spec_for_an_adapter_that_stays(simulated):
    simulated.deploy(model=legal("acme", "zephyr"), rollout={"canary": True})
    simulated.edit(engine={"args": ["--dtype=half"]})
    simulated.reaches("Reconciling", "CanaryHeld")
    simulated.edit(model=legal("acme"))
    simulated.until(lambda: list(allowed(simulated).values()) == [["acme"]] * 2)


def test_a_stored_resource_without_tenants_keeps_its_pods_its_switch_and_its_purges(stored):
    pods = stored.lifetimes()
    stored.edit(engine={"args": ["--dtype=half"]})
    message = stored.reaches("Stalled", "AdapterTenantsMissing")
    assert "spec.model.adapters[0].tenants: required; add" in message
    with pytest.raises(CommandFailed, match="tenants: required"):
        stored.plugin("restart", "chat")
    assert stored.caches()
    assert "Verified" in stored.plugin("purge", "chat", "--tenant=acme", "--reason=x", "--wait")
    stored.plugin("cache", "off", "chat", "--reason=x", "--wait")
    assert not stored.caches()
    assert stored.lifetimes() == pods


def test_pods_that_cannot_enforce_tenants_are_named_until_they_are_restarted(stored):
    pods, (replica,) = stored.lifetimes(), stored.node.serving()
    stored.edit(model=legal("*"))
    assert not stored.ready()["warnings"]

    stored.edit(model=legal("acme"))
    assert "kubectl kvseal restart chat" in stored.reaches("Stalled", "AdapterTenantsUnenforced")
    assert replica.name in stored.status["warnings"][0]["message"]
    assert stored.lifetimes() == pods

    stored.plugin("restart", "chat", "--wait")
    stored.until(lambda: not stored.status["warnings"])
    assert allowed(stored) == {stored.revision: ["acme"]}


@pytest.mark.cluster
def test_a_real_gate_serves_an_adapter_to_its_tenants_alone_and_follows_a_change(space):
    def statuses():
        def status(key):
            body, headers = {"model": "legal", "prompt": "x"}, {"Authorization": f"Bearer {key}"}
            return urllib3.request("POST", space.url, json=body, headers=headers).status

        return {tenant: status(key) for tenant, key in KEYS.items()}

    pin = fingerprint(space.models / "green").weights
    space.deploy(**merged(space.pins(), {"model": legal("acme", sha256=pin)}))
    pods = space.lifetimes()
    assert statuses() == {"acme": 200, "zephyr": 404}
    space.edit(model=legal("zephyr", sha256=pin))
    space.ready()
    assert statuses() == {"acme": 404, "zephyr": 200}
    assert space.lifetimes() == pods


@pytest.mark.cluster
def test_the_api_server_lets_a_stored_resource_without_tenants_be_run_and_deleted(space):
    def require(*fields):
        crd = space.api.call("GET", CRD)
        schema = crd["spec"]["versions"][0]["schema"]["openAPIV3Schema"]
        for step in ("spec", "model", "adapters"):
            schema = schema["properties"][step]
        schema["items"]["required"] = fields
        space.api.call("PUT", CRD, crd)
        until(lambda: refuses_a_new_one() == ("tenants" in fields))

    def refuses_a_new_one():
        url = f"/apis/kvseal.io/v1alpha1/namespaces/{space.name}/secureinferencedeployments"
        try:
            space.api.call("POST", url, manifest("new", model=WITHOUT_TENANTS), {"dryRun": "All"})
        except ApiError as error:
            return "tenants: Required" in str(error)
        return False

    require("name", "uri")
    try:
        space.apply(model=WITHOUT_TENANTS, replicas=0)
    finally:
        require("name", "uri", "tenants")

    space.edit(cache={"enabled": False}, tenants={"acme": {"blocked": True}})
    space.annotate("kvseal.io/rotate-keys", "now")
    space.reaches("Stalled", "AdapterTenantsMissing")
    assert space.status["cache"]["blockedTenants"] == ["acme"]
    assert "adapters[0].tenants: required" in space.plugin("status", "chat")
    with pytest.raises(ApiError, match="tenants: Required"):
        space.edit(model={"adapters": [{"name": "legal", "uri": "pvc://models/blue"}]})
    space.delete(SID)
    until(lambda: not space.get(SID))
