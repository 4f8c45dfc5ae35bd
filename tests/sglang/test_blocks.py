import pytest

from tests.conformance.blocks import Blocks
from tests.conformance.steps import apply, cache, counted, evict
from tests.support.processes import eventually
from tests.vllm.pod import BLOCK, signed


class TestBlocks(Blocks):
    def test_the_first_engine_overlaps_its_steps(self, engine):
        assert engine.inspect("overlaps")

    def test_the_self_test_has_taken_a_step_of_decoding(self, engine):
        assert engine.inspect("has_decoded", "kvseal-self-test")

    def test_host_memory_is_zeroed_after_a_save_and_after_a_load(
        self, engine, env, store, tenant, salt
    ):
        prompt, _ = cache(engine, salt, blocks=2)
        store.wait_for(2, env, tenant)
        eventually(lambda: engine.inspect("host_pages_with_data") == 0)
        evict(engine, signed(env, "crowd"))
        assert engine.complete(prompt, salt, max_tokens=1).cached == 2 * BLOCK
        assert counted(engine, "kv_hit_total", env, tenant) == 2
        eventually(lambda: engine.inspect("host_pages_with_data") == 0)

    def test_saves_past_the_write_rate_are_dropped_and_counted(
        self, engine, env, store, tenant, salt
    ):
        apply(engine, env, max_write_rate=1)
        cache(engine, salt, blocks=3)
        eventually(
            lambda: engine.metric("kvseal_store_dropped_writes_total", reason="write_rate") >= 2
        )
        assert len(store.keys(env, tenant)) <= 1

    @pytest.mark.parametrize("route", ["/flush_cache", "/get_server_info", "/open_session"])
    def test_sglangs_own_routes_are_refused_on_the_engines_socket_too(self, engine, salt, route):
        for body in (None, {"cache_salt": salt}):
            status, text = engine.request(route, body)
            assert (status, "this route is refused" in text) == (404, True)
