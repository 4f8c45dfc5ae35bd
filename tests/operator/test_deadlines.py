"""What takes minutes or days to happen, decided by the operator's pure code under a fake clock."""

import base64
from datetime import timedelta

import pytest

from kvseal import Keyring
from kvseal_operator.manifests.common import Installation
from kvseal_operator.plan.decide import decide
from kvseal_operator.plan.plan import Obstacle
from tests.operator.space import SHARED_STORE
from tests.operator.world import World


def test_a_month_alone_brings_a_key_a_day_and_a_keyring_that_stays_small():
    world = World(cache={"epoch": "15m"})
    for _ in range(31):
        old = world.after(hours=23).ring
        assert not old.previous
        assert world.plan.wake <= world.now + timedelta(hours=1)
        assert set(old.keys) < set(world.after(hours=1).ring.keys)
    assert world.reasons.count("KeyRotated") == 31


def test_a_retired_key_is_kept_while_an_entry_under_it_could_be_read():
    world = World(cache={"epoch": "15m"}).after(hours=24)
    assert world.after(minutes=31).ring.previous
    assert not world.after(minutes=2).ring.previous


def test_a_key_is_not_used_before_every_pod_has_it_and_no_stuck_pod_blocks_it_for_ever():
    world = World()
    first = world.ring.current
    world.stick()
    assert world.after(hours=24).ring.next
    assert world.plan.nudges == ["pod"]
    assert world.after(seconds=110).ring.current == first
    assert world.after(seconds=15).ring.current != first
    assert "KeyUnconfirmed" in world.reasons


def test_a_pod_that_never_confirms_the_switch_stalls_the_resource():
    world = World()
    world.stick()
    world.describe(annotations={"kvseal.io/cache-disabled": "incident"})
    assert world.after().after(minutes=3).sid.status.conditions[2].reason == "PolicyUnconfirmed"
    assert "CacheOffConfirmed" not in world.reasons


def test_a_draining_pod_is_named_but_stalls_nothing_until_its_grace_period_is_over():
    world = World()
    world.stick()
    world.pods[0]["metadata"]["deletionTimestamp"] = (world.now + timedelta(minutes=5)).isoformat()
    world.describe(annotations={"kvseal.io/cache-disabled": "incident"})
    status = world.after().after(minutes=4).sid.status
    assert (status.conditions[2].status, status.cache.unconfirmed_pods) == ("False", ["pod"])
    assert world.after(minutes=2).sid.status.conditions[2].status == "True"


@pytest.mark.parametrize("text", ["acme", '["acme"]', '{"": "x"}', r'{"\ud800": "x"}'])
def test_a_switch_annotation_that_cannot_be_read_turns_everything_off(text):
    world = World()
    world.describe(annotations={"kvseal.io/cache-disabled-tenants": text})
    assert not world.after().sid.status.cache.enabled


@pytest.mark.parametrize(
    "behind",
    [
        lambda report: None,
        lambda report: report.but(stale_requests=1),
        lambda report: report.but(engine=None),
        lambda report: report.but(engine=report.engine.but(stale_cached=1)),
        lambda report: report.but(engine=report.engine.but(stale_held=1)),
        lambda report: report.but(engine=report.engine.but(policy="older")),
    ],
    ids=["silent", "in-flight", "engine-silent", "not-zeroed", "held", "older-policy"],
)
def test_a_purge_that_a_pod_never_confirms_is_unverified(behind):
    world = World(cache={"store": None})
    world.says = behind
    world.purge(all=True)
    assert not world.after().after(minutes=6).purges["asked"].status.outcome
    status = world.after(minutes=2).purges["asked"].status
    assert (status.outcome, status.pods_confirmed) == ("Unverified", 0)
    assert "pod did not confirm" in status.message


def test_a_purge_whose_job_never_reports_is_retried_and_ends_unverified():
    world = World()
    world.purge(all=True)
    assert world.after().after(minutes=16).purges["asked"].status.failing
    assert world.after(minutes=45).purges["asked"].status.outcome == "Unverified"


