"""What changes under running pods. The fixture checks that nothing restarts and nothing fails."""

import base64
import json
from concurrent.futures import ThreadPoolExecutor

import pytest

from devcluster.client import CommandFailed
from kvseal.core.boundary import tenant_label
from tests.operator.space import KEYS, until


def entries_of(space, label):
    return [entry for entry in space.entries() if entry[1] == label]


def test_a_tenant_hits_its_own_cache_and_not_anothers(live):
    assert not live.ask("zephyr", live.warmed("acme"))["hit"]


def test_a_rotation_on_demand_leaves_caches_warm_and_is_audited(live):
    prompt, before = live.warmed(), live.status
    said = live.plugin("rotate", "chat", "--wait", "--reason", "drill 7")
    after = live.status
    assert before["keyId"] != after["keyId"] == live.ring().current.id
    assert after["keyId"] in said
    assert before["keyId"] in live.ring().keys
    assert all(live.ask(prompt=prompt)["hit"] for _ in range(6))
    assert after["conditions"] == before["conditions"]
    assert "drill 7" in live.audit("KeyRotated")[-1]["details"]["why"]


def test_an_emergency_rotation_replaces_every_key_and_purges_all(live):
    prompt, old = live.warmed(), live.ring()
    assert entries_of(live, tenant_label(old, "acme"))
    with pytest.raises(CommandFailed, match="--yes"):
        live.plugin("rotate", "chat", "--emergency")
    earlier = {purge["metadata"]["name"] for purge in live.list("CachePurge")}
    live.plugin("rotate", "chat", "--emergency", "--yes", "--wait", "--timeout=3m")
    (purge,) = (p for p in live.list("CachePurge") if p["metadata"]["name"] not in earlier)
    assert purge["status"]["outcome"] == "Verified"
    assert not set(live.ring().keys) & set(old.keys)
    assert live.ring().identity != old.identity
    assert not any(entries_of(live, tenant_label(old, tenant)) for tenant in KEYS)
    assert not live.ask(prompt=prompt)["hit"]
    # The resource's summary follows the purge's own status by one reconcile.
    until(lambda: live.status.get("lastPurge", {}).get("name") == purge["metadata"]["name"])
    assert live.status["lastPurge"]["outcome"] == "Verified"


def test_the_switch_is_confirmed_to_somebody_who_cannot_reach_the_pods(live):
    rights = ("--verb=get,list,patch", "--resource=sid,configmaps,pods")
    live.cluster.kubectl("create", "role", "on-call", *rights)
    live.cluster.kubectl("create", "rolebinding", "on-call", "--role=on-call", "--user=on-call")
    until(lambda: live.allows("on-call", "patch", "pods"))
    assert not live.allows("on-call", "get", "pods/proxy")
    prompt = live.warmed()
    live.plugin("cache", "off", "chat", "--reason=drill", "--wait", "--timeout=2m", "--as=on-call")
    assert not any(live.ask(prompt=prompt)["hit"] for _ in range(6))
    live.confirmed(enabled=False)
    live.plugin("cache", "on", "chat", "--wait")
    assert not live.ask(prompt=prompt)["hit"]
    assert live.caches()


def in_engines(space, count):
    pages = (json.loads(space.admin(pod, "/status")) for pod in space.pods())
    return sum(page["engine"][count] for page in pages)


def test_a_tenant_purge_waits_for_its_requests_and_its_blocks_and_spares_the_others(live):
    def goes_on_waiting(count):
        """The operator has asked the pods again since they had the new policy."""
        until(lambda: in_engines(live, count))
        live.reconciled()
        assert not live.get("CachePurge", "asked")["status"]["drain"]["ended"]

    kept, label = live.warmed("zephyr"), tenant_label(live.ring(), "acme")
    live.warmed("acme")
    with ThreadPoolExecutor() as pool:
        slow = pool.submit(live.ask, "acme", "!hold")
        try:
            until(lambda: sum(reply["holding"] for reply in live.order("!stop-scrubbing")))
            live.purge(tenant="acme")
            goes_on_waiting("staleHeld")
        finally:
            live.order("!release")
    try:
        goes_on_waiting("staleCached")
    finally:
        live.order("!scrub")

    status = live.ended_purge(tenant="acme", reason="a test")
    assert (status["outcome"], status["podsConfirmed"]) == ("Verified", 2)
    assert status["entriesDeleted"] > 0 < status["blocksZeroed"]
    assert not slow.result()["hit"]
    assert not entries_of(live, label)
    assert live.ask("zephyr", kept)["hit"]


@pytest.mark.wide
def test_a_blocked_tenant_is_refused_and_purged(live):
    live.warmed()
    live.edit(tenants={"acme": {"blocked": True}})
    live.ended_purge(tenant="acme", reason="the tenant was removed or blocked")
    assert live.refusal("acme") == 403
    assert not entries_of(live, tenant_label(live.ring(), "acme"))
    live.edit(tenants=None)
    live.ready()
    assert live.caches("acme")


@pytest.mark.wide
def test_a_tenant_whose_key_is_removed_is_refused_and_purged(live):
    key = {"Authorization": "Bearer sk-Lv40pQ9sEe7tXk2M"}
    live.put_secret("tenants", {"leaver": "sk-Lv40pQ9sEe7tXk2M"})
    live.poke()
    until(lambda: "leaver" in live.status["tenants"])
    until(lambda: not any(live.refusal(headers=key) for _ in range(12)))
    assert entries_of(live, tenant_label(live.ring(), "leaver"))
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
    live.plugin("cache", "off", "chat", "--tenant=acme", "--reason=drill", "--wait")
    until(lambda: live.status["cache"]["disabledTenants"])
    live.plugin("cache", "on", "chat", "--tenant=acme", "--wait")
    pods = live.cluster.kubectl("logs", "-lkvseal.io/name", "--all-containers", "--tail=-1")
    events = json.dumps([event["message"] for event in live.list("Event")])
    said = "".join(n for n in live.operator_log().splitlines() if live.name in n) + pods + events
    assert tenant_label(live.ring(), "acme") in events
    assert tenant_label(live.ring(), "zephyr") in pods
    secret = live.ring().current.secret
    hidden = [*KEYS, *KEYS.values(), secret.hex(), base64.b64encode(secret).decode()]
    assert [word for word in hidden if word in said] == []
