"""What is checked before an engine serves."""

import asyncio
import functools
import json
import logging
import os
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
from vllm import SamplingParams, envs
from vllm.v1.engine.input_processor import InputProcessor

from kvseal import Keyring
from kvseal.core.errors import ConfigError
from kvseal.core.pod import Pod
from kvseal.engines.launch import draft
from kvseal.engines.vllm import admission, launcher, resolved, server, settings
from tests.vllm import mounts
from tests.vllm.inside.core import (
    ENV,
    PARSER,
    Core,
    Runner,
    config,
    group,
    refusal,
    scheduler_for,
)
from tests.vllm.inside.isolation import logged

REFUSED = [
    ("scheduler_config__scheduler_cls", None, "--scheduler-cls"),
    ("parallel_config__worker_extension_cls", "", "--worker-extension-cls"),
    ("kv_transfer_config", None, "--kv-transfer-config"),
    ("kv_transfer_config__kv_load_failure_policy", "fail", "--kv-transfer-config"),
    ("model_config__runner_type", "draft", "--runner"),
    ("diffusion_config", {}, "diffusion"),
    ("model_config__tokenizer", "/elsewhere", "--tokenizer"),
    ("load_config__load_format", "dummy", "--load-format dummy"),
    ("lora_config", {}, "--enable-lora"),
    ("speculative_config", {"method": "suffix", "draft_model_config": None}, "suffix"),
    ("parallel_config__nnodes", 2, "--nnodes"),
    ("parallel_config__data_parallel_size", 2, "remote data-parallel"),
    ("parallel_config__distributed_executor_backend", "ray", "ray"),
    ("parallel_config__enable_elastic_ep", True, "--enable-elastic-ep"),
    ("cache_config__prefix_caching_hash_algo", "xxhash", "--prefix-caching-hash-algo"),
    ("kv_events_config", {"enable_kv_cache_events": True}, "--kv-events-config"),
    ("ec_transfer_config", {}, "--ec-transfer-config"),
    ("aux_output_config", {"enabled": True}, "--aux-output-config"),
    ("model_config__multimodal_config", {"mm_processor_cache_gb": 4}, "--mm-processor-cache-gb"),
    ("cache_config__use_replayssm", True, "--use-replayssm"),
    ("parallel_config__decode_context_parallel_size", 2, "--decode-context-parallel-size"),
    ("parallel_config__prefill_context_parallel_size", 2, "--prefill-context-parallel-size"),
    ("cache_config__kv_sharing_fast_prefill", True, "--kv-sharing-fast-prefill"),
]


def judged(made):
    return refusal(resolved.check, made, Pod.from_env())


def test_of_vllms_real_flags_just_the_listed_ones_and_their_short_forms_are_refused():
    for flag, action in PARSER._option_string_actions.items():
        short = not flag.startswith("--") and settings.REFUSED_FLAGS.keys() & action.option_strings
        assert bool(settings.VLLM.refusal([flag], [])) == bool(
            flag in settings.REFUSED_FLAGS or short
        )


def test_the_launchers_own_config_passes_with_a_store_and_without():
    assert judged(config(store=True)) is judged(config(store=False)) is None


@pytest.mark.parametrize(
    ("changes", "why"),
    [
        ({"model_config__runner_type": "pooling"}, "pooling"),
        ({"cache_config__enable_prefix_caching": False}, "prefix caching is off"),
    ],
)
def test_a_store_that_the_model_cannot_use_is_left_unused(changes, why):
    with mock.patch.object(server.fatal, "interrupt_on_sigterm"):
        made = server._configure(config, store=True, **changes)
        assert server._configure(config, store=True).kv_transfer_config is not None
    assert (made.kv_transfer_config, judged(made)) == (None, None)
    assert why in resolved.why_store_is_unused(made)


@pytest.mark.parametrize(("path", "value", "name"), REFUSED)
def test_a_resolved_setting_is_refused_by_name(path, value, name):
    assert name in judged(config(store=True, **{path: value}))


def drafted_by(folder, tokenizer=ENV["MODEL"], loading=None):
    own = {"model": folder, "tokenizer": tokenizer}
    speculation = {"method": "eagle", "draft_model_config": own, "draft_load_config": loading}
    return judged(config(speculative_config=speculation))