@pytest.mark.parametrize("other", [b"redis://:new@second", b"redis://:new@first?db=1"])
def test_a_purge_of_a_store_that_its_secret_no_longer_names_is_unverified(other):
    def secret(url):
        return {"metadata": {}, "data": {"url": base64.b64encode(url).decode()}}

    world = World(cache={"store": {"url": None, "secretName": "store"}})
    world.objects["Secret", "store"] = secret(b"redis://:old@first")
    first = world.after().sid.status.revision.id
    world.objects["Secret", "store"] = secret(b"redis://:new@first?timeout=2")
    assert world.after().sid.status.revision.id == first
    world.objects["Secret", "store"] = secret(other)
    (purge,) = world.after().purges.values()
    assert (purge.spec.revision, purge.status.outcome) == (first, "Unverified")


def test_a_deletion_is_never_held_for_ever():
    world = World()
    world.describe(deletion_timestamp=world.now)
    assert not world.after(minutes=14).plan.release
    assert world.after(minutes=2).plan.release
    assert "PurgeUnverified" in world.reasons


def test_the_operator_prunes_only_its_own_purges_and_keeps_each_tenants_last():
    world = World(cache={"store": None})
    for number, blocked in enumerate([True, False, True]):
        world.edit(tenants={"acme": {"blocked": blocked}})
        world.describe(resource_version=f"blocking-{number}")
        world.after(minutes=1).after()
    _, last = world.purges
    world.purge("theirs", all=True)
    for number in range(12):
        world.describe(
            annotations={"kvseal.io/replace-keys": str(number)}, resource_version=str(number)
        )
        world.after(minutes=1).after()
    assert len(world.purges) == 12
    assert {"theirs", last} < world.purges.keys()


def test_a_write_that_keeps_failing_does_not_keep_raising_the_generation():
    world = World()
    world.describe(annotations={"kvseal.io/cache-disabled": "x"})
    policy = world.after().objects["ConfigMap", "chat-policy"]
    world.describe(annotations={})
    world.purge(all=True)
    for _ in range(5):
        # Only the resource's own status gets written.
        plan = decide(world.observed, Installation("kvseal"), world.now, Keyring.generate())
        world.sid = world.sid.model_copy(update={"status": plan.status})
    assert world.objects["ConfigMap", "chat-policy"] == policy
    assert world.sid.status.generation == 1
    assert world.after().sid.status.generation == world.purges["asked"].status.generation == 2


def test_a_purge_during_a_move_goes_to_both_stores():
    world = World(rollout={"canary": True})
    world.edit(cache={"store": {"url": "redis://elsewhere"}})
    world.after().purge(tenant="acme")
    pods = [job["spec"]["template"]["spec"] for job in world.after().observed.jobs]
    urls = {pod["containers"][0]["env"][0]["value"] for pod in pods}
    assert urls == {"redis://elsewhere", SHARED_STORE}


def test_a_purge_whose_job_is_refused_says_so_and_ends():
    world = World()
    world.refusal = Obstacle("ChildRefused", "no Job is allowed", stalled=True)
    world.purge(all=True)
    assert world.after().purges["asked"].status.failing
    assert "gave up: no Job is allowed" in world.after(minutes=61).purges["asked"].status.message


def test_a_rotation_that_is_refused_is_not_tried_again_at_once():
    world = World()
    world.refusal = Obstacle("ChildRefused", "the Secret is immutable", stalled=True)
    assert not world.after(hours=25).ring.next
    assert not world.plan.wake


def test_the_switch_works_though_the_keyring_has_lost_its_owner():
    world = World()
    del world.objects["Secret", "chat-keyring"]["metadata"]["ownerReferences"]
    world.describe(annotations={"kvseal.io/cache-disabled": "incident"})
    status = world.after().sid.status
    assert (status.conditions[2].reason, status.cache.enabled) == ("NameTaken", False)
    assert '"enabled":false' in str(world.objects["ConfigMap", "chat-policy"]).replace(" ", "")


@pytest.mark.parametrize(("tenant", "holds"), [("acme", "Ready"), ("acmee", "Stalled")])
def test_nothing_to_purge_is_a_success_only_for_a_tenant_that_has_a_key(tenant, holds):
    world = World(cache={"store": None})
    world.purge(tenant=tenant)
    conditions = world.after().purges["asked"].status.conditions
    assert [c.type for c in conditions if c.status == "True"] == [holds]
