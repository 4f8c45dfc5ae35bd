"""What is refused at the start, by SGLang's own parser and its own resolved settings."""

import argparse
import array
import contextlib
import functools
import gc
import importlib
import json
import logging
import re
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import pytest
import sglang
import torch
from sglang.srt.arg_groups import model_hook
from sglang.srt.arg_groups.model_hook import declare_resolution
from sglang.srt.arg_groups.model_override_base import resolving_view
from sglang.srt.constrained.base_grammar_backend import BaseGrammarBackend
from sglang.srt.entrypoints.openai import parallel_prompt_encode as prompts
from sglang.srt.mem_cache import allocation
from sglang.srt.mem_cache.radix_cache import RadixKey
from sglang.srt.server_args import ServerArgs
from transformers import AutoTokenizer

from kvseal import Keyring
from kvseal.core.errors import ConfigError
from kvseal.core.pod import Pod
from kvseal.engines.launch.launcher import Launch
from kvseal.engines.patches import UNCACHED
from kvseal.engines.sglang import fitting, intake, pool, process, resolved
from kvseal.engines.sglang.flags import ONE_POOL, PAGE_SIZE, STORE_ARGS
from kvseal.engines.sglang.launcher import command_line
from kvseal.engines.sglang.offload import keys
from kvseal.engines.sglang.patches import API_SERVER
from kvseal.engines.sglang.settings import SGLANG
from tests.sglang.inside import core
from tests.sglang.inside.architectures import DRAFTING, EAGLE, GEMMA, TREE
from tests.sglang.inside.core import tokens


def refusal(action, *args):
    try:
        action(*args)
    except ConfigError as error:
        return str(error)
    return ""


def options():
    """Each setting, with every spelling of it."""
    ServerArgs.add_cli_args(parser := argparse.ArgumentParser())
    return [action.option_strings for action in parser._actions]


def test_every_flag_and_variable_that_kvseal_names_is_sglangs():
    flags = {flag for spellings in options() for flag in spellings}
    assert not {*SGLANG.refused_flags, *SGLANG.harmless_flags} - flags
    source = (Path(sglang.__file__).parent / "srt" / "environ.py").read_text()
    # The dumper makes its names from a prefix.
    named = {name for name in SGLANG.refused_env if not name.startswith("DUMPER_")}
    assert not named - set(re.findall(r"\w+", source))


def test_a_flag_is_refused_in_all_its_spellings_or_in_none():
    for spellings in options():
        wanted = bool(SGLANG.refused_flags.keys() & spellings)
        assert {bool(SGLANG.refusal([one], [])) for one in spellings} == {wanted}, spellings


def test_a_resolved_setting_is_refused_by_name():
    def judge(*args, draft=None):
        settings = resolving_view(core.settings("--load-format=auto", *args))
        launch = SimpleNamespace(model_dir=Path(settings.model_path), draft=draft)
        return refusal(resolved.check, settings, launch)

    assert judge() == judge("--disable-radix-cache") == ""
    draft = core.saved(core.MODEL)
    drafting = [*DRAFTING, f"--speculative-draft-model-path={draft}"]
    assert judge(*drafting, draft=draft) == ""
    assert "must be measured" in judge(*drafting)
    assert "needs --speculative-algorithm" in judge(draft=draft)
    assert "measured weights" in judge(*drafting, "--speculative-draft-load-format=dummy")
    for flag in ("--load-format dummy", "--log-level debug", "--grammar-backend outlines"):
        assert judge(*flag.split()).startswith(f"{flag} is refused")
    assert judge("--pp-size=2") == ""
    assert "a pipeline" in judge("--pp-size=2", "--enable-hierarchical-cache")


def fitted(*args):
    usual = [*json.loads(core.ENV["DEVICE_ARGS"]), f"--model-path={core.saved(core.MODEL)}"]
    return resolving_view(fitting.resolve([PAGE_SIZE, *usual, *args, *STORE_ARGS]))


