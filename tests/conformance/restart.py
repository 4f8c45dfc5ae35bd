"""The first engine's fault, and then its successor, with a real Redis, to its end."""

import json
import os
import signal
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from kvseal import Keyring
from tests.conformance.steps import (
    apply,
    counted,
    evict,
    see_a_stale_block_id_stopped,
    steps_of_three_tenants,
)
from tests.support.processes import eventually
from tests.vllm.pod import BLOCK, signed, tokens

CHAT = [{"role": "user", "content": "Hello"}]


def alike(one, other):
    """Sums in another order round differently, but another's block would be far off."""
    return [(token, pytest.approx(logprob, abs=0.01)) for token, logprob in one] == list(other)


class Restart:
    @pytest.mark.ends_engine
    def test_a_stale_block_id_stops_that_request_and_takes_the_pod_out(self, first, env, tenant):
        see_a_stale_block_id_stopped(first.engine, env, tenant)
        apply(first.engine, env, generation=1)
        assert first.engine.pool() == {}

    def test_after_a_restart_a_store_hit_equals_the_engine_hit(self, first, engine, env):
        assert first.hit.cached == 5 * BLOCK
        again = engine.complete(first.prompt, signed(env, "early"), max_tokens=16)
        assert again == first.hit
        assert counted(engine, "kv_hit_total", env, "early") == 5

    def test_one_tenants_prompt_is_a_miss_for_another(self, engine, env, store, tenant, salt):
        prompt = tokens(2 * BLOCK + 9)
        assert engine.complete(prompt, salt).cached == 0
        assert engine.complete(prompt, salt).cached == 2 * BLOCK
        store.wait_for(2, env, tenant)
        assert engine.complete(prompt, signed(env, "zephyr")).cached == 0

    @pytest.mark.parametrize("stream", [False, True])
    @pytest.mark.parametrize("route", ["/v1/completions", "/v1/chat/completions"])
    def test_a_request_without_a_valid_salt_gets_400(self, engine, env, salt, route, stream):
        forged = salt[:20] + ("1" if salt[20] == "0" else "0") + salt[21:]
        body = {"max_tokens": 1, "stream": stream}
        body |= {"messages": CHAT} if "chat" in route else {"prompt": "Hello"}
        for bad in [None, "", "acme", "a/b" * 99, 7, [salt], forged, signed(env, "acme", "f" * 16)]:
            status, text = engine.request(route, {**body, "cache_salt": bad})
            assert status == 400
            assert json.loads(text)["error"]["message"].startswith(
                "cache_salt is missing, or was not"
            )
        assert engine.request(route, body)[0] == 400
        assert engine.request(route, {**body, "cache_salt": salt})[0] == 200

    @pytest.mark.parametrize("body", [b"", b"[]", b"\xff", b"[" * 100_000], ids=len)
    def test_a_body_that_is_no_json_object_gets_400(self, engine, body):
        assert engine.request("/v1/completions", body)[0] == 400

    def test_nothing_is_served_while_the_keyring_is_damaged(self, engine, env, salt):
        keyring = Path(env["KVSEAL_KEYRING"])
        ring = Keyring.load(keyring)
        keyring.write_text("{")
        try:
            assert engine.request("/health")[0] == 503
            assert engine.request("/v1/completions", {"prompt": "Hi", "cache_salt": salt})[0] == 503
        finally:
            ring.save(keyring)
        assert engine.healthy()

    def test_a_rotation_loses_no_hit(self, engine, env, store, tenant, salt):
        prompt = tokens(2 * BLOCK + 9)
        engine.complete(prompt, salt)
        hit = engine.complete(prompt, salt)
        store.wait_for(2, env, tenant)
        Keyring.load(env["KVSEAL_KEYRING"]).rotated().save(env["KVSEAL_KEYRING"])
        assert engine.complete(prompt, signed(env, tenant)) == hit
        evict(engine, signed(env, "crowd"))
        assert engine.complete(prompt, signed(env, tenant)) == hit
        assert counted(engine, "kv_hit_total", env, tenant) == 2

    def test_a_chats_next_turn_stores_the_last_answer_too(self, engine, env, store, tenant, salt):
        opening = tokens(2 * BLOCK - 8)
        answer = [token for token, _ in engine.complete(opening, salt, max_tokens=16).output]
        # SGLang stores the answer's block at once, and vLLM with the next turn.
        eventually(lambda: store.keys(env, tenant))
        turn = opening + answer + tokens(BLOCK)
        assert engine.complete(turn, salt).cached == 2 * BLOCK
        hit = engine.complete(turn, salt)
        store.wait_for(3, env, tenant)
        evict(engine, signed(env, "crowd"))
        assert engine.complete(turn, salt) == hit
        assert counted(engine, "kv_write_total", env, tenant) == 3

    def test_a_load_continues_a_hit_in_the_engine(self, engine, env, store, tenant, salt):
        prompt = tokens(4 * BLOCK)
        engine.complete(prompt, salt)
        hit = engine.complete(prompt, salt)
        store.wait_for(4, env, tenant)
        evict(engine, signed(env, "crowd"))
        assert engine.complete(prompt[: BLOCK + 1], salt).cached == BLOCK
        assert engine.complete(prompt, salt) == hit
        assert hit.cached == 3 * BLOCK
        assert counted(engine, "kv_hit_total", env, tenant) == 3

    def test_a_tampered_entry_is_recomputed_counted_and_replaced(
        self, engine, env, store, tenant, salt
    ):
        prompt = tokens(2 * BLOCK + 9)
        cold = engine.complete(prompt, salt)
        key = min(store.wait_for(2, env, tenant))
        store.client.setrange(key, 5000, b"tampered")
        evict(engine, signed(env, "crowd"))
        again = engine.complete(prompt, salt)
        # An engine may keep the sound block that comes before a tampered one.
        kept = again.cached // BLOCK
        assert kept < 2
        assert alike(again.output, cold.output)
        assert counted(engine, "kv_reject_mismatch_total", env, tenant) == 1
        eventually(lambda: counted(engine, "kv_write_total", env, tenant) >= 4 - kept)
        evict(engine, signed(env, "crowd"))
        assert engine.complete(prompt, salt).cached == 2 * BLOCK

    def test_tenants_that_fight_for_the_pool_each_get_their_own_blocks_back(
        self, engine, env, store
    ):
        prompts = {f"rival {n}": tokens(2 * BLOCK - 2) for n in range(4)}

        def ask(name, max_tokens=1):
            return engine.complete(prompts[name], signed(env, name), max_tokens)

        # Together they fill the pool, and each then needs one block more, so some are pre-empted.
        with engine.slowly(), ThreadPoolExecutor(4) as threads:
            colds = list(threads.map(ask, prompts, [5] * 4))
        for name in prompts:
            eventually(lambda name=name: store.keys(env, name))
        evict(engine, signed(env, "crowd"))
        for name, cold in zip(prompts, colds, strict=True):
            loaded = ask(name)
            assert loaded.cached == BLOCK
            assert alike(loaded.output, cold.output[:1])

    @pytest.mark.parametrize("fault", ["stalled", "dead"])
    def test_a_broken_store_fails_no_request_and_is_used_again_once_mended(
        self, flavour, engine, env, store, tenant, salt, fault
    ):
        prompt = tokens(2 * BLOCK + 9)
        cold = engine.complete(prompt, salt)
        store.wait_for(2, env, tenant)
        evict(engine, signed(env, "crowd"))
        if fault == "stalled":
            os.kill(store.process.pid, signal.SIGSTOP)
        else:
            store.stop()
        try:
            assert engine.complete(prompt, salt) == cold
            assert engine.complete(prompt, salt).cached == 2 * BLOCK
        finally:
            store.stop()
            store.start()
        if flavour.trusts_past_saves:
            evict(engine, signed(env, "crowd"))
        entries = 2 * store.ranks
        eventually(
            lambda: engine.complete(prompt, salt) and len(store.keys(env, tenant)) == entries
        )

    def test_a_request_that_leaves_no_token_to_sample_does_not_stop_the_engine(self, engine, salt):
        body = {"prompt": "1 1 1 1", "cache_salt": salt, "top_p": 0.9, "max_tokens": 8}
        for odd in [{"repetition_penalty": 1e-300}, {"regex": "a", "min_tokens": 5}]:
            engine.request("/v1/completions", body | odd)
            assert engine.complete(tokens(3), salt).output
        assert "Key string" not in engine.log.read_text()

    def test_no_salt_or_prompt_reaches_an_error_or_the_log(self, engine, env, salt):
        other = signed(env, "acme", "f" * 16)
        for body in [{}, {"cache_salt": other}, {"max_tokens": "many"}, {"max_tokens": 9999}]:
            _, text = engine.request(
                "/v1/completions", {"prompt": "Zebra", "cache_salt": salt, **body}
            )
            assert salt not in text
            assert other not in text
        log = engine.log.read_text()
        assert "400 Bad Request" in log
        assert not [secret for secret in (salt, other, "Zebra") if secret in log]

    def test_the_second_engine_keeps_tenants_to_their_own_steps_too(self, engine, env):
        assert max(map(len, steps_of_three_tenants(engine, env, "PerBoundary"))) == 1

    @pytest.mark.ends_engine
    def test_the_second_engine_stops_a_stale_block_id_too(self, engine, env, tenant):
        assert see_a_stale_block_id_stopped(engine, env, tenant)

    @pytest.mark.ends_engine
    def test_the_engine_zeroes_its_pool_and_stops_cleanly_when_told_to(self, second, salt):
        # After the test above it refuses this, and still holds that test's blocks.
        second.request("/v1/completions", {"prompt": tokens(BLOCK + 1), "cache_salt": salt})
        assert second.pool()
        second.process.terminate()
        assert second.process.wait(120) == 0
        assert Path(f"{second.socket_path}.0.at-stop").read_text() == "{}"
