"""Hit counts and metrics."""

import json
import os
import subprocess
import sys
from dataclasses import replace

import pytest
from prometheus_client import REGISTRY

from kvseal import SealedCache
from kvseal.cli import main
from kvseal.store import metrics
from tests.store.rig import ACME, GLOBEX, TOKENS
from tests.support.processes import eventually

USE = """
from kvseal import Keyring, SealedCache
from tests.store.rig import ACME, LONG_EPOCH
cache = SealedCache.connect("memory://", Keyring.generate(), epoch=LONG_EPOCH)
assert cache.put(ACME, [1], b"state") and cache.get(ACME, [1])
"""


def hit(cache, boundary, times):
    cache.put(boundary, TOKENS, b"state")
    assert all(cache.get_many(boundary, [TOKENS] * times))


def test_top_tenants_ranks_labels_by_hits_and_ignores_damaged_counters(cache, raw):
    hit(cache, ACME, 2)
    hit(cache, GLOBEX, 3)
    hit(cache, ACME, 2)
    raw.set(f"kvhits:glm:{'0' * 16}:1", b"many")
    raw.set(f"kvhits:glm:{'1' * 16}:1", b"9" * 100_000)
    acme, globex = cache.tenant_label(ACME.tenant), cache.tenant_label(GLOBEX.tenant)
    assert cache.top_tenants() == [(acme, 4), (globex, 3)]
    assert cache.top_tenants(1) == [(acme, 4)]


def test_hit_counts_cover_this_epoch_and_the_last(memory, ring, clock):
    cache = SealedCache(memory, ring, epoch=900, clock=clock)
    for times, total in ((1, 1), (2, 3), (4, 6)):
        hit(cache, ACME, times)
        assert cache.top_tenants() == [(cache.tenant_label(ACME.tenant), total)]
        clock.now += 900
    clock.now += 900
    assert cache.top_tenants() == []


def test_the_command_lists_the_top_tenants(server, open_cache, capsys):
    cache = open_cache(server.url)
    hit(cache, ACME, 2)
    eventually(lambda: server.admin.keys("kvhits:*"))
    assert (
        main(["store", "top", f"--url={server.url}?timeout=30", "--prefix", "glm", "--json"]) == 0
    )
    expected = [{"tenant": cache.tenant_label(ACME.tenant), "hits": 2}]
    assert json.loads(capsys.readouterr().out) == expected


def test_metrics_carry_the_tier_the_label_sizes_and_remaining_ttls(
    memory, ring, clock, monkeypatch
):
    def sums():
        return [
            REGISTRY.get_sample_value("kvseal_store_payload_bytes_sum", {"operation": "put"}),
            REGISTRY.get_sample_value("kvseal_store_payload_bytes_sum", {"operation": "get"}),
            REGISTRY.get_sample_value("kvseal_store_remaining_ttl_seconds_sum"),
        ]

    # No other test has counted anything under this label.
    measured = replace(ACME, tenant="measured-corp")
    monkeypatch.setattr(metrics, "_tenants", {})
    cache, before = SealedCache(memory, ring, epoch=10**9, clock=clock), sums()
    cache.put(measured, TOKENS, bytes(1000))
    clock.now += 100
    cache.get(measured, TOKENS)
    assert [round(now - then) for now, then in zip(sums(), before, strict=True)] == [
        1000,
        1000,
        500,
    ]
    labels = {"tier": "store", "tenant": cache.tenant_label(measured.tenant)}
    assert REGISTRY.get_sample_value("kv_hit_total", labels) == 1
    assert REGISTRY.get_sample_value("kv_write_total", labels) == 1
    for cause in ("region", "modelhash", "mismatch", "expired"):
        assert REGISTRY.get_sample_value(f"kv_reject_{cause}_total", labels) == 0


def test_tenants_past_the_cap_share_one_label(monkeypatch):
    monkeypatch.setattr(metrics, "_tenants", {})
    monkeypatch.setattr(metrics, "MAX_TENANTS", 3)
    series = [metrics.tenant(f"{number:016x}") for number in range(10)]
    assert len(set(series)) == 4
    assert series[-1] is metrics.tenant("other")
    assert series[0] is metrics.tenant(f"{0:016x}")


@pytest.mark.engine
def test_metrics_reach_a_host_that_collects_from_several_processes(tmp_path):
    from prometheus_client import CollectorRegistry, multiprocess

    env = os.environ | {"PROMETHEUS_MULTIPROC_DIR": str(tmp_path)}
    for _ in range(2):
        subprocess.run([sys.executable, "-c", USE], env=env, check=True)
    collected = multiprocess.MultiProcessCollector(CollectorRegistry(), tmp_path).collect()
    [hits] = [family for family in collected if family.name == "kv_hit"]
    assert sum(sample.value for sample in hits.samples) == 2


@pytest.mark.engine
def test_a_clash_with_the_hosts_metrics_stops_nothing():
    script = f"import prometheus_client; prometheus_client.Counter('kv_hit', 'theirs')\n{USE}"
    done = subprocess.run(
        [sys.executable, "-c", script], check=True, capture_output=True, text=True
    )
    assert "kv_hit is not exported" in done.stderr
