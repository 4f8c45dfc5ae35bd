"""Has each grammar tried before SGLang's API process reads it, or a scheduler compiles it."""

import contextlib
import functools
from collections.abc import AsyncIterator, Callable
from types import SimpleNamespace
from typing import Any

from sglang.srt.constrained.base_grammar_backend import (
    InvalidGrammarObject,
    create_grammar_backend,
)
from sglang.srt.entrypoints.openai import serving_chat
from sglang.srt.managers.tokenizer_manager import TokenizerManager

from kvseal.engines.grammars import middleware, quiet, rehearsal, trial
from kvseal.engines.grammars.fork_server import Allowance
from kvseal.engines.grammars.trial import Grammar, Matcher
from kvseal.engines.sglang.patches import API_SERVER

# The fields of its sampling parameters, and what its back ends call each.
KINDS = {
    "json_schema": "json",
    "regex": "regex",
    "ebnf": "ebnf",
    "structural_tag": "structural_tag",
}
SCHEMA_SECONDS = 15
NO_BACKEND = "this engine serves no grammars: it has no --grammar-backend for this model"


def install() -> None:
    quiet.install()

    async def generate_tried(
        generate: Any, manager: Any, obj: Any, *args: Any, **kwargs: Any
    ) -> AsyncIterator[Any]:
        await middleware.tried(_grammars(obj.sampling_params, manager.preferred_sampling_params))
        async with contextlib.aclosing(generate(manager, obj, *args, **kwargs)) as answers:
            async for answer in answers:
                yield answer

    API_SERVER.wrap(TokenizerManager, "generate_request", generate_tried)
    _check_schemas_only_in_rehearsal()


def _check_schemas_only_in_rehearsal() -> None:
    """Check tools' schemas in a rehearsal alone: a hundred of them take seconds."""
    check, allowance = serving_chat.Draft202012Validator.check_schema, Allowance(SCHEMA_SECONDS)

    def check_schema(schema: Any) -> None:
        if rehearsal.is_under_way():
            with allowance:
                check(schema)

    API_SERVER.replace(
        serving_chat, "Draft202012Validator", SimpleNamespace(check_schema=check_schema)
    )


def _grammars(params: Any, preferred: dict[str, Any] | None) -> list[Grammar]:
    each = params if isinstance(params, list) else [params]
    merged = [(preferred or {}) | (one or {}) for one in each]
    return [
        {"kind": kind, "text": one[name]}
        for one in merged
        for name, kind in KINDS.items()
        if one.get(name)
    ]


class Compiler:
    def __init__(self, manager: Any) -> None:
        self._manager = manager

    @functools.cached_property
    def _backend(self) -> Any:
        manager, model = self._manager, self._manager.model_config
        args = manager.server_args, manager.tokenizer, model.vocab_size, model.hf_eos_token_id
        return manager.tokenizer and create_grammar_backend(*args)

    def warm_up(self) -> None:
        trial.try_out(self, {"kind": "json", "text": '{"type": "null"}'}, limit=lambda _: None)

    def validate(self, grammar: Grammar) -> Grammar:
        if self._backend is None:
            raise ValueError(NO_BACKEND)
        if not isinstance(grammar["text"], str):
            raise ValueError(f"a {grammar['kind']} grammar must be given as a string")
        return {}

    def is_quick_on_a_sample(self, grammar: Grammar) -> bool:
        return True

    def compile(self, grammar: Grammar, copy: Callable[[Any], Any]) -> Matcher:
        made = copy(self._backend)._init_value_dispatch((grammar["kind"], grammar["text"]), False)
        if isinstance(made, InvalidGrammarObject):
            raise ValueError(f"Failed to compile {grammar['kind']} grammar: {made.error_message}")
        # llguidance's masks are as wide as its own tokenizer.
        width = getattr(made, "llguidance_tokenizer", made).vocab_size
        return Matcher(
            width, lambda mask: made.fill_vocab_mask(mask, 0), made.accept_token, made.is_terminated
        )
