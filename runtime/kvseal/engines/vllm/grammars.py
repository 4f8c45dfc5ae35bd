"""vLLM's grammar back ends, and how its core gets a request's matcher from them."""

import functools
import importlib
import pickle
import threading
from collections.abc import Iterable
from typing import Any

from vllm.tokenizers import cached_tokenizer_from_config
from vllm.v1.structured_output import backend_outlines, backend_xgrammar

from kvseal.engines.contract import Holder, Ticket
from kvseal.engines.grammars import compilers, compiling, pace
from kvseal.engines.grammars.cache import BoundaryCache
from kvseal.engines.grammars.compiling import Compilations, Compiled
from kvseal.engines.grammars.outline import digest
from kvseal.engines.patches import nothing
from kvseal.engines.vllm.patches import GRAMMARS

BACKENDS = {
    "xgrammar": ("backend_xgrammar", "XgrammarBackend"),
    "guidance": ("backend_guidance", "GuidanceBackend"),
    "outlines": ("backend_outlines", "OutlinesBackend"),
    "lm-format-enforcer": ("backend_lm_format_enforcer", "LMFormatEnforcerBackend"),
}


class _Forgetful(dict[str, Any]):
    def __setitem__(self, key: str, value: Any) -> None:
        pass


class Backends:
    """The back ends, which keep nothing. Each is made at its first use, which takes a while."""

    def __init__(self, config: Any) -> None:
        compilers.install()
        GRAMMARS.replace(backend_outlines, "get_outlines_cache", _Forgetful)
        self._config = config
        self._made: dict[str, Any] = {}
        self._lock = threading.Lock()
        chosen = config.structured_outputs_config.backend
        self.usual = "xgrammar" if chosen == "auto" else chosen

    @functools.cached_property
    def tokenizer(self) -> Any:
        return cached_tokenizer_from_config(model_config=self._config.model_config)

    def __getitem__(self, name: str) -> Any:
        with self._lock:
            if name not in self._made:
                module, kind = BACKENDS[name]
                create = getattr(
                    importlib.import_module(f"vllm.v1.structured_output.{module}"), kind
                )
                size = self._config.model_config.get_vocab_size()
                self._made[name] = create(self._config, tokenizer=self.tokenizer, vocab_size=size)
            return self._made[name]


class Grammars:
    """A core's grammars. Each is kept as a copy of a back end that holds that one alone."""

    def __init__(self, manager: Any, config: Any) -> None:
        pace.install()
        GRAMMARS.verify()
        # It is called before the salt has been checked. `begin` takes its place.
        GRAMMARS.replace(manager, "grammar_init", nothing)
        self._manager = manager
        self._backends = Backends(config)
        self.cache: BoundaryCache[Any] = BoundaryCache(compiling.CACHE_BYTES)
        self._compilations = Compilations(self.cache)

    def begin(self, request: Any, holder: Holder) -> None:
        if (wanted := request.structured_output_request) is None:
            return
        name, (kind, text) = wanted.params._backend, wanted.structured_output_key
        stop_tokens = request.sampling_params.all_stop_token_ids
        wanted.grammar = self._compilations.matcher(
            holder,
            digest([name, kind.name, text]),
            build=lambda: self._compile(name, kind, text),
            use=lambda backend: backend.compile_grammar(kind, text, stop_token_ids=stop_tokens),
        )

    def _compile(self, name: str, kind: Any, text: str) -> Compiled:
        # vLLM 0.32 gets its masks from here. It would also compile every grammar with the back end
        # that the first one needed, and so with a library in which this one was never tried.
        self._manager.backend = self._backends[self._backends.usual]
        backend = compilers.private(self._backends[name])
        if name == "xgrammar":
            backend.compile_grammar(kind, text)
            return Compiled(backend, compilers.cached_bytes(backend) + len(text))
        if name == "outlines":
            backend.cache = {}
            backend.compile_grammar(kind, text)
            return Compiled(backend, len(pickle.dumps(backend.cache)))
        return Compiled(backend, None)


def too_slow(running: Iterable[Ticket]) -> list[str]:
    """The ids of the requests whose grammars must end."""
    return pace.too_slow(
        (ticket.request_id, ticket.owner.holder.tenant, wanted.grammar.matcher)
        for ticket in running
        if (wanted := ticket.request.structured_output_request)
        and isinstance(wanted.grammar, backend_xgrammar.XgrammarGrammar)
    )
