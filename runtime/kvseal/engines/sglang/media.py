"""Keeps SGLang's cache of media embeddings apart by request: a hit would show who sent what.

SGLang keys it on content alone, and encodes once what two requests of a batch have in common. An
image that a boundary sends again is still a hit, in the radix tree.
"""

import hashlib
from collections.abc import Callable
from typing import Any

import torch
from sglang.srt.managers import mm_schedule

from kvseal.engines.sglang import requests
from kvseal.engines.sglang.patches import SCHEDULER


class Embeddings:
    def __init__(self, scheduler: Any) -> None:
        self._scheduler = scheduler
        SCHEDULER.wrap(scheduler.req_to_token_pool, "free", self._drop_and_free)

    @staticmethod
    def set_apart(request: Any) -> None:
        """Give its media keys of their own. Call it once the tree's key has been made from them."""
        own = request.kvseal
        if request.multimodal_inputs and not own.media:
            for item in request.multimodal_inputs.mm_items:
                item.identity = hashlib.sha256(b"%d " % own.arrival + item.cache_key).digest()
                own.media.append(item.identity)

    def zero_all(self) -> None:
        self._drop(kept=set())

    def _drop_and_free(self, free_row: Callable[[Any], None], req: Any) -> None:
        if req.kvseal.media:
            others = (one for one in requests.live(self._scheduler) if one is not req)
            self._drop(kept={key for one in others for key in one.kvseal.media})
        free_row(req)

    @torch.inference_mode()
    def _drop(self, kept: set[bytes]) -> None:
        """On the model's stream, after the steps in flight."""
        scheduler, cache = self._scheduler, mm_schedule.embedding_cache
        with scheduler.device_module.stream(scheduler.forward_stream):
            for key in cache.mm_cache.keys() - kept:
                cache.mm_cache[key].embedding.zero_()
                cache.free(key, None)
