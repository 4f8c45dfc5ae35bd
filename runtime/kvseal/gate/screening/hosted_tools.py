"""Tools that the server would run, such as web search. They would run outside every boundary.

One that a request only offers is left out, and the model answers without it. One that the request
demands is refused.
"""

from typing import Any

from kvseal.gate.screening.rules import Walk

DEMANDED = "only the client's own tools are served; the engine's would run outside every boundary"

# A tool with no type is the client's own, or is left for the engine to refuse.
_OWN_IN_RESPONSES = (None, "function", "custom", "namespace")
_OWN_IN_MESSAGES = (None, "custom")


def in_responses(tool: Any) -> bool:
    """Whether a tool of OpenAI's Responses API is hosted."""
    if not isinstance(tool, dict):
        return False
    if tool.get("type") == "tool_search":
        return tool.get("execution") != "client"
    return tool.get("type") not in _OWN_IN_RESPONSES


def in_messages(tool: Any) -> bool:
    """Whether a tool of Anthropic's Messages API is hosted. One with a schema is not."""
    return _has_other_type(tool) and tool.get("input_schema") is None


def own_in_messages(tool: Any, _: Walk) -> Any:
    """A client's own tool, with no type by which an engine could take it for a hosted one."""
    return {name: tool[name] for name in tool if name != "type"} if _has_other_type(tool) else tool


def responses_choice(choice: Any, walk: Walk) -> Any:
    """Check a `tool_choice` of the Responses API."""
    if isinstance(choice, dict) and choice.get("type") == "allowed_tools":
        allowed = _listed(choice.get("tools"))
        own = [tool for tool in allowed if not in_responses(tool)]
        if own or not allowed:
            return choice | {"tools": own}
        if choice.get("mode") != "required":
            return "none"
        raise walk.refused(DEMANDED)
    offered = _listed(walk.body.get("tools"))
    if in_responses(choice) or (
        choice == "required" and offered and all(map(in_responses, offered))
    ):
        raise walk.refused(DEMANDED)
    return choice


def messages_choice(choice: Any, walk: Walk) -> Any:
    """Check a `tool_choice` of the Messages API."""
    if isinstance(choice, dict) and choice.get("type") in ("any", "tool"):
        candidates = [tool for tool in _listed(walk.body.get("tools")) if isinstance(tool, dict)]
        if choice["type"] == "tool":
            candidates = [tool for tool in candidates if tool.get("name") == choice.get("name")]
        if candidates and all(map(in_messages, candidates)):
            raise walk.refused(DEMANDED)
    return choice


def _has_other_type(tool: Any) -> bool:
    return isinstance(tool, dict) and tool.get("type") not in _OWN_IN_MESSAGES


def _listed(value: Any) -> list[Any]:
    return value if isinstance(value, list) else []
