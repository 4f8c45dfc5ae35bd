"""Mends how SGLang's API process reads a request, where that would break a promise."""

import functools
import sys
from collections.abc import Mapping
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import numpy as np
import regex  # type: ignore[import-untyped]
from jsonschema import _keywords, _legacy_keywords, _utils  # type: ignore[import-untyped]
from sglang.srt.constrained import inkling2_grammar
from sglang.srt.entrypoints.openai import parallel_prompt_encode
from sglang.srt.entrypoints.openai.serving_base import OpenAIServingBase
from sglang.srt.entrypoints.openai.serving_responses import OpenAIServingResponses
from sglang.srt.function_call import qwen4_detector
from sglang.srt.function_call import response_template_structural_tag as tags
from sglang.srt.managers.io_struct import GenerateReqInput
from sglang.srt.managers.tokenizer_manager import TokenizerManager

from kvseal.engines.api.sizes import MAX_CHARACTERS
from kvseal.engines.patches import replace, require

REMEMBERING = (
    *(qwen4_detector._compiles, inkling2_grammar.json_response_grammar),
    *(tags._regex_compiles, tags._json_compiles, tags._holds_xml_arguments),
    *(tags._endings, tags._spells_closer),
)
PATTERN_SECONDS = 0.1
MAX_STOP_CHARACTERS = MAX_CHARACTERS["stop"]


def install(adapters: Mapping[str, Path]) -> None:
    _take_adapters_as_models(adapters)
    _refuse_what_harms_the_scheduler()
    _remember_no_request()
    _limit_patterns()


def _limit_patterns() -> None:
    """Tool parsers match an answer against its tool's patterns, on the loop that all tenants share.

    Python's `re` can backtrack for ever. They take a timeout for a schema that cannot be judged.
    """
    limited = SimpleNamespace(search=functools.partial(regex.search, timeout=PATTERN_SECONDS))
    for module in (_keywords, _legacy_keywords, _utils):
        replace(module, "re", limited)


def _remember_no_request() -> None:
    """The time that a cache saves would tell one tenant of another's messages and tools."""
    replace(parallel_prompt_encode, "_SEGMENT_CACHE_MAX_ENTRY_TOKENS", -1)
    for function in REMEMBERING:
        replace(sys.modules[function.__module__], function.__name__, function.__wrapped__)


def _take_adapters_as_models(adapters: Mapping[str, Path]) -> None:
    """As vLLM does. SGLang wants MODEL:ADAPTER, and would answer from the base model instead."""
    require(GenerateReqInput, "lora_path")
    create = OpenAIServingResponses.create_responses
    generate = OpenAIServingResponses._generate_with_builtin_tools

    def resolve(serving: Any, model: str, explicit: Any) -> Any:
        if model in adapters:
            return model
        if serving._parse_model_parameter(model)[1]:
            raise ValueError("a model of the form MODEL:ADAPTER is refused; name just the adapter")
        return explicit

    # Its Responses API takes an adapter's name, and then leaves the adapter out.
    async def create_noting_adapter(serving: Any, request: Any, raw_request: Any) -> Any:
        request.model = request.model or serving.tokenizer_manager.served_model_name
        try:
            raw_request.state.adapter = resolve(serving, request.model, None)
        except ValueError as error:
            return serving.create_error_response(str(error), param="model")
        return await create(serving, request, raw_request)

    def generate_with_adapter(
        serving: Any, id_: str, prompt: Any, request: Any, *args: Any, **kwargs: Any
    ) -> Any:
        request.lora_path = kwargs["raw_request"].state.adapter
        return generate(serving, id_, prompt, request, *args, **kwargs)

    replace(OpenAIServingBase, "_resolve_lora_path", resolve)
    OpenAIServingResponses.create_responses = create_noting_adapter
    OpenAIServingResponses._generate_with_builtin_tools = generate_with_adapter


def _refuse_what_harms_the_scheduler() -> None:
    """SGLang gives the model whatever ids it is sent, and a bad one stops it for every tenant."""
    create = TokenizerManager._create_tokenized_object

    def create_checked(manager: Any, *args: Any, **kwargs: Any) -> Any:
        request, size = create(manager, *args, **kwargs), manager.model_config.token_id_vocab_size
        if not request.input_ids:
            raise ValueError("the prompt is empty")
        for ids in (request.input_ids, list(request.sampling_params.stop_token_ids or ())):
            if ids and not 0 <= np.min(ids) <= np.max(ids) < size:
                raise ValueError(f"a token id is not in the vocabulary, which is 0 to {size - 1}")
        # It decodes as much of the answer, and looks for each, in every step.
        if sum(map(len, request.sampling_params.stop_strs or ())) > MAX_STOP_CHARACTERS:
            raise ValueError(f"the stop strings may have {MAX_STOP_CHARACTERS} characters in all")
        return request

    TokenizerManager._create_tokenized_object = create_checked
