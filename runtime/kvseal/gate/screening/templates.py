"""A chat template's arguments, which pass if all that they can change is the prompt's tokens.

The engines give them to the tokenizer's `apply_chat_template`. It takes some names for itself, and
makes the rest the template's variables.
"""

from typing import Any

from kvseal.gate import limits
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

_by_name = object_of(NOT_VARIABLES, others=Fate.KEEP)


def arguments(value: Any, walk: Walk) -> Document:
    kept: Document = _by_name(value, walk)
    if len(kept) > limits.TEMPLATE_ARGUMENTS:
        raise walk.invalid(f"must have {limits.TEMPLATE_ARGUMENTS} arguments at most")
    # A template may write a variable, such as `eos_token`, once for each message or tool.
    longest = limits.BODY_BYTES // walk.data.count(b"{")
    if any(len(dumps(one)) > longest for one in kept.values()):
        raise walk.invalid(
            f"must have no argument over {longest:,} bytes in a body with this many opening "
            "braces, since the template may repeat it for each message or tool"
        )
    return kept
