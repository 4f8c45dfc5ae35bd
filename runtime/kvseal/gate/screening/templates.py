"""A chat template's arguments, which pass if all that they can change is the prompt's tokens.

The engines give them to the tokenizer's `apply_chat_template`. It takes some names for itself, and
makes the rest the template's variables.
"""

from typing import Any

from kvseal.gate import limits
from kvseal.gate.refusal import invalid
from kvseal.gate.screening.document import Document, dumps
from kvseal.gate.screening.rules import Fate, Rules, Walk, each, keep, object_of, refuse

TEMPLATE = "only the model's own, measured chat template is used"
TOKENIZER = "it is a setting of the tokenizer that all tenants share, not a template's variable"
MESSAGES = "it would replace the messages that the gate has screened"

# Each name that a tokenizer or a renderer takes for itself.
NOT_VARIABLES: Rules = {
    **keep("tools documents add_generation_prompt continue_final_message reasoning_effort"),
    **each(refuse(TEMPLATE), "chat_template template template_jinja"),
    **each(refuse(MESSAGES), "conversation conversations messages image_order"),
    **each(
        refuse(TOKENIZER),
        """
        tokenize padding truncation max_length tokenizer_kwargs processor_kwargs
        return_tensors return_dict return_assistant_tokens_mask load_audio_from_video
        """,
    ),
}

# The same as the request's own fields of these names.
WRITTEN_ONCE = ("tools", "documents")

_by_name = object_of(NOT_VARIABLES, others=Fate.KEEP)


def arguments(value: Any, walk: Walk) -> Document:
    """Check the arguments. A template may write a variable, such as `eos_token`, for each item."""
    kept: Document = _by_name(value, walk)
    if len(kept) > limits.TEMPLATE_ARGUMENTS:
        raise walk.invalid(f"must have {limits.TEMPLATE_ARGUMENTS} arguments at most")
    variables = [(len(dumps(one)), one) for name, one in kept.items() if name not in WRITTEN_ONCE]
    walk.variable_bytes = sum(size for size, _ in variables)
    # No body has more items than bytes, which spares most the count.
    if walk.variable_bytes * walk.size > limits.BODY_BYTES:
        items = _items(walk.body)
        _require_room(sum(size * (items - _items(one)) for size, one in variables))
    return kept


def require_room_in(conversation: bytes, variable_bytes: int) -> None:
    """Check a request's variables against the stored conversation that it continues."""
    if variable_bytes:
        _require_room(variable_bytes * conversation.count(b'{"'))


def _require_room(repeated_bytes: int) -> None:
    if repeated_bytes > limits.BODY_BYTES:
        raise invalid(
            "chat_template_kwargs",
            "is too large for this many messages and tools: the template may repeat a variable "
            f"for each, and that may come to {limits.BODY_BYTES >> 20} MiB at most",
        )


def _items(value: Any) -> int:
    """How many items all the lists in a value have."""
    if isinstance(value, list):
        return len(value) + sum(map(_items, value))
    return sum(map(_items, value.values())) if isinstance(value, dict) else 0
