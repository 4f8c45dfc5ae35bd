"""Each tenant's sums. test_access_log.py has the lines, and counting.py the real engines."""

import json
from collections import Counter
from types import SimpleNamespace

import pytest

from kvseal.core.boundary import tenant_label
from kvseal.core.policy import TenantPolicy
from kvseal.gate.access import Access
from kvseal.gate.usage import totals as module
from kvseal.gate.usage.totals import MAX_EXPORTED, PREFIX, REVIEW_SECONDS, Totals
from tests.gate.rig import HELLO, ZEPHYR, started
from tests.gate.stand_in import USED
from tests.gate.streaming import RESUMABLE, after, numbered, read_events
from tests.support.processes import eventually


@pytest.fixture
def clock():
    return SimpleNamespace(now=0)


@pytest.fixture
def totals(clock):
    return Totals("smol", lambda: clock.now)


def used(label, **counts):
    return Access(request_id="", own_id="", tenant_label=label, model="smol", **counts)


def samples(totals):
    return [sample for family in totals.collect() for sample in family.samples]


def by_tenant(totals, name):
    found = Counter()
    for one in samples(totals):
        if one.name == PREFIX + name:
            found[one.labels["tenant"]] += one.value
    return found


def test_a_thousand_tenants_make_under_two_thousand_series_and_no_token_is_lost(totals):
    for number in range(1000):
        totals.add(used(f"t{number}", prompt_tokens=3))
    exported = by_tenant(totals, "prompt_tokens_total")
    assert len(samples(totals)) < 2000
    assert (exported.total(), exported["other"]) == (3000, 3 * (1000 - MAX_EXPORTED))
    assert [one["promptTokens"] for one in totals.report()["accounts"]] == [3] * 1000


def test_a_tenant_that_floods_late_gets_the_series_of_a_quiet_one(totals, clock):
    for number in range(200):
        totals.add(used(f"t{number}", prompt_tokens=10 if number else 5))
    totals.add(used("flood", prompt_tokens=500))
    assert "flood" not in by_tenant(totals, "requests_total")
    clock.now += REVIEW_SECONDS
    totals.add(used("flood", prompt_tokens=7))
    exported = by_tenant(totals, "prompt_tokens_total")
    assert (exported["flood"], "t0" in exported, len(exported)) == (7, False, MAX_EXPORTED + 1)


def test_tenants_that_are_about_as_busy_do_not_take_each_others_series(totals, clock):
    for _ in range(3):
        for number in range(200):
            totals.add(used(f"t{number}", prompt_tokens=200 + number))
        clock.now += REVIEW_SECONDS
    named = {f"t{number}" for number in range(MAX_EXPORTED)}
    assert by_tenant(totals, "requests_total").keys() == named | {"other"}


def test_the_exact_sums_have_a_bound_too(totals, monkeypatch):
    monkeypatch.setattr(module, "MAX_ACCOUNTS", 2)
    for label in "abcda":
        totals.add(used(label))
    found = {one["tenantLabel"]: one["requests"] for one in totals.report()["accounts"]}
    assert found == {"a": 2, "b": 1, "other": 2}


def test_a_tenant_is_named_in_flight_before_any_of_its_requests_has_ended(totals):
    with totals.in_flight("new"), totals.in_flight("new"):
        assert by_tenant(totals, "requests_in_flight") == {"new": 2}
    assert dict(by_tenant(totals, "requests_in_flight")) == {"new": 0}


def test_times_to_the_first_token_fill_a_histogram(totals):
    for seconds in (0.1, 0.3, 90, None):
        totals.add(used("a", first_token_seconds=seconds))
    buckets = {one.labels["le"]: one.value for one in samples(totals) if "le" in one.labels}
    assert [buckets[le] for le in ("0.05", "0.1", "0.5", "60.0", "+Inf")] == [0, 1, 2, 2, 3]
    assert by_tenant(totals, "first_token_seconds_sum")["a"] == pytest.approx(90.4)


@pytest.mark.engine
def test_the_admin_port_has_each_tenants_use_of_each_model_and_counts_no_request_twice(tmp_path):
    (adapters := tmp_path / "adapters").write_text('{"legal": ["acme"]}')
    with (
        started("--adapter-tenants", adapters, adapters=["legal"]) as gate,
        started(replica_of=gate) as other,
    ):
        gate.engine.usage = USED
        acme, zephyr = (tenant_label(gate.ring, name) for name in ("acme", "zephyr"))
        assert gate.ask(HELLO | {"model": "legal"}).status == 200
        assert gate.ask(HELLO | {"model": "legal"}, key=ZEPHYR).status == 404
        gate.engine.stream(*numbered(2))
        [first] = read_events(gate.send(headers=RESUMABLE), 1)
        read_events(other.send(headers=after(first)))
        eventually(lambda: gate.status()["usage"] == {"promptTokens": 200, "cachedTokens": 128})

        gate.set_policy(tenants={"zephyr": TenantPolicy(max_requests=1)})
        gate.engine.answer = lambda exchange: exchange.wait_for_hangup()
        waiting = gate.send(key=ZEPHYR)
        eventually(lambda: gate.metric(f"{PREFIX}requests_in_flight", tenant=zephyr) == 1)
        assert gate.ask(key=ZEPHYR).status == 429
        report = json.loads(gate.admin("/usage").body)
        assert report["inFlight"] == {zephyr: 1}
        assert {
            (one["tenantLabel"], one["model"]): (
                one["requests"],
                one["throttled"],
                one["completionTokens"],
            )
            for one in report["accounts"]
        } == {(acme, "legal"): (1, 0, 7), (acme, "smol"): (1, 0, 7), (zephyr, "smol"): (2, 1, 0)}
        assert gate.metric(f"{PREFIX}cached_tokens_total", tenant=acme, model="legal") == 64
        assert gate.metric(f"{PREFIX}throttled_total", tenant=zephyr, model="smol") == 1
        waiting.close()
