"""`engine.nodes: 2` on the dev cluster, with real engines, a tiny model and a real Redis."""

import contextlib
import json
import shutil
import urllib.request

import pytest

from devcluster import images
from devcluster.setup.cache import CHECKOUT
from devcluster.setup.models import tiny_model
from devcluster.setup.sglang import CPU_ARGS
from kvseal_operator.plan.observed import containers, name_of
from tests.e2e.tiny import BLOCK, VLLM_ARGS
from tests.nodes.replicas import SHARED_CORES
from tests.operator.space import KEYS, SHARED_STORE, Space
from tests.operator.test_nodes import whole
from tests.support.cluster import QUICK_VLLM, with_operator
from tests.support.processes import eventually
from tests.vllm.pod import tokens

pytestmark = [pytest.mark.cluster, pytest.mark.wide, pytest.mark.xdist_group("nodes")]

ENGINES = {
    "vLLM": (images.VLLM, [*VLLM_ARGS, "--tensor-parallel-size=2"]),
    "SGLang": (
        images.SGLANG,
        [*CPU_ARGS, f"--page-size={BLOCK}", "--hicache-ratio=2", "--tp-size=2"],
    ),
}
# The dev cluster's images keep their ranks to loopback. The makers' do not.
ENV = [*QUICK_VLLM[:2], {"name": "GLOO_SOCKET_IFNAME", "value": "eth0"}]
ENV += [{"name": name, "value": value} for name, value in SHARED_CORES.items()]


class Replica(Space):
    @staticmethod
    def until(check):
        return eventually(check, timeout=900, interval=1)

    def cached(self, tenant, prompt):
        body = json.dumps({"model": "chat", "prompt": prompt, "max_tokens": 2}).encode()
        headers = {"Authorization": f"Bearer {KEYS[tenant]}", "Content-Type": "application/json"}
        direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        with direct.open(urllib.request.Request(self.url, body, headers), timeout=300) as reply:
            details = json.load(reply)["usage"].get("prompt_tokens_details") or {}
        return details.get("cached_tokens", 0) // BLOCK

    def warm(self, tenant):
        """A prompt of two blocks, which each rank has stored."""
        prompt, before = tokens(2 * BLOCK + 3), len(self.store_keys(tenant))
        assert self.until(lambda: [self.cached(tenant, prompt)]) == [0]
        assert self.cached(tenant, prompt) == 2
        self.until(lambda: len(self.store_keys(tenant)) == before + 4)
        return prompt


@pytest.fixture(scope="module", params=ENGINES)
def space(request):
    image, args = ENGINES[request.param]
    with with_operator() as cluster, contextlib.closing(Replica(cluster)) as space:
        cluster.kubectl("apply", "--filename", CHECKOUT / "examples" / "store.yaml")
        for seed in (0, 1):
            shutil.copytree(tiny_model(seed), space.models / str(seed))
        space.apply(
            model={"uri": "pvc://models/0"},
            engine={"type": request.param, "image": image, "args": args, "env": ENV, "nodes": 2},
            cache={"store": {"url": f"{SHARED_STORE}?timeout=120"}},
            # Or two replicas would be alive at once.
            rollout={"maxSurge": 0, "maxUnavailable": 1, "dryRun": True},
        )
        yield space


@pytest.mark.timeout(1800)
def test_two_pods_keep_tenants_apart_and_a_purge_counts_both_pods_blocks(space):
    space.ready()
    prompt = space.warm("acme")
    assert space.cached("zephyr", prompt) == 0
    space.purge(tenant="acme")
    done = space.ended_purge(tenant="acme")
    counts = [done[name] for name in ("podsConfirmed", "blocksZeroed", "entriesDeleted")]
    assert (done["outcome"], counts) == ("Verified", [2, 4, 4])
    assert space.cached("acme", prompt) == 0


@pytest.mark.timeout(1800)
def test_a_killed_worker_brings_its_replica_back_with_no_orphan_and_its_store(space):
    (leader,), prompt = whole(space, 1), space.warm("zephyr")
    space.cluster.kubectl("delete", "pod", f"{leader}-1", "--grace-period=1", "--wait=false")
    space.until(lambda: not space.get("Pod", leader))
    whole(space, 1)
    assert space.until(lambda: [space.cached("zephyr", prompt)]) == [2]


@pytest.mark.timeout(1800)
def test_a_model_swap_ends_in_a_verified_purge_of_both_pods_entries(space):
    old, prompt = space.revision, space.warm("acme")
    stored = len(space.entries())
    space.edit(model={"uri": "pvc://models/1"})
    done = space.ended_purge(revision=old)
    assert (done["outcome"], done["entriesDeleted"]) == ("Verified", stored)
    (leader,) = whole(space, 1)
    assert space.until(lambda: [space.cached("acme", prompt)]) == [0]
    pods = [space.get("Pod", name) for name in (leader, f"{leader}-1")]
    restarts = {name_of(pod): containers(pod)["engine"]["restartCount"] for pod in pods}
    assert set(restarts.values()) == {0}
