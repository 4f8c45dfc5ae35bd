import json
import urllib.request
from pathlib import Path

import pytest

from kvseal import Keyring
from kvseal_operator.plan.observed import containers
from tests.conformance.blocks import Blocks
from tests.conformance.restart import Restart
from tests.conformance.steps import cache
from tests.operator.space import KEYS
from tests.operator.test_nodes import whole
from tests.operator.test_report import report
from tests.support.processes import eventually
from tests.vllm.pod import BLOCK, signed, tokens

pytestmark = [pytest.mark.cluster, pytest.mark.xdist_group("nodes"), pytest.mark.timeout(1500)]


def cached(site, tenant, prompt):
    """How many blocks were a hit, through the Service and the gate."""
    body = json.dumps({"model": "chat", "prompt": prompt, "max_tokens": 2}).encode()
    headers = {"Authorization": f"Bearer {KEYS[tenant]}", "Content-Type": "application/json"}
    direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    with direct.open(urllib.request.Request(site.url, body, headers), timeout=300) as reply:
        details = json.load(reply)["usage"].get("prompt_tokens_details") or {}
    return details.get("cached_tokens", 0) // BLOCK


def warm(site, tenant):
    """A prompt of two blocks, which each rank has stored."""
    prompt, before = tokens(2 * BLOCK + 3), len(site.store_keys(tenant))
    assert site.until(lambda: [cached(site, tenant, prompt)]) == [0]
    assert cached(site, tenant, prompt) == 2
    site.until(lambda: len(site.store_keys(tenant)) == before + 4)
    return prompt


def test_two_pods_keep_tenants_apart_and_a_purge_counts_both_pods_blocks(site, operated):
    prompt = warm(site, "acme")
    assert cached(site, "zephyr", prompt) == 0
    site.purge(tenant="acme")
    done = site.ended_purge(tenant="acme")
    counts = [done[name] for name in ("podsConfirmed", "blocksZeroed", "entriesDeleted")]
    assert (done["outcome"], counts, len(operated.pool())) == ("Verified", [2, 4, 4], 2)
    assert cached(site, "acme", prompt) == 0
    (leader,), listed = whole(site, 1), report(site, "--no-scan")["pods"]
    seen = [(pod["name"], pod["followsPolicy"]) for pod in listed]
    assert seen == [(leader, True), (f"{leader}-1", True)]


def test_a_killed_workers_replica_comes_back_with_no_orphan_while_another_serves(site):
    (struck,), prompt = whole(site, 1), warm(site, "zephyr")
    (asking := site.inspection / "stand-in").touch()
    site.edit(replicas=2)
    (stand_in,) = set(whole(site, 2)) - {struck}
    asking.unlink()

    site.cluster.kubectl("delete", "pod", f"{struck}-1", "--grace-period=1", "--wait=false")
    site.until(lambda: not site.get("Pod", struck))
    with site.traffic() as replies:
        assert stand_in in whole(site, 2)
    assert replies[0]["pod"] == stand_in

    goes_first = {"controller.kubernetes.io/pod-deletion-cost": "-1"}
    site.patch("Pod", stand_in, {"metadata": {"annotations": goes_first}})
    site.edit(replicas=1)
    assert whole(site, 1) != [stand_in]
    assert site.until(lambda: [cached(site, "zephyr", prompt)]) == [2]


def test_a_model_swap_ends_in_a_verified_purge_that_counts_both_pods_blocks(site, operated):
    old, _ = site.revision, warm(site, "acme")
    eventually(lambda: len(operated.pool()) == operated.metric("kvseal_blocks", state="owned"))
    parts = [part for block in operated.pool().values() for part in block if part]
    stored = len(site.entries())
    site.edit(model={"uri": "pvc://models/1"}, rollout={"dryRun": False})
    done = site.ended_purge(revision=old)
    counts = [done[name] for name in ("podsConfirmed", "blocksZeroed", "entriesDeleted")]
    assert (done["outcome"], counts) == ("Verified", [2, len(parts), stored])
    whole(site, 1)
    assert site.entries() == []
    assert [containers(pod)["engine"]["restartCount"] for pod in site.replica()] == [0, 0]


class TestBlocks(Blocks):
    def test_a_prompt_leaves_its_own_state_in_each_pod(self, engine, salt):
        _, blocks = cache(engine, salt)
        ((on_leader, on_worker),) = blocks.values()
        assert None not in (on_leader, on_worker)
        assert on_leader != on_worker


class TestRestart(Restart):
    @pytest.mark.ends_engine
    def test_a_killed_rank_restarts_both_engines_with_no_operator(self, first):
        first.engine.worker.kill()
        assert first.engine.process.wait(180) != 0
        assert first.engine.worker.wait(180) != 0

    def test_a_new_keyring_that_reaches_the_leader_first_fails_no_request(self, engine, env):
        def hit():
            salt = signed(env, "newcomer")
            return [engine.complete(prompt, salt, max_tokens=1).cached for _ in range(2)][1]

        prompt, ring = tokens(BLOCK + 3), Keyring.load(path := Path(env["KVSEAL_KEYRING"]))
        Keyring.generate().save(path)
        try:
            with engine.mounts.to_the_leader_alone():
                hit()
            eventually(lambda: hit() == BLOCK)
        finally:
            ring.save(path)

    @pytest.mark.ends_engine
    def test_the_worker_then_zeroes_its_pool_and_stops_too(self, second):
        assert second.worker.wait(120) == 0
        assert Path(f"{second.socket_path}.1.at-stop").read_text() == "{}"
