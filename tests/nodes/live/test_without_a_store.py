"""For an SGLang pipeline, which leaves a store unused, and so cannot take the whole suite."""

import pytest

from tests.conformance.steps import cache, empty, see_a_stale_block_id_stopped
from tests.vllm.pod import BLOCK, signed


@pytest.mark.engine
def test_each_stage_keeps_tenants_apart_zeroes_and_stops_a_stale_block_id(
    flavour, env, sockets, home, tenant, salt
):
    with flavour.first(sockets / "pod.sock", home / "stages.log", env) as engine:
        prompt, blocks = cache(engine, salt)
        assert None not in next(iter(blocks.values()))
        assert engine.complete(prompt, salt, max_tokens=1).cached == BLOCK
        assert engine.complete(prompt, signed(env, "zephyr"), max_tokens=1).cached == 0
        empty(engine, env)
        see_a_stale_block_id_stopped(engine, env, tenant)
