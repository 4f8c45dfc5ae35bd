"""SGLang's grammar back end, and how a scheduler gets a request's matcher from it."""

import copy
from collections.abc import Callable, Iterable
from concurrent.futures import Future
from typing import Any

from sglang.srt.constrained.reasoner_grammar_backend import (
    ReasonerGrammarBackend,
    ReasonerGrammarObject,
)
from sglang.srt.constrained.xgrammar_backend import XGrammarGrammar

from kvseal.engines.contract import Holder
from kvseal.engines.grammars import compilers, compiling, pace
from kvseal.engines.grammars.cache import BoundaryCache
from kvseal.engines.grammars.compiling import Compilations, Compiled
from kvseal.engines.grammars.outline import digest
from kvseal.engines.patches import nothing
from kvseal.engines.sglang.patches import SCHEDULER

# llguidance does not say. This is what SGLang counts for one of its grammars.
UNKNOWN_BYTES = 1 << 20


class Grammars:
    """A scheduler's grammars. A hit goes through SGLang's queue like a miss, but at once.

    The ranks agree there on which requests are ready. So they take the same steps even if their
    caches differ, as they may: each fills its own from a thread.
    """

    def __init__(self, manager: Any, clock: Callable[[], float]) -> None:
        pace.install()
        self.cache: BoundaryCache[Any] = BoundaryCache(compiling.CACHE_BYTES, clock)
        self._compilations = Compilations(self.cache)
        self._holder: Holder | None = None
        SCHEDULER.wrap(manager, "process_req_with_grammar", self._process_as_its_holder)
        if (backend := manager.grammar_backend) is not None:
            SCHEDULER.replace(backend, "get_cached_or_future_value", self._matcher)
            SCHEDULER.replace(backend, "set_cache", nothing)
        self._backend = backend

    def _process_as_its_holder(self, process: Callable[[Any], Any], request: Any) -> bool:
        if not hasattr(request, "kvseal"):
            return False  # it has no salt, and is refused next
        self._holder = request.kvseal.holder
        try:
            return bool(process(request))
        finally:
            self._holder = None

    def _matcher(self, key: tuple[str, str], reasoning: bool) -> tuple[Future[Any], bool]:
        def build() -> Compiled:
            made = self._private_backend()._init_value_dispatch(key, reasoning)
            return Compiled(made, (made.memory_size_bytes() or UNKNOWN_BYTES) + len(key[1]))

        def use(compiled: Any) -> Any:
            own = compiled.copy()
            own.maybe_init_reasoning(reasoning)
            return own

        if self._holder is None:
            refused: Future[Any] = Future()
            refused.set_exception(ValueError("kvseal does not know whose grammar this is"))
            return refused, False
        return self._compilations.matcher(self._holder, digest(key), build, use), False

    def _private_backend(self) -> Any:
        if not isinstance(self._backend, ReasonerGrammarBackend):
            return compilers.private(self._backend)
        outer = copy.copy(self._backend)
        outer.grammar_backend = compilers.private(outer.grammar_backend)
        return outer


def too_slow(requests: Iterable[Any]) -> list[str]:
    """The ids of those whose grammars must end, by this rank's clock."""
    return pace.too_slow(
        (request.rid, request.kvseal.holder.tenant, grammar.matcher)
        for request in requests
        if isinstance(grammar := _innermost(request.grammar), XGrammarGrammar)
    )


def _innermost(grammar: Any) -> Any:
    return grammar.grammar if isinstance(grammar, ReasonerGrammarObject) else grammar
