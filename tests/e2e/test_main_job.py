"""The examples on a real API server, real engines, a tiny model and a real Redis, in order."""

import json
import subprocess
import sys
import zlib
from pathlib import Path

import openai
import pytest

from devcluster.demo.asking import WORDS, Tenant
from devcluster.demo.steps import EXAMPLES
from devcluster.setup.models import tiny_model
from kvseal.probe.result import Result
from kvseal.probe.samples import ARMS
from kvseal.probe.verdict import judge
from kvseal.provenance.fingerprint import fingerprint
from tests.e2e.tenants import new_prompt, saved, traffic, until, warmed
from tests.e2e.tiny import BLOCK, BLOCKS
from tests.e2e.watching import pod_metrics

pytestmark = [pytest.mark.cluster, pytest.mark.xdist_group("e2e"), pytest.mark.timeout(1500)]

ROUNDS = 6


def label_of(steps, tenant):
    (named,) = json.loads(steps.cluster.kvseal("tenants", "chat", tenant, "-o=json"))
    return named["label"]


def probed(acme, zephyr):
    command = [Path(sys.executable).with_name("kvseal"), "probe", acme.url, "--json"]
    command += ["--api=completions", "--words=100", f"--rounds={ROUNDS}", "--alpha=0.05"]
    keys = {"KVSEAL_PROBE_KEY_A": acme.key, "KVSEAL_PROBE_KEY_B": zephyr.key}
    done = subprocess.run(command, env=keys, stdout=subprocess.PIPE)
    result = Result.model_validate(json.loads(done.stdout))
    assert done.returncode == {"isolated": 0, "leaking": 1}.get(result.findings.verdict, 3)
    return result


def verdict_without_noise(result):
    """Judge a probe again by a clock on which a hit takes 1 s and a miss 4.

    Real times on a shared machine are chance, and would now and then convict an isolated server.
    """

    def timed(sample):
        return sample.model_copy(update={"seconds": 1.0 if sample.cached_tokens else 4.0})

    rounds = [one.model_copy(update={a: timed(one[a]) for a in ARMS}) for one in result.rounds]
    return judge(rounds, result.plan).verdict


def test_the_pod_is_stamped_with_what_was_measured(steps):
    stamps, measured = steps.stamps(), fingerprint(tiny_model())
    assert stamps["KVSEAL_WEIGHTS_SHA256"] == measured.weights
    assert stamps["KVSEAL_TOKENIZER_SHA256"] == measured.tokenizer
    engine = next(c for c in steps.pod()["status"]["containerStatuses"] if c["name"] == "engine")
    assert engine["imageID"].endswith(f"@{stamps['KVSEAL_IMAGE_DIGEST']}")


def test_a_stock_engine_gives_one_tenant_anothers_hit_and_kvseal_does_not(steps):
    acme, zephyr = steps.stock_tenants()
    assert zephyr.ask(warmed(acme)).cached_tokens
    acme, zephyr = steps.tenants()
    assert not zephyr.ask(warmed(acme)).cached_tokens


def test_a_stranger_and_the_engines_other_routes_are_refused(steps):
    acme = steps.tenants()[0]
    with pytest.raises(openai.AuthenticationError):
        Tenant(acme.url, "sk-unknown").ask("hello")
    with acme.client() as client, pytest.raises(openai.NotFoundError):
        client.post(acme.url.replace("/v1", "/invocations"), cast_to=object, body={})


def test_the_store_holds_only_sealed_entries_that_expire(steps):
    for entry in saved(steps, steps.tenants()[0]):
        assert 0 < entry.ttl <= 600
        assert len(zlib.compress(entry.value, 1)) > 0.99 * len(entry.value)
        held = entry.key.encode() + entry.value
        assert not [word for word in (*WORDS, "zephyr") if len(word) > 5 and word.encode() in held]


def test_a_rotation_restarts_nothing_and_keeps_the_cache_warm(steps):
    acme = steps.tenants()[0]
    prompt, key, before = warmed(acme), steps.ready()["keyId"], steps.lifetime()
    steps.cluster.kvseal("rotate", "chat", "--wait")
    assert steps.ready()["keyId"] != key
    assert acme.ask(prompt).cached_tokens
    assert steps.lifetime() == before


def test_a_tenant_purge_zeroes_its_blocks_and_deletes_its_entries_and_no_others(steps):
    acme, zephyr = steps.tenants()
    gone, kept, revision = warmed(acme), warmed(zephyr), steps.ready()["revision"]["id"]
    label = label_of(steps, "acme")
    assert saved(steps, acme, label)
    said = steps.cluster.kvseal("purge", "chat", "--tenant=acme", "--reason=x", "--wait", "-o=json")
    status = json.loads(said)["status"]
    assert (status["outcome"], status["podsConfirmed"]) == ("Verified", 1)
    assert status["blocksZeroed"] > 0 < status["entriesDeleted"]
    assert not any(label in entry.key for entry in steps.entries(revision))
    assert not acme.ask(gone).cached_tokens
    assert zephyr.ask(kept).cached_tokens


def test_the_probe_convicts_the_stock_engine_and_clears_kvseal(steps):
    stock = probed(*steps.stock_tenants())
    assert (stock.findings.verdict, stock.findings.cross.hits) == ("leaking", ROUNDS)
    steps.stop_stock()
    sealed = probed(*steps.tenants())
    assert (sealed.findings.own.hits, sealed.findings.cross.hits) == (ROUNDS, 0)
    assert verdict_without_noise(sealed) == "isolated"


