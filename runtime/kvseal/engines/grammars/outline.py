"""A request without its prompt: all that can shape a grammar, for any API of either engine."""

import hashlib
import json
from typing import Any

Document = dict[str, Any]

_GRAMMARS = ("tools", "structured_outputs", "json_schema", "regex", "ebnf", "structural_tag")
_LEFT_OUT = {
    *("stream", "stream_options", "system", "instructions", "documents", "suffix"),
    *("continue_final_message", "add_generation_prompt"),
}
# These change from one request to the next, and no grammar with them. Any other field may.
_NO_PART = {
    *("cache_salt", "seed", "sampling_seed", "n", "temperature", "top_p", "top_k", "min_p"),
    *("max_tokens", "max_completion_tokens", "max_output_tokens", "max_new_tokens"),
    *("frequency_penalty", "presence_penalty", "repetition_penalty", "logit_bias"),
    *("stop", "stop_sequences", "logprobs", "top_logprobs"),
}
_TOOL_CHANGES = ("tool_addition", "tool_removal")
_WORD = "Hello"


def has_grammar(request: Document) -> bool:
    """If this missed one, it would still be tried, as the request is handed to the scheduler."""
    parts = [request, *_objects(request.get("sampling_params")), *_turns_with_tools(request)]
    if _tool_changes(request):
        return True
    holders = _objects([request.get("text"), request.get("output_config")])
    formats = _objects([request.get("response_format"), *(one.get("format") for one in holders)])
    return any(part.get(name) for part in parts for name in _GRAMMARS) or any(
        one.get("type") != "text" for one in formats
    )


def outline(request: Document) -> Document:
    """A word stands in for the prompt, so that a trial fetches no media and tokenizes little."""
    turns = [*_turns_with_tools(request), {"role": "user", "content": _WORD}]
    turns += _tool_changes(request)
    stand_ins = {
        "messages": turns,
        "input": turns,
        "prompt": _WORD,
        "text": _WORD,
        "input_ids": [0],
    }
    made = {name: value for name, value in request.items() if name not in _LEFT_OUT}
    for name in stand_ins.keys() & made.keys():
        if isinstance(made[name], str | list):
            made[name] = stand_ins[name]
    if isinstance(tools := made.get("tools"), list):
        made["tools"] = _all_loaded(tools)
    return made


def shape(outlined: Document) -> object:
    """What is alike in all the requests that make the same grammars."""
    made = _less(outlined, _NO_PART)
    made["sampling_params"] = [
        _less(one, _NO_PART) for one in _objects(made.get("sampling_params"))
    ]
    return sorted(made.items())


def digest(value: object) -> bytes:
    return hashlib.sha256(json.dumps(value).encode()).digest()


def _turns_with_tools(request: Document) -> list[Document]:
    turns = _objects(request.get("messages")) + _objects(request.get("input"))
    return [
        turn | ({"content": _WORD} if turn.get("content") else {})
        for turn in turns
        if turn.get("tools")
    ]


def _tool_changes(request: Document) -> list[Document]:
    """Anthropic's turns that add or remove a tool, with those blocks alone."""
    turns = []
    for turn in _objects(request.get("messages")):
        blocks = [one for one in _objects(turn.get("content")) if one.get("type") in _TOOL_CHANGES]
        if blocks:
            turns.append({"role": turn.get("role"), "content": blocks})
    return turns


def _all_loaded(tools: list[Any]) -> list[Any]:
    """It takes only a line of the prompt to load a tool that is deferred."""

    def loaded(tool: Any) -> Any:
        if not isinstance(tool, dict):
            return tool
        inner = {"function": loaded(tool["function"])} if "function" in tool else {}
        return _less(tool, {"defer_loading"}) | inner

    return list(map(loaded, tools))


def _objects(value: object) -> list[Document]:
    return [one for one in (value if isinstance(value, list) else [value]) if isinstance(one, dict)]


def _less(document: Document, names: set[str]) -> Document:
    return {name: value for name, value in document.items() if name not in names}
