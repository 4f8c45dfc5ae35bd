"""The opening of a conversation: what stays the same from turn to turn, and sets its phase.

An opening decides only when a cache turns over, never who shares it.
"""

from typing import Any

from kvseal.core.encoding import Field
from kvseal.gate.refusal import invalid
from kvseal.gate.screening.document import Document

# A plain prompt has no turns, so its opening is its head. Prompts that part sooner than this have
# little cached state to share.
CHARACTERS = 256
TOKENS = 64
# Claude Code starts its system prompt with a line that changes each time. vLLM leaves it out too.
BILLING = "x-anthropic-billing-header"


def of_chat(document: Document) -> list[Field]:
    if not (messages := document.get("messages")):
        raise invalid("messages", "must hold at least one message")
    return [_text(document.get("system", "")), *_through_first_user(messages)]


def of_response(document: Document) -> list[Field]:
    items = document.get("input", "")
    return [_text(items)] if isinstance(items, str) else _through_first_user(items)


def of_nothing(_: Document) -> list[Field]:
    """No opening: what is no conversation turns over with its whole boundary."""
    return []


def of_completion(document: Document) -> list[Field]:
    return _head("prompt", document.get("prompt"))


def of_generation(document: Document) -> list[Field]:
    given = [name for name in ("text", "input_ids") if document.get(name) is not None]
    if len(given) != 1:
        raise invalid("text", "or input_ids must be given, and not both")
    return _head(given[0], document[given[0]])


def _head(name: str, prompt: Any) -> list[Field]:
    """The head of the prompt, or of a batch's first: a request has only one salt."""
    if isinstance(prompt, list) and prompt and isinstance(prompt[0], str | list):
        prompt = prompt[0]
    if isinstance(prompt, str):
        return [prompt[:CHARACTERS]]
    if isinstance(prompt, list) and prompt and all(type(id_) is int for id_ in prompt[:TOKENS]):
        return prompt[:TOKENS]
    raise invalid(name, "must be a string, a list of token ids, or a list of either")


def _through_first_user(messages: list[Document]) -> list[Field]:
    """The text of the messages through the first user's, or else of the first alone."""
    last = next((at for at, message in enumerate(messages) if message.get("role") == "user"), 0)
    return [_text(message.get("content", "")) for message in messages[: last + 1]]


def _text(content: str | list[Any]) -> str:
    parts = [content] if isinstance(content, str) else content
    texts = (part if isinstance(part, str) else part.get("text", "") for part in parts)
    return "\n".join(text for text in texts if not text.startswith(BILLING))
