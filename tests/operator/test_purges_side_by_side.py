"""A purge waits for its own target's work, and counts its own target's blocks."""

import pytest

from kvseal.core.boundary import tenant_label
from tests.operator.world import World


def outcome(site, name):
    return site.get("CachePurge", name)["status"].get("outcome")


def test_one_tenants_stream_holds_up_its_own_purge_and_no_others(simulated):
    simulated.deploy()
    (replica,) = simulated.node.serving()
    for tenant, count in (("acme", 2), ("zephyr", 3)):
        for number in range(count):
            simulated.ask(tenant, str(number))
    replica.in_flight.append(replica.entry("acme", "a stream"))

    simulated.purge("first", tenant="acme")
    simulated.purge("second", tenant="zephyr")
    simulated.run(30)
    assert (outcome(simulated, "first"), outcome(simulated, "second")) == (None, "Verified")

    replica.in_flight.clear()
    ended = [simulated.ended_purge(tenant=tenant) for tenant in ("acme", "zephyr")]
    counts = [(one["outcome"], one["blocksZeroed"], one["entriesDeleted"]) for one in ended]
    assert counts == [("Verified", 2, 2), ("Verified", 3, 3)]


def test_a_purge_of_a_canary_does_not_wait_for_the_stable_pods(simulated):
    simulated.deploy(rollout={"canary": True})
    (stable,) = simulated.node.serving()
    stable.in_flight.append(stable.entry("acme", "a stream"))
    simulated.edit(model={"uri": "pvc://models/green"})
    simulated.reaches("Reconciling", "CanaryHeld")
    simulated.purge("canary", revision=simulated.revision)
    simulated.purge("everything", all=True)
    simulated.run(30)
    assert (outcome(simulated, "canary"), outcome(simulated, "everything")) == (
        "NothingMatched",
        None,
    )


@pytest.mark.parametrize("where", ["gate", "engine"])
@pytest.mark.parametrize(
    ("total", "by_tenant", "waits"),
    [(1, {"zephyr": 1}, False), (1, {"acme": 1}, True), (2, {"zephyr": 1}, True), (1, {}, True)],
    ids=["anothers", "its own", "some of nobody's", "an older pod"],
)
def test_work_that_may_be_the_targets_is_waited_for(where, total, by_tenant, waits):
    world = World(cache={"store": None})
    counts = {tenant_label(world.ring, name): count for name, count in by_tenant.items()}

    def busy(report):
        if where == "gate":
            return report.but(stale_requests=total, stale_requests_by_tenant=counts)
        return report.but(engine=report.engine.but(stale_held=total, stale_held_by_tenant=counts))

    world.says = busy
    world.purge(tenant="acme")
    assert (world.after().purges["asked"].status.outcome is None) == waits


def test_a_generation_that_another_purge_has_just_raised_is_not_taken_as_confirmed():
    world = World(cache={"store": None})
    world.stick()
    world.purge("first", all=True)
    world.purge("second", tenant="acme")
    assert [purge.status.drain.ended for purge in world.after().purges.values()] == [False] * 2


def test_blocks_are_counted_though_the_engine_started_its_count_again():
    world = World(cache={"store": None})
    label = tenant_label(world.ring, "acme")

    def having(purged, held):
        counts = {"blocks_purged_by_tenant": {label: purged}, "stale_held": held}
        return lambda report: report.but(engine=report.engine.but(**counts))

    world.says = having(purged=50, held=1)
    world.after().purge(tenant="acme")
    world.after().says = having(purged=4, held=0)
    assert world.after().purges["asked"].status.blocks_zeroed == 4
