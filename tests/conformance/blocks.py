"""A live engine's KV tensors, read from inside it. With a CUDA build, these are the GPU's tests."""

import itertools
import json
from pathlib import Path

import pytest

from kvseal import Keyring
from kvseal.core.policy import TenantPolicy
from tests.conformance.steps import (
    apply,
    cache,
    empty,
    evict,
    in_flight,
    scrubbed,
    steps_of_three_tenants,
)
from tests.state.rig import NO_GPU
from tests.support.processes import eventually
from tests.vllm.pod import BLOCK, salt_of, set_policy, signed, tokens


class Blocks:
    @pytest.fixture
    def engine(self, first, env):
        """With an empty pool, and the usual policy."""
        empty(first.engine, env)
        return first.engine

    def test_an_engine_that_has_started_has_passed_its_self_test_and_has_no_fault(
        self, engine, env
    ):
        status = engine.status()
        assert status.pop("blocksPurged") >= 5
        assert status.pop("blocksPurgedByTenant")[salt_of(env, "early").tenant_label] == 5
        assert status.pop("store")["answered"]
        wanted = {"staleCached": 0, "staleHeld": 0, "changedFiles": [], "fault": None}
        wanted["staleHeldByTenant"] = {}
        assert status == {"policy": set_policy(env).digest, **wanted}
        assert engine.metric("kvseal_self_tests_total", result="passed") >= 1
        assert engine.metric("kvseal_scrub_audits_total") > 0

    @NO_GPU
    def test_where_there_is_a_gpu_the_pool_is_on_it(self, engine):
        assert engine.inspect("device") == "cuda"

    def test_a_request_is_given_blocks_that_are_zero_in_every_layer(self, engine, env, salt):
        evict(engine, salt)
        apply(engine, env, ttl=3599)  # by now the metrics have caught up
        recycled = engine.metric("kvseal_blocks_recycled_total")
        engine.complete(tokens(2 * BLOCK + 9), signed(env, "zephyr"), max_tokens=1, name="next")
        assert engine.inspect("found_in_blocks", "next") == 0
        eventually(lambda: engine.metric("kvseal_blocks_recycled_total") == recycled + 3)
        assert scrubbed(engine, "evicted") >= 2

    def test_an_idle_engine_zeroes_a_purged_tenants_blocks_and_no_others(
        self, engine, env, tenant, salt
    ):
        prompt, kept = cache(engine, signed(env, "bystander"))
        cache(engine, salt, blocks=2)
        before = engine.status()["blocksPurged"]
        apply(engine, env, tenants={tenant: TenantPolicy(generation=1)})
        assert engine.pool() == kept
        assert engine.status()["blocksPurged"] == before + 2
        assert engine.status()["blocksPurgedByTenant"][salt_of(env, tenant).tenant_label] == 2
        assert engine.complete(prompt, signed(env, "bystander"), max_tokens=1).cached == BLOCK

    def test_an_idle_engine_zeroes_what_has_gone_unused_for_its_ttl(
        self, flavour, engine, env, salt
    ):
        cache(engine, salt)
        eventually(lambda: engine.metric("kvseal_blocks", state="owned") == 1)
        set_policy(env, ttl=1)
        eventually(lambda: scrubbed(engine, "expired") == 1)
        assert engine.pool() == {}
        assert engine.metric("kvseal_blocks", state="clean") == flavour.blocks
        assert engine.metric("kvseal_scrub_lag_seconds_count") > 0

    def test_an_idle_engine_zeroes_the_blocks_of_a_bucket_that_is_over(self, engine, env, salt):
        cache(engine, salt)
        set_policy(env, epoch=3600)
        eventually(lambda: scrubbed(engine, "epoch") == 1)
        assert engine.pool() == {}

    def test_a_new_generation_or_identity_key_empties_the_pool(self, engine, env, salt):
        cache(engine, salt)
        apply(engine, env, generation=1)
        assert engine.pool() == {}

        cache(engine, signed(env, "acme", generation=1))
        ring = Keyring.load(path := Path(env["KVSEAL_KEYRING"]))
        Keyring.generate().save(path)
        try:
            eventually(lambda: scrubbed(engine, "revoked") == 1)
            assert engine.pool() == {}
            body = {"prompt": "Hello", "cache_salt": salt}
            with engine.response("/v1/completions", body) as response:
                assert (response.status, response.headers["X-Kvseal-Salt"]) == (400, "refused")
        finally:
            ring.save(path)

    def test_the_switch_fails_no_stream_and_leaves_nothing_kept_or_stored(
        self, engine, env, store, tenant, salt
    ):
        prompt, _ = cache(engine, salt)
        keys = store.wait_for(1, env, tenant)
        with in_flight(engine, prompt, salt):
            set_policy(env, enabled=False)
            assert engine.complete(prompt + tokens(BLOCK), salt, max_tokens=1).cached == 0
        # Nor is there a hit on a request that began under the switch, and still runs.
        with in_flight(engine, later := tokens(BLOCK + 3), salt):
            assert engine.complete(later, salt, max_tokens=1).cached == 0
        eventually(lambda: not engine.pool())
        # Saves are written in order, so this one arrives after any that the switch let through.
        apply(engine, env)
        cache(engine, signed(env, "after the switch"))
        store.wait_for(1, env, "after the switch")
        assert store.keys(env, tenant) == keys

    def test_immediate_keeps_nothing_once_a_request_has_ended(self, engine, env, salt):
        apply(engine, env, scrub="Immediate")
        with in_flight(engine, tokens(BLOCK + 3), salt):
            assert len(engine.pool()) >= 2
        eventually(lambda: not engine.pool())

    def test_a_client_that_hangs_up_leaves_nothing_but_a_stop_string_keeps_its_prompt(
        self, flavour, engine, salt
    ):
        before = scrubbed(engine, "aborted")
        with engine.slowly():
            with engine.generating(tokens(BLOCK + 3), salt, max_tokens=6 * BLOCK):
                assert engine.pool()
            eventually(lambda: scrubbed(engine, "aborted") > before)
        eventually(lambda: not engine.pool())

        body = {"prompt": "1 2 3 4 5 6 7 8 9 " * 3, "cache_salt": salt, "temperature": 0}
        _, text = engine.request("/v1/completions", body | {"stop": " ", "max_tokens": 50})
        assert json.loads(text)["choices"][0][flavour.stop_field] == " "
        eventually(lambda: engine.metric("kvseal_blocks", state="owned") == 1)

    @pytest.mark.parametrize(("batching", "mixes"), [("Shared", True), ("PerBoundary", False)])
    def test_per_boundary_alone_keeps_two_tenants_out_of_one_step(
        self, engine, env, batching, mixes
    ):
        steps = steps_of_three_tenants(engine, env, batching)
        assert (max(map(len, steps)) > 1) == mixes
        assert len(list(itertools.groupby(itertools.chain(*steps)))) > 2

    def test_per_boundary_changes_no_answer(self, engine, env, salt):
        shared = engine.complete(prompt := tokens(9), salt, max_tokens=12)
        apply(engine, env, batching="PerBoundary")
        assert engine.complete(prompt, salt, max_tokens=12).output == shared.output

    def test_hits_are_counted_by_tier(self, engine, salt):
        def counts():
            tiers = ("engine", "store", "none")
            return [engine.metric("kvseal_prompt_tokens_total", tier=tier) for tier in tiers]

        before = counts()
        prompt, _ = cache(engine, salt)
        engine.complete(prompt, salt, max_tokens=1)
        assert [now - then for then, now in zip(before, counts(), strict=True)] == [
            BLOCK,
            0,
            BLOCK + 6,
        ]