def test_a_draft_model_passes_only_if_it_was_measured(monkeypatch):
    model = ENV["MODEL"]
    assert drafted_by(model) is drafted_by(f"{model}/eagle3") is None
    for folder in ("/draft", "a/b", f"{model}/.hidden", f"{model}/../other", f"{model}2"):
        assert "model.draft" in drafted_by(folder)
    monkeypatch.setenv(draft.FOLDER, "/draft")
    assert drafted_by("/draft") is None
    assert "model.draft" in drafted_by("/draft/2")
    assert "own tokenizer" in drafted_by("/draft", tokenizer="/draft")
    assert "dummy" in drafted_by("/draft", loading={"load_format": "dummy"})


def test_a_model_with_state_that_is_not_covered_is_refused_by_name():
    made = config()
    with mock.patch.object(type(made.model_config), "is_encoder_decoder", property(lambda _: True)):
        assert "encoder-decoder" in judged(made)
    assert "CrossAttentionManager" in refusal(scheduler_for, made, [group("CrossAttention")], 9)


def test_cascade_attention_which_goes_round_the_block_tables_is_refused():
    made = config()
    with mock.patch.object(made.model_config, "disable_cascade_attn", False, create=True):
        assert "--no-disable-cascade-attn" in judged(made)


def test_weights_from_other_engines_are_refused():
    (made := config()).model_share_config = {"peers": ["other:29700"]}
    assert "--model-share-config" in judged(made)


def test_debug_logging_is_refused():
    made = config()
    with mock.patch.object(logging.getLogger("vllm"), "isEnabledFor", return_value=True):
        assert "DEBUG" in judged(made)


def test_the_scheduler_checks_the_config_for_itself():
    assert "--load-format" in refusal(Core, False, load_config__load_format="dummy")


def test_a_hook_that_a_runner_lacks_is_named():
    moved = property(lambda runner: runner.somewhere_else)
    with mock.patch.object(Runner, "prepare_attn", moved):
        assert "Runner.prepare_attn" in refusal(Core, False)


def with_runner(change):
    """Why a core does not start, once its runner has been changed."""
    make = Runner.__init__
    with mock.patch.object(Runner, "__init__", lambda *args: make(*args) or change(args[0])):
        return refusal(Core, False)


def test_a_layer_with_state_outside_the_pool_is_refused_by_name():
    def add_layer(runner):
        layer = SimpleNamespace(kv_cache=[torch.ones(9)])
        runner.compilation_config.static_forward_context["draft"] = layer

    assert "holds kv_cache[draft][0]" in with_runner(add_layer)


def test_a_buffer_that_nobody_has_reviewed_stops_the_start_by_name():
    def adding(name):
        return lambda runner: setattr(runner, name, SimpleNamespace(last=torch.ones(9)))

    assert with_runner(adding("sampler")) is None
    assert "holds runner.memory.last" in with_runner(adding("memory"))


def test_a_pool_with_room_for_more_blocks_than_the_scheduler_has_is_refused():
    def double(runner):
        runner.kv_caches = [torch.cat([runner.kv] * 2)]

    assert "not where vLLM says" in with_runner(double)


def serve(engine, verification, **changes):
    server.API_SERVER.verify()

    def main():
        server.AsyncLLM.__init__(engine, config(**changes))

    with (
        mock.patch.object(server.AsyncLLM, "__init__", return_value=None),
        mock.patch.object(server, "vllm_main", side_effect=main),
        mock.patch.object(server, "AsyncEngineArgs"),
        mock.patch.object(server, "OutputProcessor"),
        mock.patch.object(server.Watch, "start"),
    ):
        return refusal(server.serve, [], Pod.from_env(), verification)


def test_the_api_process_checks_the_config_before_the_model_loads():
    verification = mock.Mock()
    assert "--load-format" in serve(mock.Mock(), verification, load_config__load_format="dummy")
    assert not verification.finish.called


def test_an_engine_that_loads_before_the_hash_is_done_waits_for_it():
    engine = mock.Mock()
    stop = engine.shutdown
    assert serve(engine, mock.Mock(**{"finish.side_effect": ConfigError("another")})) == "another"
    assert stop.called
    assert engine not in admission._guarded


