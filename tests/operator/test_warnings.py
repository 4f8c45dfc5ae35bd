"""What status says of a misspelt tenant, and of lines that the gates skip in a Secret of keys."""

import hashlib
import json

import pytest

from devcluster.client import CommandFailed
from kvseal_operator.kubectl import cache, command
from tests.operator.space import KEYS, encoded
from tests.operator.world import World

JWT = {"apiKeys": None, "jwt": {"issuer": "i", "audience": "a", "jwksUrl": "https://id.test/k"}}
HEADER = {"apiKeys": None, "header": {"tenantHeader": "X-Team", "secretName": "tenants"}}
OFF = "kvseal.io/cache-disabled-tenants"


def warnings(world):
    return [f"{found.reason}: {found.message}" for found in world.after().sid.status.warnings]


def with_entries(world, **entries):
    world.objects["Secret", "tenants"]["data"] = {k: encoded(v) for k, v in entries.items()}
    return world


@pytest.fixture
def site(simulated, monkeypatch):
    monkeypatch.setattr(cache, "time", command.time)
    return simulated


def test_blocking_a_misspelt_tenant_applies_and_does_not_read_as_success(site):
    site.deploy()
    site.edit(tenants={"Acme": {"blocked": True}})
    message = site.reaches("Ready", "UnknownTenant")
    assert "names 'Acme', but no such tenant is known" in message
    assert message.endswith("did you mean acme?")
    assert site.node.serving()[0].policy.for_tenant("Acme").blocked
    assert "Warning: spec.tenants names 'Acme'" in " ".join(site.plugin("status", "chat").split())
    assert "no such tenant is known" in site.ended_purge(tenant="Acme")["message"]
    assert "cme" not in json.dumps(site.list("Event"))

    site.edit(tenants={"Acme": None, "acme": {"blocked": True}})
    site.reaches("Ready", "Serving")


def test_every_setting_that_names_a_tenant_is_checked():
    adapter = {"name": "a", "uri": "s3://b/a", "sha256": "c" * 64, "tenants": ["*", "acme", "x"]}
    world = World(tenants={"acme": {}, "y": {"scope": "Session"}}, model={"adapters": [adapter]})
    world.describe(annotations={OFF: '{"z": "why"}'})
    assert [text.partition(",")[0] for text in warnings(world)] == [
        "UnknownTenant: spec.tenants names 'y'",
        f"UnknownTenant: {OFF} names 'z'",
        "UnknownTenant: spec.model.adapters[0].tenants names 'x'",
    ]


def test_a_misspelt_block_is_shown_among_any_number_of_unknown_names():
    world = World(tenants={f"a{n}": {} for n in range(50)} | {"zz": {"blocked": True}})
    first, *_, last = said = warnings(world)
    assert ("'zz'" in first, len(said), "41 more" in last) == (True, 11, True)


def test_a_blocked_tenant_stays_known_when_its_key_is_removed():
    assert not warnings(with_entries(World(tenants={"acme": {"blocked": True}}), b=KEYS["zephyr"]))


def test_with_tokens_a_request_proves_a_name_for_longer_than_the_pod_lives(site):
    site.deploy(identity=JWT, tenants={"acme": {"blocked": True}, "Acme": {"blocked": True}})
    assert len(site.status["warnings"]) == 2
    site.ask("acme")
    site.until(lambda: site.status["knownTenants"] == ["acme"])
    site.plugin("restart", "chat", "--wait")
    site.until(lambda: not any(replica.seen for replica in site.node.replicas.values()))
    site.run(40)
    (warning,) = site.status["warnings"]
    assert "'Acme'" in warning["message"]
    assert warning["message"].endswith("(no pod has seen it yet); did you mean acme?")

    site.edit(identity={"jwt": {"issuer": "another"}})
    site.until(lambda: len(site.status["warnings"]) == 2)


