"""The fields of chat completions, completions and the tokenizer's routes, on every engine."""

from kvseal.gate.screening import sequences
from kvseal.gate.screening.common import CONTENT, EVERY_REQUEST, SAMPLING, TOKEN_CONTROL
from kvseal.gate.screening.rules import Rules, drop, keep, list_of, object_of

_TOOLS = list_of(
    object_of(
        {
            **keep("type defer_loading"),
            "function": object_of(
                {**keep("name description parameters strict defer_loading"), **drop("key_order")}
            ),
            **drop("cache_control"),
        }
    )
)


def message() -> Rules:
    return {
        **keep("role name task reasoning reasoning_content"),
        **keep("tool_calls tool_call_id function_call refusal"),
        "content": CONTENT,
        "tools": _TOOLS,
        # Clients send a reply back as they got it, with what their libraries added.
        **drop("annotations audio cache_control parsed provider_specific_fields"),
        # With these, vLLM would read a message in gpt-oss's inner form, which is not screened.
        **drop("author channel recipient content_type"),
    }


_GENERATION: Rules = {
    **EVERY_REQUEST,
    **SAMPLING,
    **TOKEN_CONTROL,
    **keep("stream seed max_tokens min_tokens response_format logprobs return_token_ids"),
    "n": sequences.choices,
    "stream_options": object_of(
        {
            **keep("include_usage continuous_usage_stats include_internal_content"),
            **drop("include_obfuscation"),
        }
    ),
}

# To these two, each engine adds its `messages`.
CHAT: Rules = {
    **_GENERATION,
    **keep("max_completion_tokens top_logprobs reasoning_effort continue_final_message"),
    **keep("tool_choice parallel_tool_calls"),
    **drop("prediction verbosity functions function_call web_search_options modalities audio"),
    "tools": _TOOLS,
}

TOKENIZE: Rules = {
    **EVERY_REQUEST,
    **keep("prompt add_generation_prompt continue_final_message add_special_tokens"),
    **keep("reasoning_effort response_format"),
    "tools": _TOOLS,
}

COMPLETION: Rules = {**_GENERATION, **keep("prompt suffix echo"), **drop("best_of")}

DETOKENIZE: Rules = {**EVERY_REQUEST, **keep("tokens")}
