"""The fields that every API has, on every engine."""

from kvseal.gate.screening import templates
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

PARTS = "only text, token ids, images, audio and video are served"
MEDIA_SETTINGS = "media is decoded with the engine's own settings"
INNER = "it is for the engine's own use"
CHOSEN_ID = "the engine shares ids among tenants; use X-Kvseal-Session, and the reply's own id"

_MEDIA = string_or(object_of({"url": media_url, **keep("detail")}), media_url)
_TEXT_TYPES = (
    *("text", "input_text", "output_text", "reasoning_text", "refusal", "thinking"),
    "tool_reference",
)
_MEDIA_TYPES = ("image_url", "input_image", "audio_url", "input_audio", "video_url")

# Every key is judged whatever the type: vLLM reads some parts by their keys alone.
_PART: Rules = {
    "type": refuse(PARTS, unless=(*_TEXT_TYPES, *_MEDIA_TYPES)),
    **each(string, "text refusal thinking name"),
    **each(_MEDIA, "image_url audio_url video_url"),
    "input_audio": object_of(each(string, "data format")),
    **each(refuse(PARTS), "file file_id file_url file_data image_pil"),
    **each(refuse(PARTS), "image_embeds audio_embeds video_embeds prompt_embeds"),
    **keep("closed detail annotations logprobs"),
    # The engine would take a `uuid` for the media's key in its caches, in place of its hash.
    **drop("uuid"),
    **drop("cache_control prompt_cache_breakpoint signature parsed modalities"),
}
# A message's content: a string, or a list of strings and parts.
CONTENT: Check = string_or(list_of(string_or(object_of(_PART))))


EVERY_REQUEST: Rules = {
    **keep("model"),
    # These two go into the boundary, and the gate's own salt takes their place.
    **drop("cache_salt prompt_cache_key"),
    # The engine ignores these or only echoes them. Some name people.
    **drop("user safety_identifier metadata store service_tier moderation"),
    **drop("prompt_cache_retention prompt_cache_options"),
    **each(refuse(CHOSEN_ID), "request_id session_id"),
    "mm_processor_kwargs": refuse(MEDIA_SETTINGS, unless=({},)),
    "priority": refuse("it would let one tenant pre-empt the others", unless=(0,)),
    "chat_template": refuse(templates.TEMPLATE),
    "chat_template_kwargs": templates.arguments,
}

SAMPLING: Rules = keep(
    "temperature top_p top_k min_p frequency_penalty presence_penalty repetition_penalty stop"
)
TOKEN_CONTROL: Rules = keep("logit_bias stop_token_ids ignore_eos skip_special_tokens")