def test_with_tokens_the_gates_are_asked_about_an_adapters_tenants_too():
    adapter = {"name": "a", "uri": "s3://b/a", "sha256": "c" * 64, "tenants": ["acme", "*"]}
    world = World(identity=JWT, model={"adapters": [adapter]})
    policy = json.loads(world.objects["ConfigMap", "chat-policy"]["data"]["policy.json"])
    assert policy["tenants"] == {"acme": {}}


@pytest.mark.parametrize("identity", [{}, JWT], ids=["keys", "tokens"])
def test_the_switch_for_a_misspelt_tenant_is_thrown_and_then_fails(site, identity):
    site.deploy(identity=identity)
    site.ask("acme")
    site.plugin("cache", "off", "chat", "--tenant=acme", "--reason=x")
    with pytest.raises(CommandFailed, match=r"no such tenant is known.*did you mean acme\?"):
        site.plugin("cache", "off", "chat", "--tenant=Acme", "--reason=x")
    assert site.status["cache"]["disabledTenants"] == ["Acme", "acme"]

    site.plugin("cache", "on", "chat", "--tenant=Acme", "--wait")
    with pytest.raises(CommandFailed, match=r"not off for that name; did you mean acme\?"):
        site.plugin("cache", "on", "chat", "--tenant=acmee")
    for _ in range(2):
        site.plugin("cache", "on", "chat", "--tenant=acme", "--wait")


def test_with_tokens_nothing_to_purge_is_a_success_only_for_a_tenant_that_was_seen(site):
    site.deploy(identity=JWT, cache={"enabled": False})
    site.ask("acme")
    assert "NothingMatched" in site.plugin("purge", "chat", "--tenant=acme", "--reason=x", "--wait")
    with pytest.raises(CommandFailed, match="ended as NothingMatched"):
        site.plugin("purge", "chat", "--tenant=Acme", "--reason=x", "--wait")


@pytest.mark.parametrize(
    ("entries", "said"),
    [
        ({"acme": f"{KEYS['acme']}\nhunter2"}, "entry acme: line 2 is skipped"),
        ({"acme": f"---\n{KEYS['acme']}"}, "entry acme: line 1 is skipped"),
        ({"acme": f'"{KEYS["acme"]}"'}, "entry acme: line 1 is skipped"),
        ({"acme": "# to do"}, "entry acme holds no key"),
        ({"acme": ""}, "entry acme holds no key"),
        ({"acme": KEYS["acme"], "zephyr": KEYS["acme"]}, "entries acme, zephyr share a key"),
        ({"acme": KEYS["acme"], "acme.bak": KEYS["acme"]}, "entry acme.bak is skipped"),
    ],
)
def test_status_names_what_the_gates_skip_and_quotes_no_line(entries, said):
    world = with_entries(World(), **entries)
    (warning,) = warnings(world)
    assert warning.startswith(f"KeySkipped: in the Secret tenants, {said}")
    assert not any(key in world.sid.status.model_dump_json() for key in (KEYS["acme"], "hunter2"))
    digest = hashlib.sha256(b"hunter2").hexdigest()
    assert not warnings(with_entries(world, acme=f"{KEYS['acme']}\nsha256:{digest}"))


def test_the_gateways_keys_are_checked_and_the_secrets_other_entries_are_not():
    world = with_entries(World(identity=HEADER), keys=f"{KEYS['acme']}\nnull", note="a note")
    (warning,) = warnings(world)
    assert "entry keys: line 2 is skipped" in warning


def test_pods_are_nudged_once_when_a_tenants_key_is_replaced(site):
    site.deploy()
    site.run(40)

    def nudged_at():
        return site.pods()[0]["metadata"]["annotations"].get("kvseal.io/nudged-at")

    before = nudged_at()
    site.put_secret("tenants", {"acme": KEYS["acme"][::-1]})
    site.run(2)
    after = nudged_at()
    site.run(70)
    assert before != after == nudged_at()
