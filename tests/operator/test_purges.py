"""What a purge waits for, what sets one off, and purges that meet trouble."""

import pytest

from devcluster.client import CommandFailed
from kvseal.core.boundary import tenant_label
from tests.operator.space import SID


@pytest.fixture
def space(simulated):
    return simulated


def labels_in_store(space):
    return {entry.label for entry in space.entries()}


def test_a_store_change_purges_the_old_store_and_retries_through_its_outage(space):
    first, second = "redis://first", "redis://second"
    old = space.deploy(cache={"store": {"url": first}})["revision"]["id"]
    space.ask()

    space.node.stores_down.add(first)
    space.put_secret("second", {"url": second})
    space.edit(cache={"store": {"url": None, "secretName": "second"}})
    space.until(lambda: "will try again" in str(space.list("CachePurge")))
    space.run(45)
    assert space.node.jobs_run.count("purge") > 2
    assert "outcome" not in space.list("CachePurge")[0]["status"]
    assert space.entries(first)
    assert space.caches()

    space.node.stores_down.clear()
    assert space.ended_purge(revision=old)["outcome"] == "Verified"
    assert not space.entries(first)
    assert space.entries(second)


def test_a_purge_waits_until_the_engine_has_zeroed_the_blocks(space):
    space.deploy()
    space.warmed()
    (replica,) = space.node.serving()
    replica.scrubbing = False
    space.purge(tenant="acme")
    space.run(30)
    status = space.get("CachePurge", "asked")["status"]
    assert (replica.name in status["message"], status.get("outcome")) == (True, None)

    replica.scrubbing = True
    status = space.ended_purge(tenant="acme")
    assert (status["outcome"], status["blocksZeroed"]) == ("Verified", 1)


def test_a_purge_deletes_only_once_older_requests_have_ended(space):
    space.deploy()
    (replica,) = space.node.serving()
    replica.in_flight.append(replica.entry("acme", "long"))
    space.purge(tenant="acme")
    space.run(30)
    # As it ends, the request writes what it has computed.
    replica.store.add(replica.in_flight.pop())
    assert space.ended_purge(tenant="acme")["entriesDeleted"] == 1
    assert not space.entries()


def test_a_purge_of_all_asks_first_and_ends_while_pods_go_on_writing(space):
    generation = space.deploy(replicas=2)["generation"]
    prompt = space.warmed()
    with pytest.raises(CommandFailed, match="--yes"):
        space.plugin("purge", "chat", "--all", "--reason=drill")
    with space.traffic():
        said = space.plugin("purge", "chat", "--all", "--reason=drill", "--yes", "--wait")
    assert "Verified" in said
    assert min(entry.generation for entry in space.entries()) > generation
    assert not space.ask(prompt=prompt)["hit"]


def test_a_misspelt_tenant_does_not_read_as_success(space):
    space.deploy()
    space.warmed()
    with pytest.raises(CommandFailed, match=r"(?s)did you mean acme\?.*NothingMatched"):
        space.plugin("purge", "chat", "--tenant=acmee", "--reason=asked", "--wait")
    conditions = space.ended_purge(tenant="acmee")["conditions"]
    assert [c["type"] for c in conditions if c["status"] == "True"] == ["Stalled"]


def test_a_blocked_tenant_is_purged_and_starts_cold_when_it_is_let_in_again(space):
    space.deploy()
    prompt, _ = space.warmed("acme"), space.warmed("zephyr")
    space.edit(tenants={"acme": {"blocked": True}})
    purged = space.ended_purge(tenant="acme", reason="the tenant was removed or blocked")
    assert purged["outcome"] == "Verified"
    assert space.node.serving()[0].policy.for_tenant("acme").blocked
    assert labels_in_store(space) == {tenant_label(space.ring(), "zephyr")}
    space.edit(tenants=None)
    space.ready()
    assert not space.node.serving()[0].policy.for_tenant("acme").blocked
    assert not space.ask(prompt=prompt)["hit"]


def test_a_tenant_whose_key_is_removed_is_purged(space):
    space.deploy()
    space.warmed("acme")
    space.warmed("zephyr")
    space.put_secret("tenants", {"acme": None})
    assert space.ended_purge(tenant="acme")["outcome"] == "Verified"
    assert labels_in_store(space) == {tenant_label(space.ring(), "zephyr")}


def test_a_deleted_resource_is_purged_and_the_record_outlives_it(space):
    space.deploy()
    space.ask()
    # A refusal from before the deletion must not be taken for a namespace that is going.
    space.server.refusals["NetworkPolicy"] = "nowhere is no CIDR"
    space.edit(networkPolicy={"clients": [{"ipBlock": {"cidr": "nowhere"}}]})
    assert "nowhere is no CIDR" in space.reaches("Stalled", "ChildRefused")
    space.delete(SID)
    space.until(lambda: not space.get(SID))
    assert space.ended_purge(all=True)["outcome"] == "Verified"
    assert not space.entries()
    assert not space.get("Secret", "chat-keyring")

    space.purge(tenant="acme")
    orphan = space.ended_purge(tenant="acme")
    assert (orphan["outcome"], orphan["message"]) == ("Unverified", f"there is no {SID} chat")


def test_a_namespace_that_refuses_the_purge_is_let_go_and_the_log_says_what_was_left(space):
    space.deploy()
    prefix, start = space.env()["KVSEAL_STORE_PREFIX"], space.now
    space.server.refusals = dict.fromkeys(space.server.objects, "it is being terminated")
    del space.server.refusals[SID]
    space.delete(SID)
    space.until(lambda: not space.get(SID))
    assert (space.now - start).seconds < 30
    assert space.audit("PurgeUnverified")[-1]["details"]["storePrefix"] == f"kv:{prefix}:"


def test_a_purge_whose_target_is_too_long_for_any_resource_ends(simulated):
    simulated.purge(target=(target := "x" * 64), all=True)
    simulated.run(10)
    simulated._reconcile((simulated.name, target))
    assert "there is no" in simulated.ended_purge(target=target)["message"]