def test_a_store_is_left_out_if_sglang_turns_its_radix_cache_off_for_the_model(monkeypatch):
    def for_this_model(settings):
        declare_resolution(settings, "a model", disable_radix_cache=True)

    assert fitted().enable_hierarchical_cache
    # SGLang compares the two flags between these steps.
    for step in ("handle_model_specific_adjustments", "handle_model_capability_adjustments"):
        with monkeypatch.context() as patch:
            patch.setattr(
                model_hook, step, functools.wraps(getattr(model_hook, step))(for_this_model)
            )
            settings = fitted()
        assert (settings.disable_radix_cache, settings.enable_hierarchical_cache) == (True, False)


def test_the_launcher_keeps_windows_in_the_main_pool_unless_it_can_guard_their_own():
    def in_one_pool(model, *args):
        launch = Launch(Pod.from_env(), core.saved(model), Path("unused"), args, {})
        return ONE_POOL in command_line(launch)

    assert not in_one_pool(GEMMA)
    assert not in_one_pool(GEMMA, *DRAFTING)
    assert in_one_pool(GEMMA, "--pp-size=2")
    assert in_one_pool(GEMMA, "--speculative-algo", "STANDALONE")
    assert all(map(in_one_pool, (GEMMA | {"architectures": ["Other"]}, {}, [])))


def test_windows_have_a_pool_only_with_kernels_that_read_it_through_the_mapping():
    assert fitted().disable_hybrid_swa_memory
    with mock.patch.object(fitting, "WINDOW_KERNELS", {"torch_native"}):
        assert not fitted().disable_hybrid_swa_memory


def test_a_tree_of_guesses_gets_sglangs_own_page_size_if_its_kernels_need_that():
    drafting = [*DRAFTING, f"--speculative-draft-model-path={core.saved(EAGLE)}"]
    assert [fitted(*drafting, *more).page_size for more in ((), TREE)] == [16, 1]
    with pytest.raises(ValueError, match="only supported on"):
        fitted(*drafting, *TREE, PAGE_SIZE)


def test_a_model_that_kvseal_cannot_guard_is_refused():
    def model(is_generation=True, is_encoder_decoder=False, is_hybrid_swa=False, named="Other"):
        described = SimpleNamespace(**locals(), hf_config=SimpleNamespace(architectures=[named]))
        return refusal(resolved.check_model, described)

    assert model() == ""
    assert "embedding" in model(is_generation=False)
    assert "encoder-decoder" in model(is_encoder_decoder=True)
    assert "--disable-hybrid-swa-memory" in model(is_hybrid_swa=True)
    assert model(is_hybrid_swa=True, named="GptOssForCausalLM") == ""
    params = SimpleNamespace(disable=False, enable_mamba_extra_buffer=False)
    hybrid = SimpleNamespace(is_hybrid_ssm=True, params=params)
    assert "checkpoints" in refusal(process._radix_cache, hybrid)


def test_a_pool_that_may_keep_more_than_kvseal_finds_is_refused(stock):
    runner = stock.scheduler.tp_worker.model_runner
    allocator = runner.token_to_kv_pool_allocator
    assert refusal(pool.find, runner) == ""
    for part in (allocator, allocator.get_kvcache()):
        known, part.__class__ = type(part), type("Other", (type(part),), {})
        assert "needs Other" in refusal(pool.find, runner)
        part.__class__ = known
    with mock.patch.object(type(part), "is_quantized_kv_cache", True, create=True):
        assert "--kv-cache-dtype" in refusal(pool.find, runner)


def test_a_buffer_that_nobody_has_reviewed_stops_the_start_by_name(stock):
    runner = stock.scheduler.tp_worker.model_runner
    holders = {"runner": runner, "pool": runner.token_to_kv_pool, "rows": runner.req_to_token_pool}
    for name, holder in holders.items():
        with mock.patch.object(holder, "scales", [torch.ones(4)], create=True):
            assert f"holds {name}.scales[0]" in refusal(pool.find, runner)


