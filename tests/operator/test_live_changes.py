"""What changes under running pods. The fixture checks that nothing restarts and nothing fails."""

import base64
import json
import secrets
from concurrent.futures import ThreadPoolExecutor

import pytest

from devcluster.client import CommandFailed
from kvseal.core.boundary import tenant_label
from tests.operator.space import KEYS, until


def warmed(space, tenant="acme"):
    prompt = secrets.token_hex(8)
    assert not space.ask(tenant, prompt)["hit"]
    assert space.ask(tenant, prompt)["hit"]
    return prompt


def confirmed(space, **cache):
    wanted = {"confirmed": True, **cache}
    until(lambda: wanted.items() <= space.status["cache"].items())


def entries_of(space, label):
    return [entry for entry in space.entries() if entry[1] == label]


def test_a_tenant_hits_its_own_cache_and_not_anothers(live):
    assert not live.ask("zephyr", warmed(live, "acme"))["hit"]


def test_a_rotation_on_demand_leaves_caches_warm_and_is_audited(live):
    prompt, before = warmed(live), live.status
    said = live.plugin("rotate", "chat", "--wait", "--reason", "drill 7")
    after = live.status
    assert before["keyId"] != after["keyId"] == live.ring().current.id
    assert after["keyId"] in said
    assert before["keyId"] in live.ring().keys
    assert all(live.ask(prompt=prompt)["hit"] for _ in range(6))
    assert after["conditions"] == before["conditions"]
    assert "drill 7" in live.audit("KeyRotated")[-1]["details"]["why"]


def test_a_key_that_is_old_enough_rotates_by_itself(live):
    key = live.status["keyId"]
    annotations = live.get("Secret", "chat-keyring")["metadata"]["annotations"]
    state = json.loads(annotations["kvseal.io/rotation"]) | {"rotatedAt": "2020-01-01T00:00:00Z"}
    aged = {"kvseal.io/rotation": json.dumps(state)}
    live.patch("Secret", "chat-keyring", {"metadata": {"annotations": aged}})
    until(lambda: live.status["keyId"] != key)
    assert live.audit("KeyRotated")[-1]["details"]["why"] == "scheduled"


def test_an_emergency_rotation_replaces_every_key_and_purges_all(live):
    prompt, old = warmed(live), live.ring()
    with pytest.raises(CommandFailed, match="--yes"):
        live.plugin("rotate", "chat", "--emergency")
    earlier = {purge["metadata"]["name"] for purge in live.list("CachePurge")}
    live.plugin("rotate", "chat", "--emergency", "--yes", "--wait")
    (purge,) = (p for p in live.list("CachePurge") if p["metadata"]["name"] not in earlier)
    assert purge["status"]["outcome"] == "Verified"
    assert not set(live.ring().keys) & set(old.keys)
    assert live.ring().identity != old.identity
    assert not any(entries_of(live, tenant_label(old, tenant)) for tenant in KEYS)
    assert not live.ask(prompt=prompt)["hit"]
    # The resource's summary follows the purge's own status by one reconcile.
    until(lambda: live.status.get("lastPurge", {}).get("name") == purge["metadata"]["name"])
    assert live.status["lastPurge"]["outcome"] == "Verified"


@pytest.mark.parametrize("mishap", ["deleted", "damaged"])
def test_a_lost_keyring_is_replaced_and_what_it_sealed_is_purged(live, mishap):
    warmed(live)
    old, purge = live.ring(), live.status.get("lastPurge")
    if mishap == "deleted":
        live.delete("Secret", "chat-keyring")
    else:
        live.put_secret("chat-keyring", {"keyring.json": "{"})
    until(lambda: live.status.get("lastPurge") != purge)
    assert live.status["lastPurge"]["outcome"] == "Verified"
    assert live.ring().identity != old.identity
    assert not entries_of(live, tenant_label(old, "acme"))
    assert live.caches()


def test_keys_follow_a_secret_managers_secret(live):
    prompt, seen = warmed(live), {live.status["keyId"]}
    live.put_secret("vault", {"key": "short"})
    live.edit(keys={"secretName": "vault"})
    assert "under 32 bytes" in live.reaches("Stalled", "KeyTooShort")
    for _ in range(2):
        live.put_secret("vault", {"key": secrets.token_hex(32)})
        live.poke()
        seen.add(until(lambda: (key := live.status["keyId"]) not in seen and key))
    assert live.ask(prompt=prompt)["hit"]
    live.edit(keys=None)


SWITCHES = {
    "spec": lambda space, on: space.edit(cache={"enabled": on}),
    "annotation": lambda space, on: space.annotate("kvseal.io/cache-disabled", None if on else "x"),
    "plugin": lambda space, on: space.plugin(
        "cache", "on" if on else "off", "chat", "--reason=drill", "--wait"
    ),
}


@pytest.mark.parametrize("switch", SWITCHES.values(), ids=SWITCHES)
def test_the_switch_stops_reuse_and_caching_resumes_cold(live, switch):
    prompt, generation = warmed(live), live.status["generation"]
    switch(live, False)
    confirmed(live, enabled=False)
    assert not any(live.ask(prompt=prompt)["hit"] for _ in range(6))
    switch(live, True)
    confirmed(live, enabled=True)
    assert live.status["generation"] > generation
    assert not live.ask(prompt=prompt)["hit"]
    assert live.caches()


