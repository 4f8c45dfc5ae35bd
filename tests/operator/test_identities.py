"""Identities other than API keys, and TLS, from the spec to a running gate."""

import json
import ssl
import time

import jwt
import trustme
from cryptography.hazmat.primitives.asymmetric import ec

from tests.operator.space import until

ISSUER = "https://login.example.com"
GATEWAY_KEY = "sk-Gw62hB7cLq8sYn3A"


def test_tokens_name_tenants_and_new_settings_start_cold_with_no_restart(space):
    key = ec.generate_private_key(ec.SECP256R1())
    public = jwt.algorithms.ECAlgorithm.to_jwk(key.public_key(), as_dict=True) | {"kid": "one"}
    space.put_secret("issuer", {"jwks.json": json.dumps({"keys": [public]})})
    settings = {"issuer": ISSUER, "audience": "chat", "jwksSecretName": "issuer"}
    generation = space.deploy(identity={"apiKeys": None, "jwt": settings})["generation"]
    before = space.lifetimes()

    def hits(sub, org):
        claims = {"iss": ISSUER, "aud": "chat", "exp": time.time() + 600, "sub": sub, "org": org}
        token = jwt.encode(claims, key, "ES256", {"kid": "one"})
        return space.ask(headers={"Authorization": f"Bearer {token}"})["hit"]

    assert [hits("acme", "x"), hits("acme", "x"), hits("zephyr", "x")] == [False, True, False]
    assert space.refusal() == 401

    space.edit(identity={"jwt": {"tenantClaim": "org"}})
    assert space.ready()["generation"] > generation
    # Another's token now names the tenant acme, and must not get what the old acme cached.
    assert [hits("stranger", "acme"), hits("colleague", "acme")] == [False, True]
    assert space.lifetimes() == before


def test_a_gateway_names_tenants_over_tls_and_status_counts_them(space):
    authority = trustme.CA()
    issued = authority.issue_cert("127.0.0.1")
    chain, key = issued.cert_chain_pems[0].bytes().decode(), issued.private_key_pem.bytes().decode()
    space.put_secret("tls", {"tls.crt": chain, "tls.key": key})
    space.put_secret("gateway", {"keys": GATEWAY_KEY})
    header = {"tenantHeader": "X-Team", "secretName": "gateway"}
    status = space.deploy(
        identity={"apiKeys": None, "header": header}, gate={"tlsSecretName": "tls"}
    )
    assert status["endpoint"].startswith("https://")
    space.trusted = ssl.create_default_context(cadata=authority.cert_pem.bytes().decode())

    def hits(team):
        return space.ask(headers={"Authorization": f"Bearer {GATEWAY_KEY}", "X-Team": team})["hit"]

    assert [hits("acme"), hits("acme"), hits("zephyr")] == [False, True, False]
    assert space.refusal(headers={"X-Team": "acme"}) == 401
    space.poke()
    until(lambda: space.status["tenantsSeen"] == 2)
