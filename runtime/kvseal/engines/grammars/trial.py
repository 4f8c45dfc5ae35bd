"""What a capped child does with a grammar: all that the engine will, to see what that costs."""

import contextlib
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np

from kvseal.engines.grammars import compilers
from kvseal.engines.grammars.fork_server import Cap, limit

# For a rehearsal; for validating a grammar and compiling it for a sample; and for each step.
QUICK = Cap(cpu_seconds=1.5, memory_bytes=256 << 20)
# For compiling it in full. What would pass this has mostly been stopped by its sample.
FULL = Cap(cpu_seconds=60, memory_bytes=512 << 20)
WALK_TOKENS, WALK_SECONDS = 16, 0.1

Grammar = dict[str, Any]


@dataclass(frozen=True)
class Matcher:
    vocabulary_size: int
    fill: Callable[[Any], object]
    """Sets a bit in the first row of a mask for each token that may come next."""
    accept: Callable[[int], object]
    is_over: Callable[[], bool]


class Compiler(Protocol):
    """An engine's own code for grammars. A method raises if the engine would refuse the grammar."""

    def warm_up(self) -> None: ...

    def validate(self, grammar: Grammar) -> Grammar:
        """The fields that the engine's validation sets."""

    def is_quick_on_a_sample(self, grammar: Grammar) -> bool: ...

    def compile(self, grammar: Grammar, copy: Callable[[Any], Any]) -> Matcher:
        """With the `copy` of a back end."""


def try_out(compiler: Compiler, grammar: Grammar, limit: Callable[[Cap], None] = limit) -> Grammar:
    """Returns what validation set. It begins under the quick cap."""
    changes = compiler.validate(grammar)
    grammar = grammar | changes
    if compiler.is_quick_on_a_sample(grammar):
        # It may need a token that the sample lacks. If it is at fault, it fails again below.
        with contextlib.suppress(Exception):
            compiler.compile(grammar, compilers.sampled)
    limit(FULL)
    _walk(compiler.compile(grammar, compilers.private), limit)
    return changes


def _walk(matcher: Matcher, limit: Callable[[Cap], None]) -> None:
    """Take its first steps. `pace` watches the rest, but cannot interrupt one."""
    import torch

    mask = torch.from_numpy(np.zeros((1, -(-matcher.vocabulary_size // 32)), dtype=np.int32))
    choose, end = np.random.default_rng(0).choice, time.process_time() + WALK_SECONDS
    for _ in range(WALK_TOKENS):
        limit(QUICK)
        matcher.fill(mask)
        bits = np.unpackbits(mask.numpy().view(np.uint8), bitorder="little")
        if not len(allowed := np.flatnonzero(bits[: matcher.vocabulary_size])):
            return
        try:
            matcher.accept(int(choose(allowed)))
        except ValueError:  # an engine ends such a request by itself
            return
        if matcher.is_over() or time.process_time() > end:
            return
