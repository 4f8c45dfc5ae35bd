"""The kill switch, as the operator sees to it."""

import pytest

SWITCHES = {
    "spec": lambda space, on: space.edit(cache={"enabled": on}),
    "annotation": lambda space, on: space.annotate("kvseal.io/cache-disabled", None if on else "x"),
    "plugin": lambda space, on: space.plugin(
        "cache", "on" if on else "off", "chat", "--reason=drill", "--wait"
    ),
}


@pytest.fixture
def space(simulated):
    simulated.deploy(replicas=2)
    before = simulated.lifetimes()
    yield simulated
    assert simulated.lifetimes() == before


@pytest.mark.parametrize("switch", SWITCHES.values(), ids=SWITCHES)
def test_the_switch_stops_reuse_and_caching_resumes_cold(space, switch):
    prompt, generation, start = space.warmed(), space.status["generation"], space.now
    switch(space, False)
    space.confirmed(enabled=False)
    assert (space.now - start).seconds < 10, "the pods were left to their kubelet's next round"
    assert not any(space.ask(prompt=prompt)["hit"] for _ in range(6))
    switch(space, True)
    space.confirmed(enabled=True)
    assert space.status["generation"] > generation
    assert not space.ask(prompt=prompt)["hit"]
    assert space.caches()


def test_the_switch_for_one_tenant_spares_the_others(space):
    prompt = space.warmed("zephyr")
    space.plugin("cache", "off", "chat", "--tenant=acme", "--reason=drill", "--wait")
    assert not space.caches("acme")
    space.plugin("cache", "on", "chat", "--tenant=acme", "--wait")
    assert space.caches("acme")
    assert space.ask("zephyr", prompt)["hit"]


@pytest.mark.parametrize("fault", [{"deaf": True}, {"scrubbing": False}], ids=["deaf", "dirty"])
def test_status_names_a_pod_that_has_not_confirmed_the_switch(space, fault):
    _, behind = space.node.serving()
    behind.ask("acme", "a secret")
    healthy = {name: getattr(behind, name) for name in fault}
    vars(behind).update(fault)
    space.edit(cache={"enabled": False})
    space.run(30)
    assert behind.name in space.reaches("Reconciling", "PolicyUnconfirmed")
    assert space.status["cache"]["unconfirmedPods"] == [behind.name]
    assert not space.audit("CacheOffConfirmed")

    vars(behind).update(healthy)
    space.confirmed(enabled=False, unconfirmedPods=[])
    assert space.audit("CacheOffConfirmed")


def test_cache_on_waits_though_the_operator_never_saw_it_off(space):
    space.plugin("cache", "off", "chat", "--reason=drill")
    space.node.step(space.now)
    assert not space.caches()
    space.plugin("cache", "on", "chat", "--wait")
    assert space.caches()
