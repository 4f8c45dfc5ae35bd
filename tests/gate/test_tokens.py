import asyncio
import contextlib
import json
import threading
import time
from http.server import BaseHTTPRequestHandler, HTTPServer

import jwt
import pytest
from aiohttp.test_utils import make_mocked_request
from cryptography.hazmat.primitives.asymmetric import ec, rsa
from jwt.algorithms import ECAlgorithm, RSAAlgorithm

from kvseal.core.errors import ConfigError
from kvseal.gate.identity import jwks
from kvseal.gate.identity.tokens import Tokens
from kvseal.gate.names import joined
from kvseal.gate.refusal import Refusal
from tests.gate.rig import started

pytestmark = pytest.mark.engine

ISSUER = "https://issuer.invalid"
AGENT, AGENT_CLAIM = "X-Kvseal-Agent", "https://example.com/agent"
FLAGS = ["--jwt-issuer", ISSUER, "--jwt-audience", "chat"]
RSA = rsa.generate_private_key(65537, 2048)
OLD, NEW = ec.generate_private_key(ec.SECP256R1()), ec.generate_private_key(ec.SECP256R1())


def key_set(**keys):
    def public(key):
        kind = RSAAlgorithm if isinstance(key, rsa.RSAPrivateKey) else ECAlgorithm
        return kind.to_jwk(key.public_key(), as_dict=True)

    return json.dumps({"keys": [public(key) | {"kid": kid} for kid, key in keys.items()]}).encode()


def token(key=OLD, kid="old", algorithm="ES256", **changes):
    claims = {"iss": ISSUER, "aud": "chat", "exp": int(time.time()) + 86400, "sub": "ada"}
    claims |= {"org.example": {"a/b": "acme"}} | changes
    given = {name: value for name, value in claims.items() if value is not None}
    return jwt.encode(given, key, algorithm, headers={"kid": kid} if kid else None)


@pytest.fixture(scope="module")
def gate(tmp_path_factory):
    file = tmp_path_factory.mktemp("jwks") / "jwks.json"
    file.write_bytes(key_set(old=OLD, rsa=RSA))
    claims = ["--tenant-claim", "/org.example/a~1b", "--agent-claim", AGENT_CLAIM]
    with started(identity=[*FLAGS, "--jwks-file", file, *claims]) as rig:
        rig.jwks = file
        rig.set_policy(scope="User")
        yield rig


@contextlib.contextmanager
def issuer():
    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            server.asked += 1
            self.send_response(200 if server.keys else 500)
            self.end_headers()
            self.wfile.write(server.keys or b"")

        def log_message(self, *_):
            pass

    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        server.keys, server.asked = key_set(old=OLD), 0
        server.url = f"http://127.0.0.1:{server.server_port}/jwks"
        threading.Thread(target=server.serve_forever, args=(0.02,), daemon=True).start()
        yield server
        server.shutdown()


def test_the_claims_name_the_tenant_the_user_and_the_agent(gate):
    salt = gate.salt(key=token(**{AGENT_CLAIM: "planner"}))
    assert salt.boundary_digest == gate.digest(
        "acme", user="ada", agent=joined(None, "planner", None)
    )


def test_an_agent_that_a_claim_names_cannot_leave_its_namespace(gate):
    planner, coder = (token(**{AGENT_CLAIM: name}) for name in ("planner", "coder"))
    others = [{"key": coder}, {"key": token()}, {"key": token(), "headers": [(AGENT, "coder")]}]
    claimed = gate.salt(key=planner, headers=[(AGENT, "coder")]).boundary_digest
    assert claimed not in {gate.salt(**other).boundary_digest for other in others}


@pytest.mark.parametrize(
    "given",
    [
        token(RSA, "rsa", "RS256"),
        token(kid=None),
        token(aud=["other", "chat"]),
        token(**{"org.example": {"a/b": ["acme"]}}),
    ],
    ids=range(4),
)
def test_tokens_of_other_usual_shapes_pass(gate, given):
    assert gate.salt(key=given).boundary_digest == gate.digest("acme", user="ada")


def test_a_service_accounts_namespace_can_be_its_tenant(gate):
    account = "system:serviceaccount:acme:planner"
    about = {"namespace": "acme", "serviceaccount": {"name": "planner"}}
    given = token(RSA, "rsa", "RS256", aud=["chat"], sub=account, **{"kubernetes.io": about})
    flags = [*FLAGS, "--jwks-file", gate.jwks, "--tenant-claim", "/kubernetes.io/namespace"]
    with started(identity=flags) as own:
        own.set_policy(scope="User")
        assert own.salt(key=given).boundary_digest == own.digest("acme", user=account)


def test_a_token_is_served_beside_another_services_key_or_its_own_renewal(gate):
    for other in ("sk-of-another-service", token(exp=1), token(jti="renewed")):
        for bearer, key in ((token(), other), (other, token())):
            salt = gate.salt(key=bearer, headers=[("X-Api-Key", key)])
            assert salt.boundary_digest == gate.digest("acme", user="ada")


@pytest.mark.parametrize(
    "change", [{"org.example": {"a/b": "zephyr"}}, {"sub": "bob"}, {AGENT_CLAIM: "coder"}]
)
def test_two_tokens_that_name_two_callers_are_refused(gate, change):
    reply = gate.ask(key=token(), headers=[("X-Api-Key", token(**change))])
    assert (reply.status, "two callers" in reply.error["message"]) == (401, True)


