"""How the settings for tenants and clients reach the gate: live, or as its flags."""

import argparse
import http.server
import json
import socket
import threading

from kvseal.cli import gate
from kvseal.core.policy import Policy
from kvseal.gate.screening import fields
from kvseal_operator.api.crds import crds, schema_of
from kvseal_operator.api.resources import SecureInferenceDeployment
from kvseal_operator.cluster import gates
from kvseal_operator.manifests.common import Installation
from kvseal_operator.manifests.mounted import identity_flags
from kvseal_operator.plan.preview import children, effect
from tests.operator.space import SID, manifest, merged

LIMITS = {"gate": {"maxTenantRequests": 64}, "tenants": {"acme": {"maxRequests": 2, "weight": 3}}}


def resource(**spec):
    return SecureInferenceDeployment.model_validate(manifest(**spec))


def gate_args(**spec):
    """As the gate's own parser reads the pod's command."""
    _, deployment, *_ = children(resource(**spec), Installation("kvseal"))
    gate.arguments(parser := argparse.ArgumentParser())
    return parser.parse_args(deployment["spec"]["template"]["spec"]["containers"][1]["command"][2:])


def policy_of(site):
    return Policy.loads(site.get("ConfigMap", "chat-policy")["data"]["policy.json"].encode())


def caps(policy):
    return [policy.for_tenant(name).max_requests for name in ("acme", "zephyr")]


def test_the_gate_listens_on_both_families_and_takes_origins_as_people_copy_them():
    args = gate_args(gate={"allowedOrigins": ["https://App.example.com:443/", "http://[::1]:3000"]})
    assert args.host == "::"
    assert args.allowed_origin == ["https://app.example.com", "http://[::1]:3000"]


def test_the_operator_asks_a_gate_at_an_ipv6_address(monkeypatch):
    class Status(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            self.send_response(200)
            self.end_headers()
            self.wfile.write(self.headers["Host"].encode())

    monkeypatch.setattr(http.server.HTTPServer, "address_family", socket.AF_INET6)
    with http.server.HTTPServer(("::1", 0), Status) as server:
        monkeypatch.setattr(gates, "ADMIN_PORT", port := server.server_port)
        threading.Thread(target=server.handle_request, daemon=True).start()
        pod = {"metadata": {}, "status": {"podIP": "::1"}}
        assert gates._directly(pod, "status") == f"[::1]:{port}".encode()


def test_the_fields_to_pass_reach_the_gate():
    names = ["new_knob", "messages.weight"]
    assert gate_args(gate={"passFields": names}).pass_field == names


def test_the_api_server_judges_a_fields_name_as_the_gate_does():
    section = schema_of(crds()[0])["properties"]["spec"]["properties"]["gate"]["properties"]
    assert fields.NAME in section["passFields"]["items"]["x-kubernetes-validations"][0]["rule"]


def test_a_new_flag_restarts_pods_in_the_same_revision():
    changed = effect(resource(), resource(gate={"allowedOrigins": ["*"]}), Installation("kvseal"))
    assert (changed.restarts_pods, changed.new_revision) == (True, False)


def test_the_audiences_claim_reaches_the_gate_live_and_only_when_it_is_set():
    def identity(**more):
        jwt = {"issuer": "i", "audience": "a", "jwksUrl": "https://id.test/k", **more}
        return resource(identity={"apiKeys": None, "jwt": jwt})

    usual, cognito = identity(), identity(audienceClaim="client_id")
    assert "audience-claim" not in identity_flags(usual.spec.identity)
    flags = gate._identity_flags(identity_flags(cognito.spec.identity).encode())
    assert flags.audience_claim == "client_id"
    assert not effect(usual, cognito, Installation("kvseal")).restarts_pods


def test_aliases_reach_the_gate_and_need_no_new_measurement(simulated):
    aliases = ["gpt-4o", "/models/chat"]
    assert gate_args(model={"aliases": aliases}).model_alias == aliases
    assert (
        resource(model={"aliases": aliases}).spec.model.measured()
        == resource().spec.model.measured()
    )
    revision = simulated.deploy()["revision"]
    simulated.edit(model={"aliases": aliases})
    assert simulated.ready()["revision"] == revision
    simulated.until(lambda: ["--model-alias=gpt-4o" in str(p) for p in simulated.pods()] == [True])


def test_limits_reach_running_pods_with_no_restart_and_no_cold_cache(simulated):
    assert not effect(resource(), resource(**LIMITS), Installation("kvseal")).restarts_pods
    before = simulated.deploy()["generation"], simulated.lifetimes()
    simulated.edit(**LIMITS)
    assert (simulated.ready()["generation"], simulated.lifetimes()) == before
    policy = simulated.node.serving()[0].policy
    assert caps(policy) == [2, 64]
    assert [policy.for_tenant(name).weight for name in ("acme", "zephyr")] == [3, 1]


def test_limits_wait_for_a_restart_if_a_pod_would_stop_serving_at_them(simulated):
    template = json.loads(simulated.deploy()["podTemplate"]["text"])
    del template["metadata"]["annotations"]["kvseal.io/policy-version"]
    stored = {"status": {"podTemplate": {"text": json.dumps(template)}}}
    simulated.server.replace(merged(simulated.get(SID), stored))
    simulated.run(40)
    assert not simulated.ready()["warnings"]

    simulated.edit(**LIMITS)
    assert "kubectl kvseal restart chat" in simulated.reaches("Ready", "LimitsWaiting")
    assert caps(policy_of(simulated)) == [None, None]
    simulated.plugin("restart", "chat", "--wait")
    simulated.until(lambda: caps(policy_of(simulated)) == [2, 64])
