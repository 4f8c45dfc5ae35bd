"""Bounds the settings that an engine copies for each sequence, or goes through in each step.

Neither engine does, so one request within the gate's limit on bodies could stall all the others.
"""

import json
from collections.abc import Iterator
from typing import Any

MAX_CHARACTERS = {"stop": 4096, "stop_sequences": 4096, "bad_words": 16384}
MAX_STOP_TOKENS = 1024
MAX_REPETITION_TOKENS = 2048
MAX_COPIED_BYTES = 64 << 20
COPIED = (
    *("stop", "stop_token_ids", "bad_words", "allowed_token_ids", "logit_bias", "vllm_xargs"),
    *("tools", "response_format", "structured_outputs", "json_schema", "regex", "ebnf"),
    "structural_tag",
)


def refusal(request: dict[str, Any]) -> str | None:
    """Why it is refused, or None. A value of the wrong type is left for the engine to refuse."""
    own = request.get("sampling_params", request)
    settings = [one for one in _listed(own) if isinstance(one, dict)]
    # A list of settings has one for each prompt.
    prompts = 1 if isinstance(own, list) else _prompts(request)
    try:
        copied = sum(_copied_bytes(one, prompts) for one in settings)
    except RecursionError:
        return "this request is nested too deeply"
    if copied > MAX_COPIED_BYTES:
        return (
            "the grammar, tools and lists of tokens are copied for each sequence, and may come to "
            f"{MAX_COPIED_BYTES >> 20} MiB in all; lower n, or send fewer prompts at once"
        )
    return next((reason for one in (request, *settings) for reason in _too_long(one)), None)


def _too_long(settings: dict[str, Any]) -> Iterator[str]:
    for name, most in MAX_CHARACTERS.items():
        if sum(len(one) or 1 for one in _listed(settings.get(name)) if isinstance(one, str)) > most:
            yield f"the {name.removesuffix('_sequences')} strings may have {most} characters in all"
    if len(_listed(settings.get("stop_token_ids"))) > MAX_STOP_TOKENS:
        yield f"stop_token_ids may have {MAX_STOP_TOKENS} ids at most"
    if isinstance(repeats := settings.get("repetition_detection"), dict):
        span = _count(repeats.get("max_pattern_size")) * _count(repeats.get("min_count"))
        if span > MAX_REPETITION_TOKENS:
            yield (
                "repetition_detection's max_pattern_size times its min_count may be "
                f"{MAX_REPETITION_TOKENS} at most"
            )


def _copied_bytes(settings: dict[str, Any], prompts: int) -> float:
    sequences = prompts * _count(settings.get("n"))
    values = [settings[name] for name in COPIED if settings.get(name)]
    return sequences * len(json.dumps(values)) if sequences > 1 else 0


def _prompts(request: dict[str, Any]) -> int:
    given = _listed(request.get("prompt") or request.get("text") or request.get("input_ids"))
    return len(given) if given and isinstance(given[0], str | list) else 1


def _count(value: Any) -> float:
    """As an engine reads it, which takes "4" for 4."""
    try:
        return max(float(value), 1)
    except (TypeError, ValueError):
        return 1
    except OverflowError:
        return float("inf")


def _listed(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value]
