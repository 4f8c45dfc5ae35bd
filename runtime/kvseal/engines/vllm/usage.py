"""Reads a request's tokens from the records that vLLM's API process keeps of its sequences."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from kvseal.engines.api.usage import Tokens, current_meter


@dataclass(frozen=True)
class _Sequence:
    processor: Any
    state: Any

    def is_running(self) -> bool:
        return self.state.request_id in self.processor.request_states

    def tokens(self) -> Tokens | None:
        state, stats = self.state, self.state.stats
        if state.is_prefilling:
            return None
        # As in a reply's usage, the `n` answers to one prompt count it once.
        has_prompt = state.request_index == 0
        return Tokens(
            prompt=state.prompt_len if has_prompt else 0,
            cached=state.num_cached_tokens if has_prompt else 0,
            completion=state.detokenizer.num_output_tokens() if state.detokenizer else 0,
            # There are no stats with --disable-log-stats.
            first_token_at=stats.arrival_time + stats.first_token_latency if stats else None,
        )


def add_metered(
    add: Callable[..., None], processor: Any, request: Any, *args: Any, **kwargs: Any
) -> None:
    """Goes around `OutputProcessor.add_request`."""
    add(processor, request, *args, **kwargs)
    if meter := current_meter():
        meter.sequences.append(_Sequence(processor, processor.request_states[request.request_id]))
