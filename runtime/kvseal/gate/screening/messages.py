"""The fields of Anthropic's Messages API, on every engine."""

from typing import Any

from kvseal.gate.screening import hosted_tools
from kvseal.gate.screening.common import EVERY_REQUEST, PARTS
from kvseal.gate.screening.rules import (
    Check,
    Rules,
    drop,
    each,
    keep,
    list_of,
    media_url,
    object_of,
    refuse,
    string,
    string_or,
)

_BLOCK_TYPES = (
    *("text", "thinking", "redacted_thinking"),
    *("tool_use", "tool_result", "tool_reference", "tool_addition", "tool_removal"),
)

_SOURCE: Rules = {
    "type": refuse(PARTS, unless=("base64", "url")),
    **each(string, "media_type data"),
    "url": media_url,
}

_BLOCK: Rules = {
    "type": refuse(PARTS, unless=(*_BLOCK_TYPES, "image")),
    **each(string, "text thinking signature data title"),
    **keep("id name input tool_use_id is_error tool_name tool"),
    "source": object_of(_SOURCE),
    **drop("cache_control citations caller parsed_output status toolset_name transformations"),
}
# Its source only goes into the prompt.
_SEARCH_RESULT: Rules = {**keep("type"), "source": string}


def request(*, searches: bool = False, skipped: tuple[str, ...] = ()) -> Rules:
    """`searches` is whether the engine reads search results.

    `skipped` has the types of block that it passes over in a tool's result.
    """

    def is_skipped(given: Any) -> bool:
        return isinstance(given, dict) and given.get("type") in skipped

    def is_search(given: Any) -> bool:
        return searches and isinstance(given, dict) and given.get("type") == "search_result"

    def block(more: Rules) -> Check:
        usual, search = (
            object_of({**_BLOCK, **more}),
            object_of({**_BLOCK, **more, **_SEARCH_RESULT}),
        )
        return lambda given, walk: (search if is_search(given) else usual)(given, walk)

    # A tool's result holds blocks, and so does a search result among those.
    found = string_or(list_of(block({})))
    result = string_or(list_of(block({"content": found}), without=is_skipped))
    content = string_or(list_of(block({"content": result})))
    return {
        **EVERY_REQUEST,
        **keep("max_tokens stream temperature top_p top_k stop_sequences"),
        # The engine turns these into a chat request field by field, and reads no others in them.
        **keep("thinking output_config"),
        "tools": list_of(hosted_tools.own_in_messages, without=hosted_tools.in_messages),
        "tool_choice": hosted_tools.messages_choice,
        **drop("cache_control context_management inference_geo speed container diagnostics"),
        "system": content,
        "messages": list_of(object_of({**keep("role clear_at output_config"), "content": content})),
    }