def test_the_buffers_that_a_gpus_pool_sets_aside_for_the_store_do_not_stop_the_start(stock):
    runner = stock.scheduler.tp_worker.model_runner
    buffers = torch.ones(4), torch.ones(4)
    with mock.patch.object(runner.token_to_kv_pool, "hicache_write_back_staging", buffers):
        assert refusal(pool.find, runner) == ""


def test_sglang_does_not_start_if_our_code_is_missing_from_the_schedulers_process():
    with mock.patch.object(core.stock.logger, "error") as said, contextlib.suppress(SystemExit):
        core.Core("--radix-cache-backend=kvseal", sealed=False)
    assert "'kvseal' is not registered" in said.call_args.args[0], said.call_args


def test_one_tenants_messages_and_tool_patterns_are_not_kept_for_the_next():
    tokenizer = AutoTokenizer.from_pretrained(core.ENV["MODEL"])

    def kept(message):
        segments = ["<|im_start|>", message * 2000, "<|im_end|>"]
        prompts.encode_prompt_segments(tokenizer, segments, {"add_special_tokens": False})
        caches = [one.cache for one in gc.get_objects() if type(one) is prompts._SegmentEncoder]
        return any(message in str(key) for cache in caches for key in cache)

    def caches():
        rows = [row for row in API_SERVER.rows if row.reason == UNCACHED]
        functions = (getattr(importlib.import_module(row.owner), row.name) for row in rows)
        return {hasattr(one, "cache_info") for one in functions}

    assert (kept("Zebra "), caches()) == (True, {True})
    intake.install({})
    assert (kept("Okapi "), caches()) == (False, {False})


def quoted(core):
    """Which of a grammar, a refusal and the watchdog's dump give a request's content away."""
    core.add("running", [31337], max_tokens=4)
    core.step(2)
    dump = core.scheduler.watchdog.dump_info()
    core.drain()
    with mock.patch.object(logging.Logger, "handle") as handle:
        BaseGrammarBackend().dispatch_regex("Zebra")
        core.requests["running"].set_finish_with_abort("Okapi")
    logged = dump + "".join(call.args[0].getMessage() for call in handle.call_args_list)
    return [secret in logged for secret in ("Zebra", "Okapi", "31337")]


def test_no_requests_content_is_quoted_in_the_log(core):
    assert not any(quoted(core))


def test_a_stock_core_quotes_requests_in_its_log(stock):
    assert all(quoted(stock))


@pytest.fixture
def printed_as_the_pool_runs_out(capfd):
    def printed(core):
        core.run("first", tokens(45))
        with (
            mock.patch.object(allocation, "evict_from_tree_cache"),
            pytest.raises(RuntimeError, match="Out of memory"),
        ):
            allocation.alloc_token_slots(core.scheduler.tree_cache, 1 << 20)
        return re.findall(r"\[\d+\] (\d+) full_lock", "".join(capfd.readouterr()))

    return printed


def test_a_pool_that_runs_out_does_not_print_the_tree(core, printed_as_the_pool_runs_out):
    assert printed_as_the_pool_runs_out(core) == []


def test_a_stock_pool_that_runs_out_prints_the_cached_lengths(stock, printed_as_the_pool_runs_out):
    assert {"32", "12"} <= set(printed_as_the_pool_runs_out(stock))


def test_the_name_of_a_page_in_the_store_never_changes():
    keys.follow(
        SimpleNamespace(ring=Keyring.load(Path(__file__).parents[2] / "golden/keyring.json"))
    )
    salt = "01" + "ab" * 8 + "00" * 7 + "03" + "00" * 7 + "09" + "cd" * 16 + "ef" * 16
    prompt = RadixKey(array.array("q", range(8)))
    names = keys._chain.extend(prompt, keys._chain.seed(None, salt), 4)
    found, (_, fingerprint) = keys.parse(names)
    assert (found.tenant_label, found.generation, found.bucket) == ("ab" * 8, 3, 9)
    assert fingerprint.hex() == "fa9c7b0025b46db1f26dd2354bc1d4f10656aa6f71d837cf85da38fe8af470bb"
    assert "ef" * 16 not in names[1]