def test_a_version_that_was_not_tested_gets_a_warning_and_goes_on_to_its_self_test():
    for version, warnings in {server.vllm.__version__: 0, "0.99.1": 1}.items():
        with (
            mock.patch.object(server.vllm, "__version__", version),
            logged("kvseal.engines.settings", logging.WARNING) as lines,
        ):
            assert serve(engine := mock.Mock(), mock.Mock()) is None
        assert engine in admission._guarded
        assert len([line for line in lines if version in line]) == warnings


def test_a_route_that_drops_the_salt_is_refused():
    engine = mock.Mock(input_processor=InputProcessor(config()))
    admission.guard(engine, mock.Mock(pod=Pod.from_env()))

    def process(method, **salt):
        prompt = {"type": "token", "prompt_token_ids": [1, 2], **salt}
        result = method("a", prompt, SamplingParams(), supported_tasks=("generate",))
        return asyncio.run(result) if asyncio.iscoroutine(result) else result

    salted = functools.partial(process, cache_salt=mounts.signed(ENV, "acme"))
    processor = engine.input_processor
    for method in (processor.process_inputs, processor.process_inputs_async):
        assert "cache_salt is missing" in refusal(process, method)
        assert refusal(salted, method) is None


def test_a_clients_transfer_parameters_never_leave_the_api_process():
    engine = mock.Mock(input_processor=InputProcessor(config()))
    admission.guard(engine, mock.Mock(pod=Pod.from_env()))
    prompt = {"type": "token", "prompt_token_ids": [1], "cache_salt": mounts.signed(ENV, "acme")}
    extra = {"kv_transfer_params": {}, "ec_transfer_params": {}, "other": 1}
    made = engine.input_processor.process_inputs(
        "a", prompt, SamplingParams(extra_args=extra), supported_tasks=("generate",)
    )
    assert made.sampling_params.extra_args == {"other": 1}


def through_admission(engine, route, salt, send=None):
    async def receive():
        return {"body": json.dumps({"cache_salt": salt}).encode()}

    scope = {"type": "http", "method": "POST", "path": "/v1/completions", "app": mock.Mock()}
    scope["app"].state.engine_client = engine
    return admission.Admission(route)(scope, receive, send)


def test_any_error_under_a_key_that_has_since_gone_tells_the_gate_to_send_again():
    admission.guard(engine := mock.Mock(), mock.Mock(pod=Pod.from_env(), refusal=lambda: None))

    async def route(_, __, send):
        await send({"status": 500})
        Keyring.generate().save(ENV["KVSEAL_KEYRING"])
        for status in (200, 400, 500):
            await send({"status": status})

    send = mock.AsyncMock()
    asyncio.run(through_admission(engine, route, mounts.signed(ENV, "acme"), send))
    assert ["headers" in call.args[0] for call in send.call_args_list] == [False, False, True, True]


def test_a_salt_that_was_let_in_passes_the_second_check_under_a_new_identity_key():
    engine = mock.Mock(input_processor=InputProcessor(config()))
    admission.guard(engine, mock.Mock(pod=Pod.from_env(), refusal=lambda: None))
    own, other = (mounts.signed(ENV, tenant) for tenant in ("acme", "zephyr"))

    def refused(salt):
        prompt = {"type": "token", "prompt_token_ids": [1, 2], "cache_salt": salt}
        process = engine.input_processor.process_inputs
        return bool(refusal(process, "a", prompt, SamplingParams(), supported_tasks=("generate",)))

    async def route(*_):
        Keyring.generate().save(ENV["KVSEAL_KEYRING"])
        return [refused(salt) for salt in (own, other, None)]

    async def during_and_after():
        return await through_admission(engine, route, own), refused(own)

    assert asyncio.run(during_and_after()) == ([False, True, True], True)


def test_vllm_follows_no_redirect_from_a_media_host():
    follows = envs.environment_variables["VLLM_MEDIA_URL_ALLOW_REDIRECTS"]
    assert follows()
    with mock.patch.dict(os.environ, launcher.ENV):
        assert not follows()
