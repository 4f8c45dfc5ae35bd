"""What a spec puts into a pod and beside it: identities, TLS, the overlay and optional children."""

import json
import ssl
import time

import jwt
import pytest
import trustme
from cryptography.hazmat.primitives.asymmetric import ec

from tests.operator.space import merged, until

ISSUER = "https://login.example.com"
SIGNING_KEY = ec.generate_private_key(ec.SECP256R1())
GATEWAY_KEY = "sk-Gw62hB7cLq8sYn3A"
CLIENTS = [{"podSelector": {"matchLabels": {"app": "gateway"}}}]
JWT = {"issuer": ISSUER, "audience": "chat", "jwksSecretName": "proofs"}
SETTINGS = {
    "identity": {"apiKeys": None, "jwt": JWT},
    "gate": {"tlsSecretName": "tls"},
    "podTemplate": {
        "metadata": {"labels": {"team": "search"}},
        "spec": {
            "serviceAccountName": "reader",
            "nodeSelector": {"kubernetes.io/os": "linux"},
            "volumes": [{"name": "extras", "configMap": {"name": "extras"}}],
        },
    },
    "engine": {
        "volumeMounts": [{"name": "extras", "mountPath": "/extras"}],
        "env": [{"name": "NOTE", "value": "$(KVSEAL_STORE_URL)"}],
    },
    "networkPolicy": {"clients": CLIENTS},
    "disruptionBudget": {"maxUnavailable": 1},
}


@pytest.fixture(scope="module")
def deployed(module_space):
    space, authority = module_space, trustme.CA()
    issued = authority.issue_cert("127.0.0.1")
    chain, key = issued.cert_chain_pems[0].bytes().decode(), issued.private_key_pem.bytes().decode()
    space.put_secret("tls", {"tls.crt": chain, "tls.key": key})
    space.trusted = ssl.create_default_context(cadata=authority.cert_pem.bytes().decode())
    # With both proofs in one Secret, the kind of identity can change under the running pod.
    public = jwt.algorithms.ECAlgorithm.to_jwk(SIGNING_KEY.public_key(), as_dict=True)
    jwks = json.dumps({"keys": [public | {"kid": "one"}]})
    space.put_secret("proofs", {"jwks.json": jwks, "keys": GATEWAY_KEY})
    space.create("ServiceAccount", "reader")
    space.create("ConfigMap", "extras", data={"note": "x"})
    space.deploy(**merged(space.pins(), SETTINGS) | {"identity": SETTINGS["identity"]})
    return space


@pytest.fixture
def space(deployed):
    before = deployed.lifetimes()
    yield deployed
    assert deployed.lifetimes() == before


def test_tokens_name_tenants_and_new_settings_start_cold_with_no_restart(space):
    def hits(sub, org):
        claims = {"iss": ISSUER, "aud": "chat", "exp": time.time() + 3600, "sub": sub, "org": org}
        token = jwt.encode(claims, SIGNING_KEY, "ES256", {"kid": "one"})
        return space.ask(headers={"Authorization": f"Bearer {token}"})["hit"]

    generation = space.status["generation"]
    assert [hits("acme", "x"), hits("acme", "x"), hits("zephyr", "x")] == [False, True, False]
    assert space.refusal() == 401

    space.edit(identity={"jwt": {"tenantClaim": "org"}})
    assert space.ready()["generation"] > generation
    # Another's token now names the tenant acme, and must not get what the old acme cached.
    assert [hits("stranger", "acme"), hits("colleague", "acme")] == [False, True]


def test_a_gateway_names_tenants_over_tls_and_status_counts_them(space):
    def hits(team):
        return space.ask(headers={"Authorization": f"Bearer {GATEWAY_KEY}", "X-Team": team})["hit"]

    space.edit(identity={"jwt": None, "header": {"tenantHeader": "X-Team", "secretName": "proofs"}})
    assert space.ready()["endpoint"].startswith("https://")
    assert [hits("acme"), hits("acme"), hits("zephyr")] == [False, True, False]
    assert space.refusal(headers={"X-Team": "acme"}) == 401
    space.poke()
    until(lambda: space.status["tenantsSeen"] == 2)


def test_the_overlay_and_optional_children_are_made_when_asked_for_and_removed_after(space):
    (pod,) = space.pods()
    assert pod["metadata"]["labels"]["team"] == "search"
    assert pod["spec"]["serviceAccountName"] == "reader"
    assert space.env()["NOTE"] == "$$(KVSEAL_STORE_URL)"
    assert CLIENTS[0] in space.get("NetworkPolicy")["spec"]["ingress"][0]["from"]
    until(lambda: space.get("PodDisruptionBudget")["status"]["currentHealthy"] == 1)

    space.edit(networkPolicy=None, disruptionBudget=None)
    until(lambda: not (space.get("NetworkPolicy") or space.get("PodDisruptionBudget")))


def test_a_pod_that_the_api_server_refuses_stalls_with_its_words(space):
    space.edit(podTemplate={"spec": {"tolerations": [{"operator": "Sometimes"}]}})
    assert "Sometimes" in space.reaches("Stalled", "ChildRefused")
    space.edit(podTemplate={"spec": {"tolerations": None}})
    space.ready()


def test_a_file_that_changes_under_a_pod_stalls_the_resource(space):
    """It comes last, because only a restart mends this."""
    (space.models / "red" / "model.safetensors").write_text("pink")
    space.poke()
    assert "model.safetensors changed" in space.reaches("Stalled", "FilesChanged")
