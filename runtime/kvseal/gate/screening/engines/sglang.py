"""SGLang's routes and fields, from a reading of its request models (1.0.1)."""

from typing import Any

from kvseal.gate import limits
from kvseal.gate.refusal import invalid
from kvseal.gate.screening import chat, common, messages, opening, responses, routes, sequences
from kvseal.gate.screening.document import Document
from kvseal.gate.screening.routes import Route, Routes
from kvseal.gate.screening.rules import (
    Fate,
    Rules,
    Walk,
    at_most,
    drop,
    each,
    keep,
    list_of,
    object_of,
    one_or_list,
    refuse,
)
from kvseal.gate.screening.sequences import STALL

PER_PROMPT = (
    "sampling_params",
    "lora_path",
    "return_logprob",
    "logprob_start_len",
    "top_logprobs_num",
)

ROUTING = "it would steer the request, or its cached state, to another rank or server"
SESSION = "the engine's sessions have no owner; send the whole prompt, which is cached"
CACHE_KEY = "the gate alone says how state is cached; narrow a boundary with cache_salt"
CODE = "it would run the client's code or settings in the scheduler that all tenants share"
UNCHECKED = "kvseal cannot yet check the state that it uses"
ADAPTER = "name the adapter as model"

_logprobs = at_most(limits.LOGPROBS, STALL)


def _logprob_tokens(value: Any, walk: Walk) -> Any:
    """Token ids, or a list of them for each prompt."""
    for row in (value, *value) if isinstance(value, list) else ():
        if isinstance(row, list) and not (row and isinstance(row[0], list)):
            _logprobs(len(row), walk)
    return value


def _check_generation(document: Document) -> None:
    size = sequences.batch_size(document.get("text") or document.get("input_ids"))
    # SGLang would hand a lone prompt's list to the scheduler, in place of a value.
    for name in PER_PROMPT:
        if isinstance(values := document.get(name), list) and len(values) != size:
            raise invalid(name, "can be a list only in a batch, with an item for each prompt")
    settings = document.get("sampling_params", {})
    sequences.require_few(size, settings if isinstance(settings, list) else [settings])


_EVERY_REQUEST: Rules = {
    **common.EVERY_REQUEST,
    "rid": refuse(common.CHOSEN_ID),
    "session_params": refuse(SESSION),
    **each(refuse(CACHE_KEY), "extra_key kv_hints"),
    **each(refuse(ROUTING), "bootstrap_host bootstrap_port bootstrap_room bootstrap_pair_key"),
    **each(refuse(ROUTING), "routed_dp_rank disagg_prefill_dp_rank decode_tp_size routing_key"),
    # They would become labels of the metrics.
    **drop("custom_labels"),
}

_SAMPLING: Rules = {
    **keep("regex ebnf no_stop_trim"),
    "n": sequences.choices,
    "stop_regex": refuse(STALL),
    "custom_params": refuse(CODE),
    "watermark": refuse(UNCHECKED),
}

_GENERATION: Rules = {
    **_EVERY_REQUEST,
    "custom_logit_processor": refuse(CODE),
    "watermark": refuse(UNCHECKED),
    **each(
        refuse(UNCHECKED, unless=(False,)),
        """
        return_hidden_states return_routed_experts routed_experts_start_len return_indexer_topk
        return_sampling_mask sampling_logprobs_mode
        return_flat_raw_sampling_mask return_flat_raw_sampling_mask_b64
        """,
    ),
    **each(
        refuse(common.MEDIA_SETTINGS, unless=(False,)),
        "images_config video_config use_audio_in_video max_dynamic_patch min_dynamic_patch",
    ),
}

_OPENAI: Rules = {
    **_GENERATION,
    **_SAMPLING,
    **keep("return_cached_tokens_details return_spec_tokens_details"),
    "lora_path": refuse(ADAPTER),
}

_CONVERSATION = list_of(object_of({**chat.message(), **keep("phase prefix")}))

_CHAT: Rules = {
    **chat.CHAT,
    **_OPENAI,
    **keep("input_ids task thinking reasoning separate_reasoning stream_reasoning"),
    **keep("return_prompt_token_ids return_input_ids_in_sglext return_output_ids_in_sglext"),
    **keep("return_meta_info return_flat_raw_output_top_logprobs return_flat_raw_top_logprobs_b64"),
    "messages": _CONVERSATION,
    "top_logprobs": _logprobs,
    "doc_split_options": refuse(common.MEDIA_SETTINGS),
}
_COMPLETION: Rules = {**chat.COMPLETION, **_OPENAI, **keep("json_schema"), "logprobs": _logprobs}
_TOKENIZE: Rules = {
    **chat.TOKENIZE,
    **keep("tool_choice task thinking reasoning"),
    "messages": _CONVERSATION,
}
_DETOKENIZE: Rules = {**chat.DETOKENIZE, **keep("skip_special_tokens")}
_MESSAGES: Rules = {**_EVERY_REQUEST, **messages.request(searches=True), **drop("betas")}
_RESPONSE: Rules = {**_EVERY_REQUEST, **responses.request(), "top_logprobs": _logprobs}

