"""Has each grammar tried before vLLM's API process validates it, or its core compiles it."""

import dataclasses
from collections.abc import Callable
from typing import Any

from vllm.exceptions import VLLMValidationError
from vllm.sampling_params import SamplingParams, StructuredOutputsParams
from vllm.tokenizers.registry import cached_get_tokenizer
from vllm.v1.engine.async_llm import AsyncLLM
from vllm.v1.structured_output.request import get_structured_output_key

from kvseal.engines.api.admission import App
from kvseal.engines.grammars import middleware, quiet, trial
from kvseal.engines.grammars.trial import Grammar, Matcher
from kvseal.engines.grammars.verdicts import Refused
from kvseal.engines.vllm.grammars import Backends
from kvseal.engines.vllm.patches import API_SERVER

_validate = SamplingParams._validate_structured_outputs


class _Tried(StructuredOutputsParams):  # type: ignore[misc]
    """A grammar as vLLM's validation left it, in its trial."""


def install() -> None:
    quiet.install()

    async def add_tried(
        add: Any, engine: Any, request_id: str, prompt: Any, params: Any, *args: Any, **kwargs: Any
    ) -> Any:
        wanted = params.structured_outputs if isinstance(params, SamplingParams) else None
        grammars = [] if wanted is None or isinstance(wanted, _Tried) else [_fields(wanted)]
        try:
            for changes in await middleware.tried(grammars):
                params.structured_outputs = _params(_Tried, grammars[0] | changes)
        except Refused as refused:
            raise VLLMValidationError(str(refused)) from None
        return await add(engine, request_id, prompt, params, *args, **kwargs)

    API_SERVER.wrap(AsyncLLM, "add_request", add_tried)
    API_SERVER.replace(SamplingParams, "_validate_structured_outputs", _require_tried)


def _require_tried(params: Any, *_: object, **__: object) -> None:
    """Refuse a grammar that was not tried, in place of validating it on the shared event loop."""
    if not isinstance(params.structured_outputs, _Tried | None):
        raise VLLMValidationError("this grammar has not been tried, so it is refused")


class GrammarTrials(middleware.GrammarTrials):
    def __init__(self, app: App) -> None:
        super().__init__(app, lambda started: Compiler(started.state.engine_client.vllm_config))


class Compiler:
    def __init__(self, config: Any) -> None:
        self._config = config
        self._backends = Backends(config)

    def warm_up(self) -> None:
        # The core loads its own. The API process may have added tokens to the one that is cached.
        cached_get_tokenizer.cache_clear()
        # Unless it is told which to use, vLLM gives llguidance the second.
        for schema in ({"type": "null"}, {"type": "integer", "multipleOf": 2}):
            trial.try_out(self, _fields(StructuredOutputsParams(json=schema)), limit=lambda _: None)

    def validate(self, grammar: Grammar) -> Grammar:
        config = self._config
        params = SamplingParams(structured_outputs=_params(StructuredOutputsParams, grammar))
        _validate(
            params, config.model_config, config.structured_outputs_config, self._backends.tokenizer
        )
        after = _fields(params.structured_outputs)
        return {name: value for name, value in after.items() if value != grammar[name]}

    def is_quick_on_a_sample(self, grammar: Grammar) -> bool:
        return bool(grammar["_backend"] != "outlines")

    def compile(self, grammar: Grammar, copy: Callable[[Any], Any]) -> Matcher:
        key = get_structured_output_key(_params(StructuredOutputsParams, grammar))
        made = copy(self._backends[grammar["_backend"]]).compile_grammar(*key)
        usual = self._backends[self._backends.usual]
        # The width of the core's masks. In vLLM 0.32, llguidance may have one of its own.
        width = (usual.ll_tokenizer if self._backends.usual == "guidance" else usual).vocab_size
        return Matcher(
            width,
            fill=lambda mask: made.fill_bitmask(mask, 0),
            accept=lambda token: made.accept_tokens("trial", [token]),
            is_over=made.is_terminated,
        )


def _fields(params: Any) -> Grammar:
    return {field.name: getattr(params, field.name) for field in dataclasses.fields(params)}


def _params(kind: type, fields: Grammar) -> Any:
    """Params with these fields. The constructor does not take those that validation sets."""
    params: Any = object.__new__(kind)
    vars(params).update(fields)
    return params
