"""Gives an engine's grammar back end xgrammar compilers that nothing else has used."""

import copy
import functools
from collections.abc import Callable
from typing import Any

from kvseal.engines.grammars import quiet
from kvseal.engines.grammars.patches import XGRAMMAR

SAMPLE_ONE_IN = 32


@functools.cache
def install() -> None:
    """Turn the cache off in each compiler that the engine makes, and note how it was made."""
    from xgrammar import GrammarCompiler

    quiet.install()

    def create_uncached(create: Any, compiler: Any, tokenizer_info: Any, **settings: Any) -> None:
        def renew(vocabulary: Any = tokenizer_info) -> Any:
            fresh = object.__new__(GrammarCompiler)
            create(fresh, vocabulary, **settings)
            return fresh

        create(compiler, tokenizer_info, **settings | {"cache_enabled": False})
        compiler.kvseal_renew = renew
        compiler.kvseal_sample = functools.cache(lambda: _sample(tokenizer_info))

    XGRAMMAR.wrap(GrammarCompiler, "__init__", create_uncached)


def private(backend: Any) -> Any:
    """A copy whose compilers have empty caches of their own."""
    return _with_compilers(backend, lambda one: one.kvseal_renew())


def sampled(backend: Any) -> Any:
    """A copy that compiles for a sample of the vocabulary, and so in a fraction of the time."""
    return _with_compilers(backend, lambda one: one.kvseal_renew(one.kvseal_sample()))


def cached_bytes(backend: Any) -> int:
    return sum(one.get_cache_size_bytes() for one in _compilers(backend).values())


def _with_compilers(backend: Any, make: Callable[[Any], Any]) -> Any:
    own = copy.copy(backend)
    vars(own).update({name: make(one) for name, one in _compilers(backend).items()})
    return own


def _compilers(backend: Any) -> dict[str, Any]:
    from xgrammar import GrammarCompiler

    return {name: one for name, one in vars(backend).items() if isinstance(one, GrammarCompiler)}


def _sample(whole: Any) -> Any:
    """Each token keeps its id. Markers such as <tool_call> stay, since a grammar may name them."""
    from xgrammar import TokenizerInfo, VocabType

    pieces = [
        piece if token % SAMPLE_ONE_IN == 0 or piece[:1] + piece[-1:] in (b"<>", b"[]") else b""
        for token, piece in enumerate(whole.decoded_vocab)
    ]
    return TokenizerInfo(
        pieces, VocabType.RAW, vocab_size=whole.vocab_size, stop_token_ids=whole.stop_token_ids
    )
