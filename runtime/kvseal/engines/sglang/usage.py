"""Reads a request's tokens from the records that SGLang's API process keeps of its sequences."""

import itertools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from sglang.srt.observability.req_time_stats import convert_time_to_realtime

from kvseal.engines.api.usage import Tokens, current_meter


@dataclass(frozen=True)
class _Sequence:
    manager: Any
    rid: str
    state: Any
    has_prompt: bool

    def is_running(self) -> bool:
        return self.rid in self.manager.rid_to_state

    def tokens(self) -> Tokens | None:
        state, stats = self.state, self.state.request_stats
        if stats is None:
            return None
        first = state.time_stats.first_token_time
        return Tokens(
            prompt=stats.prompt_tokens if self.has_prompt else 0,
            cached=stats.cached_tokens if self.has_prompt else 0,
            completion=len(state.output_ids),
            first_token_at=convert_time_to_realtime(first) if first else None,
        )


def init_metered(
    init: Callable[..., None], manager: Any, obj: Any, *args: Any, **kwargs: Any
) -> None:
    """Goes around `TokenizerManager._init_req_state`.

    For `n` answers, SGLang runs copies of each prompt's request: one that only fills the cache,
    and then one for each answer. As in a reply's usage, the first answer's counts the prompt.
    """
    init(manager, obj, *args, **kwargs)
    if not (meter := current_meter()):
        return
    copies = getattr(obj, "kvseal_copies", None)
    if (answer := next(copies) if copies else 1) == 0:
        return
    is_batch = isinstance(obj.rid, list)
    for rid in obj.rid if is_batch else [obj.rid]:
        state = manager.rid_to_state[rid]
        if is_batch:
            state.obj.kvseal_copies = itertools.count()
        meter.sequences.append(_Sequence(manager, rid, state, has_prompt=answer == 1))
