"""Mends how SGLang's API process reads a request, where that would break a promise."""

import functools
from collections.abc import Callable, Mapping
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import numpy as np
import regex  # type: ignore[import-untyped]
from jsonschema import _keywords, _legacy_keywords, _utils  # type: ignore[import-untyped]
from sglang.srt.entrypoints.openai import parallel_prompt_encode
from sglang.srt.entrypoints.openai.serving_base import OpenAIServingBase
from sglang.srt.entrypoints.openai.serving_responses import OpenAIServingResponses
from sglang.srt.managers.tokenizer_manager import TokenizerManager
from sglang.srt.multimodal import media_io
from sglang.srt.multimodal.processors.executor import MultimodalProcessorExecutor

from kvseal.engines.sglang.patches import API_SERVER

PATTERN_SECONDS = 0.1


def install(adapters: Mapping[str, Path]) -> None:
    _take_adapters_as_models(adapters)
    API_SERVER.wrap(TokenizerManager, "_create_tokenized_object", _refuse_what_harms_the_scheduler)
    # The time that a cache saves would tell one tenant of another's messages and tools.
    API_SERVER.replace(parallel_prompt_encode, "_SEGMENT_CACHE_MAX_ENTRY_TOKENS", -1)
    API_SERVER.replace(media_io, "_MAX_MEDIA_URL_REDIRECTS", 0)
    API_SERVER.wrap(MultimodalProcessorExecutor, "_run", _refuse_stray_marks)
    API_SERVER.uncache()
    _limit_patterns()


def _limit_patterns() -> None:
    """Limit the time for which a tool parser matches an answer, on the loop that all tenants share.

    Python's `re` can backtrack for ever. They take a timeout for a schema that cannot be judged.
    """
    limited = SimpleNamespace(search=functools.partial(regex.search, timeout=PATTERN_SECONDS))
    for module in (_keywords, _legacy_keywords, _utils):
        API_SERVER.replace(module, "re", limited)


def _take_adapters_as_models(adapters: Mapping[str, Path]) -> None:
    """Take an adapter's name as `model`, as vLLM does. SGLang would answer from the base model."""

    def resolve(serving: Any, model: str, explicit: Any) -> Any:
        if model in adapters:
            return model
        if serving._parse_model_parameter(model)[1]:
            raise ValueError("a model of the form MODEL:ADAPTER is refused; name just the adapter")
        return explicit

    async def note_adapter(create: Any, serving: Any, request: Any, raw_request: Any) -> Any:
        request.model = request.model or serving.tokenizer_manager.served_model_name
        try:
            raw_request.state.adapter = resolve(serving, request.model, None)
        except ValueError as error:
            return serving.create_error_response(str(error), param="model")
        return await create(serving, request, raw_request)

    def pass_adapter(generate: Any, *args: Any, **kwargs: Any) -> Any:
        args[3].lora_path = kwargs["raw_request"].state.adapter
        return generate(*args, **kwargs)

    API_SERVER.replace(OpenAIServingBase, "_resolve_lora_path", resolve)
    API_SERVER.wrap(OpenAIServingResponses, "create_responses", note_adapter)
    API_SERVER.wrap(OpenAIServingResponses, "_generate_with_builtin_tools", pass_adapter)


def _refuse_what_harms_the_scheduler(create: Any, manager: Any, *args: Any, **kwargs: Any) -> Any:
    """Refuse a bad token id, which SGLang would give the model, and so stop it for every tenant."""
    request, size = create(manager, *args, **kwargs), manager.model_config.token_id_vocab_size
    if not request.input_ids:
        raise ValueError("the prompt is empty")
    for ids in (request.input_ids, list(request.sampling_params.stop_token_ids or ())):
        if ids and not 0 <= np.min(ids) <= np.max(ids) < size:
            raise ValueError(f"a token id is not in the vocabulary, which is 0 to {size - 1}")
    return request


def _refuse_stray_marks(process: Callable[..., Any], *args: Any) -> Any:
    try:
        return process(*args)
    except StopIteration:  # no future can hold it, so the request would never end
        raise ValueError("the prompt marks more media than the request has") from None