def test_the_switch_is_confirmed_to_somebody_who_cannot_reach_the_pods(live):
    rights = ("--verb=get,list,patch", "--resource=sid,configmaps,pods")
    live.cluster.kubectl("create", "role", "on-call", *rights)
    live.cluster.kubectl("create", "rolebinding", "on-call", "--role=on-call", "--user=on-call")
    live.plugin("cache", "off", "chat", "--reason=drill", "--wait", "--timeout=2m", "--as=on-call")
    assert not live.caches()
    live.plugin("cache", "on", "chat", "--wait")


def test_the_switch_for_one_tenant_spares_the_others(live):
    prompt = warmed(live, "zephyr")
    live.plugin("cache", "off", "chat", "--tenant=acme", "--reason=drill", "--wait")
    assert not live.caches("acme")
    live.plugin("cache", "on", "chat", "--tenant=acme", "--wait")
    assert live.caches("acme")
    assert live.ask("zephyr", prompt)["hit"]


def test_a_tenant_purge_waits_for_its_requests_in_flight_and_spares_the_others(live):
    kept, label = warmed(live, "zephyr"), tenant_label(live.ring(), "acme")
    warmed(live, "acme")
    with ThreadPoolExecutor() as pool:
        slow = pool.submit(live.ask, "acme", "in flight", tenths=50)
        said = live.plugin("purge", "chat", "--tenant=acme", "--reason=asked", "--wait", "-o=json")
        assert slow.done()
    status = json.loads(said)["status"]
    assert (status["outcome"], status["podsConfirmed"]) == ("Verified", 2)
    assert status["entriesDeleted"] > 0 < status["blocksZeroed"]
    assert not slow.result()["hit"]
    assert not entries_of(live, label)
    assert not live.ask("acme", "in flight")["hit"]
    assert live.ask("zephyr", kept)["hit"]


def test_a_misspelt_tenant_does_not_read_as_success(live):
    with pytest.raises(CommandFailed, match=r"(?s)did you mean acme\?.*NothingMatched"):
        live.plugin("purge", "chat", "--tenant=acmee", "--reason=asked", "--wait")
    conditions = live.ended_purge(tenant="acmee")["conditions"]
    assert [c["type"] for c in conditions if c["status"] == "True"] == ["Stalled"]


def test_a_purge_of_all_asks_first_and_ends_while_pods_go_on_writing(live):
    prompt, generation = warmed(live), live.status["generation"]
    with pytest.raises(CommandFailed, match="--yes"):
        live.plugin("purge", "chat", "--all", "--reason=drill")
    assert "Verified" in live.plugin("purge", "chat", "--all", "--reason=drill", "--yes", "--wait")
    assert all(int(entry[2]) > generation for entry in live.entries())
    assert not live.ask(prompt=prompt)["hit"]


def test_a_blocked_tenant_is_refused_and_purged(live):
    warmed(live)
    live.edit(tenants={"acme": {"blocked": True}})
    live.ended_purge(tenant="acme", reason="the tenant was removed or blocked")
    assert live.refusal("acme") == 403
    assert not entries_of(live, tenant_label(live.ring(), "acme"))
    live.edit(tenants=None)
    live.ready()
    assert live.caches("acme")


def test_a_tenant_whose_key_is_removed_is_purged(live):
    key = {"Authorization": "Bearer sk-Lv40pQ9sEe7tXk2M"}
    live.put_secret("tenants", {"leaver": "sk-Lv40pQ9sEe7tXk2M"})
    live.poke()
    until(lambda: "leaver" in live.status["tenants"])
    until(lambda: not any(live.refusal(headers=key) for _ in range(12)))
    live.put_secret("tenants", {"leaver": None})
    live.poke()
    assert live.ended_purge(tenant="leaver")["outcome"] == "Verified"
    assert not entries_of(live, tenant_label(live.ring(), "leaver"))
    until(lambda: all(live.refusal(headers=key) == 401 for _ in range(12)))


def test_the_plugin_turns_a_label_into_a_name_and_back(live):
    label = tenant_label(live.ring(), "acme")
    for wanted in (label, "acme"):
        found = json.loads(live.plugin("tenants", "chat", wanted, "-o", "json"))
        assert found == [{"tenant": "acme", "label": label}]
    with pytest.raises(CommandFailed, match="no known tenant"):
        live.plugin("tenants", "chat", "0" * 16)


def test_the_plugin_shows_status_and_takes_kubectls_flags(live):
    assert live.status["revision"]["weightsSha256"] in live.plugin("status", "chat")
    assert live.name in live.plugin("status", "-A", "--context=dev")
    assert json.loads(live.plugin("status", "chat", "-o=json"))["status"]["readyReplicas"] == 2
    with pytest.raises(CommandFailed, match="forbidden"):
        live.plugin("status", "chat", "--as=nobody")
    with pytest.raises(CommandFailed, match="there is no SecureInferenceDeployment chta"):
        live.plugin("rotate", "chta")


def test_no_log_or_event_holds_a_key_or_a_tenants_name(live):
    live.plugin("cache", "off", "chat", "--tenant=acme", "--reason=drill")
    live.plugin("cache", "on", "chat", "--tenant=acme", "--wait")
    pods = live.cluster.kubectl("logs", "-lkvseal.io/name", "--all-containers", "--tail=-1")
    events = json.dumps([event["message"] for event in live.list("Event")])
    said = "".join(n for n in live.operator_log().splitlines() if live.name in n) + pods + events
    assert tenant_label(live.ring(), "acme") in events
    secret = live.ring().current.secret
    hidden = [*KEYS, *KEYS.values(), secret.hex(), base64.b64encode(secret).decode()]
    assert [word for word in hidden if word in said] == []