def tenant_of(gate, given, tenant_claim="sub", **settings):
    tokens = Tokens(
        keys=jwks.KeysInFile(gate.jwks, ["ES256"]),
        issuer=ISSUER,
        audience="chat",
        algorithms=["ES256"],
        tenant_claim=tenant_claim,
        user_claim="sub",
        agent_claim=None,
        **settings,
    )
    request = make_mocked_request("GET", "/", {"Authorization": f"Bearer {given}"})
    return asyncio.run(tokens.authenticate(request)).tenant


@pytest.mark.parametrize("claim", ["organization", "/organization", "/organization/0"])
def test_keycloaks_organisation_is_the_tenant_only_if_there_is_just_one(gate, claim):
    assert tenant_of(gate, token(organization=["acme"]), claim) == "acme"
    with pytest.raises(Refusal, match="lists several"):
        tenant_of(gate, token(organization=["acme", "zephyr"]), claim)
    with pytest.raises(Refusal, match="names no tenant"):
        tenant_of(gate, token(organization=[]), claim)


def test_a_pointer_reaches_into_a_lists_only_item_and_no_other(gate):
    given = token(teams=[{"id": 7}])
    assert tenant_of(gate, given, "/teams/0/id") == "7"
    for claim in ("/teams/1/id", "/teams/id", "/teams/-1/id"):
        with pytest.raises(Refusal, match="names no tenant"):
            tenant_of(gate, given, claim)


def test_cognitos_client_id_can_stand_for_the_audience(gate):
    def tenant(**claims):
        return tenant_of(gate, token(**claims), audience_claim="client_id")

    assert tenant(aud=None, client_id="chat") == tenant(aud="api", client_id="chat") == "ada"
    with pytest.raises(Refusal, match="another audience"):
        tenant(aud="chat", client_id="other")
    with pytest.raises(Refusal, match="no audience in the claim client_id"):
        tenant(aud="chat")


BAD = {
    "expired": token(exp=int(time.time()) - 60),
    "not valid yet": token(nbf=int(time.time()) + 86400),
    "another issuer": token(iss=ISSUER[:-1]),
    "another audience": token(aud="cha"),
    "lacks one": token(exp=None),
    "names no audience in the claim aud": token(aud=None, client_id="chat"),
    "for another audience": token(aud=["other", ["chat"]]),
    "is for another audience": token(aud={"chat": True}),
    "it is for another audience": token(aud="chatter"),
    "algorithm is not": token(None, algorithm="none"),
    "algorithm is not RS256": token("k" * 32, algorithm="HS256"),
    "algorithm is not RS256 or": token(RSA, "rsa", "PS256"),
    "none of the issuer's keys": token(NEW, "new"),
    "kid and algorithm": token(kid="rsa"),
    "issuer signed": token(NEW),
    "not a JWT": "sk-just-a-key",
    "is not a JWT": token(exp=[1]),
    "names no tenant": token(**{"org.example": "acme"}),
    "one name": token(**{"org.example": {"a/b": ["acme", "zephyr"]}}),
    "one name of": token(**{"org.example": {"a/b": " "}}),
    "claim sub": token(sub=""),
}


@pytest.mark.parametrize("cause", BAD)
def test_a_doubtful_token_is_a_401_that_says_why(gate, cause):
    reply = gate.ask(key=BAD[cause])
    assert reply.status == 401
    assert cause in reply.error["message"]


def test_a_file_of_keys_rolls_over_with_no_restart(gate):
    before = gate.jwks.read_bytes()
    gate.jwks.write_bytes(key_set(new=NEW))
    statuses = [gate.ask(key=given).status for given in (token(), token(NEW, "new"))]
    gate.jwks.write_bytes(before)
    assert statuses == [401, 200]


def test_a_new_key_at_the_url_is_fetched_when_a_token_names_it():
    limits = {"identity.jwks.RETRY_SECONDS": 0}
    with (
        issuer() as server,
        started(identity=[*FLAGS, "--jwks-url", server.url], limits=limits) as gate,
    ):
        assert gate.salt(key=token()).boundary_digest == gate.digest("ada")
        server.keys = key_set(new=NEW)
        assert gate.ask(key=token(NEW, "new")).status == 200
        assert server.asked == 2
        assert gate.ask(key=token()).status == 401


def test_keys_are_refreshed_and_outlast_an_outage_but_not_for_ever():
    now = 0

    async def at(moment):
        nonlocal now
        now = moment
        await keys.refresh()
        return [key.key_id for key in keys.current().keys]

    async def story():
        assert await at(0) == ["old"]
        server.keys = key_set(new=NEW)
        assert await at(299) == ["old"]
        assert await at(301) == ["new"]
        server.keys = None
        assert await at(301 + jwks.KEEP_SECONDS) == ["new"]
        with pytest.raises(ConfigError, match="status 500"):
            await at(302 + jwks.KEEP_SECONDS)

    with issuer() as server:
        keys = jwks.KeysAtUrl(server.url, ["ES256"], clock=lambda: now)
        asyncio.run(story())


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        (b"-----BEGIN PUBLIC KEY-----", "not a JWKS"),
        (b'{"keys": [1]}', "not a JWKS"),
        (b'{"keys": [{"kty": "oct", "k": "AAAA"}, {"kty": "RSA", "n": 1}]}', "no sound"),
        (key_set(weak=rsa.generate_private_key(65537, 1024)), "no sound"),
        (key_set(old=OLD).replace(b'"kid"', b'"use": "enc", "kid"'), "no sound"),
        (json.dumps({"keys": [ECAlgorithm.to_jwk(OLD, as_dict=True)]}).encode(), "private key"),
    ],
    ids=range(6),
)
def test_a_key_set_that_cannot_be_trusted_is_refused_with_the_cause(data, cause):
    with pytest.raises(ConfigError, match=cause):
        jwks.KeySet.loads(data, ["RS256", "ES256"])
