"""vLLM's routes and fields, from a reading of its request models (0.32 to 0.36)."""

from functools import partial
from typing import Any

from kvseal.gate.screening import chat, common, messages, opening, responses, routes, sequences
from kvseal.gate.screening.routes import Route, Routes
from kvseal.gate.screening.rules import Fate, Rules, Walk, each, keep, list_of, object_of, refuse

TRANSFER = "kv_transfer_params and ec_transfer_params would move cached state past its boundary"
OWN_FORM = "the gate does not screen the engine's own form of messages; use input"

_TRANSFERS = each(refuse(TRANSFER), "kv_transfer_params ec_transfer_params")

_EVERY_REQUEST: Rules = {
    **common.EVERY_REQUEST,
    **_TRANSFERS,
    "vllm_xargs": object_of(
        {**_TRANSFERS, "session_id": refuse(common.CHOSEN_ID)}, others=Fate.UNJUDGED
    ),
    "media_io_kwargs": refuse(common.MEDIA_SETTINGS, unless=({},)),
    **each(refuse(common.PARTS), "mm_payload return_mm_kwargs prompt_embeds"),
}

_SAMPLING: Rules = {
    **common.TOKEN_CONTROL,
    **keep("seed watermarking include_stop_str_in_output"),
    **keep("thinking_token_budget spaces_between_special_tokens"),
    "structured_outputs": object_of(
        {
            **keep("json json_object regex choice grammar structural_tag"),
            **keep("whitespace_pattern disable_any_whitespace disable_additional_properties"),
            **each(refuse(common.INNER, unless=(False,)), "_backend _backend_was_auto"),
        }
    ),
}

_GENERATION: Rules = {
    **_EVERY_REQUEST,
    **_SAMPLING,
    **keep(
        """
        stream_interval repetition_detection length_penalty use_beam_search
        allowed_token_ids bad_words echo prompt_logprobs logprob_token_ids
        add_special_tokens truncate_prompt_tokens truncation_side routed_experts_prompt_start
        return_tokens_as_token_ids return_token_offsets return_weight_versions
        """
    ),
}

_message = object_of(chat.message())
_CONVERSATION: Rules = {
    "messages": list_of(_message),
    **keep("add_generation_prompt continue_final_message add_special_tokens"),
}

_CHAT: Rules = {
    **chat.CHAT,
    **_GENERATION,
    **_CONVERSATION,
    **keep("include_reasoning documents return_prompt_text"),
}
_COMPLETION: Rules = {**chat.COMPLETION, **_GENERATION}
_TOKENIZE: Rules = {
    **chat.TOKENIZE,
    **_EVERY_REQUEST,
    **_CONVERSATION,
    **keep("return_token_strs documents"),
}
_MESSAGES: Rules = {
    **_EVERY_REQUEST,
    **messages.request(skipped=("document", "search_result")),
    **keep("watermarking min_tokens"),
}
_RESPONSE: Rules = {
    **_EVERY_REQUEST,
    **_SAMPLING,
    **responses.request(),
    **keep("include_reasoning min_tokens"),
    "previous_input_messages": refuse(OWN_FORM),
    "enable_response_messages": refuse(OWN_FORM, unless=(False,)),
}


def _input(value: Any, walk: Walk) -> Any:
    """Text, token ids or messages, alone or in batches. Only a message can hold media."""
    if isinstance(value, list):
        return _inputs(value, walk)
    return _message(value, walk) if isinstance(value, dict) else value


_inputs = list_of(_input)

_POOLING: Rules = {
    **_EVERY_REQUEST,
    **keep("truncate_prompt_tokens truncation_side padding use_activation encoding_format"),
}
_EMBEDDINGS: Rules = {
    **_POOLING,
    **_CONVERSATION,
    **keep("embed_dtype endianness dimensions"),
    "input": _input,
}
_SCORED = "query queries documents items text_1 text_2 data_1 data_2"
_check_scores = partial(sequences.check_inputs, _SCORED)
_SCORES: Rules = {
    **_POOLING,
    **keep("instruction max_tokens_per_query max_tokens_per_doc top_n return_documents"),
    **keep("add_special_tokens"),
    **each(_input, _SCORED),
}

_SERVED = (
    Route("/v1/chat/completions", _CHAT, opening.of_chat),
    Route("/v1/completions", _COMPLETION, opening.of_completion, check=sequences.check_completion),
    Route(routes.RESPONSES, _RESPONSE, opening.of_response),
    Route("/v1/messages", _MESSAGES, opening.of_chat),
    Route("/v1/embeddings", _EMBEDDINGS, check=partial(sequences.check_inputs, "input")),
    *(
        Route(path, _SCORES, check=_check_scores)
        for path in ("/score", "/v1/score", "/rerank", "/v1/rerank", "/v2/rerank")
    ),
    Route(routes.MODELS, None),
    Route("/tokenize", _TOKENIZE),
    Route("/detokenize", {**chat.DETOKENIZE, **_EVERY_REQUEST}),
    Route("/v1/messages/count_tokens", _MESSAGES),
)

_REFUSED = {
    routes.CONTROL: """
        /abort_requests /collective_rpc /pause /resume /is_paused /sleep /wake_up /is_sleeping
        /reset_prefix_cache /reset_mm_cache /reset_encoder_cache /release_kv_cache_memory
        /fault_tolerance/apply /fault_tolerance/status /inference/v1/abort_requests
        /v1/fault_tolerance/apply /v1/fault_tolerance/status
    """,
    routes.MEASURED: """
        /v1/load_lora_adapter /v1/unload_lora_adapter /update_weights
        /start_weight_update /start_draft_weight_update /finish_weight_update /weight_checker
        /init_weight_transfer_engine /shutdown_weight_transfer_engine /weight_info /get_world_size
    """,
    routes.OWNERS: """
        /load /version /tokenizer_info /kv_event_sources /readyz /inference/v1/render_fingerprint
    """,
    routes.UNSALTED: "/cohere/v2/chat /v1/audio/translations",
    routes.UNSCREENED: """
        /inference/v1/generate /v1/chat/completions/batch /generative_scoring /pooling /classify
    """,
    "it passes the engine's inner requests, salts included, between servers": """
        /v1/chat/completions/render /v1/completions/render /v1/messages/render /v1/responses/render
        /v1/chat/completions/derender /v1/completions/derender /cohere/v2/chat/render
    """,
}

ROUTES = Routes(_SERVED, _REFUSED)
