"""The fields of OpenAI's Responses API, on every engine."""

from kvseal.gate.screening import hosted_tools
from kvseal.gate.screening.common import CONTENT, EVERY_REQUEST, SAMPLING
from kvseal.gate.screening.rules import (
    Rules,
    drop,
    each,
    keep,
    list_of,
    object_of,
    refuse,
    string,
    string_or,
)

ID_PREFIX = "resp_"
BEFORE_ITEMS = b'{"input":['
NOT_STORED = "only whole responses are stored; use previous_response_id, or send the conversation"
FOREGROUND = "no response runs in the background; ask for a stream with X-Kvseal-Resumable"

_ITEM_TYPES = (
    *("message", "reasoning"),
    *("function_call", "function_call_output", "custom_tool_call", "custom_tool_call_output"),
    *("tool_search_call", "tool_search_output", "additional_tools"),
)

_TOOL: Rules = {
    **keep("type name description parameters strict format defer_loading execution"),
    **drop("output_schema allowed_callers async"),
}
_IN_NAMESPACE = list_of(object_of(_TOOL), without=hosted_tools.in_responses)
_TOOLS = list_of(object_of({**_TOOL, "tools": _IN_NAMESPACE}), without=hosted_tools.in_responses)

_ITEM: Rules = {
    "type": refuse("only messages, reasoning and tool calls are served", unless=_ITEM_TYPES),
    **keep("id role status phase summary encrypted_content"),
    **keep("call_id name namespace arguments input execution"),
    "tools": _TOOLS,
    **drop("parsed_arguments caller created_by async async_"),
}


def request() -> Rules:
    item = {**_ITEM, **each(CONTENT, "content output")}
    return {
        **EVERY_REQUEST,
        **SAMPLING,
        **keep("stream instructions include text truncation top_logprobs max_output_tokens"),
        **keep("reasoning max_tool_calls parallel_tool_calls"),
        **drop("stream_options client_metadata context_management background_options"),
        **drop("storage_routing access_programs image"),
        "input": string_or(list_of(object_of(item))),
        "tools": _TOOLS,
        "tool_choice": hosted_tools.responses_choice,
        # The gate acts on these itself, and takes them out.
        "previous_response_id": string,
        **keep("store"),
        **each(refuse(NOT_STORED), "conversation prompt"),
        "background": refuse(FOREGROUND, unless=(False,)),
    }