def test_the_switch_and_an_emergency_rotation_each_end_reuse_with_no_restart(steps):
    acme, before = steps.tenants()[0], steps.lifetime()
    prompt = warmed(acme)
    steps.cluster.kvseal("cache", "off", "chat", "--reason=drill", "--wait", "--timeout=5m")
    assert not any(acme.ask(prompt).cached_tokens for _ in range(2))
    assert verdict_without_noise(probed(*steps.tenants())) == "inconclusive"
    steps.cluster.kvseal("cache", "on", "chat", "--wait", "--timeout=5m")
    assert not acme.ask(prompt).cached_tokens
    assert acme.ask(prompt).cached_tokens

    steps.cluster.kvseal("rotate", "chat", "--emergency", "--yes", "--wait", "--timeout=5m")
    assert not acme.ask(prompt).cached_tokens
    assert acme.ask(prompt).cached_tokens
    assert steps.lifetime() == before


@pytest.mark.wide
def test_a_model_swap_rolls_out_and_purges_the_old_revision_by_itself(steps):
    steps.stop_stock()
    old = steps.ready()["revision"]
    assert saved(steps, steps.tenants()[0])
    steps.swap_model()
    new = steps.ready()["revision"]
    assert new["weightsSha256"] != old["weightsSha256"]
    assert steps.tenants()[0].complete("The capital of France is")
    assert steps.purge_of(old["id"])["status"]["outcome"] == "Verified"
    assert not steps.entries(old["id"])


def test_every_query_of_the_dashboard_has_data_and_nothing_so_far_fired_an_alert(steps):
    prometheus = steps.prometheus

    def all_have_data():
        assert [q for q in prometheus.dashboard_queries() if not prometheus.query(q)] == []
        return True

    until(all_have_data)
    until(lambda: not prometheus.query(f"ALERTS{{{prometheus.ours}}}"))
    assert prometheus.alerts() == []


def test_a_tampered_entry_is_recomputed_fires_its_alert_and_is_in_the_report(steps):
    (acme, zephyr), prompt = steps.tenants(), new_prompt()
    revision, label = steps.ready()["revision"]["id"], label_of(steps, "acme")
    first, answers = acme.ask(prompt), []

    def evict():
        """The engine must forget the prompt, or it would never ask the store."""
        sent = 0
        while sent < 1.5 * BLOCKS * BLOCK:
            sent += zephyr.ask(new_prompt(180)).prompt_tokens

    def loads():
        evict()
        return acme.ask(prompt).cached_tokens

    def rejects():
        evict()
        with steps.store() as redis:
            for entry in entries:
                redis.set(entry.key, entry.value[:-1] + bytes([entry.value[-1] ^ 1]), ex=600)
        answers.append(acme.ask(prompt).text)
        pod = steps.pod()["metadata"]["name"]
        return "cause=mismatch" in steps.cluster.kubectl("logs", pod, "--container=engine")

    # An engine does without a store that is slow to answer, so wait for a turn in which it reads.
    until(loads)
    entries = [entry for entry in steps.entries(revision) if label in entry.key]
    assert entries
    until(rejects)
    assert set(answers) == {first.text}
    (alert,) = until(steps.prometheus.alerts)
    assert (alert["alertname"], alert["tenant"]) == ("KvsealEntryRejected", label)
    report = json.loads(steps.cluster.kvseal("report", "chat", "-o=json"))
    (counts,) = report["rejects"]
    assert counts["rejects"]["mismatch"] > 0 < counts["selfTestsPassed"]
    assert [gap["section"] for gap in report["missing"]] == ["probe"]


@pytest.mark.wide
def test_a_change_to_sglang_fails_no_request_and_purges_the_old_revision(steps):
    steps.stop_stock()
    old = steps.ready()["revision"]["id"]
    assert saved(steps, steps.tenants()[0])
    with traffic(steps.tenants()[1]):
        steps.apply(EXAMPLES / "sglang")
        new = steps.ready()["revision"]
        assert steps.purge_of(old)["status"]["outcome"] == "Verified"
    assert new["engine"] == "SGLang"
    assert not steps.entries(old)
    assert steps.lifetime()[1] == 0


@pytest.mark.wide
def test_sglang_starts_cold_keeps_tenants_apart_and_obeys_the_switch(steps):
    (acme, zephyr), before = steps.tenants(), steps.lifetime()
    prompt = warmed(acme)
    assert not zephyr.ask(prompt).cached_tokens
    assert saved(steps, acme)
    steps.cluster.kvseal("cache", "off", "chat", "--reason=drill", "--wait", "--timeout=5m")
    assert not any(acme.ask(prompt).cached_tokens for _ in range(2))
    steps.cluster.kvseal("cache", "on", "chat", "--wait", "--timeout=5m")
    assert not acme.ask(prompt).cached_tokens
    assert acme.ask(prompt).cached_tokens
    assert steps.lifetime() == before


@pytest.mark.wide
def test_sglang_feeds_the_report_the_dashboard_and_an_autoscaler_and_fires_no_alert(steps):
    report = json.loads(steps.cluster.kvseal("report", "chat", "--no-scan", "-o=json"))
    (revision,), (counts,) = report["provenance"], report["rejects"]
    assert revision["engine"] == "SGLang"
    assert counts["selfTestsFailed"] == counts["violations"] == 0 < counts["selfTestsPassed"]

    def lacks_nothing():
        found = steps.prometheus.query(f'{{pod="{counts["pod"]}"}}')
        # Under either engine, drops have no series until the first.
        wanted = pod_metrics() - {"kvseal_store_dropped_writes_total"} | {"sglang:num_queue_reqs"}
        assert wanted - {one["metric"]["__name__"] for one in found} == set()
        return True

    until(lacks_nothing)
    assert {alert["alertname"] for alert in steps.prometheus.alerts()} <= {"KvsealEntryRejected"}