_SAMPLING_PARAMS: Rules = {
    **common.SAMPLING,
    **common.TOKEN_CONTROL,
    **_SAMPLING,
    **keep("max_new_tokens min_new_tokens use_remaining_context sampling_seed stream_interval"),
    **keep("json_schema structural_tag spaces_between_special_tokens"),
    "beam_width": refuse(UNCHECKED),
    # With these a request would pass for one that SGLang had already checked.
    **each(
        refuse(common.INNER),
        """
        is_normalized stop_strs stop_str_max_len stop_regex_strs stop_regex_max_len
        ebnf_full_assistant
        """,
    ),
}

_GENERATE: Rules = {
    **_GENERATION,
    **keep("text input_ids stream require_reasoning max_thinking_tokens return_prompt_token_ids"),
    **keep("return_logprob logprob_start_len return_text_in_logprobs return_flat_raw_top_logprobs"),
    **keep("return_flat_raw_output_top_logprobs return_flat_raw_top_logprobs_b64"),
    **drop("model log_metrics no_logs"),
    "conversation_id": refuse(common.CHOSEN_ID),
    "sampling_params": one_or_list(object_of(_SAMPLING_PARAMS, others=Fate.UNJUDGED)),
    "top_logprobs_num": one_or_list(_logprobs),
    "token_ids_logprob": _logprob_tokens,
    # It is a name, and only a measured adapter has one. Each adapter's state is kept apart.
    **keep("lora_path"),
    **each(
        refuse("send media in a chat's messages; no tensor is taken from a client"),
        """
        input_embeds positional_embed_overrides image_data video_data audio_data modalities
        mm_hashes mm_content_hashes mm_routing_labels
        image_max_dynamic_patch video_max_dynamic_patch
        """,
    ),
    # These change what a token attends to, and so its KV, or what is read from a step.
    **each(
        refuse(UNCHECKED),
        """
        bidir_prefix_len decision_layout multi_item_delimiter_indices token_indices_to_pool
        token_ids_logprob_rows
        """,
    ),
    **each(refuse(ROUTING), "encoder_urls encoder_handoff http_worker_ipc"),
    **each(
        refuse(common.INNER, unless=(False,)),
        """
        lora_id background received_time external_trace_header return_bytes return_entropy
        need_wait_for_mm_inputs num_items_assigned
        """,
    ),
}

_SERVED = (
    Route("/generate", _GENERATE, opening.of_generation, check=_check_generation),
    Route("/v1/chat/completions", _CHAT, opening.of_chat),
    Route("/v1/completions", _COMPLETION, opening.of_completion, check=sequences.check_completion),
    Route(routes.RESPONSES, _RESPONSE, opening.of_response),
    Route("/v1/messages", _MESSAGES, opening.of_chat),
    Route(routes.MODELS, None),
    *(Route(path, _TOKENIZE) for path in ("/tokenize", "/v1/tokenize")),
    *(Route(path, _DETOKENIZE) for path in ("/detokenize", "/v1/detokenize")),
    Route("/v1/messages/count_tokens", _MESSAGES),
)

_REFUSED = {
    routes.CONTROL: """
        /flush_cache /abort_request /pause_generation /continue_generation /slow_down /freeze_gc
        /set_internal_state /configure_logging /set_trace_level /dumper/* /pd_role_switch
        /release_memory_occupation /resume_memory_occupation /gate/activate
        /hicache/storage-backend /hicache/storage-backend/clear /get_hicache_l3_cache_layout
        /unified-cache/external-linker
        /add_external_corpus /remove_external_corpus /list_external_corpora
        /start_expert_distribution_record /stop_expert_distribution_record
        /dump_expert_distribution_record
    """,
    routes.MEASURED: """
        /load_lora_adapter /load_lora_adapter_from_tensors /unload_lora_adapter
        /update_weights_from_disk /update_weights_from_tensor /update_weights_from_distributed
        /update_weights_from_ipc /begin_weight_update /end_weight_update /plugin_weight_update
        /init_weights_update_group /destroy_weights_update_group /get_weights_by_name
        /weights_checker /init_weights_send_group_for_remote_instance
        /send_weights_to_remote_instance /remote_instance_transfer_engine_info
        /get_remote_instance_transfer_engine_info
        /register_transfer_engine_info /get_transfer_engine_info
    """,
    routes.OWNERS: "/get_server_info /model_info /get_model_info /v1/loads",
    routes.UNSALTED: "/encode /classify /v1/classify /v1/embeddings /v1/score /v1/rerank",
    routes.UNSCREENED: """
        / /api/chat /api/generate /api/tags /api/show /vertex_generate
        /parse_function_call /separate_reasoning
    """,
    SESSION: "/open_session /close_session",
    "the models are listed at /v1/models": "/v1/models/*",
}

ROUTES = Routes(_SERVED, _REFUSED)
