"""Zeroes what a draft model hands on from one step to the next, outside every pool.

With the overlap scheduler, SGLang keeps each request's last hidden state and guesses in tables that
have the same rows as its table of slots, and leaves them there when the request ends. A hybrid
also leaves its state after each guess, at the request's place in the last batch that had one.
"""

import itertools
from collections.abc import Callable, Sequence
from typing import Any

import torch

from kvseal.engines.sglang import pool
from kvseal.engines.sglang.patches import SCHEDULER, SPECULATION

# SGLang makes each when it first needs it.
TABLES = (
    *("hidden_states_buf", "topk_p_buf", "topk_index_buf"),
    *("draft_probs_buf", "dsa_topk_indices_buf"),
)


class Relay:
    def __init__(self, scheduler: Any) -> None:
        SPECULATION.verify()
        self._scheduler = scheduler
        self._scratch = pool.scratch(scheduler.req_to_token_pool)
        self._writers: list[Any] = []
        SCHEDULER.wrap(scheduler.req_to_token_pool, "free", self._zero_and_free)

    def note(self, batch: Any) -> None:
        if self._scratch and batch.forward_mode.is_decode():
            self._writers[: len(batch.reqs)] = batch.reqs

    def zero_all(self) -> None:
        self._zero(slice(None), [slice(None)])

    def _zero_and_free(self, free_row: Callable[[Any], None], req: Any) -> None:
        places = [at for at, writer in enumerate(self._writers) if writer is req]
        self._writers = [None if writer is req else writer for writer in self._writers]
        self._zero(req.kv.req_pool_idx, places)
        free_row(req)

    @torch.inference_mode()
    def _zero(self, rows: int | slice, places: Sequence[int | slice]) -> None:
        """On the model's stream: after the steps in flight, and before the row's next request."""
        scheduler, tables = self._scheduler, self._scheduler.future_map
        with scheduler.device_module.stream(scheduler.forward_stream):
            tables.flush_deferred_relay()
            for name in TABLES:
                if (table := getattr(tables, name)) is not None:
                    table[rows].zero_()
            for scratch, place in itertools.product(self._scratch, places):
                scratch[:, place].zero_()
