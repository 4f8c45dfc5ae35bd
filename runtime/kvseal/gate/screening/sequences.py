"""The cap on how many sequences one request may make. An engine sets them all up at once."""

from typing import Any

from kvseal.gate import limits
from kvseal.gate.refusal import invalid
from kvseal.gate.screening.document import Document
from kvseal.gate.screening.rules import at_most

STALL = "it could stall the scheduler that all tenants share"

choices = at_most(limits.SEQUENCES, STALL)


def batch_size(prompt: Any) -> int | None:
    """The number of prompts in a batch. None for a lone prompt, even a list of token ids."""
    is_batch = isinstance(prompt, list) and prompt and not isinstance(prompt[0], int)
    return len(prompt) if is_batch else None


def require_few(prompts: int | None, settings: list[Document]) -> None:
    if (prompts or 1) * max(1, *(one.get("n", 1) for one in settings)) > limits.SEQUENCES:
        raise invalid("n", f"times the number of prompts must be {limits.SEQUENCES:,} at most")


def check_completion(document: Document) -> None:
    require_few(batch_size(document["prompt"]), [document])


def check_inputs(names: str, document: Document) -> None:
    for name in names.split():
        if (batch_size(document.get(name)) or 1) > limits.SEQUENCES:
            raise invalid(name, f"must have {limits.SEQUENCES:,} items at most")
