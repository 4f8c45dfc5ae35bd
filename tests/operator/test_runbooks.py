"""Every command in docs/runbooks.md, run as it stands there, on one resource, in order."""

import contextlib
import json
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from kvseal.core.boundary import tenant_label
from tests.operator.space import SID, manifest, until
from tests.support.manual import scripts, shell

NEW_KEY = {"Authorization": "Bearer sk-Nw93dF4hYu5gBz8C"}
RUNBOOKS = "runbooks.md"


@pytest.fixture(scope="module")
def chat(module_space):
    module_space.deploy(**module_space.pins())
    return module_space


@pytest.fixture(scope="module")
def from_now_on():
    with contextlib.ExitStack() as stack:
        yield stack


@pytest.fixture
def follow(chat, tmp_path):
    run = shell(chat.cluster, tmp_path, NAME="chat", TENANT="acme")
    return lambda section: run(scripts(RUNBOOKS)[section])


def read(folder, name):
    return json.loads((folder / name).read_text())


def test_no_runbook_is_left_untested():
    source = Path(__file__).read_text()
    assert [name for name in scripts(RUNBOOKS) if f'"{name}")' not in source] == []


def test_a_bleed_is_traced_to_its_tenants_and_their_requests(chat, follow, tmp_path):
    chat.ask("acme", "a secret")
    chat.ask("zephyr", "a guess")
    chat.ask("zephyr", "another session", headers={"X-Kvseal-Agent": "bystander"})
    acme, zephyr = (chat.store_keys(tenant) for tenant in ("acme", "zephyr"))
    with chat.redis() as redis:
        for key in zephyr:
            redis.copy(acme[0], key, replace=True)
    chat.forget()
    assert not chat.ask("zephyr", "a guess")["hit"]

    follow("Suspected bleed")
    assert "security incident" in (tmp_path / "incidents.log").read_text()
    assert len((tmp_path / "requests.log").read_text().splitlines()) == 3
    assert {"acme", "zephyr"} <= set((tmp_path / "tenants.txt").read_text().split())
    assert "rejected entries: 1" in str(read(tmp_path, "incident.json")["findings"])
    assert not chat.entries()
    assert not chat.caches()
    assert "off: suspected bleed" in follow("Turning caching back on")
    assert chat.caches()


def test_entries_that_live_too_long_are_found_and_deleted(chat, follow, tmp_path):
    chat.ask(prompt="one")
    chat.ask(prompt="two")
    forever, late, *_ = chat.store_keys("acme")
    with chat.redis() as redis:
        redis.persist(forever)
        redis.expire(late, 86400)
    follow("Entries that live too long")
    scan = read(tmp_path, "scan.json")["store"]
    assert (scan["withoutTtl"], scan["aboveTtl"]) == (1, 1)
    assert not chat.entries()


def test_a_drill_leaves_its_evidence(chat, follow, tmp_path):
    assert chat.caches()
    follow("Purge drill")
    report = read(tmp_path, "drill.json")
    last = report["history"]["purges"][-1]
    assert (last["event"], last["details"]["reason"]) == ("PurgeVerified", "drill")
    assert report["store"]["entries"] == 0


def test_the_commands_that_only_look_show_what_they_say(chat, follow):
    assert "chat-" in follow("A pod that lags")
    shown = follow("Hit ratio collapsed")
    assert ("PolicyChanged" in shown, "chat-replicas-" in shown) == (True, True)
    assert "kvseal.audit" in follow("A resource that is stuck")


def test_a_model_swap_ends_in_a_purge(chat, follow, tmp_path):
    assert chat.caches()
    (tmp_path / "old.yaml").write_text(json.dumps(manifest(**chat.pins())))
    (tmp_path / "new.yaml").write_text(json.dumps(manifest(model={"uri": "pvc://models/green"})))
    old = chat.revision
    with chat.traffic() as replies:
        assert "new revision" in follow("Model swap")
    assert {reply["model"] for reply in replies} == {"red", "green"}
    assert {revision for revision, _, _ in chat.entries()} == {chat.revision} != {old}
    assert chat.ask()["model"] == "green"


def test_a_region_move_waits_for_a_node_there_and_purges_the_old_store(
    chat, follow, tmp_path, from_now_on
):
    assert chat.caches()
    assert chat.entries()
    store = {"store": {"url": chat.own_store("lon")}}
    moved = {
        "region": "lon1",
        "zone": "lon1-a",
        "cache": store,
        "model": chat.get(SID)["spec"]["model"],
    }
    (tmp_path / "new.yaml").write_text(json.dumps(manifest(**moved)))
    with ThreadPoolExecutor() as pool:
        moving = pool.submit(follow, "Region move")
        assert "node affinity" in chat.reaches("Reconciling", "Unschedulable")
        from_now_on.enter_context(chat.node_in("lon1"))
    assert moving.result().endswith("lon1")
    assert (chat.env()["KVSEAL_REGION"], chat.env()["KVSEAL_ZONE"]) == ("lon1", "lon1-a")
    assert not chat.entries()


def test_a_leaked_key_stops_working(chat, follow, tmp_path):
    ring = chat.ring()
    assert chat.caches()
    (tmp_path / "new-key.txt").write_text("sk-Nw93dF4hYu5gBz8C\n")
    follow("Leaked key")
    until(lambda: chat.refusal("acme") == 401)
    assert not chat.ask(headers=NEW_KEY)["hit"]
    assert not chat.refusal("zephyr")
    assert chat.ring().identity != ring.identity


def test_a_tenant_that_leaves_gets_a_report_of_its_own(chat, follow, tmp_path):
    assert chat.caches("zephyr")
    assert chat.ask(headers=NEW_KEY)["hit"]
    follow("Tenant off-boarding")
    assert chat.refusal(headers=NEW_KEY) == 403
    report = read(tmp_path, "off-boarding.json")
    assert (report["erasure"]["gone"], report["store"]["entries"]) == (True, 0)
    assert report["history"]["purges"][-1]["event"] == "PurgeVerified"
    assert report["history"]["purges"][-1]["details"]["tenant"] == report["tenantLabel"]
    assert report["tenantLabel"] == tenant_label(chat.ring(), "acme")
    assert chat.entries(store="lon")


def test_an_outage_is_shown_and_fails_no_request(chat, follow):
    chat.delete("Pod", "lon")
    until(lambda: not chat.get("Pod", "lon"))
    assert chat.caches("zephyr")
    assert "could not" in follow("Store outage")
