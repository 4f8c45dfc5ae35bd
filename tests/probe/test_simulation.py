"""The verdict's error rates, on seeded simulations. `python -m benchmarks.probe` runs more."""

import math
import random

import pytest
from scipy import stats

from benchmarks import probe_servers as servers
from benchmarks.probe_servers import Fleet, simulate, sized, verdicts
from kvseal.probe.verdict import judge

RUNS = 300
# So loose a rate that a few hundred runs can tell whether it holds.
LOOSE = {"alpha": 0.05, "rounds": 12}
TOO_MANY = stats.binom.isf(0.001, RUNS, LOOSE["alpha"])
ISOLATED = {
    "noise": Fleet(),
    "stalls": Fleet(load=servers.stalls),
    "warming": Fleet(load=servers.warming),
    "wandering": Fleet(load=servers.wandering),
    "bursts": Fleet(load=servers.bursts),
    "beat": Fleet(load=servers.beat),
    "a slower tenant": Fleet(slower_b=3),
    "replicas at random": Fleet(replicas=3, load=servers.wandering, counts="true"),
    "replicas in turn": Fleet(replicas=3, in_turn=True, counts="true"),
}
# The others are in the wide run.
USUAL = {"noise", "warming", "a slower tenant", "replicas in turn"}


@pytest.mark.parametrize(
    "fleet",
    [
        pytest.param(fleet, id=name, marks=() if name in USUAL else pytest.mark.wide)
        for name, fleet in ISOLATED.items()
    ],
)
def test_the_false_alarm_rate_holds(fleet):
    assert verdicts(fleet, sized(**LOOSE, replicas=fleet.replicas), RUNS)["leaking"] <= TOO_MANY


def test_in_a_fixed_order_drift_alone_would_convict(monkeypatch):
    monkeypatch.setattr(random.Random, "sample", lambda _, items, count: list(items))
    assert verdicts(ISOLATED["warming"], sized(**LOOSE), 20) == {"leaking": 20}


@pytest.mark.parametrize(
    ("fleet", "verdict"),
    [
        (Fleet(), "isolated"),
        (Fleet(load=servers.wandering, slower_b=3), "isolated"),
        (Fleet(replicas=3), "isolated"),
        (Fleet(leaking=1, load=servers.stalls), "leaking"),
        (Fleet(leaking=1, counts="per tenant"), "leaking"),
        (Fleet(replicas=3, leaking=3), "leaking"),
        (Fleet(replicas=3, leaking=3, in_turn=True), "leaking"),
        (Fleet(replicas=7, routed=True), "isolated"),
        (Fleet(replicas=7, leaking=7, routed=True), "leaking"),
        (Fleet(replicas=3, leaking=1, counts="true"), "leaking"),
        (Fleet(leaking=1, one_way=True, counts="true"), "leaking"),
        (Fleet(caching=False), "inconclusive"),
        (Fleet(caching=False, load=servers.warming, counts="true"), "inconclusive"),
    ],
)
@pytest.mark.parametrize("runs", [5, pytest.param(25, marks=pytest.mark.wide)])
def test_the_default_size_gives_the_right_verdict(fleet, verdict, runs):
    assert verdicts(fleet, sized(replicas=fleet.replicas), runs) == {verdict: runs}


@pytest.mark.parametrize(
    "fleet", [Fleet(leaking=1, one_way=True), Fleet(replicas=2, leaking=2, load=servers.stalls)]
)
def test_a_leak_that_is_too_rare_to_prove_is_not_cleared(fleet):
    seen = verdicts(fleet, sized(rounds=20), 50)
    assert seen["inconclusive"] > 10
    assert seen["isolated"] == 0


def test_the_smallest_visible_leak_is_seen_and_a_third_of_it_is_not():
    plan = sized()
    claims = [judge(simulate(Fleet(), plan, seed), plan).smallest_speedup for seed in range(30)]
    claim = math.prod(claims) ** (1 / len(claims))

    def seen(speedup):
        fleet = Fleet(leaking=1, leaked_share=(1 - 1 / speedup) / 0.75)
        return verdicts(fleet, plan, 100)["leaking"]

    assert seen(claim) >= 88
    assert seen(claim ** (1 / 3)) <= 20
